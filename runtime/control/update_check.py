"""Ends a run whose steps no longer update a model, so that it cannot pass for trained."""

from collections.abc import Iterable
from typing import Any

from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from conf.shared_options import SharedOptions
from runtime.checkpoint.start import start_step
from search.plan.filtering import DROPPED_SHARE

_MAX_IDLE_STEPS = 10


class UpdateCheck:
    def __init__(
        self, prefixes: dict[str, str], config: Config, earlier: Iterable[dict[str, Any]]
    ) -> None:
        """`prefixes` are by model. `earlier` are the metrics so far, which outlive a restart."""
        self._prefixes, self._train = prefixes, config.train
        self._limit = min(_MAX_IDLE_STEPS, config.train.steps - start_step(config))
        self._masks_cut_off = SharedOptions.of(config.algorithm).mask_cut_off
        # By model, the latest steps in a row that applied no update.
        self._idle = dict.fromkeys(self._prefixes, 0)
        for metrics in earlier:
            self._count(metrics)

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        self._count(metrics)
        for model, prefix in self._prefixes.items():
            if skipped := metrics.get(f"{prefix}skipped_updates"):
                log.warning(
                    f"step {step} has {prefix}skipped_updates={skipped}: a gradient was "
                    "not finite, or every sample was invalid, dropped or masked."
                )
            if (idle := self._idle[model]) >= self._limit:
                raise InputError(
                    f"The {model} has had no update for {idle} steps in a row, up to step {step}: "
                    + self._cause(metrics)
                )

    def _count(self, metrics: dict[str, Any]) -> None:
        updates = self._train.epochs * self._train.minibatches
        for model, prefix in self._prefixes.items():
            idle = metrics.get(f"{prefix}skipped_updates") == updates
            self._idle[model] = self._idle[model] + 1 if idle else 0

    def _cause(self, metrics: dict[str, Any]) -> str:
        if metrics.get("invalid_rewards") and metrics.get("reward") is None:
            return (
                "every reward was invalid (None, NaN or infinite). Read samples.jsonl, mend the "
                "reward function or model, and launch again."
            )
        if metrics.get(DROPPED_SHARE) == 1:
            return "the filter dropped every sample. Check its `keep`, and launch again."
        if self._masks_cut_off and metrics.get("cut_off_share") == 1:
            return (
                "every answer was cut off, and algorithm.mask_cut_off leaves those out. Raise "
                "generation.max_new_tokens, and launch again."
            )
        return (
            "its gradient was not finite, or its loss counted no token. Lower train.lr, check the "
            "scale of the rewards and the loss, and launch again."
        )
