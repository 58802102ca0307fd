"""The plans that people write by hand, each with its best micro-batches and offload."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import combinations, groupby, permutations
from math import inf, sqrt

from search.bounds import CandidateBound
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimate, Estimator
from search.estimate.problem import GB
from search.plan.graph import Kind
from search.plan.placement import Layout
from search.space import Space, expert_splits, layouts_of, moved, suited

# The number of devices of each group of calls.
Sizes = tuple[int, ...]


def sort_key(estimate: Estimate) -> tuple[float, float]:
    return estimate.excess, estimate.step_seconds


def best_offload(
    estimator: Estimator, candidate: Candidate, free: Collection[int] | None = None
) -> Estimate:
    """Tries offload on the `free` calls, and then host optimizers, where memory is short."""
    best = _offloading(estimator, candidate, free)
    calls = [call for call in estimator.may_stream if call not in candidate.host_optimizer]
    # One may also take the place of an offload that was tried here.
    moving = [n for n in calls if best.candidate.offload[n] and not candidate.offload[n]]
    for chosen in _subsets(sorted({*moving, *_could_make_room(estimator, best, calls)})):
        hosted = reduce(lambda each, call: each.with_host_optimizer(call, True), chosen, candidate)
        best = min(best, _offloading(estimator, hosted, free), key=sort_key)
    return best


def _offloading(
    estimator: Estimator, candidate: Candidate, free: Collection[int] | None = None
) -> Estimate:
    """Tries offload on the `free` calls, where the plan does not fit or run at its best without."""
    plain = estimator.estimate(candidate)
    homes = [home for home in estimator.offloadable(candidate) if free is None or home in free]
    homes = [home for home in homes if home not in candidate.host_optimizer]
    estimates = [plain]
    for chosen in _subsets(_could_make_room(estimator, plain, homes)):
        offload = tuple(given or n in chosen for n, given in enumerate(candidate.offload))
        estimates.append(estimator.estimate(candidate._replace(offload=offload)))
    return min(estimates, key=sort_key)


def _subsets(calls: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """All but the empty one, the smallest first."""
    return (each for count in range(len(calls)) for each in combinations(calls, count + 1))


def best_ep(
    estimator: Estimator, candidate: Candidate, calls: Collection[int], free: Collection[int]
) -> Estimate:
    """Chooses the ep of `calls`: first one limit for all, which saves copies, then each its own."""
    specs, given = estimator.problem.specs, candidate.layouts
    splits = {n: expert_splits(given[n], specs[estimator.models[n]]) for n in calls}

    @cache
    def priced(layouts: tuple[Layout, ...]) -> Estimate:
        return best_offload(estimator, candidate._replace(layouts=layouts), free)

    def up_to(ep: int) -> tuple[Layout, ...]:
        return tuple(
            [each for each in splits[n] if each.ep <= ep][-1] if n in splits else layout
            for n, layout in enumerate(given)
        )

    limits = sorted({each.ep for own in splits.values() for each in own})
    best = min(map(priced, [given, *map(up_to, limits)]), key=sort_key)
    for call, own in splits.items():
        others = (best.candidate.with_call(call, layouts=each).layouts for each in own)
        best = min([best, *map(priced, others)], key=sort_key)
    return best


def _could_make_room(estimator: Estimator, estimate: Estimate, calls: Iterable[int]) -> list[int]:
    """Those on a device that overflows or where a call is short of memory; for a full host, all."""
    if estimate.host_bytes > estimator.problem.host_limit.gb * GB:
        return list(calls)
    devices = cramped_devices(estimator, estimate)
    devices.update((estimate.used.max(axis=0) > estimator.resident.usable).nonzero()[0].tolist())
    return [n for n in calls if not devices.isdisjoint(estimate.candidate.layouts[n].devices)]


def cramped_devices(estimator: Estimator, estimate: Estimate) -> set[int]:
    """Those of the calls that would be faster with more memory."""
    devices: set[int] = set()
    for name, layout in zip(estimator.graph.placed, estimate.candidate.layouts, strict=True):
        seconds = estimator.prices.call(name, layout).options.seconds
        if seconds[estimate.picks[name]] > seconds[0]:
            devices.update(layout.devices)
    return devices


def colocated(estimator: Estimator, layout: Layout) -> Estimate:
    return best_offload(estimator, _all_in(estimator, layout))


def _all_in(estimator: Estimator, layout: Layout) -> Candidate:
    return Candidate.plain(estimator.graph, suited(estimator, [layout] * len(estimator.models)))


def heuristic(estimator: Estimator) -> Estimate:
    """All calls on all devices: the largest tp within a node, the lowest pp that fits, then dp.

    Experts get the best ep. Where none fits, this gives the one that comes nearest.
    """
    problem = estimator.problem
    layouts = layouts_of(problem, problem.devices, *problem.specs.values())
    within = [each for each in layouts if each.tp <= problem.devices_per_node]
    tp = max(each.tp for each in within)
    widest = (each for each in within if each.tp == tp)
    by_pp = [list(splits) for _, splits in groupby(widest, lambda each: each.pp)]

    def best(splits: list[Layout]) -> Estimate:
        return min((colocated(estimator, layout) for layout in splits), key=sort_key)

    # By hand, one adds stages before one moves the optimizer to the host.
    for splits in by_pp:
        if any(_offloading(estimator, _all_in(estimator, layout)).fits for layout in splits):
            return best(splits)
    tried = []
    for splits in by_pp:
        tried.append(best(splits))
        if tried[-1].fits:
            break
    return min(tried, key=sort_key)


def uniform(space: Space) -> Estimate | None:
    """The best single layout for all calls."""
    estimator, problem = space.estimator, space.problem
    bound = CandidateBound(estimator)
    floors = {
        layout: bound(_all_in(estimator, layout))
        for size in space.sizes
        for layout in layouts_of(problem, size, *problem.specs.values())
    }
    best = None
    for layout in sorted(floors, key=floors.__getitem__):
        floor = floors[layout]
        if floor == inf or (best and best.fits and floor >= best.step_seconds):
            break
        best = _best([best, colocated(estimator, layout)])
    return best


def split(space: Space) -> Estimate | None:
    """Each model on devices of its own, in one layout. None where there are too few devices.

    With a lag, a model's generation has devices of its own too, if that fits.
    """
    graph = space.estimator.graph

    def groups(*, apart: bool) -> list[list[str]]:
        found: dict[tuple[str | None, bool], list[str]] = {(m, False): [] for m in graph.models}
        for call in (graph.calls[name] for name in graph.placed):
            found.setdefault((call.model, apart and call.kind is Kind.GENERATE), []).append(
                call.name
            )
        return list(filter(None, found.values()))

    beside = _separate(space, groups(apart=True)) if graph.staleness.lag else None
    if beside and beside.fits:
        return beside
    return _best([beside, _separate(space, groups(apart=False))])


def _separate(space: Space, groups: list[list[str]]) -> Estimate | None:
    """Each group of one model's calls on devices of its own, in one layout.

    The sizes are found roughly by the cycle bound, which is cheap, and then by estimates.
    """
    estimator, problem, graph = space.estimator, space.problem, space.estimator.graph
    layouts, bound = [_own_layouts(space, names) for names in groups], CandidateBound(estimator)
    if not all(layouts):
        return None

    def place(sizes: Sizes) -> Candidate | None:
        firsts = _pack(sizes, problem.config.cluster.nodes, problem.devices_per_node)
        if firsts is None:
            return None
        own = zip(groups, layouts, sizes, firsts, strict=True)
        at = {call: moved(each[n], first) for names, each, n, first in own for call in names}
        return Candidate.plain(graph, [at[name] for name in graph.placed])

    @cache
    def floor(sizes: Sizes) -> float:
        return bound(candidate) if (candidate := place(sizes)) else inf

    @cache
    def priced(sizes: Sizes) -> Estimate | None:
        return best_offload(estimator, candidate) if (candidate := place(sizes)) else None

    def faster(trial: Sizes, sizes: Sizes) -> bool:
        if floor(trial) == inf or not (best := priced(sizes)):
            return floor(trial) < inf
        found = None if best.fits and floor(trial) >= best.step_seconds else priced(trial)
        return bool(found and sort_key(found) < sort_key(best))

    choices = [sorted(each) for each in layouts]
    work = [
        size * sum(estimator.prices.call(name, own[size]).floor for name in names)
        for names, own, size in zip(groups, layouts, map(max, choices), strict=True)
    ]
    ends = []
    for start in tuple(map(min, choices)), _shares(choices, work, problem.devices):
        rough = _trade_devices(start, choices, problem.devices, lambda a, b: floor(a) < floor(b))
        ends.append(priced(_trade_devices(rough, choices, problem.devices, faster)))
    return _best(ends)


def _shares(choices: list[list[int]], work: list[float], devices: int) -> Sizes:
    """Sizes by the root of each group's work, which is best where the groups run in turn.

    A descent from the smallest sizes can stall, as groups that run side by side gain only if all
    of them grow.
    """
    scale = devices / sum(map(sqrt, work))
    return tuple(
        max((size for size in own if size <= scale * sqrt(each)), default=own[0])
        for own, each in zip(choices, work, strict=True)
    )


def _trade_devices(
    sizes: Sizes, choices: list[list[int]], devices: int, better: Callable[[Sizes, Sizes], bool]
) -> Sizes:
    """Pairwise descent: two groups at a time divide the devices that the others leave."""
    pairs = list(permutations(range(len(sizes)), 2)) or [(0, 0)]
    improved = True
    while improved:
        improved = False
        for taker, giver in pairs:
            for size in choices[taker]:
                trial = [*sizes]
                trial[giver], trial[taker] = 0, size
                room = devices - sum(trial)
                for rest in reversed([n for n in choices[giver] if n <= room][-2:] or [0]):
                    trial[giver] = size if giver == taker else rest
                    if trial[giver] and better(tuple(trial), sizes):
                        sizes, improved = tuple(trial), True
    return sizes


def _own_layouts(space: Space, names: list[str]) -> dict[int, Layout]:
    """For each size that is faster than all smaller ones, the best layout for a group's calls."""
    estimator = space.estimator
    trained = next((name for name in names if name in estimator.graph.trained.values()), None)

    def seconds(layout: Layout) -> float:
        return sum(estimator.prices.call(name, layout).floor for name in names)

    home = estimator.index[trained or names[0]]
    found, fastest = {}, inf
    for size, layouts in sorted(space.layouts[home].items()):
        best = min(layouts, key=seconds)
        if seconds(best) < fastest:
            found[size], fastest = best, seconds(best)
    return found


def _pack(sizes: Sequence[int], nodes: int, per_node: int) -> list[int] | None:
    """Each mesh's first device: the largest first, in the first node with room."""
    used, firsts = [0] * nodes, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        each, count = min(sizes[index], per_node), max(1, sizes[index] // per_node)
        node = next((n for n in range(nodes - count + 1) if used[n] + each <= per_node), None)
        if node is None:
            return None
        firsts[index] = node * per_node + used[node]
        used[node : node + count] = [used[node] + each] * count
    return firsts


def _best(estimates: Iterable[Estimate | None]) -> Estimate | None:
    return min((each for each in estimates if each), key=sort_key, default=None)
