"""Watches one start of a run's ranks until they end, and says why they did."""

import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from conf.schema import Config
from runtime.stored import DISK_FULL
from search.plan.plan import Prediction
from slurm import mpi, queue
from slurm.ranks import Ranks
from toolkit.lifecycle.jobs import warning_seconds
from toolkit.run_folder.run import Run
from toolkit.terminal.text import spell_seconds

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# After a rank has failed, and after the master's last word, the ranks get this long to go.
_FAILED_GRACE_SECONDS = 5
_DONE_GRACE_SECONDS = 60
# A longer gap between two looks at the ranks means that the supervisor itself was held up.
_LONGEST_LOOK_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How one start of the ranks ended. A restart may cure a `crash`, and never an `error`."""

    kind: Literal["finished", "stopped", "error", "crash"]
    message: str = ""
    details: str = ""


class StopSignals:
    """What tells a job to stop: signals, and its clock, as Slurm's may be a minute off."""

    def __init__(self, config: Config, predicted: Prediction) -> None:
        self.received: list[int] = []
        self._config, self.predicted = config, predicted
        self._limit = _seconds_left()
        self._end = time.monotonic() + self._limit

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Under nohup a hang-up is to stay ignored.
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        before = {
            number: signal.signal(number, lambda number, _: self.received.append(number))
            for number in _SIGNALS
            if not (nohup and number == signal.SIGHUP)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def note_pace(self, step_seconds: float | None) -> None:
        """A step that is slower than predicted needs an earlier warning."""
        old = self.predicted
        if step_seconds and step_seconds > old.step_seconds:
            catch_up = old.catch_up_seconds * step_seconds / (old.step_seconds or step_seconds)
            self.predicted = replace(old, step_seconds=step_seconds, catch_up_seconds=catch_up)

    @property
    def raised(self) -> bool:
        if not self.received and self._end - time.monotonic() <= self._lead:
            # An administrator may have granted more time.
            if self._lead < (left := _seconds_left()) < math.inf:
                self._end = time.monotonic() + left
            else:
                self.received.append(signal.SIGUSR2)
        return bool(self.received)

    @property
    def near_the_limit(self) -> bool:
        return self._end - time.monotonic() <= self._lead + 15

    @property
    def _lead(self) -> float:
        return warning_seconds(self._config, self.predicted, self._limit)

    @property
    def insisted(self) -> bool:
        return self.received.count(signal.SIGINT) > 1


def watch(
    ranks: Ranks, run: Run, config: Config, signals: StopSignals, say: Callable[[str], None]
) -> Ending:
    heartbeat, asked, give_up_at = _Heartbeat(run, config), False, math.inf
    cut_short: Ending | None = None
    progress = None
    with ranks:
        while ranks.wait(0.5) is None and time.monotonic() < give_up_at:
            progress, failure = run.load_progress() or progress, run.first_failure()
            unwanted = signals.raised or run.user_wants_stop()
            signals.note_pace(progress.step_seconds if progress else None)
            if signals.insisted or (unwanted and not progress):
                cut_short = Ending(kind="stopped")
                break
            if signals.raised and not asked:
                asked = True
                run.request_pause()
                again = " Ctrl-C again ends it unsaved." * (signal.SIGINT in signals.received)
                say(f"Saving at the next step, then stopping.{again}")
            if silence := heartbeat.overdue(ranks.heartbeats):
                message = f"The ranks gave no sign of life for {spell_seconds(silence)}."
                cut_short = Ending(kind="crash", message=message)
                break
            if failure:
                give_up_at = min(give_up_at, time.monotonic() + _FAILED_GRACE_SECONDS)
            elif progress and progress.state != "running":
                give_up_at = min(give_up_at, time.monotonic() + _DONE_GRACE_SECONDS)
    return _ending(run, config, ranks, cut_short)


def _ending(run: Run, config: Config, ranks: Ranks, cut_short: Ending | None) -> Ending:
    output = "\n".join(ranks.tail)
    progress = run.load_progress()
    failure = run.first_failure()
    if progress and progress.state == "finished":
        return Ending(kind="finished")
    if failure and failure.kind == "error":
        message = f"Rank {failure.rank} failed: {failure.message}"
        return Ending(kind="error", message=message, details=failure.traceback)
    if progress and progress.state == "stopped":
        return Ending(kind="stopped")
    if cut_short:
        return cut_short
    if full := _lack_of_room(run):
        message = f"{full}, under {run.path}. Free some space, and launch again."
        return Ending(kind="error", message=message, details=output)
    if failure and failure.kind in ("crash", "hang"):
        what = "crashed" if failure.kind == "crash" else "reports a hang"
        message = f"Rank {failure.rank} {what}: {failure.message}"
        return Ending(kind="crash", message=message, details=failure.traceback)
    how = ranks.first_death or f"exit status {ranks.wait(0)}"
    message = f"A rank was killed or crashed ({how})."
    if not progress and not failure:
        message += f" Training had not begun. {mpi.plugin_advice(config.cluster)}"
    return Ending(kind="crash", message=message, details=output)


def _lack_of_room(run: Run) -> str | None:
    """The error of a trial write, if the disk is full: no rank could have recorded that."""
    try:
        with tempfile.TemporaryFile(dir=run.path) as file:
            file.write(os.urandom(1 << 14))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.strerror if error.errno in DISK_FULL else None
    return None


class _Heartbeat:
    """Notices silent ranks where they cannot watch each other: all are frozen, or there is one."""

    def __init__(self, run: Run, config: Config) -> None:
        self._file, self._limits = run.heartbeat, config.watchdog
        self._file.unlink(missing_ok=True)
        self._stamp = self._heartbeats = 0
        self._silence, self._looked = 0.0, time.monotonic()

    def overdue(self, heartbeats: int) -> float:
        """The length of the silence, once it is too long. No two nodes' clocks are compared.

        `heartbeats` come with the ranks' output. The file is for a wrapper that redirects it.
        """
        before, now = (self._stamp, self._heartbeats), time.monotonic()
        self._silence += min(now - self._looked, _LONGEST_LOOK_SECONDS)
        self._heartbeats, self._looked = heartbeats, now
        # Opening the file makes NFS fetch its time afresh.
        with suppress(OSError), self._file.open():
            self._stamp = self._file.stat().st_mtime_ns
        if (self._stamp, self._heartbeats) != before:
            self._silence = 0
        allowed = 2 * self._limits.silent_seconds
        if not (self._stamp or self._heartbeats):
            allowed += max(self._limits.least_seconds, 120)
        return self._silence if self._silence > allowed else 0


def _seconds_left() -> float:
    return job.seconds_left if (job := queue.own_state()) else math.inf
