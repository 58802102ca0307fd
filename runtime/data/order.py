"""The order in which a run draws its rows. It follows from the seed and the draw's number alone."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np


class RowOrder:
    """Draws from data sets that lie end to end: by `weights`, or without them as from one set.

    Each set is shuffled anew in each of its own epochs, so it repeats no row before its end.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] = ()) -> None:
        self._sizes, self._weights = (sizes, weights) if weights else ([sum(sizes)], [1.0])
        # A cache for each set. A batch may reach over the end of an epoch.
        self._shuffled = [
            lru_cache(maxsize=2)(partial(_permutation, size, (entry,) if weights else ()))
            for entry, size in enumerate(self._sizes)
        ]

    @property
    def rows_per_pass(self) -> int:
        """The rows of all sets that are drawn from."""
        return sum(size for size, weight in zip(self._sizes, self._weights, strict=True) if weight)

    def for_step(self, batch_size: int, seed: int, step: int, shuffle: bool) -> list[int]:
        """A step's rows; steps count from 1. A batch runs on into the next epoch, dropping none."""
        return [*map(int, self.rows((step - 1) * batch_size, step * batch_size, seed, shuffle))]

    def rows(self, start: int, stop: int, seed: int, shuffle: bool) -> np.ndarray:
        """The row of each draw from `start` up to `stop`. Draws count from 0."""
        rows = np.empty(stop - start, np.int64)
        for entry, slots, draws in _interleave(self._weights, start, stop):
            epochs, places = np.divmod(draws, self._sizes[entry])
            if shuffle:
                firsts = np.flatnonzero(np.diff(epochs, prepend=-1))
                for first, last in zip(firsts, [*firsts[1:], len(draws)], strict=True):
                    order = self._shuffled[entry](seed, int(epochs[first]))
                    places[first:last] = order[places[first:last]]
            rows[slots] = sum(self._sizes[:entry]) + places
        return rows


def _interleave(
    weights: Sequence[float], start: int, stop: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each set with draws in the range: its index, their slots, and its own count at each.

    As in Bresenham's line algorithm, a set has had its share of any n first draws, rounded. The
    heaviest set goes first, and the others divide the rest in the same way.
    """
    draws, slots = np.arange(start, stop), np.arange(stop - start)
    entries = sorted((n for n, weight in enumerate(weights) if weight), key=lambda n: -weights[n])
    for rank, entry in enumerate(entries):
        share = 1 / sum(weights[each] / weights[entry] for each in entries[rank:])
        before, after = ((n * share + 0.5).astype(np.int64) for n in (draws, draws + 1))
        if (own := after > before).any():
            yield entry, slots[own], before[own]
        draws, slots = (draws - before)[~own], slots[~own]


def _permutation(count: int, entry: tuple[int, ...], seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, so a run resumes across upgrades.
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch, *entry]).permutation(count)
