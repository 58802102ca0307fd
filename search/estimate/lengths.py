"""The distribution of prompts' or responses' lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from search.plan.workload import LEVELS, lognormal_lengths


@dataclass(frozen=True, eq=False)
class Lengths:
    """A distribution of token counts. Time is priced by its quantiles, and memory by its `max`."""

    quantiles: np.ndarray
    min: int
    max: int

    @staticmethod
    def fixed(tokens: int) -> "Lengths":
        return Lengths(np.full(len(LEVELS), float(tokens)), tokens, tokens)

    @staticmethod
    def of(lengths: np.ndarray) -> "Lengths":
        quantiles = np.quantile(lengths, LEVELS, method="inverted_cdf").astype(float)
        return Lengths(quantiles, int(lengths.min()), int(lengths.max()))

    @staticmethod
    def through(points: Sequence[float]) -> "Lengths":
        """From evenly spaced quantiles, the shortest length first and the longest last."""
        quantiles = np.interp(LEVELS, np.linspace(0, 1, len(points)), points)
        return Lengths(quantiles, int(points[0]), int(points[-1]))

    @staticmethod
    def lognormal(mean: int, std_share: float) -> "Lengths":
        return Lengths.of(np.array(lognormal_lengths(mean, std_share)))

    def within(self, shortest: int, longest: int) -> "Lengths":
        """The same lengths, where any from `shortest` to `longest` may occur and no others."""
        return Lengths(np.clip(self.quantiles, shortest, longest), shortest, longest)

    @property
    def varies(self) -> bool:
        return self.min < self.max

    @cached_property
    def mean(self) -> float:
        return float(self.quantiles.mean())

    @cached_property
    def variance(self) -> float:
        return float(self.quantiles.var())

    @property
    def mean_square(self) -> float:
        return self.mean**2 + self.variance

    def longest_of(self, count: int) -> float:
        """The expected maximum of `count` samples."""
        return _longest_of(self, count)

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Evenly spaced quantiles in a random order, so that even a few have the right mean."""
        levels = (random.permutation(count) + 0.5) / count
        return np.interp(levels, LEVELS, self.quantiles).round().astype(int)


def rebuilt_lengths(deciles: Sequence[float], mean: float, count: int) -> np.ndarray:
    """A step's `count` lengths, from their deciles and their mean.

    A long tail lies wholly in the last tenth. The curve there is bent until the mean is right.
    """
    levels, points = np.linspace(0, 10, count), np.maximum(1, deciles)
    lengths = np.exp(np.interp(levels, np.arange(11), np.log(points)))
    powers, last = 2 ** np.linspace(-4, 6, 201), levels > 9
    tails = points[9] * (points[10] / points[9]) ** (levels[last] - 9) ** powers[:, None]
    means = (lengths[~last].sum() + tails.sum(axis=1)) / count
    lengths[last] = tails[np.abs(means - mean).argmin()]
    return lengths


@lru_cache(maxsize=4096)
def _longest_of(lengths: Lengths, count: int) -> float:
    chances = np.diff(np.linspace(0, 1, len(LEVELS) + 1) ** count)
    return float(chances @ lengths.quantiles)
