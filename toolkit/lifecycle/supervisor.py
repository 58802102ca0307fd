"""A job's main process: starts the ranks, starts them again, and hands the job back in time.

python -P -m toolkit.lifecycle.supervisor RUN_DIR
"""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from conf.errors import InputError, UnreadableError
from conf.log import stamp
from conf.secrets import redact, secrets
from runtime.checkpoint.start import start_step
from slurm import environment, queue
from slurm.commands import SlurmError, ask
from slurm.ranks import Ranks, append_to_log
from toolkit.lifecycle import jobs, stages
from toolkit.lifecycle.attempt import Ending, StopSignals, watch
from toolkit.lifecycle.replan import replan_if_grown
from toolkit.lifecycle.resume import check_restart, doubts_about_export, launched
from toolkit.run_folder.locks import holding
from toolkit.run_folder.run import Outcome, OutcomeState, Run
from toolkit.run_folder.state import RunState
from toolkit.terminal import cli
from toolkit.tracking.sidecar import sending_to_wandb

# The lock of a supervisor whose node died lasts until the file server gives up on that node.
_LOCK_SECONDS = 180
# Freed when the ranks end, so that a full disk has room for the reason.
_RESERVE_BYTES = 1 << 16
# How long a job waits for Slurm's controller, without which no rank can be started.
_CONTROLLER_SECONDS = 3600
# A controller that has just come back starts no step until it has heard from the nodes.
_PROBES_AFTER_AN_OUTAGE = 4


