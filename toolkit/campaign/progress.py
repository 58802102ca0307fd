"""Brings rows up to date from their run folders, with one question to Slurm for all of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from conf.errors import InputError
from slurm.commands import SlurmError
from slurm.queue import Snapshot
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.table import Row
from toolkit.run_folder.metrics import Line, highest, series, typical
from toolkit.run_folder.run import Run
from toolkit.run_folder.scores import scores_of
from toolkit.run_folder.state import RunState
from toolkit.run_folder.status import status_of


def refresh(campaign: Campaign, ledger: Ledger) -> SlurmError | None:
    """Look at the runs under way. Those that only Slurm could tell of stay, if it is silent."""
    snapshot, silence = Snapshot(), None
    for name, row in ledger.rows.items():
        if row.state == "finished":
            ledger.rows[name] = _scored(campaign.run(name), row)
        elif row.under_way:
            try:
                ledger.rows[name] = look_at(campaign.run(name), row, snapshot)
            except SlurmError as error:
                silence = error
    return silence


def find_resumed(campaign: Campaign, ledger: Ledger) -> None:
    """Enters the runs that had ended early, and that `launch --resume` has gone on with."""
    snapshot = Snapshot()
    for name, row in ledger.rows.items():
        if row.failed or row.state == "stopped":
            with suppress(SlurmError):
                now = look_at(campaign.run(name), row, snapshot)
                if now.under_way or now.state == "finished":
                    ledger.rows[name] = now


def look_at(run: Run, row: Row, snapshot: Snapshot) -> Row:
    if _is_pending(row, snapshot):
        return row
    try:
        state = RunState(run)
        # People delete a finished cell's weights to free space, and its figures stay.
        done = state.finished or state.lost
        if done and row.state == "finished":
            return _scored(run, row)
        if not (done or run.submission() or run.outcome()):
            return row.unmeasured()
        status = status_of(run, snapshot)
    except InputError as error:
        return replace(row.unmeasured(), state="failed", reason=str(error))
    lines = run.read_metrics()
    # A job that was killed outright has not recorded its time.
    stepping = sum(series(lines, "step_seconds").values()) * (row.device_count or 0) / 3600
    row = replace(
        row.unmeasured(),
        state=status.state if status.ended or status.state == "queued" else "running",
        reason=status.message if status.ended else "",
        steps_done=lines[-1]["step"] if lines else status.step,
        gpu_hours=max(row.gpu_hours, stepping),
        job=status.job,
    )
    row = _with_scores(state, row, lines)
    if row.state != "finished":
        return row
    return replace(
        row,
        step_seconds=typical(lines, "step_seconds"),
        predicted_step_seconds=typical(lines, "predicted_step_seconds")
        or row.predicted_step_seconds,
        tokens_per_second=typical(lines, "tokens_per_second"),
        peak_memory_gb=highest(lines, "peak_memory_gb"),
    )


def _scored(run: Run, row: Row) -> Row:
    """A finished run's row, with the scores that an earlier release did not record."""
    if row.score_metric is not None:
        return row
    return _with_scores(RunState(run), row, run.read_metrics())


def _with_scores(state: RunState, row: Row, metrics: Sequence[Line]) -> Row:
    scores = scores_of(state.config, metrics, state.run.comparable_evaluations())
    if not scores:
        return replace(row, score_metric="")
    # A journal may have lost its last lines.
    is_final = row.state == "finished" and scores.last_step >= state.step
    return replace(
        row,
        score_metric=scores.score.name,
        final_score=scores.last if is_final else None,
        best_score=scores.best,
        best_step=scores.best_step,
    )


def _is_pending(row: Row, snapshot: Snapshot) -> bool:
    """Whether the run is known to wait in the queue, which spares reading its folder."""
    found = (jobs[row.job] for jobs in snapshot.answers.values() if row.job and row.job in jobs)
    return row.state == "queued" and {job.state for job in found} == {"PENDING"}
