"""What an answer does with tools: its turns, their results' tokens, and their time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from statistics import NormalDist

import numpy as np

from conf.schema import Config

# Each is a key of `workload`, and a metric.
TOOL_FIGURES = ("tool_turns", "tool_tokens", "tool_seconds", "longest_tool_seconds")
_SIGMAS = np.append(0, np.geomspace(0.01, 30, 120))


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolWorkload:
    """Means for an answer, and the seconds of a step's slowest episode."""

    turns: float
    tokens: float
    seconds: float
    longest_seconds: float

    @staticmethod
    def of(config: Config, last_run: Mapping[str, float], answers: int) -> "ToolWorkload | None":
        """Each figure is its key's, or else the last run's. None if the job has no tools.

        `answers` are those of a step.
        """
        keys = {name: getattr(config.workload, name) for name in TOOL_FIGURES}
        given = {name: value for name, value in keys.items() if value is not None}
        if not (config.generation.has_tools or any(given.values())):
            return None
        known = {**last_run, **given}
        tokens, seconds = known.get("tool_tokens", 0.0), known.get("tool_seconds", 0.0)
        turns = known.get("tool_turns", float(any(known.values())))
        turns = min(turns, config.generation.max_turns or turns)
        if (longest := given.get("longest_tool_seconds")) is not None:
            seconds = max(seconds, longest / answers)
        elif last_run.get("tool_seconds"):  # The tail keeps its shape under another mean.
            longest = seconds * last_run.get("longest_tool_seconds", 0) / last_run["tool_seconds"]
        else:  # Turns come whole, and all take as long.
            longest = seconds * ceil(turns) / turns if turns else seconds
        longest = min(max(longest, seconds), seconds * answers)
        return ToolWorkload(turns=turns, tokens=tokens, seconds=seconds, longest_seconds=longest)

    def faster(self, factor: float) -> "ToolWorkload":
        longest = self.longest_seconds / factor
        return replace(self, seconds=self.seconds / factor, longest_seconds=longest)

    def sampled_share(self, response_tokens: float) -> float:
        """Of an answer's tokens. Each turn has at least one."""
        return min(1.0, max(response_tokens - self.tokens, self.turns + 1) / response_tokens)

    def by_episode(self, count: int) -> np.ndarray:
        """The seconds of so many episodes, the slowest first. They are taken to be log-normal."""
        return self.seconds * _tail(count, self.longest_seconds / (self.seconds or 1))


@lru_cache(maxsize=64)
def _tail(count: int, longest: float) -> np.ndarray:
    """Log-normal quantiles with a mean of 1, whose first is `longest`."""
    scores = np.array([NormalDist().inv_cdf(1 - (n + 0.5) / count) for n in range(count)])
    scores -= scores[0]
    reached = [1 / np.exp(sigma * scores).mean() for sigma in _SIGMAS]
    values = np.exp(np.interp(longest, reached, _SIGMAS) * scores)
    return values / values.mean()
