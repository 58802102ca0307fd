"""The ways to run one call in one layout, each with its time and its working memory."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import inf
from typing import Any

import numpy as np

# Settings that a plan file fixes, by their names in a `Placement`.
Pinned = dict[str, Any]
# No memory is spent on a gain in time below this share.
_A_TIE = 0.003


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Arrays with one entry for each option."""

    micro_batch_tokens: np.ndarray
    recompute: np.ndarray
    # 0 stands for a cache that takes all sequences at once.
    cache_tokens: np.ndarray
    seconds: np.ndarray
    # The share of that time in which an average device computes.
    busy: np.ndarray
    # Bytes on each stage's devices, beside weights and optimizer state.
    work: np.ndarray
    # The part of it that decode graphs keep after the call.
    pool: np.ndarray | None = None
    # In training. 0 stands for none.
    recompute_above: np.ndarray | None = None
    sequence_parallel: np.ndarray | None = None

    @staticmethod
    def joined(parts: Sequence["Options"]) -> "Options":
        names = (name for name in _FIELDS if getattr(parts[0], name) is not None)
        return Options(**{n: np.concatenate([getattr(each, n) for each in parts]) for n in names})

    def worthwhile(self) -> "Options":
        """The fastest first, and then each that needs less memory than all before it."""
        peak = self.work.max(axis=1)
        ties = np.floor(np.log(self.seconds / self.seconds.min()) / _A_TIE)
        # Of the fastest, the largest KV cache comes first: answers may be longer than expected.
        cache = np.where(ties, 0, np.where(self.cache_tokens, self.cache_tokens, inf))
        order = np.lexsort((peak, -cache, ties))
        least = np.minimum.accumulate(peak[order])
        kept = order[np.concatenate([[True], least[1:] < least[:-1]])]
        arrays = {name: getattr(self, name) for name in _FIELDS}
        return Options(**{name: each[kept] for name, each in arrays.items() if each is not None})

    def pick(self, room: np.ndarray, byte_seconds: float) -> int:
        """Of worthwhile options: the first that fits each stage's room, or else the smallest.

        An earlier one wins if it is faster even at `byte_seconds` for each byte over the room.
        """
        over = (self.work - room).max(axis=1).tolist()
        first = next((n for n, size in enumerate(over) if size <= 0), len(over) - 1)
        if first == 0 or byte_seconds == inf:
            return first
        return min(range(first + 1), key=lambda n: self.seconds[n] + byte_seconds * max(0, over[n]))

    def settings(self, index: int) -> Pinned:
        above = 0 if self.recompute_above is None else int(self.recompute_above[index])
        return {
            "micro_batch_tokens": int(self.micro_batch_tokens[index]),
            "recompute": bool(self.recompute[index]),
            "recompute_above": above or None,
            "cache_tokens": int(self.cache_tokens[index]) or None,
            "sequence_parallel": self.sequence_parallel is not None
            and bool(self.sequence_parallel[index]),
        }


_FIELDS = tuple(item.name for item in fields(Options))


def choices(pinned: Pinned, name: str, otherwise: np.ndarray) -> np.ndarray:
    return np.array([pinned[name] or 0]) if name in pinned else otherwise
