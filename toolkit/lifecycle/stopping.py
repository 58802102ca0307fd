"""Stops runs so that they lose nothing: those that train save first."""

import time
from collections.abc import Sequence

from slurm import queue
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.run import Outcome, Run
from toolkit.run_folder.status import RunStatus, status_of
from toolkit.terminal.output import say

_LONGEST_PAUSE_SECONDS = 30
_JOBS_IN_A_CALL = 1000
_BEFORE_TRAINING = ("profiling", "searching", "queued")


def stop_runs(runs: Sequence[Run], *, wait: bool) -> int:
    """Running runs save and stop, and queued jobs are cancelled. Returns how many were either.

    A job may go back to the queue, or a search job submit its successor, in the meantime.
    """
    for run in runs:  # Before the look at the queue: a job that starts in between trains nothing.
        run.request_stop()
    live = _live(runs)
    if running := sum(status.state == "running" for status in live.values()):
        subject = "The run" if running == 1 else f"Each of {running:,} runs"
        say(f"{subject} saves at its next step, then stops.")
    count = len(live)
    for pause in queue.pauses(_LONGEST_PAUSE_SECONDS):
        if waiting := {run: s for run, s in live.items() if s.state in _BEFORE_TRAINING}:
            _cancel(waiting)
        elif not (live and wait):
            break
        else:
            time.sleep(pause)
        for run in (live := _live(list(live))):
            if not run.user_wants_stop():  # A launch that was preparing it has cleared that.
                run.request_stop()
    return count


def _live(runs: Sequence[Run]) -> dict[Run, RunStatus]:
    snapshot = queue.Snapshot() if len(runs) > 1 else None  # One question to Slurm for all.
    statuses = {run: status_of(run, snapshot) for run in runs}
    return {run: status for run, status in statuses.items() if not status.ended}


def _cancel(waiting: dict[Run, RunStatus]) -> None:
    """Cancels the newest jobs first: the end of an earlier array would let them start."""
    jobs: list[tuple[str | None, str]] = []
    for run, status in waiting.items():
        submission = run.submission()
        on, after = (submission.cluster, submission.after) if submission else (None, None)
        if after and (profiling := queue.job_state(after, on)) and not profiling.ended:
            jobs.append((on, after))
        if status.job:
            jobs.append((on, status.job))
    for on, own in grouped(jobs, lambda job: job[0]).items():
        ids = sorted((job for _, job in own), key=lambda job: -int(job.partition("_")[0]))
        for start in range(0, len(ids), _JOBS_IN_A_CALL):
            queue.cancel(*ids[start : start + _JOBS_IN_A_CALL], on=on)
    for run, status in waiting.items():
        message = f"Stopped; job {status.job} was cancelled while {status.state}."
        run.save_outcome(Outcome(state="stopped", message=message))
