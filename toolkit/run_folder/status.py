"""Where a run stands, from its folder and Slurm's queue."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from conf.errors import InputError
from search.plan.plan import Prediction
from slurm import queue
from slurm.commands import SlurmError
from slurm.queue import JobState, Snapshot
from toolkit.run_folder.locks import is_held
from toolkit.run_folder.run import Outcome, Run, Submission, tail
from toolkit.run_folder.state import RunState

State = Literal[
    "preparing", "profiling", "searching", "queued", "running",
    "finished", "stopped", "cancelled", "failed",
]  # fmt: skip
_ENDED = ("finished", "stopped", "cancelled", "failed")


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """What `toolkit.status` shows: a run's state and step, and its job's."""

    run_dir: str
    state: State
    step: int = 0
    steps: int | None = None
    checkpoint_step: int = 0
    # Of training, by the latest step's time or else the predicted one.
    seconds_left: float | None = None
    job: str | None = None
    job_state: str | None = None
    # Why Slurm has not started the job, and when it expects to.
    reason: str | None = None
    expected_start: str | None = None
    job_seconds_left: float | None = None
    message: str = ""
    details: str = ""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def exit_status(self) -> int:
        return int(self.state in ("failed", "cancelled"))


def status_of(run: Run, snapshot: Snapshot | None = None) -> RunStatus:
    """A run's status, also without Slurm if it has ended. Many runs may share a `snapshot`."""
    # The queue and the locks are read first: whatever had ended by then has left its outcome.
    submission = run.submission() or (None if snapshot else _unrecorded_job(run))
    try:
        job = find_job(submission, snapshot)
    except SlurmError:
        seen_to_train = not snapshot and is_held(run.supervisor_lock)
        if not (run.has_ended() or seen_to_train or RunState(run).finished):
            raise
        job = None
    supervised = is_held(run.supervisor_lock)
    outcome = run.outcome() or Outcome(state="running")
    recorded = submission.job if submission else None
    state = RunState(run)
    status = replace(_progress(run, state), job=job.id if job else recorded)
    if submission and job and not job.ended and (job.state == "PENDING" or not outcome.final):
        return _in_the_queue(status, submission, job, outcome)
    if supervised and not outcome.final:
        return replace(status, state="running", message=outcome.message)
    if outcome.state == "failed":
        return with_outcome(status, outcome)
    if state.finished or (not outcome.final and is_held(run.launch_lock)):
        return status
    at_rest = outcome.final or not submission
    if state.lost or (at_rest and state.losses) or outcome.state == "finished":
        message = state.losses or f"{run.export} is not whole, or not of the last step."
        return replace(status, state="failed" if state.lost else "stopped", message=message)
    if outcome.final:
        return with_outcome(status, outcome)
    if not submission or not submission.job:
        return replace(status, state="cancelled", message="The launch was interrupted.")
    if not job and not snapshot:
        status = replace(status, job_state=queue.final_state(submission.job, submission.cluster))
    return _ended_without_outcome(run, status, submission, job)


def with_outcome(status: RunStatus, outcome: Outcome) -> RunStatus:
    state = "queued" if outcome.state == "requeued" else outcome.state
    return replace(status, state=state, message=outcome.message, details=outcome.details)


def reachable_status(run: Run) -> RunStatus:
    """A run's status, or an error for the user if only Slurm could tell it."""
    try:
        return status_of(run)
    except SlurmError as error:
        raise InputError(f"{run.path} has a job, and Slurm cannot be reached: {error}") from None


def find_job(submission: Submission | None, snapshot: Snapshot | None = None) -> JobState | None:
    """A submission's job, by its name too: ids recur, and a launch may die before it has one."""
    if not submission or not submission.name:
        return None
    known, on = submission.job, submission.cluster
    if known:
        job = snapshot.jobs(on).get(known) if snapshot else queue.job_state(known, on)
        return job if job and job.name == submission.name else None
    jobs = (snapshot or Snapshot()).jobs(on).values()
    return next((job for job in jobs if job.name == submission.name and not job.ended), None)


def live_job(run: Run, stage: str) -> str | None:
    """The id of the run's latest job, if that is of this stage, and queued or running."""
    submission = run.submission()
    job = find_job(submission) if submission and submission.stage == stage else None
    return job.id if job and not job.ended else None


def _unrecorded_job(run: Run) -> Submission | None:
    """The run's training job, by its name, where `logs/job.json` is missing or damaged."""
    config = RunState(run).config
    if config and config.cluster.launcher == "slurm":
        submission = Submission(stage="train", run_dir=str(run.path), name=run.job_name("train"))
        with suppress(SlurmError):
            if job := find_job(submission):
                return replace(submission, job=job.id)
    return None


def _progress(run: Run, state: RunState) -> RunStatus:
    status = RunStatus(
        run_dir=str(run.path),
        state="finished" if state.finished else "preparing",
        step=state.step,
        checkpoint_step=state.checkpoint_step,
    )
    if not state.config:
        return status
    steps, progress, plan = state.config.train.steps, run.load_progress(), run.stored_plan()
    predicted, left = plan.predicted if plan else Prediction(), max(0, steps - state.step)
    if progress and progress.step_seconds:
        predicted = replace(predicted, step_seconds=progress.step_seconds)
    seconds = predicted.run_seconds(left, from_start=not state.step)
    return replace(status, steps=steps, seconds_left=seconds)


def _in_the_queue(
    status: RunStatus, submission: Submission, job: JobState, outcome: Outcome
) -> RunStatus:
    waits = job.state not in ("RUNNING", "COMPLETING") or outcome.state == "requeued"
    states: dict[str, State] = {
        "profile": "profiling",
        "search": "searching",
        "train": "queued" if waits else "running",
    }
    return replace(
        status,
        state=states[submission.stage],
        job_state=job.state,
        reason=job.reason or None,
        expected_start=job.start if job.state == "PENDING" and job.start != "N/A" else None,
        job_seconds_left=None if waits or math.isinf(job.seconds_left) else job.seconds_left,
        message="" if outcome.final else outcome.message,
    )


def _ended_without_outcome(
    run: Run, status: RunStatus, submission: Submission, job: JobState | None
) -> RunStatus:
    state = job.state if job else status.job_state
    status = replace(status, job_state=state)
    if submission.stage == "profile" and state in ("COMPLETED", None):
        return replace(status, state="cancelled", message="The launch ended after profiling.")
    if submission.after and (job.reason if job else "").startswith("Dependency"):
        message = f"The profiling job, {submission.after}, did not succeed."
        return replace(status, state="failed", message=message, details=tail(run.profile_log))
    if state == "CANCELLED":
        return replace(status, state="cancelled", message=f"Job {submission.job} was cancelled.")
    output = queue.output_file(Path(submission.logs or run.logs), str(submission.job))
    log = run.train_log if submission.stage == "train" else run.profile_log
    return replace(
        status,
        state="failed",
        message=f"Job {submission.job} ended{f' as {state}' if state else ''} before its work did.",
        details=tail(output) or tail(log),
    )
