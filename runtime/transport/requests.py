"""What the master and the workers tell each other. All of it travels as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class RolloutId(NamedTuple):
    """The answers of one generate call for one step."""

    step: int
    call: str

    def __str__(self) -> str:
        return f"{self.step}/{self.call}"


class ToolUse(NamedTuple):
    """An answer's use of tools so far. The fields' means over a batch are its metrics."""

    tool_tokens: int
    tool_turns: int
    tool_calls: int
    tool_errors: int
    tool_overflow_share: int
    tool_seconds: float


class Advance(NamedTuple):
    """How far some answers of a rollout have got. As JSON it is a list."""

    step: int
    call: str
    samples: list[int]
    lengths: list[int]
    # 1 after an end token or a stop string.
    ended: list[int]
    # With an environment, the prompts' lengths.
    prompts: Sequence[int] = ()
    tool_use: Sequence[ToolUse] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """The master's request to run an action, on one batch of rows."""

    action: str
    # The sample store files the batch's keys under it. For an evaluation, it is minus the number
    # of its batch: all evaluations sample with the same noise.
    step: int
    # The keys of this training step and of all before it can go.
    finished_step: int = 0
    # The training steps before this batch.
    steps_done: int = 0
    # A rank is told only of its dp replica's samples. They ascend, minibatch after minibatch.
    minibatches: list[list[int]] = field(default_factory=list)
    # The row of the data for each row of the batch that has any of those samples.
    rows: list[int] = field(default_factory=list)
    # For each model call whose keys it reads, the rank that holds each of those samples.
    holders: dict[str, list[int]] = field(default_factory=dict)
    # Those of its samples that a train call skips.
    skipped: list[int] = field(default_factory=list)
    # The algorithm's state, for a function call.
    state: dict[str, Any] = field(default_factory=dict)
    # A generate call works on several batches. Each share has that batch's `step`, `minibatches`,
    # `rows` and `holders`, and `max_tokens`, the length at which its answers pause.
    shares: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int = 0

    @property
    def evaluating(self) -> bool:
        return self.step < 0


@dataclass(kw_only=True)
class Reply:
    """One rank's result of a `Request`: metadata only, as the keys stay in its sample store."""

    # If it generated: an entry for each share.
    advances: list[Advance] = field(default_factory=list)
    # If it wrote tokens on the host: the lengths of its samples, in their order.
    lengths: list[int] = field(default_factory=list)
    # If it wrote the last key that tells it: by train call, the samples that it skips.
    skipped: dict[str, list[int]] = field(default_factory=dict)
    # If it is a filter: the batch's rows that go on, and those of their samples that do not.
    kept_rows: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    # If it adds up held-out rewards: by metric, each sample's reward and its parts.
    scores: dict[str, list[float]] = field(default_factory=dict)
    # Means as a sum and a count; totals are only added up.
    means: dict[str, tuple[float, float]] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    state: dict[str, Any] | None = None
    # Lines for samples.jsonl.
    logged_samples: list[dict[str, Any]] = field(default_factory=list)
    peak_bytes: int = 0
