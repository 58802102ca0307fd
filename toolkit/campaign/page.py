"""Gathers what the page of a campaign or a sweep shows."""

from pathlib import Path
from statistics import geometric_mean, median

from toolkit.campaign import charts, comparison
from toolkit.campaign.folders import ManyRuns, current_ledger
from toolkit.campaign.learning_page import learning
from toolkit.campaign.table import Row, in_order
from toolkit.report.page import write_page
from toolkit.report.run_page import relative_error
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.multirun import Multirun


def write_campaign_report(folder: ManyRuns, output: Path | None = None) -> Path:
    ledger, _ = current_ledger(folder)
    runs = in_order(ledger.rows)
    rows = list(runs.values())
    cells = comparison.timed_cells(rows)
    speedups, lines = comparison.speedups(cells), comparison.scaling(cells)
    pairs = [(seconds, c.seconds) for c in cells if (seconds := c.first.predicted_step_seconds)]
    errors = [abs(relative_error(*pair) or 0) for pair in pairs]
    repeated = [cell for cell in cells if cell.spread is not None]
    reasons = [(why, names) for why, names in ledger.by_reason().items() if why[0] != "stopped"]
    page = {
        "ledger": ledger,
        "runs": runs,
        "is_sweep": isinstance(folder, Multirun),
        "unit": folder.unit,
        **learning(ledger.rankings(), folder.run),
        "axes": list(rows[0].values),
        "cells": grouped(runs.items(), lambda pair: pair[1].cell).values(),
        "timed": {cell.first.cell: cell for cell in cells},
        "gains": {each.cell.first.cell: each.measured for each in speedups},
        "reports": {
            n: f"{folder.parent}{n}/report.html"
            for n in ledger.rows
            if folder.run(n).report.exists()
        },
        "mean_speedup": geometric_mean(each.measured for each in speedups) if speedups else None,
        "speedups": speedups and charts.speedups(speedups),
        "scaling": lines and charts.scaling(lines),
        "median_error": median(errors) if errors else None,
        "worst_error": max(errors, default=None),
        "accuracy": pairs and charts.accuracy(pairs),
        "median_spread": median(cell.spread or 0 for cell in repeated) if repeated else None,
        "spread": repeated and charts.spread(repeated),
        "failures": {
            why: [_place(folder, n, ledger.rows[n]) for n in names] for why, names in reasons
        },
        **{
            name: sorted({getattr(row, name) for row in rows} - {""})
            for name in ("profile_source", "device_name", "versions")
        },
    }
    return write_page("campaign.html", page, folder.path, output)


def _place(folder: ManyRuns, name: str, row: Row) -> str:
    if isinstance(folder, Multirun):
        return f"Run {name}: {row.label}"
    where = f", in {folder.parent}{name}" if row.failed else ""
    return f"Cell {row.cell}, repeat {row.repeat}: {row.label}{where}"
