"""What staleness costs the demo's task in reward, with and without the importance weight.

    python -m benchmarks.staleness_learning [--seeds 5] [KEY=VALUE ...] 2> runs.log

All runs have the settings of conf/demo.yaml, and run in this process on one device: the plan does
not change the result. The final reward is the mean of the last 5 steps. Stale answers come from
older weights, so the table also has an evaluation of the final weights.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from conf.compose import compose
from runtime.folder import RunFolder
from runtime.main import serve
from runtime.transport.mpi_world import open_mpi
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from toolkit.inputs.check import check_inputs
from toolkit.run_folder.metrics import read_journal, series

_LAST_STEPS = 5
_ALWAYS = (
    *("cluster.devices_per_node=1", "cluster.threads=1", "checkpoint.final=false"),
    *("eval.path=letters", "eval.every_steps=1000000"),
)
_STALE = ("generation.slices=1 generation.lag=4", "generation.slices=3 generation.lag=2")
_CASES = ["", *(f"{keys} algorithm.correction={c}" for c in ("auto", "none") for keys in _STALE)]


def learn(mpi: Any, keys: list[str]) -> dict[str, float]:
    """Trains one run, and sums it up."""
    checked = check_inputs(compose([*_ALWAYS, *keys], config_name="demo"))
    with TemporaryDirectory() as path:
        folder = RunFolder(Path(path))
        checked.config.save(folder.config)
        folder.save_inputs(checked.inputs)
        Plan(calls=dict.fromkeys(checked.graph.placed, Placement(layout=Layout()))).save(
            folder.plan
        )
        serve(folder, mpi, Event())
        steps, evaluations = (list(read_journal(p)) for p in (folder.metrics, folder.evaluations))
    watched = ("staleness", "sampler_kl", "capped_share", "clip_share")
    return {
        "final": mean(line["reward"] for line in steps[-_LAST_STEPS:]),
        "evaluated": evaluations[-1]["reward"],
        **{name: mean(series(steps, name).values() or [0]) for name in watched},
    }


def _cells(runs: list[dict[str, float]], synchronous: list[dict[str, float]]) -> list[str]:
    cells = []
    for name in runs[0]:
        values = [run[name] for run in runs]
        cells.append(f"{mean(values):.3f}")
        if name in ("final", "evaluated"):
            error = stdev(values) / len(values) ** 0.5
            change = mean(values) / mean(run[name] for run in synchronous) - 1
            cells[-1] += f" ± {error:.3f} ({change:+.0%})"
    return [*cells, " ".join(f"{run['final']:.2f}" for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    parser.add_argument("keys", nargs="*", help="further config keys, for all runs")
    arguments, mpi = parser.parse_args(), open_mpi()
    synchronous: list[dict[str, float]] = []
    for case in _CASES:
        keys = [*case.split(), *arguments.keys]
        runs = [learn(mpi, [*keys, f"seed={seed}"]) for seed in range(arguments.seeds)]
        if not synchronous:
            synchronous = runs
            print("Means over seeds, ± their standard error, and against the synchronous runs.")
            print(" | ".join(["run", *runs[0], "final, by seed"]))
        print(" | ".join([case or "synchronous", *_cells(runs, synchronous)]), flush=True)


if __name__ == "__main__":
    main()
