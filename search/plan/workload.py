"""The lengths that `workload.response_tokens` and `.response_spread` stand for."""

from functools import cache
from statistics import NormalDist

import numpy as np

# The levels of the quantiles that stand for a distribution of lengths.
LEVELS = (np.arange(256) + 0.5) / 256


@cache
def lognormal_lengths(mean: int, std_share: float) -> tuple[int, ...]:
    """The quantiles at `LEVELS`. The estimator prices them, and a benchmark can force them."""
    sigma = np.sqrt(np.log1p(std_share**2))
    draws = np.exp(sigma * np.array([NormalDist().inv_cdf(level) for level in LEVELS]))
    return tuple(np.maximum(1, np.round(draws * mean / draws.mean())).astype(int).tolist())
