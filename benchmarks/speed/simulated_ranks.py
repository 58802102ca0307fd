"""The real master, dispatcher and message encoding, over ranks that are only simulated.

There is no MPI and no network, and a rank answers at once. No samples are fetched.
"""

import io
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from conf.compose import compose
from runtime.context import RunContext
from runtime.control.dispatch import Dispatcher
from runtime.control.master import Master
from runtime.data.order import RowOrder
from runtime.folder import Inputs, RunFolder
from runtime.transport.frames import MASTER, Bytes, decode, encode, next_hops
from runtime.transport.mpi import Transport
from runtime.transport.requests import Advance, Reply, Request
from search.plan.graph_config import build_graph
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.models import find_specs

_DATA_ROWS = 1_000_000
Inboxes = dict[int, deque[tuple[int, Bytes]]]


class SimulatedMpi:
    """One rank's communicator, as much of it as `Transport` uses. Messages arrive at once."""

    def __init__(self, rank: int, size: int, inboxes: Inboxes) -> None:
        self._rank, self._size, self._inboxes = rank, size, inboxes
        self.sent_bytes = 0

    def transport(self) -> Transport:
        notifier: Any = SimpleNamespace(notify=lambda rank: None)
        return Transport(self, notifier=notifier, status=self)

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._size

    def Isend(self, frame: Bytes, rank: int) -> "SimulatedMpi":
        self.sent_bytes += len(frame)
        self._inboxes[rank].append((self._rank, frame))
        return self

    def Improbe(self, status: Any) -> "SimulatedMpi | None":
        if not self._inboxes[self._rank]:
            return None
        self._source, self._frame = self._inboxes[self._rank].popleft()
        return self

    def Get_source(self) -> int:
        return self._source

    def Get_count(self) -> int:
        return len(self._frame)

    def Irecv(self, buffer: bytearray) -> "SimulatedMpi":
        buffer[:] = self._frame
        return self

    def Test(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Cost:
    # What rank 0 sends for each action of a step.
    bytes_by_action: dict[str, float]
    # The CPU time of the master's thread in a step.
    seconds: float


def simulated_run(path: Path, layout: Layout, keys: Sequence[str]) -> RunContext:
    """Every call has `layout`."""
    devices = f"cluster.devices_per_node={len(layout.devices)}"
    config = compose([devices, "checkpoint.final=false", *keys])
    graph = build_graph(config)
    run = RunContext(
        folder=RunFolder(path),
        config=config,
        inputs=Inputs(models={}, data=""),
        graph=graph,
        specs=find_specs(with_defaults(config)),
        plan=Plan(calls=dict.fromkeys(graph.placed, Placement(layout=layout))),
    )
    use_simulated_data(run)
    return run


def use_simulated_data(run: RunContext) -> None:
    """A million prompts of log-normal lengths. The master reads only those lengths."""
    vars(run)["rows"] = _SimulatedRows()


def reply_of(run: RunContext, request: Request, rank: int) -> Reply:
    """As a real rank's, with made-up metrics and log-normal response lengths."""
    call, placement = run.graph.calls.get(request.action), run.plan.calls.get(request.action)
    reply = Reply(peak_bytes=60_000_000_000)
    if not call or not placement:
        return reply
    if placement.layout.coordinate(rank)[1:] == (placement.layout.pp - 1, 0):
        reply.means = {"entropy": (1234.56789, 32000.0), "clip_share": (12.0, 32000.0)}
        for share in request.shares:
            step, [samples] = share["step"], share["minibatches"]
            drawn = np.random.default_rng([step, rank]).lognormal(6, 0.7, len(samples))
            lengths = drawn.astype(int).clip(1, 4096).tolist()
            reply.advances.append(Advance(step, call.name, samples, lengths, [1] * len(samples)))
    return reply


def simulate(run: RunContext) -> Cost:
    with redirect_stderr(io.StringIO()):
        return _simulate(run)


def _simulate(run: RunContext) -> Cost:
    inboxes: Inboxes = defaultdict(deque)
    transport = SimulatedMpi(MASTER, run.config.cluster.devices, inboxes).transport()
    dispatcher, sent, seconds = Dispatcher(transport), Counter[str](), 0.0
    program, running = Master(run, dispatcher).program(), True
    while running:
        began, own = time.thread_time(), []
        for message in transport.receive():
            if message.kind == "done":
                dispatcher.complete(message)
            else:
                own.append(message.body)
        running = next(program, "ended") is None
        dispatcher.issue()
        seconds += time.thread_time() - began
        inboxes[MASTER] += (_answer(run, task, MASTER) for task in own)
        for first in [rank for rank in inboxes if rank != MASTER]:
            for _, frame in inboxes.pop(first):
                task = decode(frame).body
                sent[task["arguments"].get("action", task["job"])] += len(frame)
                inboxes[MASTER] += (_answer(run, task, rank) for rank in _reached(first, frame))
    steps = run.config.train.steps
    return Cost(
        bytes_by_action={action.name: sent[action.name] / steps for action in run.schedule},
        seconds=seconds / steps,
    )


class _SimulatedRows:
    def __init__(self) -> None:
        self.prompt_lengths = np.random.default_rng(0).lognormal(5.5, 0.7, _DATA_ROWS).astype(int)
        self.for_step = RowOrder([_DATA_ROWS]).for_step

    def __len__(self) -> int:
        return _DATA_ROWS


def _reached(rank: int, frame: Bytes) -> Iterator[int]:
    yield rank
    for hop in next_hops(frame):
        yield from _reached(*hop)


def _answer(run: RunContext, task: dict[str, Any], rank: int) -> tuple[int, bytes]:
    acts = task["job"] == "action"
    reply = vars(reply_of(run, Request(**task["arguments"]), rank)) if acts else {}
    return rank, encode(rank, "done", {"task": task["task"], "seconds": 1.0, "reply": reply})
