"""Finds how good a sketch can get while each call keeps its devices."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from search.estimate.sketch import Sketch
from search.judge import Judge
from search.moves import MOST_PREFETCH
from search.space import Space, moved

# The sketches that differ from a given one in a single choice.
Choice = Callable[[Sketch], Iterator[Sketch]]
_LAYOUTS_TRIED = 4
_PRESSURES = (0.02, 0.1, 0.5, 3.0, 3.0)


class Descent:
    def __init__(self, space: Space, judge: Judge) -> None:
        self._space, self._judge, self._estimator = space, judge, space.estimator
        calls, homes = range(len(space.layouts)), self._estimator.home.values()
        self._choices: list[Choice] = [
            *(partial(self._offloads, home) for home in homes),
            *(partial(self._layouts, call) for call in calls),
            *(partial(self._prefetches, call) for call in calls),
            *(partial(self._orders, position) for position in calls[1:]),
            self._mirrors,
        ]

    def race(self, sketches: Sequence[Sketch], winners: int) -> list[Sketch]:
        """Each round improves all that are left, and keeps the better half. The best comes first.

        Memory counts for little at first, or a sketch would give up its overlaps to fit at once.
        """
        field = list(sketches)
        for pressure in _PRESSURES:
            costs = dict(self.improve(sketch, pressure) for sketch in field)
            field = sorted(costs, key=costs.__getitem__)[: max(winners, len(costs) // 2)]
        return field[:winners]

    def improve(self, sketch: Sketch, pressure: float) -> tuple[Sketch, float]:
        """Makes each choice anew, in turn. The sketch comes with its cost."""
        least = self._judge.cost(sketch, pressure)
        for choice in self._choices if self._judge.has_time() else ():
            for other in map(self._space.tidy, choice(sketch)):
                if (cost := self._judge.cost(other, pressure, least)) < least:
                    sketch, least = other, cost
        return sketch, least

    def _offloads(self, home: int, sketch: Sketch) -> Iterator[Sketch]:
        for early in range(1 if sketch.offload[home] else 2):
            yield sketch.with_call(home, offload=not sketch.offload[home], prefetch=early)

    def _layouts(self, call: int, sketch: Sketch) -> Iterator[Sketch]:
        """The fastest few, and those of the model's other calls there, which need no copy."""
        mesh, models = sketch.layouts[call].devices, self._estimator.models
        ranked = self._space.layouts[call].get(len(mesh), [])[:_LAYOUTS_TRIED]
        siblings = (
            layout
            for layout, model in zip(sketch.layouts, models, strict=True)
            if model == models[call] and layout.devices == mesh
        )
        for layout in dict.fromkeys([*(moved(each, mesh.start) for each in ranked), *siblings]):
            if layout != sketch.layouts[call]:
                yield sketch.with_call(call, layouts=layout)

    def _prefetches(self, call: int, sketch: Sketch) -> Iterator[Sketch]:
        for early in range(MOST_PREFETCH + 1) if self._space.fetches(sketch, call) else ():
            if early != sketch.prefetch[call]:
                yield sketch.with_call(call, prefetch=early)

    def _mirrors(self, sketch: Sketch) -> Iterator[Sketch]:
        """A pipeline's first stages hold more than its last, so it matters who shares them."""
        yield sketch._replace(layouts=tuple(map(self._space.mirrored, sketch.layouts)))

    def _orders(self, position: int, sketch: Sketch) -> Iterator[Sketch]:
        order = sketch.order
        first, second = order[position - 1 : position + 1]
        if first not in self._estimator.graph.ancestors[second]:
            yield sketch._replace(
                order=(*order[: position - 1], second, first, *order[position + 1 :])
            )
