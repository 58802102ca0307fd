"""A run's metrics as W&B's history: one row for each step, with its held-out metrics."""

from pathlib import Path

from conf.schema import Config
from toolkit.run_folder.metrics import Line, read_journal
from toolkit.run_folder.run import Run

Row = dict[str, float]


def complete_rows(run: Run, config: Config) -> dict[int, Row]:
    """The rows by step, in order. W&B cannot add to a row, so the last waits for its evaluation."""
    before, evaluations = None, _by_step(run.evaluations, "eval/")
    while evaluations != before:  # The two files must be seen as of one moment.
        trained = _by_step(run.metrics)
        before, evaluations = evaluations, _by_step(run.evaluations, "eval/")
    if trained and (last := max(trained)) not in evaluations and config.evaluates_after(last):
        del trained[last]
    steps = sorted(trained.keys() | evaluations.keys())
    return {step: trained.get(step, {}) | evaluations.get(step, {}) for step in steps}


def retrained_steps(run: Run) -> list[int]:
    """The steps that a rollback or a new start has trained or evaluated again."""
    journals = (run.superseded / path.name for path in (run.metrics, run.evaluations))
    return sorted({step for journal in journals for step in _by_step(journal)})


def _by_step(journal: Path, prefix: str = "") -> dict[int, Row]:
    return {line["step"]: _numbers(line, prefix) for line in read_journal(journal)}


def _numbers(line: Line, prefix: str) -> Row:
    return {
        prefix + name: value
        for name, value in line.items()
        if isinstance(value, int | float) and name not in ("step", "format")
    }
