"""Issues tasks by the schedule's rule, and follows them until all their ranks have answered."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from runtime.transport.mpi import Message, Transport
from search.plan.schedule import Lane

# Groups that cover a task's ranks, each with its arguments.
Requests = Iterable[tuple[Sequence[int], dict[str, Any]]]


class Completion(NamedTuple):
    """One rank's reply to a task."""

    reply: dict[str, Any]
    seconds: float
    # By the master's clock.
    received: float


@dataclass(eq=False, kw_only=True)
class Task:
    """Work that several ranks do together: an action, or a stage of loading or saving."""

    name: str
    ranks: Sequence[int]
    # It runs on the first, and occupies them all.
    lanes: Sequence[str]
    # `action`, or the name of a method of the workers' `CheckpointIO`.
    job: str
    # Called at the moment of issue.
    requests: Callable[[], Requests]
    on_done: Callable[["Task"], None] | None = None
    # What it is expected to take, for the watchdog; None if that cannot be known.
    expected_seconds: float | None = None
    # It may take that many times as long as usual, as a round that catches up does.
    stretch: int = 1
    number: int = field(default_factory=count().__next__)
    # The numbers of the tasks that must end first.
    waits_for: set[int] = field(default_factory=set)
    issued: float | None = None
    completions: dict[int, Completion] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A bit for each of its ranks.
        self.mask = sum(1 << rank for rank in self.ranks)
        # A device's two lanes keep one order. Every other lane has its own.
        self.queue = "device" if self.lanes[0] in (Lane.COMPUTE, Lane.LINK) else self.lanes[0]

    @property
    def done(self) -> bool:
        return len(self.completions) == len(self.ranks)

    @property
    def seconds(self) -> float:
        """What its slowest rank took."""
        return max(each.seconds for each in self.completions.values())


class Dispatcher:
    """A scoreboard: it issues tasks in order on each rank, and out of order across ranks."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.all_ranks = transport, range(transport.size)
        self._waiting: dict[int, Task] = {}
        self.running: dict[int, Task] = {}
        # By lane, a bit for each rank.
        self._occupied: dict[str, int] = defaultdict(int)
        self._changed = False

    @property
    def idle(self) -> bool:
        return not (self._waiting or self.running)

    def add(self, task: Task) -> Task:
        self._waiting[task.number] = task
        self._changed = True
        return task

    def withdraw(self, tasks: Iterable[Task]) -> None:
        """Cancels tasks: those that have not been issued never will be."""
        for task in tasks:
            self._waiting.pop(task.number, None)
        self._changed = True

    def issue(self) -> None:
        """Starts each task that is ready: all that it waits for has ended, its lanes are free on
        all its ranks, and every earlier task on them has started."""
        if not self._changed:
            return
        self._changed = False
        held_back: dict[str, int] = defaultdict(int)
        for task in list(self._waiting.values()):
            if (
                task.mask & held_back[task.queue]
                or any(task.mask & self._occupied[lane] for lane in task.lanes)
                or any(each in self._waiting or each in self.running for each in task.waits_for)
            ):
                held_back[task.queue] |= task.mask
            else:
                self._start(task)
        self._transport.flush()

    def complete(self, message: Message) -> None:
        task, body = self.running[message.body["task"]], message.body
        task.completions[message.source] = Completion(
            body["reply"], body["seconds"], time.monotonic()
        )
        for lane in task.lanes:
            self._occupied[lane] &= ~(1 << message.source)
        self._changed = True
        if task.done:
            del self.running[task.number]
            if task.on_done:
                task.on_done(task)

    def _start(self, task: Task) -> None:
        self.running[task.number] = self._waiting.pop(task.number)
        task.issued = time.monotonic()
        for lane in task.lanes:
            self._occupied[lane] |= task.mask
        body = {"task": task.number, "lane": task.lanes[0], "job": task.job}
        for ranks, arguments in task.requests():
            self._transport.send(ranks, "task", {**body, "arguments": arguments})
