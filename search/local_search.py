"""Coordinate descent over layouts, what the host holds, prefetch and order, on fixed meshes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from search.estimate.candidate import Candidate
from search.moves import MAX_PREFETCH
from search.objective import Objective
from search.space import Space, moved

# The candidates that differ from a given one in a single choice.
Neighbours = Callable[[Candidate], Iterator[Candidate]]
_LAYOUTS_TRIED = 4
_PENALTIES = (0.02, 0.1, 0.5, 3.0, 3.0)


class LocalSearch:
    def __init__(self, space: Space, objective: Objective) -> None:
        self._space, self._objective, self._estimator = space, objective, space.estimator
        calls, estimator = range(len(space.layouts)), self._estimator
        adapted = (call for call in calls if estimator.models[call] in estimator.graph.adapted)
        homes = dict.fromkeys((*estimator.home.values(), *adapted))
        self._choices: list[Neighbours] = [
            *(partial(self._offloads, home) for home in homes),
            *(partial(self._host_optimizers, call) for call in estimator.may_stream),
            *(partial(self._layouts, call) for call in calls),
            *(partial(self._prefetches, call) for call in calls),
            *(partial(self._orders, position) for position in calls[1:]),
            self._mirrors,
        ]

    def successive_halving(self, candidates: Sequence[Candidate], winners: int) -> list[Candidate]:
        """The best `winners`, best first. Each round improves all, and keeps the better half.

        The memory penalty starts low, or a candidate would give up its overlaps to fit at once.
        """
        remaining = list(candidates)
        for penalty in _PENALTIES:
            costs = dict(self.improve(candidate, penalty) for candidate in remaining)
            remaining = sorted(costs, key=costs.__getitem__)[: max(winners, len(costs) // 2)]
        return remaining[:winners]

    def improve(self, candidate: Candidate, penalty: float) -> tuple[Candidate, float]:
        """One sweep over all choices. Returns the best candidate seen, and its cost."""
        best_cost = self._objective.cost(candidate, penalty)
        for choice in self._choices if self._objective.has_time() else ():
            for other in map(self._space.normalize, choice(candidate)):
                if (cost := self._objective.cost(other, penalty, best_cost)) < best_cost:
                    candidate, best_cost = other, cost
        return candidate, best_cost

    def _offloads(self, home: int, candidate: Candidate) -> Iterator[Candidate]:
        if home not in self._estimator.offloadable(candidate):
            return
        for prefetch in range(1 if candidate.offload[home] else 2):
            yield candidate.with_offload_toggled(home, prefetch)

    def _host_optimizers(self, call: int, candidate: Candidate) -> Iterator[Candidate]:
        yield candidate.with_host_optimizer(call, call not in candidate.host_optimizer)

    def _layouts(self, call: int, candidate: Candidate) -> Iterator[Candidate]:
        """The mesh's fastest layouts, and those that another call of the model has there."""
        mesh, models = candidate.layouts[call].devices, self._estimator.models
        ranked = self._space.layouts[call].get(len(mesh), [])[:_LAYOUTS_TRIED]
        siblings = (
            layout
            for layout, model in zip(candidate.layouts, models, strict=True)
            if model == models[call] and layout.devices == mesh
        )
        for layout in dict.fromkeys([*(moved(each, mesh.start) for each in ranked), *siblings]):
            if layout != candidate.layouts[call]:
                yield self._space.with_layout(candidate, call, layout)

    def _prefetches(self, call: int, candidate: Candidate) -> Iterator[Candidate]:
        for prefetch in range(MAX_PREFETCH + 1) if self._space.fetches(candidate, call) else ():
            if prefetch != candidate.prefetch[call]:
                yield candidate.with_call(call, prefetch=prefetch)

    def _mirrors(self, candidate: Candidate) -> Iterator[Candidate]:
        """The mirror image. First stages need the most memory, so it matters who shares them."""
        yield candidate._replace(layouts=tuple(map(self._space.mirrored, candidate.layouts)))

    def _orders(self, position: int, candidate: Candidate) -> Iterator[Candidate]:
        order = candidate.order
        first, second = order[position - 1 : position + 1]
        if first not in self._estimator.graph.ancestors[second]:
            yield candidate._replace(
                order=(*order[: position - 1], second, first, *order[position + 1 :])
            )
