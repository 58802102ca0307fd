"""Lower bounds on the step time: of any plan, and of one candidate."""

from math import inf

import numpy as np

from search.cycles import Cycles
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimator
from search.plan.graph import Call
from search.plan.schedule import STEPS_IN_FLIGHT
from search.space import Space

_BLENDS = np.linspace(0, 1, 101)
# A plan may reach the bound, and its time is summed in another order.
_ROUNDING = 1e-12
# What a call that is not priced takes.
_NO_TIME = 1e-300


def lower_bound(space: Space, also: dict[str, tuple[int, float]] | None = None) -> float:
    """The best convex combination of the cycle bound and the total-work bound.

    A step lasts at least each of the two, and so any combination, even with every call on the
    number of devices that minimises that combination.

    A plan file may use meshes and settings that the space lacks. `also` adds such a way to run each
    call, as its devices and seconds.
    """
    estimator, graph = space.estimator, space.estimator.graph
    curves = {
        name: _floors(space, index, (also or {}).get(name))
        for name, index in estimator.index.items()
    }
    if any(len(sizes) == 0 for sizes, _ in curves.values()):
        return inf
    # By blend: the least total work.
    shares = {n: np.outer(1 - _BLENDS, s / space.problem.devices) for n, (s, _) in curves.items()}
    least = {name: (shares[name] * seconds).min(axis=1) for name, (_, seconds) in curves.items()}

    def added(call: Call, visits: int) -> np.ndarray:
        """What a call adds to that each time it lies on the cycle, if it does so `visits` times."""
        if call.name not in curves:
            return _BLENDS * (estimator.prices.on_host(call) if call.on_host else 0)
        weights = shares[call.name] + visits * _BLENDS[:, None]
        return ((weights * curves[call.name][1]).min(axis=1) - least[call.name]) / visits

    cycles, work, bound = Cycles(graph, graph.order), sum(least.values()), 0.0
    # A cycle may pass a call once in each of its steps, and each time on the same devices.
    for visits in range(1, STEPS_IN_FLIGHT + 1):
        each = [np.maximum(added(graph.calls[name], visits), _NO_TIME) for name in graph.order]
        # No two calls need share a device.
        for steps, own in cycles.longest(range(len(each)), each, [0] * len(each)):
            if steps == visits:
                bound = max(bound, ((work + own) / (1 - _BLENDS + _BLENDS * steps)).max())
    return float(bound) * least_slowdown(estimator) * (1 - _ROUNDING)


def least_slowdown(estimator: Estimator) -> float:
    """A profile may have seen ranks run faster side by side than alone."""
    return min(1.0, *estimator.contention.values) if estimator.contention else 1.0


class CandidateBound:
    """The cycle bound of one candidate.

    It ignores reallocation and the calls on the host, and takes a fraction of an estimate's time.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, graph = estimator, estimator.graph
        specs = [estimator.problem.specs[model] for model in estimator.models]
        self._limits = [(spec.max_tp, len(spec.layers)) for spec in specs]
        self._cycles, self._slowdown = Cycles(graph, graph.placed), least_slowdown(estimator)

    def __call__(self, candidate: Candidate, picks: dict[str, int] | None = None) -> float:
        """With `picks`, each call runs with that option instead."""
        estimator, seconds, masks = self._estimator, [], []
        for name, layout, (tp, pp) in zip(
            estimator.index, candidate.layouts, self._limits, strict=True
        ):
            if layout.tp > tp or layout.pp > pp:
                return inf
            priced = estimator.prices.call(name, layout)
            seconds.append(float(priced.options.seconds[picks[name]]) if picks else priced.floor)
            masks.append((1 << layout.size) - 1 << layout.first_device)
        if inf in seconds:
            return inf
        order = [estimator.index[name] for name in candidate.order]
        return float(self._cycles.bound(order, seconds, masks)) * self._slowdown


def _floors(
    space: Space, index: int, also: tuple[int, float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """A call's mesh sizes, and its shortest time on each; 0 where the size was not priced."""
    floors = dict(space.floors[index])
    if space.left_out:
        floors |= dict.fromkeys(space.left_out, 0.0)
    if also:
        size, seconds = also
        floors[size] = min(seconds, floors.get(size, inf))
    return np.array(list(floors)), np.array(list(floors.values()))
