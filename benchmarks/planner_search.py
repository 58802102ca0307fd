"""How good the search is, and how fast. Plans are priced from the H100 datasheet.

python -m benchmarks.planner_search [small] [restarts] [scale]
"""

import resource
import sys
import time
from math import inf
from random import Random
from statistics import median

from benchmarks.planner_problems import optimum, problem_of
from search.advice import changed
from search.estimate.candidate import Candidate
from search.estimate.problem import Problem
from search.mcmc import TEMPERATURES, parallel_tempering
from search.objective import Objective
from search.plan.placement import Layout
from search.planner import Planner
from search.space import first_devices, moved

LARGE = (
    "cluster=h100 models.actor.path=real-70b models.critic.path=real-7b "
    "models.reward.path=real-7b workload.prompt_tokens=1024 workload.response_tokens=1024 "
    "train.minibatches=8"
)
# An algorithm, its nodes, and the GPUs in each.
_SMALL_CLUSTERS = [
    ("ppo", 1, 2),
    ("ppo", 2, 1),
    ("grpo", 1, 4),
    ("grpo", 2, 2),
    ("grpo", 3, 1),
    ("remax", 1, 3),
    ("remax", 2, 2),
    ("dpo", 3, 2),
    ("dpo", 1, 8),
]
_ROOMY = [
    "models.actor.path=llama-3.2-1b train.batch_size=16 workload.response_tokens=512",
    "models.actor.path=qwen2.5-1.5b train.batch_size=6 workload.response_tokens=1024",
]
# Not for PPO: with offload in play, its five calls have too many plans to enumerate.
_TIGHT = [
    "models.actor.path=llama-3.2-3b train.batch_size=64 workload.response_tokens=128",
    "models.actor.path=llama-3.2-1b train.batch_size=64 workload.response_tokens=256 "
    "cluster.device_memory_gb=20",
]
_RESTARTS, _SEEDS, _ALLOWED_SECONDS = 30, 5, 10


def small_problems() -> list[str]:
    return [
        f"cluster=h100 algorithm={name} cluster.nodes={nodes} cluster.devices_per_node={each} "
        f"workload.prompt_tokens=256 {workload}"
        for name, nodes, each in _SMALL_CLUSTERS
        for workload in (_ROOMY if name == "ppo" else _ROOMY + _TIGHT)
    ]


def small() -> None:
    gaps = []
    for overrides in small_problems():
        problem = problem_of(overrides)
        if best := optimum(problem):
            planner = Planner(problem)
            found = planner.search().best
            gaps.append(found.step_seconds / best.step_seconds - 1 if found.fits else float("inf"))
            print(f"{gaps[-1]:7.2%} over the optimum in {planner.cpu_seconds:4.1f} s: {overrides}")
    within = sum(gap <= 0.01 for gap in gaps)
    print(f"{within} of {len(gaps)} are within 1% of the optimum; the worst is {max(gaps):.2%}.")


def restarts() -> None:
    problem = problem_of(f"{LARGE} cluster.nodes=16 train.batch_size=4096")
    runs = [_run(changed(problem, "search", seconds=_ALLOWED_SECONDS), n) for n in range(_SEEDS)]
    print("with 10 CPU-seconds:", ", ".join(f"{step:.2f} s in {spent:.1f}" for step, spent in runs))
    patient = Planner(changed(problem, "search", early_stop=False, seconds=1e9))
    best = inf
    for name, restart in (("the whole search", _whole), ("chains from random plans", _chains)):
        started = time.process_time()
        ends = [restart(patient, _SEEDS + number) for number in range(_RESTARTS)]
        best = min(best, *ends)
        print(
            f"{_RESTARTS} restarts of {name}, with no early stop: {min(ends):.2f} to "
            f"{max(ends):.2f} s a step, median {median(ends):.2f}, in "
            f"{(time.process_time() - started) / _RESTARTS:.0f} CPU-seconds each",
            flush=True,
        )
    print(f"The lower bound is {patient.lower_bound:.2f} s.")
    for seed, (step, spent) in enumerate(runs):
        print(f"seed {seed}: {step / best - 1:.2%} over their best in {spent:.1f} CPU-seconds")


def _whole(planner: Planner, seed: int) -> float:
    return planner.search(seed).best.step_seconds


def _chains(planner: Planner, seed: int) -> float:
    """Restarts of the whole search share their seeds, and so could share a blind spot."""
    space, random = planner.space, Random(seed)

    def anywhere(by_size: dict[int, list[Layout]]) -> Layout:
        size = random.choice(list(by_size))
        return moved(by_size[size][0], random.choice(first_devices(space.problem, size)))

    graph = space.problem.graph
    starts = [Candidate.plain(graph, list(map(anywhere, space.layouts))) for _ in TEMPERATURES]
    objective = Objective(planner.estimator, planner.estimator.estimate(starts[0]), lambda: False)
    parallel_tempering(space, objective, starts, planner.budget(), random)
    return objective.best.step_seconds if objective.best.fits else inf


def scale() -> None:
    """The largest cluster comes twice: with the default clock, and with time to end by itself."""
    for nodes, each, seconds in ((3, 8, 0), (5, 8, 0), (8, 4, 0), (128, 8, 0), (128, 8, 600)):
        size = f"cluster.nodes={nodes} cluster.devices_per_node={each}"
        problem = problem_of(f"{LARGE} {size} train.batch_size={32 * nodes * each}")
        planner = Planner(problem, seconds=seconds)
        found = planner.search()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"{nodes} × {each} GPUs: {found.best.step_seconds:.1f} s a step, "
            f"{found.best.step_seconds / planner.lower_bound - 1:.0%} over the lower bound, from "
            f"{found.proposals:,} proposals in {planner.cpu_seconds:.1f} CPU-seconds and "
            f"{peak:.2f} GB{' (out of time)' if found.timed_out else ''}"
        )


def _run(problem: Problem, seed: int) -> tuple[float, float]:
    start = time.process_time()
    return Planner(problem).search(seed).best.step_seconds, time.process_time() - start


if __name__ == "__main__":
    parts = {"small": small, "restarts": restarts, "scale": scale}
    for part in sys.argv[1:] or parts:
        parts[part]()
