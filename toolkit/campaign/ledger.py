"""A campaign's folder, and the ledger in it that the command and the jobs both keep."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from conf.errors import InputError
from conf.files import read_as, write_atomically, write_document
from toolkit.campaign.ranking import Ranking, group_columns, rankings
from toolkit.campaign.table import Row, as_csv
from toolkit.run_folder.locks import holding
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.run import Run

# A lock outlives a node that died. Going on without it risks only a row that is read again later.
_LOCK_SECONDS = 300


@dataclass(kw_only=True)
class Ledger:
    """The content of campaign.json: a row for each run, by its folder's name."""

    rows: dict[str, Row]
    # Runs that the grid no longer has. They count towards the budget, and may come back.
    former: dict[str, Row]
    max_gpu_hours: float | None
    # The grid's axes that set nothing but the seed.
    seed_axes: list[str] = field(default_factory=lambda: ["seed"])

    @property
    def known(self) -> dict[str, Row]:
        return self.former | self.rows

    @property
    def gpu_hours(self) -> float:
        return sum(row.gpu_hours for row in self.known.values())

    @property
    def states(self) -> Counter[str]:
        return Counter(row.state for row in self.rows.values())

    @property
    def under_way(self) -> bool:
        return any(row.under_way for row in self.rows.values())

    @property
    def exit_status(self) -> int:
        return int(any(row.failed for row in self.rows.values()) and not self.under_way)

    def rankings(self) -> list[Ranking]:
        return rankings(self.rows, self.seed_axes)

    def by_cell(self) -> list[list[Row]]:
        """Each cell's repeats."""
        cells = grouped(self.rows.values(), lambda row: row.cell)
        return [cells[number] for number in sorted(cells)]

    def by_reason(self) -> dict[tuple[str, str], list[str]]:
        """The names of the rows that give a reason, by their state and that reason."""
        names = (name for name, row in self.rows.items() if row.reason)
        return grouped(names, lambda name: (self.rows[name].state, self.rows[name].reason))

    def change(self, name: str, **changes: Any) -> None:
        rows = self.rows if name in self.rows else self.former
        rows[name] = replace(rows[name], **changes)

    def adopt(self, rows: dict[str, Row], max_gpu_hours: float | None) -> None:
        gone = {n: r for n, r in self.known.items() if n not in rows and (r.gpu_hours or r.job)}
        self.rows, self.former, self.max_gpu_hours = rows, gone, max_gpu_hours

    def admit(self, names: Collection[str], beside: Collection[str]) -> None:
        """Takes these runs in order, and sets aside those that do not fit in the budget.

        What was spent counts, and what the other runs in the states `beside` are yet to spend.
        """
        if (budget := self.max_gpu_hours) is None:
            return
        others = (self.rows[name] for name in self.rows.keys() - set(names))
        committed = self.gpu_hours + sum(r.gpu_hours_to_come for r in others if r.state in beside)
        for name in names:
            needed = self.rows[name].gpu_hours_needed
            if committed + needed <= budget:
                committed += needed
            else:
                reason = f"It would take the campaign over max_gpu_hours={budget:g}."
                self.change(name, state="over_budget", reason=reason)


class Campaign:
    """A campaign's folder."""

    # Where its runs are, and what one is called.
    parent, unit = "cells/", "cell"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.results = self.path / "results.csv"
        self.logs = self.path / "logs"
        self.stop_request = self.logs / "stop-request"
        self.command_lock = self.logs / "command.lock"
        self.search = Run(self.logs / "search")
        self._ledger = self.path / "campaign.json"

    def run(self, name: str) -> Run:
        return Run(self.path / self.parent / name)

    def is_written(self) -> bool:
        return os.path.exists(self._ledger)

    def check_is_ours(self) -> None:
        if Run(self.path).is_written():
            raise InputError(f"run_dir={self.path} is a run's folder. Choose another.")
        if not self.is_written():
            Run(self.path).check_is_ours()
            if self.results.exists():
                raise InputError(
                    f"run_dir={self.path} is not a campaign's folder, and holds results.csv, which "
                    "a campaign would overwrite. Choose a new or empty folder."
                )

    def load(self) -> Ledger:
        if not self.is_written():
            return Ledger(rows={}, former={}, max_gpu_hours=None)
        return read_as(self._ledger, Ledger)

    @contextmanager
    def editing(self) -> Iterator[Ledger]:
        """Yields the ledger under its lock, and saves what has changed, also if the block fails."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with holding(self.logs / "ledger.lock", lambda: time.monotonic() > deadline):
            ledger = self.load()
            before = replace(ledger, rows=dict(ledger.rows), former=dict(ledger.former))
            try:
                yield ledger
            finally:
                if ledger.rows and (ledger != before or not self.results.exists()):
                    write_document(self._ledger, msgspec.to_builtins(ledger))
                    write_atomically(
                        self.results, as_csv(ledger.rows, group_columns(ledger.rankings()))
                    )
