"""A call's samples divided over its dp replicas, so that each is told only of its own."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np


class DpSplit:
    """The split. `samples` lists them replica by replica, and `replicas` has their dp_ranks."""

    def __init__(
        self, places: np.ndarray, rows: np.ndarray, *, dp: int, minibatch_count: int
    ) -> None:
        """`places` is [samples] of dp_rank * minibatch_count + minibatch, or -1 for a sample that
        the call does not get. `rows` index the data."""
        self.replicas, given = places // minibatch_count, places >= 0
        self.samples = np.argsort(places, kind="stable")[len(places) - given.sum() :]
        bounds = np.append(0, np.bincount(places[given], minlength=dp * minibatch_count).cumsum())
        self._bounds = bounds[::minibatch_count]
        parts = _cut(self.samples, bounds)
        self._minibatches = [
            parts[start : start + minibatch_count]
            for start in range(0, len(parts), minibatch_count)
        ]
        batch_rows = self.samples // (len(places) // len(rows))
        distinct = np.diff(self.replicas[self.samples] * len(rows) + batch_rows, prepend=-1) != 0
        self._rows = _cut(rows[batch_rows[distinct]], np.append(0, distinct.cumsum())[self._bounds])

    def fields(
        self, holders: Mapping[str, np.ndarray], skipped: np.ndarray | None = None
    ) -> Iterator[dict[str, Any]]:
        """Each replica's fields of a `Request`. `holders` has a rank by sample, or by row."""
        held = {
            writer: _cut(ranks[self.samples // (len(self.replicas) // len(ranks))], self._bounds)
            for writer, ranks in holders.items()
        }
        own: dict[str, list[Any]] = {"minibatches": self._minibatches, "rows": self._rows}
        if skipped is not None:
            chosen = skipped[self.samples]
            own["skipped"] = _cut(self.samples[chosen], np.append(0, chosen.cumsum())[self._bounds])
        for replica in range(len(self._rows)):
            yield {
                **{name: values[replica] for name, values in own.items()},
                "holders": {writer: ranks[replica] for writer, ranks in held.items()},
            }


def _cut(values: np.ndarray, bounds: np.ndarray) -> list[list[int]]:
    listed = values.tolist()
    return [listed[start:stop] for start, stop in pairwise(bounds.tolist())]
