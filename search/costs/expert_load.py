"""How a router's choices fall on the ranks that hold the experts."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.plan.model.experts import Experts
from search.plan.sizes import expert_rows, expert_slice

# `expert_rows` is linear in a pass's tokens, but for rounding.
_MANY_TOKENS = 2**20


def expected_max(count: int) -> float:
    """The mean of the largest of so many standard normal draws, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


@dataclass(frozen=True)
class ExpertLoad:
    """What the busiest rank gets, when each replica of its ep group has so many tokens.

    All others wait for that rank. A *row* is a token with one of its experts.
    """

    experts: Experts
    tp: int = 1
    ep: int = 1
    # All experts are equally popular, as under the profiler's random weights and inputs.
    even: bool = False

    @cached_property
    def own(self) -> int:
        """The experts on the rank that has most."""
        return len(self.experts.own_experts(self.tp, 0, self.ep, 0))

    def rows(self, tokens: Numbers) -> Numbers:
        """They exceed the mean as some experts are popular, and for few tokens by chance."""
        count, top_k, group = self.experts.count, self.experts.top_k, self.ep * tokens
        mean = group * top_k * self.own / count
        popularity = 0 if self.even else (mean * const.EXPERT_LOAD_STD) ** 2 / self.own
        likely = self._largest(mean, popularity + mean * (1 - top_k / count))
        return np.minimum(likely, group * min(top_k, self.own))

    def touched(self, tokens: Numbers) -> Numbers:
        """The experts that have a row, whose weights are read. An even load touches the most."""
        chance = 1 - (1 - self.experts.top_k / self.experts.count) ** (self.ep * tokens)
        likely = self._largest(self.own * chance, self.own * chance * (1 - chance))
        return np.minimum(likely, np.minimum(self.own, self.rows(tokens)))

    @cached_property
    def received(self) -> float:
        """The tokens that the all-to-all brings, for each own one. A token comes at most once."""
        if self.ep == 1:
            return 0.0
        count, top_k = self.experts.count, self.experts.top_k
        own = self.rows(_MANY_TOKENS) / (_MANY_TOKENS * self.ep * top_k) * count
        return self.ep * float(1 - np.prod(np.clip(1 - own / (count - np.arange(top_k)), 0, 1)))

    @cached_property
    def max_rows(self) -> float:
        """For each own token: the rows that memory must have room for."""
        sizes = self.experts.top_k, self.experts.count, self.own, self.ep
        return expert_rows(_MANY_TOKENS, *sizes) / _MANY_TOKENS

    @property
    def max_received(self) -> float:
        return min(self.ep, self.max_rows) * (self.ep > 1)

    @property
    def may_slice(self) -> bool:
        """Whether some routing gives a rank more rows than it has room for at once."""
        sizes = self.experts.top_k, self.experts.count, self.own
        return expert_slice(_MANY_TOKENS, *sizes) < _MANY_TOKENS

    @property
    def is_counted(self) -> bool:
        """Whether the host waits for the rows' counts, outside decoding."""
        return self.ep > 1 or self.may_slice

    def _largest(self, mean: Numbers, variance: Numbers) -> Numbers:
        """Of the values of the ranks that have as many experts."""
        return mean + expected_max(self.experts.count // self.own) * np.sqrt(variance)
