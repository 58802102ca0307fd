"""The real master and MPI, over ranks whose calls only sleep. Run as a module, it is one rank."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from threading import Event
from typing import Any

from benchmarks.speed.bench import Bench, Row, middle, report
from conf.compose import compose
from conf.schema import Config
from runtime import bootstrap
from runtime.control.loop import Loop
from runtime.control.orders import Order, Outcome
from runtime.control.post import Post
from runtime.folder import RunFolder
from runtime.run import Run
from runtime.worker.store import Store
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan

_SLEEP, _STEPS = 0.02, 40


def measure(bench: Bench) -> Iterator[Row]:
    from toolkit.inputs import check_inputs

    delays, costs = [], []
    for ranks in (8, 16, 32):
        keys = [f"cluster.devices_per_node={ranks}", f"train.batch_size={4 * ranks}"]
        checked = check_inputs(compose([*keys, f"train.steps={_STEPS}", "checkpoint.final=false"]))
        folder, placed = RunFolder(bench.scratch()), checked.graph.placed
        checked.config.save(folder.config)
        folder.save_inputs(checked.inputs)
        Plan(calls=dict.fromkeys(placed, Placement(layout=Layout(dp=ranks)))).save(folder.plan)
        cpu = bench.on_ranks(checked.config, "benchmarks.speed.master", folder.path)
        steps = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
        # Five of PPO's actions run on all ranks, one after another, and three on one.
        actions = len(checked.graph.calls)
        delays.append((middle(steps) - len(placed) * _SLEEP) / actions * 1e3)
        costs.append(cpu / _STEPS / actions * 1e3)
    title = "the master, with 8, 16 and 32 ranks whose calls only sleep"
    yield Row(
        title, "{:.1f}, {:.1f} and **{:.1f} ms** lost an action".format(*delays), "under 5 ms"
    )
    yield Row(
        "its thread's CPU time", "{:.1f}, {:.1f} and {:.1f} ms an action".format(*costs), "linear"
    )


class Sleeper:
    def __init__(self, run: Run, rank: int) -> None:
        self._run, self._rank = run, rank

    def enter_lane(self, lane: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def perform(self, job: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if job != "action":
            return {}
        order = Order(**arguments)
        samples = list(range(len(order.rows)))
        if order.action in self._run.plan.calls:
            time.sleep(_SLEEP)
            samples = samples[self._rank :: self._run.config.cluster.devices]
        return vars(Outcome(samples=samples, lengths=[1] * len(samples)))

    def close(self) -> None:
        pass


def be_a_rank(folder: RunFolder) -> None:
    mpi = bootstrap.open_mpi()
    run, post = Run.open(folder, Config.load(folder.config)), Post(mpi)
    bootstrap.share_cores_politely()
    loop = Loop(run, post, Store(post), Sleeper(run, post.rank), Event())
    bootstrap.share(mpi, None)
    start = time.thread_time()
    loop.run()
    if post.rank == 0:
        report(time.thread_time() - start)
    bootstrap.share(mpi, None)


if __name__ == "__main__":
    be_a_rank(RunFolder(Path(sys.argv[1])))
