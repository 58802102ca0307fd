"""Planning problems from command-line overrides, and their optimum by enumeration."""

from dataclasses import replace
from itertools import permutations, product
from math import inf

from conf.compose import compose
from search.bounds import SketchBound
from search.costs.datasheet import datasheet
from search.costs.profile import Profile
from search.estimate.estimator import Estimate, Estimator
from search.estimate.problem import Problem
from search.estimate.sketch import Sketch
from search.moves import MOST_PREFETCH
from search.plan.graph import Graph
from search.plan.graph_config import build_graph
from search.space import first_devices, layouts_of, mesh_sizes
from toolkit.defaults import with_defaults
from toolkit.models import find_shapes


def problem_of(overrides: str, profile: Profile | None = None) -> Problem:
    """With no profile given, the cluster's datasheet."""
    config = with_defaults(compose(overrides.split()))
    return Problem(
        config=config,
        graph=build_graph(config),
        shapes=find_shapes(config),
        profile=profile or datasheet(config),
    )


def optimum(problem: Problem) -> Estimate | None:
    """Tries every layout, order, offload and prefetch, but for those that a bound rules out."""
    estimator, graph = Estimator(problem), problem.graph
    layouts = [
        [
            replace(layout, first_device=first)
            for size in mesh_sizes(problem)
            for layout in layouts_of(problem, size, problem.shapes[model])
            for first in first_devices(problem, size)
        ]
        for model in estimator.models
    ]
    bound, best = SketchBound(estimator), None
    sketches = (
        Sketch.plain(graph, chosen)._replace(order=order)
        for order in _orders(graph)
        for chosen in product(*layouts)
    )
    for floor, sketch in sorted(((bound(each), each) for each in sketches), key=lambda p: p[0]):
        if floor >= (best.step_seconds if best else inf):
            break
        for variant in _variants(estimator, sketch):
            estimate = estimator.estimate(variant)
            if estimate.fits and estimate.step_seconds < (best.step_seconds if best else inf):
                best = estimate
    return best


def _orders(graph: Graph) -> list[tuple[str, ...]]:
    return [
        order
        for order in permutations(graph.placed)
        if not any(graph.ancestors[name].intersection(order[n:]) for n, name in enumerate(order))
    ]


def _variants(estimator: Estimator, sketch: Sketch) -> list[Sketch]:
    homes = [estimator.home[model] for model in estimator.models]
    variants = []
    for offload in product(*([False, True] if n == h else [False] for n, h in enumerate(homes))):
        fetches = (
            offload[n] or sketch.layouts[n] != sketch.layouts[h] for n, h in enumerate(homes)
        )
        for prefetch in product(*(range(MOST_PREFETCH + 1 if each else 1) for each in fetches)):
            variants.append(sketch._replace(offload=offload, prefetch=prefetch))
    return variants
