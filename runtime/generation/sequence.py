"""One response, while it is generated."""

import hashlib
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """A prompt and the tokens sampled so far. Every rank of a replica has an equal copy."""

    # Its number among the step's samples.
    sample: int
    # Names its prompt, such as by step and row. Sequences of one prompt share its KV blocks.
    row: Hashable
    prompt: np.ndarray
    # Seeds its sampling noise; see `sequence_seed`.
    seed: int
    # It pauses at this many tokens, if that is before `max_new_tokens`.
    max_tokens: int = sys.maxsize
    # For benchmarks: it ends at this many tokens, as if with an end token.
    forced_length: int | None = None
    # Empty unless it is running.
    block_table: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    # Only of the tokens that were sampled.
    logprobs: list[float] = field(default_factory=list)
    # With tools: for each token up to the end of the last results, 1 if it was sampled.
    past_turns: bytes = b""
    # The fields of its `Episode`, on the rank that keeps results.
    episode: dict[str, Any] = field(default_factory=dict)
    # Seeds its environment's `reset`. It is the same for all answers to a row.
    reset_seed: int = 0
    # For routing replay, on the rank that keeps results: see `expert_recorder.py`.
    experts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))
    # It has left the engine; `ended` says that this was not at a limit.
    finished: bool = False
    ended: bool = False

    @property
    def num_prefilled(self) -> int:
        """All its tokens but the last, which is the next decode step's input."""
        return len(self.prompt) + len(self.tokens) - 1

    @property
    def remaining(self) -> int:
        return self.max_tokens - len(self.tokens)

    @property
    def sampled(self) -> np.ndarray:
        """bool [tokens]: False for a tool's."""
        return np.frombuffer(self.past_turns.ljust(len(self.tokens), b"\1"), bool)

    def add_results(self, tokens: list[int]) -> None:
        """Appends the tools' tokens to a turn, and begins the next."""
        self.past_turns = self.sampled.tobytes() + bytes(len(tokens))
        self.tokens += tokens
        self.ended = False

    def token_ids(self, start: int, stop: int) -> np.ndarray:
        """Those at these positions of the prompt and the answer together."""
        own = self.tokens[max(0, start - len(self.prompt)) : max(0, stop - len(self.prompt))]
        return np.concatenate([self.prompt[start:stop], np.array(own, np.int64)])


def sequence_seed(seed: int, step: int, call: str, sample: int) -> int:
    """An int64 that depends on nothing about the plan, so neither do the sampled tokens."""
    digest = hashlib.blake2b(f"{seed} {step} {call} {sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
