"""A campaign's table: a row for each cell and repeat, and its form in results.csv."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from toolkit.terminal.text import spell_value

SET_ASIDE = ("invalid", "no_fit", "over_budget")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One run's state and figures: a line of results.csv."""

    cell: int
    repeat: int
    # By the grid's axes.
    values: dict[str, Any]
    # `planned`, one of SET_ASIDE, or a run's state.
    state: str = "planned"
    reason: str = ""
    step_seconds: float | None = None
    predicted_step_seconds: float | None = None
    tokens_per_second: float | None = None
    peak_memory_gb: float | None = None
    predicted_peak_memory_gb: float | None = None
    steps_done: int = 0
    device_count: int | None = None
    # The time that its devices were held, over all tries; the prediction is of the steps alone.
    gpu_hours: float = 0.0
    predicted_gpu_hours: float | None = None
    # Of the steps after its checkpoint, when it was last prepared.
    predicted_gpu_hours_left: float | None = None
    plan_source: str = ""
    profile_source: str = ""
    device_name: str = ""
    versions: str = ""
    job: str | None = None
    # A `Score`'s name. It is empty where the run has none, and None until the run has been read.
    score_metric: str | None = None
    # Only a finished run has a final score; any has its best so far.
    final_score: float | None = None
    best_score: float | None = None
    best_step: int | None = None

    @property
    def under_way(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def unfinished(self) -> bool:
        """Whether the run may yet get a result with no change to it."""
        return self.under_way or self.state in ("planned", "stopped")

    @property
    def failed(self) -> bool:
        return self.state in ("failed", "cancelled")

    @property
    def gpu_hours_needed(self) -> float:
        """What it costs to start the run, or to go on with it."""
        left = self.predicted_gpu_hours_left
        return (self.predicted_gpu_hours or 0) if left is None else left

    @property
    def gpu_hours_to_come(self) -> float:
        return max(0, (self.predicted_gpu_hours or 0) - self.gpu_hours)

    @property
    def label(self) -> str:
        return label_of(self.values)

    def unmeasured(self) -> "Row":
        """The row of a run that is yet to be done. Its predictions and spent hours stay."""
        return replace(
            self,
            state="planned",
            reason="",
            step_seconds=None,
            tokens_per_second=None,
            peak_memory_gb=None,
            steps_done=0,
            job=None,
            score_metric=None,
            final_score=None,
            best_score=None,
            best_step=None,
        )


_SCORES = ("score_metric", "final_score", "best_score", "best_step")
GROUP_COLUMNS = (
    *("group_rank", "group_runs", "group_final_mean", "group_final_std"),
    *("group_best_mean", "group_best_std"),
)
# By run, its group's figures under these names.
GroupFigures = Mapping[str, Mapping[str, Any]]
_NO_FIGURES = ("values", "reason", "predicted_gpu_hours_left", *_SCORES)
_FIGURES = [item.name for item in fields(Row) if item.name not in _NO_FIGURES]
OWN_COLUMNS = (*_FIGURES, "folder", "reason", *_SCORES, *GROUP_COLUMNS)
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def in_order(rows: Mapping[str, Row]) -> dict[str, Row]:
    return dict(sorted(rows.items(), key=lambda pair: (pair[1].cell, pair[1].repeat)))


def label_of(values: Mapping[str, Any]) -> str:
    return " ".join(f"{axis}={spell_value(value)}" for axis, value in values.items())


def records(
    rows: Mapping[str, Row], groups: GroupFigures | None = None, parent: str = "cells/"
) -> list[dict[str, Any]]:
    """The lines of results.csv, from rows by the names of their folders in `parent`."""
    return [
        {
            "cell": row.cell,
            "repeat": row.repeat,
            **row.values,
            **{name: getattr(row, name) for name in _FIGURES},
            "folder": parent + name,
            "reason": " ".join(row.reason.split()),
            **{name: getattr(row, name) for name in _SCORES},
            **dict.fromkeys(GROUP_COLUMNS),
            **(groups or {}).get(name, {}),
        }
        for name, row in in_order(rows).items()
    ]


def as_csv(
    rows: Mapping[str, Row], groups: GroupFigures | None = None, parent: str = "cells/"
) -> str:
    table, text = records(rows, groups, parent), io.StringIO()
    lines = [list(table[0]), *(record.values() for record in table)]
    csv.writer(text).writerows([_inert(value) for value in line] for line in lines)
    return text.getvalue().encode(errors="replace").decode()


def may_write(results: Path) -> bool:
    """Whether the file is absent or an earlier table, and not another program's."""
    return not results.exists() or results.read_bytes().startswith(b"cell,repeat,")


def _inert(value: Any) -> str:
    """A value as CSV text. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = "" if value is None else spell_value(value)
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky and not _NUMBER.fullmatch(text) else text
