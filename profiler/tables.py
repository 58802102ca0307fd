"""Turns timings into a profile's curves."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from search.costs.curve import Curve
from search.costs.profile import Profile

# A difference of two noisy timings is trusted down to this share of the larger.
_LEAST_SHARE = 0.02


def curve(
    seconds: Mapping[int, float],
    *,
    each: Callable[[int], float] = lambda size: 1,
    less: Callable[[int], float] = lambda size: 0,
) -> Curve:
    """Each timing is divided by `each`, and loses what the estimator prices apart."""

    def own(size: int) -> float:
        whole = seconds[size] / each(size)
        return max(whole - less(size), whole * _LEAST_SHARE)

    return Curve.of(sorted(seconds), own)


def slowed(profile: Profile, factor: float) -> Profile:
    """With all that a CPU does taking `factor` times as long."""
    rates, network = profile.rates, profile.network
    return replace(
        profile,
        rates=replace(rates, memory=rates.memory / factor, host=rates.host / factor),
        network=replace(network, within=_slowed(network.within, factor)),
        layers={
            key: tuple(_slowed(costs, factor) for costs in each)
            for key, each in profile.layers.items()
        },
    )


def _slowed(record: Any, factor: float) -> Any:
    changed = {}
    for item in fields(record):
        value = getattr(record, item.name)
        if isinstance(value, Curve):
            changed[item.name] = value.scaled(factor)
        elif item.name.endswith("_seconds"):
            changed[item.name] = value * factor
    return replace(record, **changed)
