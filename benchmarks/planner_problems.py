"""Planning problems from command-line overrides, and their optimum by enumeration."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from math import inf

from conf.compose import compose
from search.bounds import CandidateBound
from search.costs.datasheet import datasheet
from search.costs.profile import Profile
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimate, Estimator
from search.estimate.problem import Problem
from search.moves import MAX_PREFETCH
from search.plan.graph import Graph
from search.plan.graph_config import build_graph
from search.space import first_devices, layouts_of, mesh_sizes
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.models import find_specs


def problem_of(overrides: str, profile: Profile | None = None) -> Problem:
    """With no profile given, the cluster's datasheet."""
    config = with_defaults(compose(overrides.split()))
    return Problem(
        config=config,
        graph=build_graph(config),
        specs=find_specs(config),
        profile=profile or datasheet(config),
    )


def optimum(problem: Problem) -> Estimate | None:
    """Tries every layout, order, offload and prefetch, but for those that a bound rules out."""
    estimator, graph = Estimator(problem), problem.graph
    layouts = [
        [
            replace(layout, first_device=first)
            for size in mesh_sizes(problem)
            for layout in layouts_of(problem, size, problem.specs[model])
            for first in first_devices(problem, size)
        ]
        for model in estimator.models
    ]
    bound = CandidateBound(estimator)
    best: Estimate | None = None

    def limit() -> float:
        return best.step_seconds if best else inf

    candidates = (
        Candidate.plain(graph, chosen)._replace(order=order)
        for order in _orders(graph)
        for chosen in product(*layouts)
    )
    for floor, candidate in sorted(
        ((bound(each), each) for each in candidates), key=lambda p: p[0]
    ):
        if floor >= limit():
            break
        for placed in _places(estimator, candidate):
            # A prefetch takes memory, so it never lets a call run with a faster option.
            plain = estimator.estimate(placed)
            if not plain.fits or bound(candidate, plain.picks) >= limit():
                continue
            estimates = [
                estimator.estimate(each) for each in _prefetches(estimator, plain.candidate)
            ]
            fastest = min((e for e in estimates if e.fits), key=lambda each: each.step_seconds)
            best = fastest if fastest.step_seconds < limit() else best
            if placed == candidate and all(e.fits and not any(e.picks.values()) for e in estimates):
                break  # Memory is to spare, so the host could only cost time.
    return best


def _orders(graph: Graph) -> list[tuple[str, ...]]:
    return [
        order
        for order in permutations(graph.placed)
        if not any(graph.ancestors[name].intersection(order[n:]) for n, name in enumerate(order))
    ]


def _places(estimator: Estimator, candidate: Candidate) -> list[Candidate]:
    """Every choice of what is offloaded, and of which optimizers are on the host."""
    found = [candidate]
    for home in estimator.offloadable(candidate):
        hosted = [each.with_host_optimizer(home, True) for each in found]
        found += [each.with_call(home, offload=True) for each in found]
        found += hosted if home in estimator.may_stream else []
    return found


def _prefetches(estimator: Estimator, candidate: Candidate) -> Iterator[Candidate]:
    homes = [candidate.layouts[estimator.home[model]] for model in estimator.models]
    calls = zip(candidate.layouts, homes, candidate.offload, strict=True)
    counts = (range(MAX_PREFETCH + 1 if away or own != home else 1) for own, home, away in calls)
    return (candidate._replace(prefetch=each) for each in product(*counts))
