"""Held-out rows in the batches of an evaluation, and in the groups that are scored apart."""

from bisect import bisect_right
from collections import defaultdict
from functools import cached_property

import numpy as np

from runtime.data.columns import plain_name
from runtime.data.rows import Rows
from search.plan.held_out import HeldOutBatching


def groups_of(rows: Rows) -> list[tuple[str, ...]]:
    """By row: its set, if there are several, and its `data_source` within that set."""
    has_sources, groups = "data_source" in map(plain_name, rows.summary.columns), []
    for row in range(len(rows)):
        source = rows.record(row).data_source if has_sources else None
        names = list(filter(None, (rows.part_name(row), source)))
        groups.append(tuple("/".join(names[: n + 1]) for n in range(len(names))))
    return groups


class HeldOut:
    def __init__(self, rows: Rows, batching: HeldOutBatching, *, mixes_groups: bool) -> None:
        """Rewards come by sample, so a batch may mix groups. A loss is one mean over its batch,
        so to report it by group, each batch must hold only one."""
        self._rows, self._batching, self.mixes_groups = rows, batching, mixes_groups

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        return groups_of(self._rows)

    @cached_property
    def batches(self) -> list[list[int]]:
        """Each batch's rows."""
        return [(each // self._batching.repeats).tolist() for each in self.listings]

    @cached_property
    def listings(self) -> list[np.ndarray]:
        """Each batch's listings. Repeat n of a row is the listing `row * repeats + n`."""
        members: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in range(len(self._rows)):
            members[() if self.mixes_groups else self.groups[row]].append(row)
        size, numbers = self._batching.rows, np.arange(self.count).reshape(len(self._rows), -1)
        listed = (numbers[rows].ravel() for rows in members.values())
        return [each[at : at + size] for each in listed for at in range(0, len(each), size)]

    @property
    def count(self) -> int:
        """Of all listings."""
        return len(self._rows) * self._batching.repeats

    def noise(self, step: int, sample: int, per_row: int, *, batch_size: int) -> tuple[int, int]:
        """The step and the sample whose noise an answer gets: its own, if its set were evaluated
        alone in batches of `batch_size` whole rows. So other sets and the batching change none."""
        repeats, starts = self._batching.repeats, self._rows.part_starts
        row, repeat = divmod(int(self.listings[-step - 1][sample // per_row]), repeats)
        batch, place = divmod(row - starts[bisect_right(starts, row) - 1], batch_size)
        return -batch - 1, (place * repeats + repeat) * per_row + sample % per_row
