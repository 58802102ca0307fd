"""Measures Reshard's speed beside TRL, bare matmuls and the link. Keep the machine idle."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed import against_trl, calls, links, master, plans, scaling, staleness, tools
from benchmarks.speed.bench import Bench

PARTS = {
    **{name: partial(against_trl.measure, case) for name, case in against_trl.CASES.items()},
    "calls": calls.measure,
    "links": links.measure,
    "master": master.measure,
    "scaling": scaling.measure,
    "plans": plans.measure,
    "staleness": staleness.measure,
    "tools": tools.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PART|KEY=VALUE",
        help=f"some of {', '.join(PARTS)}; and launch keys for the devices that `links` uses",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps; the median counts")
    arguments = parser.parse_args()
    keys = [word for word in arguments.words if "=" in word]
    chosen = [word for word in arguments.words if word not in keys] or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(PARTS)}")
    print("| benchmark | measured | target |\n|---|---|---|", flush=True)
    # In the working folder, which other nodes can see.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        bench = Bench(
            folder=Path(folder).absolute(),
            device=arguments.device,
            repeats=arguments.repeats,
            keys=keys,
        )
        for name in chosen:
            for row in PARTS[name](bench):
                print(f"| {' | '.join(row)} |", flush=True)


main()
