"""The cycle bound: a step lasts at least any cycle of waiting calls, over the steps that it spans.

An edge from a to b at a distance of d steps says that b starts after the a of d steps before.

| edge | distance |
|---|---|
| a key's writer to its reader | 0; from a round of generation, `generation.lag` |
| a model's update to its calls | 1; to a model that follows it, 0 |
| two calls that share a device | 0 in their order, and 1 against it |
| a call to itself | 1 |
| any call to any other | `STEPS_IN_FLIGHT` |
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import inf
from typing import Any

import numpy as np

from search.plan.graph import Graph, Kind
from search.plan.schedule import STEPS_IN_FLIGHT

# A number for one plan, or an array for many at once.
Each = Any


class Cycles:
    """The cycles through some of a graph's calls. The others pass on a wait, and take no time."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        distances = _distances(graph)
        self._same_step = [[distances[a, b] == 0 for a in names] for b in names]
        self._next_step = [[distances[a, b] <= 1 or a == b for a in names] for b in names]
        lags = graph.staleness.lag > 0
        self._lagged = [lags and graph.calls[name].kind is Kind.GENERATE for name in names]

    def bound(self, order: Sequence[int], seconds: Sequence[Each], devices: Sequence[Each]) -> Each:
        """The least step time. The arguments are those of `longest`."""
        lengths = self.longest(order, seconds, devices)
        return _largest(seconds)([length / steps for steps, length in lengths])

    def longest(
        self, order: Sequence[int], seconds: Sequence[Each], devices: Sequence[Each]
    ) -> list[tuple[int, Each]]:
        """The longest cycles, each as the steps that it spans and its seconds.

        `order` indexes the calls. `seconds` are positive and finite, and `devices` are bit masks.
        """
        largest = _largest(seconds)

        def after(ends: list[tuple[int, Each]], call: int, edges: list[list[bool]]) -> Each:
            """The last of the `ends` that `call` waits for, or 0."""
            waits, own = edges[call], devices[call]
            return largest([end if waits[n] else end * (devices[n] & own > 0) for n, end in ends])

        one, two, open_ended = [], [], []
        for position, first in enumerate(order):
            # From the start of `first` to each call's end, or 0 where it does not hold that up.
            ends = [(first, seconds[first])]
            for call in order[position + 1 :]:
                start = after(ends, call, self._same_step)
                ends.append((call, (start + seconds[call]) * (start > 0)))
            one.append(after(ends, first, self._next_step))
            open_ended += [end for _, end in ends]
            # A round's answers are trained in the next step, whose weights the round after needs.
            if self._lagged[first]:
                later = [(first, 0 * seconds[first])]
                for call in order:
                    waits = after(ends, call, self._next_step), after(later, call, self._same_step)
                    start = largest(waits)
                    later.append((call, (start + seconds[call]) * (start > 0)))
                two.append(after(later, first, self._next_step))
        spans = (1, one), (2, two), (STEPS_IN_FLIGHT, open_ended)
        return [(steps, largest(lengths)) for steps, lengths in spans if lengths]


def _largest(seconds: Sequence[Each]) -> Callable[[Sequence[Each]], Each]:
    return partial(reduce, np.maximum) if isinstance(seconds[0], np.ndarray) else max


def _distances(graph: Graph) -> dict[tuple[str, str], float]:
    """For two calls, the fewest steps after which the second waits for the first in any plan."""
    found = dict.fromkeys(product(graph.calls, graph.calls), inf)
    for name, call in graph.calls.items():
        if call.model in graph.updated and not call.base_only:
            found[graph.updated[call.model], name] = 1
        if call.filtered_by:
            found[call.filtered_by, name] = 0
        if call.source:
            found[graph.updated[call.source], name] = 0
        for writer in (graph.writers[key] for key in call.inputs if key in graph.writers):
            found[writer, name] = graph.staleness.lag * (graph.calls[writer].kind is Kind.GENERATE)
    for via, a, b in product(graph.calls, repeat=3):  # Floyd-Warshall.
        found[a, b] = min(found[a, b], found[a, via] + found[via, b])
    return found
