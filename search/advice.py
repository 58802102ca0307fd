"""When a plan does not fit: what is too large, and what would fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conf.schema import MAX_DEVICES
from search import baselines
from search.costs.shard_sizes import parameters
from search.estimate.estimator import Estimator
from search.estimate.prediction import fullest
from search.estimate.problem import GB, Problem
from search.planner import Planner, Priced
from search.space import layouts_of

_MAX_NODES = 512
# Larger clusters are only tried with one layout for all calls.
_SEARCHED_DEVICES = 64
_PROPOSALS = 2000
_LENGTH_STEPS = 32
# A plan that the closed forms put further over the memory, as a share of it, is not traced.
_NEAR_MISS = 0.15

Fits = Callable[[Problem], bool]


def too_large(priced: Priced) -> str:
    peak = fullest(priced.estimator, priced.estimate)
    parts = sorted(peak.parts.items(), key=lambda part: -part[1])
    return (
        f"device {peak.device} would need {gigabytes(peak.total)} during {peak.action} "
        f"({', '.join(f'{name} {gigabytes(size)}' for name, size in parts)}), "
        f"and has {gigabytes(priced.estimator.problem.memory_bytes / GB)}"
    )


def gigabytes(size: float) -> str:
    if size < 1e-3:
        return f"{size * 1e6:.0f} kB"
    if size < 0.9995:
        return f"{size * 1e3:.3g} MB"
    return f"{size:,.1f} GB" if size >= 10 else f"{size:.3g} GB"


def is_hopeless(problem: Problem) -> bool:
    """Whether the trained weights, and one model's training state, outweigh all the devices."""
    size = problem.profile.element_bytes
    counts = [parameters(problem.specs[model]) for model in problem.graph.trained]
    needed = size * sum(counts) + (12 if size == 4 else 16) * max(counts, default=0)
    return needed > problem.devices * problem.memory_bytes


def remedies(problem: Problem, fits: Fits, nearest: Priced | None = None) -> str:
    """Changes of one setting with which some plan fits."""
    found = [f"cluster.nodes={nodes}" for nodes in [_min_nodes(problem, fits)] if nodes]
    found += [] if is_hopeless(problem) else _shorter(problem, fits)
    if nearest and problem.config.cluster.device_memory_gb:
        needed = fullest(nearest.estimator, nearest.estimate).total
        found.append(f"cluster.device_memory_gb={needed * 1.01:.3g}, if the devices have that")
    if found:
        return f"It fits with {', or with '.join(found)}."
    return "Use devices with more memory, or a smaller model."


def something_fits(problem: Problem, exact: Callable[[Priced], Priced]) -> bool:
    """A quick search. As in planning, a near miss is judged by its `exact` price."""
    if is_hopeless(problem):
        return False
    estimator, misses = Estimator(problem), []
    for layout in reversed(list(layouts_of(problem, problem.devices, *problem.specs.values()))):
        misses.append(baselines.colocated(estimator, layout))
        if misses[-1].fits:
            return True
    if problem.devices <= _SEARCHED_DEVICES:
        misses.append(Planner(changed(problem, "search", proposals=_PROPOSALS)).search().best)
    best = min(misses, key=baselines.sort_key, default=None)
    if best is None or best.excess > _NEAR_MISS:
        return False
    return best.fits or exact(Priced(estimator, best)).estimate.fits


def changed(problem: Problem, section: str, **values: Any) -> Problem:
    edited: dict[str, Any] = {section: replace(getattr(problem.config, section), **values)}
    return replace(problem, config=replace(problem.config, **edited))


def _min_nodes(problem: Problem, something_fits: Fits) -> int | None:
    def fits(nodes: int) -> bool:
        return something_fits(changed(problem, "cluster", nodes=nodes))

    low = high = problem.config.cluster.nodes
    limit = min(_MAX_NODES, MAX_DEVICES // problem.devices_per_node)
    while (high := min(1 << high.bit_length(), limit)) > low:
        if fits(high):
            return _bisect(fits, good=high, bad=low)
        low = high
    return None


def _shorter(problem: Problem, fits: Fits) -> list[str]:
    workload = problem.config.workload
    lengths = [
        ("prompt_tokens", "data.max_prompt_tokens", problem.prompts.max),
        ("response_tokens", "generation.max_new_tokens", problem.generated.max),
    ]
    return [
        f"{f'workload.{name}' if getattr(workload, name) else otherwise}={tokens}"
        for name, otherwise, limit in lengths
        if (tokens := _longest(problem, fits, name, limit))
    ]


def _longest(problem: Problem, something_fits: Fits, name: str, longest: int) -> int | None:
    """The most tokens that fit, in steps of a share of `longest`."""
    grain = max(1, longest // _LENGTH_STEPS)

    def fits(steps: int) -> bool:
        trial = changed(problem, "workload", **{name: steps * grain})
        if name == "response_tokens":
            limit = min(steps * grain, problem.config.generation.max_new_tokens)
            trial = changed(trial, "generation", max_new_tokens=limit, min_new_tokens=0)
        return something_fits(trial)

    return grain * _bisect(fits, good=1, bad=longest // grain) if fits(1) else None


def _bisect(holds: Callable[[int], bool], *, good: int, bad: int) -> int:
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
