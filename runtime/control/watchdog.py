"""Finds a rank that has gone silent, and a task that takes far longer than predicted."""

import faulthandler
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from conf.log import log
from conf.sections import WatchdogConfig
from runtime.control.background import HangError, Repeated
from runtime.control.dispatch import Task
from runtime.transport.mpi import MASTER, Transport

_DEPUTY = 1
_SECONDS_FOR_STACKS = 1.0


class Watchdog:
    """Heartbeats on every rank's main thread: the master watches all, and rank 1 the master."""

    def __init__(self, settings: WatchdogConfig, heartbeat: Path, transport: Transport) -> None:
        self._settings, self._transport = settings, transport
        self._signs_of_life = [Repeated(_tell_supervisor), Repeated(heartbeat.touch)]
        self._interval = min(5.0, self._settings.silent_seconds / 4)
        if transport.rank == MASTER:
            watched = list(range(1, transport.size))
            self._listeners = watched[:1]
        else:
            watched, self._listeners = [MASTER] if transport.rank == _DEPUTY else [], [MASTER]
        self._heard = dict.fromkeys(watched, time.monotonic())
        self._last_beat = -self._interval
        # What a task has taken before counts beside its prediction.
        self._longest: dict[str, float] = {}
        self._seen: list[Task] = []
        self._tools_heard = 0.0

    def hear(self, rank: int) -> None:
        if rank in self._heard:
            self._heard[rank] = time.monotonic()

    def hear_of_tools(self) -> None:
        """A rank waits for tools. They have their own time limits, so the tasks' start anew."""
        self._tools_heard = time.monotonic()

    def tick(self, running: Iterable[Task]) -> None:
        """Beats when it is due. The master also holds its `running` tasks to their time limits."""
        now = time.monotonic()
        if (gap := now - self._last_beat) < self._interval:
            return
        if gap > 2 * self._interval:  # This rank was held up, and perhaps all were.
            self._heard = dict.fromkeys(self._heard, now)
        self._last_beat = now
        self._transport.send(self._listeners, "beat")
        # Fires from a thread of its own if this one stops coming by.
        faulthandler.dump_traceback_later(
            self._settings.silent_seconds * 0.75, file=sys.__stderr__ or 2
        )
        for rank, heard in self._heard.items():
            if now - heard > self._settings.silent_seconds:
                raise HangError(rank, f"Rank {rank} has sent no heartbeat for {now - heard:.0f} s.")
        if self._transport.rank == MASTER:
            for sign in self._signs_of_life:
                sign.start()
            self._check_tasks(list(running), now)

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def _check_tasks(self, running: list[Task], now: float) -> None:
        for task in (task for task in self._seen if task.done):
            usual = task.seconds / task.stretch
            self._longest[task.name] = max(usual, self._longest.get(task.name, 0))
        self._seen = running
        for task in running:
            if task.expected_seconds is None or task.issued is None:
                continue
            expected = task.stretch * max(task.expected_seconds, self._longest.get(task.name, 0))
            limit = max(self._settings.least_seconds, self._settings.slow_factor * expected)
            if now - max(task.issued, self._tools_heard) > limit:
                stuck = [rank for rank in task.ranks if rank not in task.completions]
                self._collect_stacks(stuck)
                raise HangError(
                    stuck[0],
                    f"{task.name} has run for {now - task.issued:.0f} s, and {expected:.3g} s were "
                    f"expected. It has not ended on ranks {stuck}, whose stacks are in the log. "
                    "If it is only slow, raise watchdog.least_seconds.",
                )

    def _collect_stacks(self, ranks: list[int]) -> None:
        self._transport.send(set(ranks) - {MASTER}, "stack")
        self._transport.flush()
        if MASTER in ranks:
            log_stack()
        time.sleep(_SECONDS_FOR_STACKS)


def _tell_supervisor() -> None:
    """A heartbeat in the ranks' output, which gets through while the file system stalls."""
    if token := os.environ.get("RESHARD_HEARTBEAT"):
        os.write(1, f"{token}\n".encode())


def log_stack() -> None:
    log.error("its threads are at:")
    faulthandler.dump_traceback(sys.__stderr__ or 2)
