"""A cost as a function of one size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

# A number, or an array of them with one entry for each alternative that is being priced.
Numbers = Any


@dataclass(frozen=True)
class Curve:
    """Linear between its points, constant below them, and proportional beyond them."""

    sizes: tuple[float, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        ascending = all(low < high for low, high in pairwise(self.sizes))
        if not self.sizes or len(self.sizes) != len(self.values) or not ascending:
            raise ValueError("a curve needs ascending sizes, and one value for each")

    @staticmethod
    def of(sizes: Iterable[float], function: Callable[[Any], float]) -> "Curve":
        points = tuple(sizes)
        return Curve(points, tuple(float(function(size)) for size in points))

    def __call__(self, size: Numbers) -> Numbers:
        return np.interp(size, *self._points)

    def scaled(self, factor: Numbers) -> "Curve":
        return Curve(self.sizes, tuple((np.array(self.values) * factor).tolist()))

    @cached_property
    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        far = 1e9
        return (
            np.array([*self.sizes, self.sizes[-1] * far]),
            np.array([*self.values, self.values[-1] * far]),
        )
