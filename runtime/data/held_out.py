"""Held-out rows in the batches of an evaluation, and in the groups that are scored apart."""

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
        """Each batch's rows. A row's repeats are neighbours, also across two batches."""
        members: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in range(len(self._rows)):
            members[() if self.mixes_groups else self.groups[row]].append(row)
        size = self._batching.rows
        listed = (np.repeat(rows, self._batching.repeats).tolist() for rows in members.values())
        return [rows[at : at + size] for rows in listed for at in range(0, len(rows), size)]
