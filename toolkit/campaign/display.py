"""What the commands print about a campaign or a sweep."""

import shlex
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

from search.advice import gigabytes
from toolkit.campaign.folders import ManyRuns
from toolkit.campaign.ledger import Ledger
from toolkit.campaign.ranking import Ranking, as_records, group_columns
from toolkit.campaign.table import SET_ASIDE, Row, in_order, may_write, records
from toolkit.run_folder.scores import Score
from toolkit.terminal.output import say
from toolkit.terminal.text import amount, duration, listed, spell_value

_CELLS_NAMED = 12


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.state for row in rows)
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def show_forecast(ledger: Ledger, notes: Iterable[str], disk_bytes: int) -> None:
    cells = ledger.by_cell()
    head = ["cell", *cells[0][0].values, "devices", "step", "run", "GPU-hours", "state"]
    _print_table([head, *map(_forecast, cells)])
    planned = [row for row in ledger.rows.values() if row.state == "planned"]
    hours = sum(row.gpu_hours_needed for row in planned)
    sources = " and ".join(sorted({row.profile_source for row in planned}))
    if planned:
        say(
            f"\n{len(planned):,} runs to do: {hours:,.3g} GPU-hours without start-up, "
            f"predicted from a {sources} profile."
        )
    if disk_bytes:
        say(f"Their checkpoints and exports take at most {gigabytes(disk_bytes / 1e9)} of disk.")
    if ledger.max_gpu_hours is not None:
        say(f"{ledger.gpu_hours:,.3g} of {ledger.max_gpu_hours:g} GPU-hours are spent.")
    for note in notes:
        say(f"Note: {note}")
    show_reasons(ledger)


def show_reasons(ledger: Ledger, unit: str = "cell", states: Container[str] | None = None) -> None:
    for (state, reason), names in ledger.by_reason().items():
        if states is None or state in states:
            numbers = list(dict.fromkeys(ledger.rows[name].cell for name in names))
            say(f"{state}, {unit} {listed(numbers, _CELLS_NAMED)}: {reason}")


def show_news(row: Row) -> None:
    step = f", {duration(row.step_seconds)} a step" if row.step_seconds else ""
    if row.score_metric and row.final_score is not None:
        step += f", {Score.named(row.score_metric).title} {amount(row.final_score)}"
    say(f"cell {row.cell}, repeat {row.repeat} ({row.label}): {row.state}{step}")


def show_status(folder: ManyRuns, ledger: Ledger) -> None:
    """A line for each run, and then the ending."""
    rows, scored = list(in_order(ledger.rows).values()), bool(ledger.rankings())
    repeated = any(row.repeat > 1 for row in rows)
    head = [folder.unit, *["repeat"] * repeated, *rows[0].values, "state", "steps", "step time"]
    lines = [[*head, *["final", "best"] * scored, "job"]]
    for row in rows:
        names = [row.cell, *[row.repeat] * repeated, *row.values.values()]
        pace = duration(row.step_seconds) if row.step_seconds else ""
        scores = ["" if s is None else amount(s) for s in (row.final_score, row.best_score)]
        progress = [row.state, f"{row.steps_done:,}", pace, *scores * scored, row.job or ""]
        lines.append([*map(spell_value, names), *progress])
    _print_table(lines)
    show_reasons(ledger, folder.unit, ("failed", "cancelled", *SET_ASIDE))
    show_ending(folder, ledger)


def show_ending(folder: ManyRuns, ledger: Ledger) -> None:
    for ranking in ledger.rankings():
        _show_ranking(ranking)
    path, results = shlex.quote(str(folder.path)), folder.results
    where = f" The results are in {results}." if results.exists() and may_write(results) else ""
    say(f"\n{tally(ledger.rows.values())}.{where}")
    if ledger.under_way:
        say(f"Follow it with: python -m toolkit.status {path}")
    elif ledger.states["stopped"] or (folder.stop_request.exists() and ledger.states["planned"]):
        say("The same command, with this run_dir, goes on from here.")
    say(f"For a report: python -m toolkit.report {path}")


def summary(folder: ManyRuns, ledger: Ledger) -> dict[str, Any]:
    """What `json=true` prints."""
    rankings = ledger.rankings()
    return {
        "run_dir": str(folder.path),
        "results": str(folder.results),
        "states": ledger.states,
        "gpu_hours": ledger.gpu_hours,
        "predicted_gpu_hours": sum(row.predicted_gpu_hours or 0 for row in ledger.rows.values()),
        "cells": records(ledger.rows, group_columns(rankings), folder.parent),
        "groups": as_records(rankings),
    }


def _show_ranking(ranking: Ranking) -> None:
    if not ranking.ranked:
        return
    axes, final = ranking.groups[0].values, f"final {ranking.score.title}"
    lines = [["rank", *axes, final, "best", "runs", "left out"]]
    for group in ranking.groups:
        figures = [str(group.final or ""), str(group.best or ""), str(len(group.counted))]
        values = map(spell_value, group.values.values())
        lines.append([str(ranking.rank(group) or ""), *values, *figures, group.left_out])
    say("")
    _print_table(lines)
    say(". ".join(ranking.verdict()))
    for caveat in ranking.caveats():
        say(f"Note: {caveat}")


def _forecast(repeats: Sequence[Row]) -> list[str]:
    row, figures = repeats[0], ["", "", ""]
    if row.predicted_step_seconds and row.predicted_gpu_hours and row.device_count:
        hours = row.predicted_gpu_hours if row.state == "finished" else row.gpu_hours_needed
        seconds = hours * 3600 / row.device_count
        figures = [duration(row.predicted_step_seconds), duration(seconds), f"{hours:,.3g}"]
    state = tally(repeats) if len(repeats) > 1 else row.state
    values = map(spell_value, row.values.values())
    return [str(row.cell), *values, str(row.device_count or ""), *figures, state]


def _print_table(lines: list[list[str]]) -> None:
    """Prints columns, never wrapped, so that a line is a cell also in a log. No empty ones."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    lines = [list(line) for line in zip(*columns, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
