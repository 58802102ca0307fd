"""A rank's working threads. The main thread stays free for signals and messages."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from runtime.transport.mpi import MASTER, Message, Transport

if TYPE_CHECKING:  # It loads torch.
    from runtime.worker.worker import Worker


class Lanes:
    """A thread and a queue for each lane, so that transfers and writes overlap with compute."""

    def __init__(
        self, worker: "Worker", transport: Transport, fail: Callable[[BaseException], None]
    ) -> None:
        self._worker, self._transport, self._fail = worker, transport, fail
        self._queues: dict[str, SimpleQueue[dict[str, Any] | None]] = {}
        self._threads: list[Thread] = []
        self.busy: set[str] = set()

    def start(self, task: dict[str, Any]) -> None:
        if (lane := task["lane"]) not in self._queues:
            self._queues[lane] = SimpleQueue()
            self._threads.append(Thread(target=self._work, args=[lane], name=lane, daemon=True))
            self._threads[-1].start()
        self.busy.add(lane)
        self._queues[lane].put(task)

    def deliver(self, message: Message) -> None:
        self._worker.receive(message)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.put(None)
        for thread in self._threads:
            thread.join()
        self._worker.close()

    def _work(self, lane: str) -> None:
        try:
            with self._worker.enter_lane(lane):
                while task := self._queues[lane].get():
                    started = time.perf_counter()
                    reply = self._worker.perform(task["job"], task["arguments"])
                    seconds = time.perf_counter() - started
                    self.busy.discard(lane)
                    done = {"task": task["task"], "seconds": seconds, "reply": reply}
                    self._transport.send([MASTER], "done", done)
        except BaseException as error:
            self._fail(error)
