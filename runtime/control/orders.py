"""What the master and the workers tell each other. All of it travels as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Order:
    """Run an action, on one batch of rows."""

    action: str
    # Numbers this pass of a schedule; the sample store files entries under it.
    turn: int
    # All turns before this one have ended, and their entries can go.
    oldest_turn: int
    # For an evaluation, minus the number of its batch: every evaluation draws the same noise.
    step: int
    rows: list[int]
    # For each key that the call reads, the rank that holds each sample.
    holders: dict[str, list[int]] = field(default_factory=dict)
    # Of the responses that it works on, unless they are in the data.
    lengths: list[int] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def evaluating(self) -> bool:
        return self.step < 0


@dataclass(kw_only=True)
class Outcome:
    """One rank's account of an action."""

    # The samples whose keys it now holds, and their lengths if it wrote tokens.
    samples: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    # Means as a sum and a count; totals are only added up.
    means: dict[str, tuple[float, float]] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    state: dict[str, Any] | None = None
    # Lines for samples.jsonl.
    shown: list[dict[str, Any]] = field(default_factory=list)
    peak_bytes: int = 0
