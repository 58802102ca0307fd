"""Turns timings into a profile's curves, which hold one rank's own work on a quiet machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from search.costs.collectives import TpTraffic
from search.costs.curve import Curve

# A difference of two noisy timings is trusted down to this share of the larger.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Tables:
    # The collectives inside the timings. The estimator adds them again, for a plan's own links.
    traffic: TpTraffic
    # How much slower a rank was for all the others being busy too.
    slowdown: float

    def alone(self, seconds: float) -> float:
        return seconds / self.slowdown

    def curve(
        self,
        seconds: Mapping[int, float],
        *,
        each: Callable[[int], float] = lambda size: 1,
        less: Callable[[int], float] = lambda size: 0,
    ) -> Curve:
        """Each timing is divided by `each`, and loses what the estimator prices apart."""

        def own(size: int) -> float:
            whole = self.alone(seconds[size]) / each(size)
            return max(whole - less(size), whole * _LEAST_SHARE)

        return Curve.of(sorted(seconds), own)