def supervise(
    run: Run, *, own_job: str | None = None, echo: Callable[[str], None] | None = None
) -> Outcome:
    """Train a written run folder. Only `own_job`, a job submitted for this run, is requeued."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with (
        ExitStack() as tracking,  # It closes after the lock, so the next job never waits for W&B.
        holding(run.supervisor_lock, lambda: time.monotonic() > deadline) as held,
    ):
        if not held:
            raise InputError(f"Another job is training {run.path}; this one leaves it alone.")
        try:
            supervisor = _Supervisor(run, own_job, echo)
        except InputError as error:
            run.save_outcome(failed := Outcome(state="failed", message=str(error)))
            return failed
        supervisor.track(tracking)
        with supervisor.signals.listening():
            outcome = supervisor.train()
    if outcome.final and not own_job and signal.SIGINT in supervisor.signals.received:
        raise KeyboardInterrupt
    return outcome


class _Supervisor:
    """The loop that restarts a run's ranks after a crash, and requeues its job in time."""

    def __init__(self, run: Run, own_job: str | None, echo: Callable[[str], None] | None) -> None:
        self._run, self._job, self._echo = run, own_job, echo
        self._config, plan = launched(state := RunState(run))
        self._first_step = self._known_step = state.checkpoint_step
        self._resume = f"`{run.resume_command}`"
        self._outcome = run.outcome() or Outcome(state="running")
        self.signals = StopSignals(self._config, plan.predicted)

    @property
    def _saved_step(self) -> int:
        with suppress(UnreadableError):
            self._known_step = self._run.saved_step
        return self._known_step

    def track(self, stack: ExitStack) -> None:
        """Sends the run to W&B until `stack` closes, if the config asks for it."""
        if self._config.log.uses_wandb:
            stack.enter_context(sending_to_wandb(self._run, self._config, self._say))

    def train(self) -> Outcome:
        self._replan()
        while not self._run.user_wants_stop():
            if self.signals.raised:
                return self._heed_warning()
            if self._tries() >= self._config.cluster.max_tries:
                return self._give_up()
            ending = self._start_ranks()
            if ending.kind == "finished":
                with suppress(InputError, OSError):
                    self._report(self._config.train.steps, doubts_about_export(self._run))
                return self._record("finished")
            # Slurm's SIGTERM also reaches a reward function's own processes, which may then fail.
            if ending.kind == "error" and signal.SIGTERM not in self.signals.received:
                return self._record("failed", ending.message, ending.details)
            if ending.kind == "stopped" and not self._run.user_wants_stop():
                return self._heed_warning()
            if ending.kind == "crash" and not self.signals.raised:
                self._record("running", ending.message, ending.details)
                if not self._nodes_answer():
                    return self._requeue("A node does not answer.")
        return self._stopped()

    def _replan(self) -> None:
        """Once in a job, before its ranks start."""

        def unwanted() -> bool:
            return self.signals.raised or self._run.user_wants_stop()

        step, signals = self._first_step, self.signals
        if self._config.search.replan and 0 < step < self._config.train.steps and not unwanted():
            self._save(replace(self._outcome, state="running"))
            signals.predicted = replan_if_grown(
                self._run, self._config, signals.predicted, step, give_up=unwanted, say=self._say
            )

    def _start_ranks(self) -> Ending:
        run, cluster = self._run, self._config.cluster
        step, tries = self._saved_step, self._tries() + 1
        self._save(replace(self._outcome, state="running", step=step, tries=tries))
        if ending := self._check(step):
            return ending
        if tries > 1 or step > self._first_step:
            self._say(f"Starting again from step {step} (try {tries} of {cluster.max_tries}).")
        run.clear_failures()
        run.progress.unlink(missing_ok=True)
        if not run.user_wants_stop():
            run.stop_request.unlink(missing_ok=True)
        reserve, submission = run.logs / ".reserve", run.submission()
        with suppress(OSError):
            reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        try:
            ranks = Ranks(
                environment.as_allocated(cluster) if self._job else cluster,
                jobs.ranks_program(self._config, run),
                run.train_log,
                echo=self._echo,
                workdir=submission.workdir if submission else None,
            )
            return watch(ranks, run, self._config, self.signals, self._say)
        except InputError as error:
            return Ending(kind="error", message=str(error))
        finally:
            reserve.unlink(missing_ok=True)
            self._redact_failures()

    def _check(self, step: int) -> Ending | None:
        """The ending, if the ranks are not to be started."""
        state = RunState(self._run)
        try:
            if state.finished:
                return Ending(kind="finished")
            self._report(step, check_restart(state))
        except (UnreadableError, OSError) as error:
            return Ending(kind="crash", message=str(error))
        except InputError as error:
            return Ending(kind="error", message=str(error))
        return None

    def _report(self, step: int, changes: list[str]) -> None:
        for change in changes:
            self._say(f"warning: {change}")
        self._run.note_changes(step, changes)

    def _tries(self) -> int:
        """Starts since the last new checkpoint, also in earlier jobs."""
        return self._outcome.tries if self._saved_step <= self._outcome.step else 0

    def _heed_warning(self) -> Outcome:
        step, out_of_time = self._saved_step, self.signals.near_the_limit
        if not self._job and not out_of_time:
            return self._stopped()
        if not self._job:
            message = f"The allocation's time ran out, and step {step} is saved."
            return self._record("failed", f"{message} In a new one, {self._resume} goes on.")
        if out_of_time and step == self._first_step:
            message = f"The time limit came before a new checkpoint; the run is at step {step}."
            return self._record("failed", f"{message} Raise cluster.time, with {self._resume}.")
        cause = "The time limit is near" if out_of_time else "The job was told to end"
        return self._requeue(f"{cause}; step {step} is saved.")

    def _requeue(self, reason: str) -> Outcome:
        assert self._job
        self._wait_for_controller(lambda: signal.SIGTERM in self.signals.received)
        if self._run.user_wants_stop():
            return self._stopped()
        if _slurm_ends_the_job() and not queue.was_preempted(self._job):
            return self._record("running", f"Slurm ended the job at step {self._saved_step}.")
        if self._tries() >= self._config.cluster.max_tries:
            return self._give_up()
        outcome = self._record("requeued", f"{reason} The job was handed back to the queue.")
        try:
            queue.requeue(self._job)
        except SlurmError as refusal:
            if self._wait_for_controller(lambda: signal.SIGTERM in self.signals.received):
                return self._requeue(reason)
            if not _slurm_ends_the_job():
                return self._submit_successor(reason, refusal)
        return outcome

    def _submit_successor(self, reason: str, refusal: SlurmError) -> Outcome:
        assert self._job
        try:
            job = replace(jobs.saved_job(self._run), after_end=[self._job])
            successor = jobs.submit(self._run, "train", job)
        except (SlurmError, InputError) as error:
            message = f"{reason} Slurm neither requeues the job nor takes a new one: {error}"
            return self._record("failed", f"{message}\n{self._resume} goes on from here.")
        self._say(f"Slurm does not requeue it ({refusal}); job {successor} follows.")
        return self._outcome

    def _wait_for_controller(self, give_up: Callable[[], bool]) -> bool:
        """Waits for Slurm's controller, which steps need. Whether it was down and came back."""
        job, deadline = queue.own_job(), time.monotonic() + _CONTROLLER_SECONDS
        if not (job and self._config.cluster.launcher == "slurm" and shutil.which("squeue")):
            return False
        for number, pause in enumerate(queue.pauses(15)):
            with suppress(SlurmError):
                queue.job_state(job)
                return number > 0
            if give_up() or self._run.user_wants_stop() or time.monotonic() > deadline:
                break
            if not number:
                self._say("Slurm's controller does not answer; waiting for it.")
            time.sleep(pause)
        return False

    def _nodes_answer(self) -> bool:
        """Whether a step runs on all nodes. Restarts on a dead one would use up the tries."""
        tasks = (f"--ntasks={self._config.cluster.nodes}", "--ntasks-per-node=1")
        tries_left, failure = 1, None
        while True:
            if self._wait_for_controller(lambda: self.signals.raised):
                tries_left = _PROBES_AFTER_AN_OUTAGE
            if not self._job or self.signals.raised:
                return True
            if not tries_left:
                self._say(f"A step on every node fails: {failure}")
                return False
            try:
                ask("srun", "--overlap", *tasks, "true", timeout=30)
                return True
            except SlurmError as error:
                tries_left, failure = tries_left - 1, error

    def _give_up(self) -> Outcome:
        last = self._outcome
        message = f"Gave up after {last.tries} starts with no checkpoint beyond step {last.step}."
        return self._record("failed", f"{message} {last.message}".strip(), last.details)

    def _stopped(self) -> Outcome:
        step = self._saved_step or start_step(self._config)
        saved = f"; the checkpoint is step {step}" if step else " before its first step had ended"
        return self._record("stopped", f"Stopped{saved}.")

    def _record(self, state: OutcomeState, message: str = "", details: str = "") -> Outcome:
        hidden = secrets()
        message, details = (redact(text, hidden) for text in (message, details))
        self._save(replace(self._outcome, state=state, message=message, details=details))
        if not self._outcome.final:
            self._say(message)
        elif message:
            append_to_log(self._run.train_log, [stamp("supervisor", "INFO", message)])
        return self._outcome

    def _save(self, outcome: Outcome) -> None:
        self._outcome = outcome
        with suppress(OSError):
            self._run.save_outcome(outcome)

    def _say(self, line: str) -> None:
        append_to_log(self._run.train_log, [stamp("supervisor", "INFO", line)])
        if self._echo:
            self._echo(line)

    def _redact_failures(self) -> None:
        """Hides secrets in the ranks' failures: a reward function's error may quote a key."""
        for path in self._run.logs.glob("failure-*.json"):
            text = path.read_text("utf-8")
            if (clean := redact(text, secrets())) != text:
                path.write_text(clean, "utf-8")


def _slurm_ends_the_job() -> bool:
    """Whether Slurm is itself requeueing or cancelling the job. Cancelled must stay so."""
    job = queue.own_state()
    return bool(job and job.state != "RUNNING" and job.reason != "TimeLimit")


def main(argv: list[str]) -> int:
    run = Run(argv[0])
    outcome = supervise(run, own_job=queue.own_job())
    if outcome.final:
        stages.wrap_up(run)
    with suppress(OSError):
        print(f"{outcome.state}. {outcome.message}\nThe ranks' output is in {run.train_log}.")
    return int(outcome.state == "failed")


if __name__ == "__main__":
    cli.run(main)
