"""Metropolis-Hastings over sketches, in chains of several temperatures that trade places."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, log
from random import Random

from search.baselines import rank
from search.bounds import SketchBound
from search.estimate.estimator import Estimate
from search.estimate.sketch import Sketch
from search.moves import Moves
from search.space import Space

# A cost is the logarithm of a step time, so these are shares of it.
_TEMPERATURES = (0.002, 0.006, 0.015, 0.035, 0.08)
_NOTICEABLE = 0.002
# Of equally fast plans, the one with fewer moving parts wins.
_MOVE_COST = 1e-4
_ROUND = 20


@dataclass(frozen=True, kw_only=True)
class Effort:
    proposals: int
    # Stop after this many proposals without a noticeable gain, or at this step time.
    patience: float = inf
    good_enough: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Found:
    best: Estimate
    proposals: int
    # The clock ended the search, so the same seed may give another plan.
    timed_out: bool


def temper(
    space: Space,
    starts: Sequence[Estimate],
    effort: Effort,
    seed: int,
    out_of_time: Callable[[], bool] = lambda: False,
) -> Found:
    """The result is never worse than the best of `starts`."""
    random = Random(seed)
    moves, judge = Moves(space, random), _Judge(space)
    starts = sorted(starts, key=rank)
    sketches = [starts[n % len(starts)].sketch for n in range(len(_TEMPERATURES))]
    costs = [judge.cost(sketch) for sketch in sketches]
    count = gained_at = 0
    noticed, timed_out = judge.least, False
    while count < effort.proposals and count - gained_at < effort.patience:
        if judge.best and judge.best.fits and judge.best.step_seconds <= effort.good_enough:
            break
        if timed_out := out_of_time():
            break
        for chain, temperature in enumerate(_TEMPERATURES):
            for _ in range(_ROUND):
                proposal = moves.propose(sketches[chain])
                # Drawing the threshold first lets a cheap bound refuse most proposals.
                threshold = costs[chain] + random.expovariate(1 / temperature)
                if (cost := judge.cost(proposal, threshold)) <= threshold:
                    sketches[chain], costs[chain] = proposal, cost
        for cold in range(len(_TEMPERATURES) - 1):
            hot = cold + 1
            pull = (costs[hot] - costs[cold]) * (1 / _TEMPERATURES[cold] - 1 / _TEMPERATURES[hot])
            if pull < random.expovariate(1):
                sketches[cold], sketches[hot] = sketches[hot], sketches[cold]
                costs[cold], costs[hot] = costs[hot], costs[cold]
        count += _ROUND * len(_TEMPERATURES)
        if judge.least < noticed - _NOTICEABLE:
            noticed, gained_at = judge.least, count
    best = min([starts[0], judge.best or starts[0]], key=rank)
    return Found(best=best, proposals=count, timed_out=timed_out)


class _Judge:
    """Gives sketches their cost, and keeps the best that it has seen."""

    def __init__(self, space: Space) -> None:
        self._estimator = space.estimator
        self._costs: dict[Sketch, float] = {}
        self._floor = SketchBound(space.estimator)
        self.best: Estimate | None = None
        self.least = inf

    def cost(self, sketch: Sketch, threshold: float = inf) -> float:
        """Exact, unless it is over `threshold`."""
        if (known := self._costs.get(sketch)) is not None:
            return known
        if threshold < inf and log(self._floor(sketch)) > threshold:
            return inf
        estimate = self._estimator.estimate(sketch)
        parts = len(estimate.timeline.fillers) + sum(map(bool, sketch.prefetch))
        cost = log(estimate.step_seconds) + _MOVE_COST * parts
        if not estimate.fits:
            # Chains may cross plans that do not fit, and are pushed back out.
            cost += 0.03 + 3 * estimate.excess
        self._costs[sketch] = cost
        if self.best is None or (estimate.excess, cost) < (self.best.excess, self.least):
            self.best, self.least = estimate, cost
        return cost
