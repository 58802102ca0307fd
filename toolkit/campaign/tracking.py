"""Brings rows up to date from their run folders, with one question to Slurm for all of them."""

from dataclasses import replace
from functools import cached_property

from conf.errors import InputError
from slurm import queue
from slurm.commands import SlurmError
from slurm.queue import JobState
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.row import Row
from toolkit.lifecycle.run import Run
from toolkit.lifecycle.standing import Standing, standing_of
from toolkit.measures import highest, read_journal, series, typical


class Poll:
    """The queue at one moment. Slurm is asked only if some run has had a job."""

    @cached_property
    def _answer(self) -> dict[str, JobState] | SlurmError:
        try:
            return queue.my_jobs()
        except SlurmError as error:
            return error

    @property
    def jobs(self) -> dict[str, JobState]:
        if isinstance(self._answer, SlurmError):
            raise SlurmError(str(self._answer))
        return self._answer

    def standing(self, run: Run) -> Standing:
        submission, outcome = run.submission(), run.outcome()
        try:
            return standing_of(run, self.jobs if submission and submission.name else {})
        except SlurmError:
            if outcome and outcome.final:
                return standing_of(run, {})
            raise

    def is_pending(self, row: Row) -> bool:
        """This spares reading the folders of a thousand waiting runs."""
        if row.state != "queued" or isinstance(self._answer, SlurmError):
            return False
        return (job := self._answer.get(row.job or "")) is not None and job.state == "PENDING"


def refresh(campaign: Campaign, ledger: Ledger) -> SlurmError | None:
    """Look at the runs under way. Those that only Slurm could tell of stay, if it is silent."""
    poll, silence = Poll(), None
    for name, row in ledger.rows.items():
        if row.under_way:
            try:
                ledger.rows[name] = look_at(campaign.run(name), row, poll)
            except SlurmError as error:
                silence = error
    return silence


def look_at(run: Run, row: Row, poll: Poll) -> Row:
    if (row.state == "finished" and run.progress.exists()) or poll.is_pending(row):
        return row
    try:
        if not (run.submission() or run.outcome()):
            return unmeasured(row)
        standing = poll.standing(run)
    except InputError as error:
        return replace(unmeasured(row), state="failed", reason=str(error))
    lines = list(read_journal(run.metrics))
    # A job that was killed outright has not recorded its time.
    stepping = sum(series(lines, "step_seconds").values()) * (row.device_count or 0) / 3600
    row = replace(
        unmeasured(row),
        state=standing.state if standing.ended or standing.state == "queued" else "running",
        reason=standing.message if standing.ended else "",
        steps_done=lines[-1]["step"] if lines else standing.step,
        gpu_hours=max(row.gpu_hours, stepping),
        job=standing.job,
    )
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


def unmeasured(row: Row) -> Row:
    return replace(
        row,
        state="planned",
        reason="",
        step_seconds=None,
        tokens_per_second=None,
        peak_memory_gb=None,
        steps_done=0,
        job=None,
    )
