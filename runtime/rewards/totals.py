"""Adds up what a batch's calls of the reward functions gave."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from conf.log import log
from conf.sections import Reward
from runtime.rewards.pool import Scored
from runtime.rewards.process import RewardError
from runtime.rewards.specs import metric_names, read_specs, read_weights

# Each metric's sum and count.
RewardMetrics = dict[str, tuple[float, int]]
# Skipped samples are all counted, and this many are also shown.
_SHOWN_FAILURES = 10


class RewardTotals:
    """The one place where a result counts, warns or stops the run."""

    def __init__(self, settings: Reward, *, has_reward_model: bool) -> None:
        self._on_none, self._has_reward_model = settings.on_none, has_reward_model
        self._names, self._weights = metric_names(read_specs(settings)), read_weights(settings)
        self._shown = 0

    def add_up(
        self,
        results: Iterable[Scored],
        count: int,
        extras: Sequence[dict[str, Any]] = (),
        by_function: dict[str, np.ndarray] | None = None,
    ) -> tuple[np.ndarray, RewardMetrics]:
        """The weighted sum for each of `count` samples, or NaN where it is invalid.

        Results are read by function and then by sample, wherever and whenever they were computed.
        What the functions logged with `log_extra` goes into `extras`, a dict for each sample, and
        each one's score and further numbers into `by_function`, as [samples]."""
        scores = np.full((len(self._names), count), np.nan)
        failed = np.zeros(count, bool)
        metrics: RewardMetrics = {}
        further: dict[str, np.ndarray] = defaultdict(lambda: np.full(count, np.nan))
        for result in sorted(results, key=lambda each: (each.function, each.first)):
            name, start = self._names[result.function], result.first
            if result.error:
                raise RewardError(result.error)
            if result.warning:
                self._warn(result.warning)
            failed[start] |= result.skipped
            for n, parts in enumerate(result.scores, start):
                scores[result.function, n] = parts["score"]
                for part, value in parts.items():
                    _add(metrics, name if part == "score" else f"{name}/{part}", value)
                    if part != "score":
                        further[f"{name}/{part}"][n] = value
            for part, value in result.metrics:
                _add(metrics, f"{name}/{part}", value)
            own = extras[start : start + len(result.scores)]
            for column, values in result.extras.items():
                for extra, logged in zip(own, values, strict=False):
                    extra[column] = logged
        if by_function is not None:
            by_function |= dict(zip(self._names, scores, strict=True)) | further
        total = np.where(failed, np.nan, self._weighted_sum(scores))
        valid = np.abs(total) <= np.finfo(np.float32).max
        metrics["reward_invalid_share"] = (float((~valid).sum()), count)
        metrics["reward_failed_share"] = (float(failed.sum()), count)
        metrics["reward_none_share"] = (float(np.isnan(scores[:, ~failed]).sum()), scores.size)
        return np.where(valid, total, np.nan).astype(np.float32), metrics

    def _weighted_sum(self, scores: np.ndarray) -> np.ndarray:
        """[functions, samples] to [samples]. As in TRL, NaN is None, and a reward model counts as
        a function that always gives a score."""
        none = np.isnan(scores)
        with np.errstate(invalid="ignore", over="ignore"):
            total = (np.where(none, 0, scores) * np.array(self._weights)[:, None]).sum(0)
        if self._on_none == "invalid":
            return np.where(none.any(0), np.nan, total)
        return total if self._has_reward_model else np.where(none.all(0), np.nan, total)

    def _warn(self, message: str) -> None:
        self._shown += 1
        if self._shown <= _SHOWN_FAILURES:
            log.warning(message)


def _add(metrics: RewardMetrics, name: str, value: float) -> None:
    if math.isfinite(value):
        total, count = metrics.get(f"reward/{name}", (0.0, 0))
        metrics[f"reward/{name}"] = (total + value, count + 1)
