"""A rank's main thread. It only routes messages, and on rank 0 it also runs the master."""

import os
import time
from collections.abc import Iterator
from threading import Event

from runtime.context import RunContext
from runtime.control.background import Repeated
from runtime.control.dispatch import Dispatcher
from runtime.control.master import Master
from runtime.control.watchdog import Watchdog, log_stack
from runtime.transport.mpi import MASTER, Message, Transport
from runtime.worker.lanes import Lanes
from runtime.worker.sample_store import SampleStore
from search.plan.schedule import Lane

_STOP_FILE_SECONDS = 0.5


class EventLoop:
    """Hands tasks to the lanes, replies to the master, and requests for samples to the store."""

    def __init__(
        self, run: RunContext, transport: Transport, store: SampleStore, lanes: Lanes, stop: Event
    ) -> None:
        """`stop` is set by a signal, or by the stop file."""
        self._transport, self._store, self._lanes, self._stop = transport, store, lanes, stop
        self._stop_request = run.folder.stop_request
        self._dispatcher = Dispatcher(transport)
        self._master = Master(run, self._dispatcher) if transport.rank == MASTER else None
        self._watchdog = Watchdog(run.config.watchdog, run.folder.heartbeat, transport)
        self._ended = False
        self._stop_file, self._stop_file_due = Repeated(self._look_for_stop_file), 0.0

    def run(self) -> None:
        program = self._run_master(self._master) if self._master else None
        while not self._ended:
            for message in self._transport.receive():
                self._route(message)
            self._pass_on_stop()
            if program:
                next(program, None)
                self._dispatcher.issue()
            self._watchdog.tick(self._dispatcher.running.values())
            self._transport.sleep(computing=Lane.COMPUTE in self._lanes.busy)
        self._watchdog.close()
        self._lanes.close()
        self._transport.close()

    def _run_master(self, master: Master) -> Iterator[None]:
        yield from master.program()
        self._transport.send(range(self._transport.size), "end")

    def _route(self, message: Message) -> None:
        self._watchdog.hear(message.source)
        match message.kind:
            case "task":
                self._lanes.start(message.body)
            case "done":
                self._dispatcher.complete(message)
            case "fetch":
                self._store.serve(message)
            case "samples":
                self._store.deliver(message)
            case "answers" | "scores":
                self._lanes.deliver(message)
            case "stop" if self._master:
                self._master.stopping = True
            case "tools":
                self._watchdog.hear_of_tools()
            case "stack":
                log_stack()
            case "end":
                self._ended = True

    def _pass_on_stop(self) -> None:
        if self._stop.is_set():
            self._stop.clear()
            self._transport.send([MASTER], "stop")
        if self._master and (now := time.monotonic()) >= self._stop_file_due:
            self._stop_file_due = now + _STOP_FILE_SECONDS
            self._stop_file.start()

    def _look_for_stop_file(self) -> None:
        if os.path.exists(self._stop_request):
            self._stop.set()
