"""The layouts that a call may be given: part of one node, or whole nodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import inf

from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimator
from search.estimate.problem import Problem
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout


def mesh_sizes(problem: Problem) -> list[int]:
    per_node = problem.devices_per_node
    return [*range(1, per_node), *range(per_node, problem.devices + 1, per_node)]


def first_devices(problem: Problem, size: int) -> list[int]:
    per_node = problem.devices_per_node
    nodes = range(0, problem.devices - max(size, per_node) + 1, per_node)
    return [node + offset for node in nodes for offset in range(max(1, per_node - size + 1))]


def is_mesh(problem: Problem, devices: range) -> bool:
    """Whether a call may have these devices: part of one node, or whole nodes."""
    per_node = problem.devices_per_node
    if not devices or devices.start < 0 or devices.stop > problem.devices:
        return False
    whole = devices.start % per_node == devices.stop % per_node == 0
    return whole or devices.start // per_node == devices[-1] // per_node


def layouts_of(problem: Problem, size: int, *specs: ModelSpec) -> Iterator[Layout]:
    """Every layout of `size` devices from device 0. A tp group lies in one node, or fills two.

    ep leaves no rank without an expert, in those of the models that have any.
    """
    per_node = problem.devices_per_node
    for tp in range(1, min(size, 2 * per_node, *(spec.max_tp for spec in specs)) + 1):
        if size % tp == 0 and (size <= per_node or per_node % tp == 0 or tp == 2 * per_node):
            for pp in range(1, min(size // tp, *(len(spec.layers) for spec in specs)) + 1):
                if size // tp % pp == 0:
                    yield from expert_splits(Layout(dp=size // tp // pp, tp=tp, pp=pp), *specs)


def expert_splits(layout: Layout, *specs: ModelSpec) -> list[Layout]:
    """The layout with each ep that is worth trying, from 1 up."""
    experts = min((spec.experts.count for spec in specs if spec.experts), default=1)
    degrees = range(1, max(1, min(layout.dp, experts // layout.tp)) + 1)
    return [replace(layout, ep=ep) for ep in degrees if layout.dp % ep == 0]


def suited(estimator: Estimator, layouts: Iterable[Layout]) -> tuple[Layout, ...]:
    """The calls' layouts, without ep where a call's model has no experts."""
    specs = estimator.problem.specs
    return tuple(
        layout if layout.ep == 1 or specs[model].experts else replace(layout, ep=1)
        for layout, model in zip(layouts, estimator.models, strict=True)
    )


def moved(layout: Layout, first_device: int) -> Layout:
    return Layout(first_device=first_device, dp=layout.dp, tp=layout.tp, pp=layout.pp, ep=layout.ep)


class Space:
    """For each placed call and mesh size, the layouts that fit by themselves, the fastest first.

    Once `out_of_time` says so, the sizes that are still unpriced are left out. With
    `shortlist`, only the layouts that it gives for a call's name and a size are priced.
    """

    def __init__(
        self,
        estimator: Estimator,
        out_of_time: Callable[[], bool] = lambda: False,
        shortlist: Callable[[str, int], Iterable[Layout]] | None = None,
    ) -> None:
        self.estimator, self.problem = estimator, estimator.problem
        self.layouts: list[dict[int, list[Layout]]] = [{} for _ in estimator.models]
        self.floors: list[dict[int, float]] = [{} for _ in estimator.models]
        self.left_out: list[int] = []
        devices = self.problem.devices
        # The whole cluster first, then its halves, quarters and so on.
        for size in sorted(mesh_sizes(self.problem), key=lambda n: (devices % n > 0, -n)):
            if size < devices and out_of_time():
                self.left_out.append(size)
            else:
                self._price(size, shortlist)
        self.sizes = sorted(set(mesh_sizes(self.problem)) - set(self.left_out))

    def fetches(self, candidate: Candidate, call: int) -> bool:
        """Whether the call's weights or state have to be brought to it."""
        graph, home = self.estimator.graph, self.estimator.home[self.estimator.models[call]]
        away = candidate.layouts[call] != candidate.layouts[home]
        return (away and not graph.calls[graph.placed[call]].base_only) or candidate.offload[call]

    def with_layout(self, candidate: Candidate, call: int, layout: Layout) -> Candidate:
        """With a host optimizer too, if that is how the layout earned its rank."""
        candidate, estimator = candidate.with_call(call, layouts=layout), self.estimator
        name = estimator.graph.placed[call]
        if call in estimator.may_stream and estimator.prices.call(name, layout).prefers_host:
            return candidate.with_host_optimizer(call, True)
        return candidate

    def mirrored(self, layout: Layout) -> Layout:
        """The same layout at the other end of the cluster."""
        return moved(layout, self.problem.devices - layout.devices.stop)

    def normalize(self, candidate: Candidate) -> Candidate:
        """The candidate without an ep that has nothing to split, or a prefetch nothing to fetch."""
        candidate = candidate._replace(layouts=suited(self.estimator, candidate.layouts))
        if self.estimator.graph.adapted:  # A base's offload is said once, by its first call.
            estimator, offload = self.estimator, candidate.offload
            away = {
                estimator.index[base.call] for base in estimator.bases(candidate) if base.offload
            }
            away.update(home for home in estimator.home.values() if offload[home])
            candidate = candidate._replace(offload=tuple(n in away for n in range(len(offload))))
        prefetch = (
            n and n * self.fetches(candidate, call) for call, n in enumerate(candidate.prefetch)
        )
        return candidate._replace(prefetch=tuple(prefetch))

    def _price(self, size: int, shortlist: Callable[[str, int], Iterable[Layout]] | None) -> None:
        estimator = self.estimator
        for index, name in enumerate(estimator.graph.placed):
            spec = self.problem.specs[estimator.models[index]]
            offered = shortlist(name, size) if shortlist else layouts_of(self.problem, size, spec)
            floors = {
                layout: floor
                for layout in offered
                if (floor := estimator.prices.call(name, layout).floor) < inf
            }
            if floors:
                self.layouts[index][size] = sorted(floors, key=floors.__getitem__)
                self.floors[index][size] = min(floors.values())
