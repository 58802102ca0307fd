"""Seeds for the search: the cluster cut in two, with each call on one side or on both.

Such plans lie many moves apart, so an MCMC chain seldom gets from one to another.
"""

from math import inf
from random import Random

import numpy as np

from search.bounds import least_slowdown
from search.cycles import Cycles
from search.estimate.candidate import Candidate
from search.plan.graph import Graph, Kind
from search.plan.placement import Layout
from search.space import Space, is_mesh, moved

# Left, right and both are 1, 2 and 3, so that sides which share devices share a bit.
_LEFT, _RIGHT = 1, 2
# Beyond these, a sample is ranked.
_MAX_ARRANGEMENTS, _MAX_ORDERS = 50_000, 24
_NEARLY_FASTEST = 1.02


def seeds(space: Space, random: Random, count: int) -> list[tuple[float, Candidate]]:
    """The `count` candidates with the lowest bounds on their step time, each after its bound."""
    graph, devices = space.estimator.graph, space.problem.devices
    borders, sides = _arrangements(space, random)
    sizes = np.choose(sides - 1, [borders, devices - borders, devices])
    floors = np.full((len(sides), devices + 1), inf)
    for row, by_size in zip(floors, space.floors, strict=True):
        row[list(by_size)] = list(by_size.values())
    seconds = np.take_along_axis(floors, sizes, axis=1)
    possible = (seconds < inf).all(axis=0)
    seconds[:, ~possible] = 1
    orders, bound = _orders(graph, random), Cycles(graph, graph.placed).bound
    numbered = ([space.estimator.index[name] for name in order] for order in orders)
    cycles = np.array([bound(order, [*seconds], [*sides.astype(np.int8)]) for order in numbered])
    bounds = np.where(possible, cycles.min(axis=0) * least_slowdown(space.estimator), inf)

    def candidate(number: int) -> Candidate:
        firsts = np.where(sides[:, number] == _RIGHT, borders[number], 0).tolist()
        own = enumerate(zip(sizes[:, number].tolist(), firsts, strict=True))
        layouts = tuple(
            moved(_leanest_fast_layout(space, call, size), first) for call, (size, first) in own
        )
        prefetch, order = (1,) * len(layouts), orders[cycles[:, number].argmin()]
        seed = Candidate.plain(graph, layouts)._replace(prefetch=prefetch, order=order)
        for call in space.estimator.may_stream:
            seed = space.with_layout(seed, call, layouts[call])
        return space.normalize(seed)

    best = np.argsort(bounds, kind="stable")[:count]
    return [(float(bounds[number]), candidate(number)) for number in best if bounds[number] < inf]


def _leanest_fast_layout(space: Space, call: int, size: int) -> Layout:
    """Of the layouts that are about the fastest, the one that leaves most memory to the others."""
    name, limit = space.estimator.graph.placed[call], space.floors[call][size] * _NEARLY_FASTEST
    ranked = space.layouts[call][size]
    fast = (each for each in ranked if space.estimator.prices.call(name, each).floor <= limit)
    return min(fast, key=lambda layout: (layout.degree("edp"), layout.dp))


def _arrangements(space: Space, random: Random) -> tuple[np.ndarray, np.ndarray]:
    """The cuts, [arrangements], and sides, [calls, arrangements]. Left is the larger side."""
    problem, calls = space.problem, len(space.layouts)
    borders = [
        border
        for border in range(-(-problem.devices // 2), problem.devices)
        if is_mesh(problem, range(border)) and is_mesh(problem, range(border, problem.devices))
    ]
    # The last choice of sides has all calls on all devices. It needs no border, and comes once.
    divided = 3**calls - 1
    total = len(borders) * divided
    numbers = set(random.sample(range(total), min(total, _MAX_ARRANGEMENTS)))
    if (graph := problem.graph).staleness.lag:  # No sample may miss generation beside the rest.
        generates = np.array([graph.calls[name].kind is Kind.GENERATE for name in graph.placed])
        for own, rest in ((_LEFT, _RIGHT), (_RIGHT, _LEFT)):
            choice = (np.where(generates, own, rest) - 1) @ 3 ** np.arange(calls)
            numbers.update(range(choice, total, divided))
    which, choices = np.divmod(np.array(sorted(numbers), int), divided)
    sides = np.append(choices, divided) // 3 ** np.arange(calls)[:, None] % 3 + 1
    return np.append(np.array(borders, int)[which], 0), sides


def _orders(graph: Graph, random: Random) -> list[tuple[str, ...]]:
    orders: list[tuple[str, ...]] = [()]
    for _ in graph.placed:
        orders = [
            (*order, name)
            for order in orders
            for name in graph.placed
            if name not in order and graph.ancestors[name].intersection(graph.placed) <= {*order}
        ]
        if len(orders) > _MAX_ORDERS:
            orders = [orders[0], *random.sample(orders[1:], _MAX_ORDERS - 1)]
    return orders
