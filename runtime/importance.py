"""The runtime's side of the decoupled loss: the anchor, the importance weight and their metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runtime.algorithms.batch import Batch, ImportanceWeights, Mean, Output
from runtime.algorithms.maths import kl_estimate
from search.plan.graph import Correction


class DecoupledLoss:
    """Calls the loss of a model that trains on its own samples. It lasts for one call."""

    def __init__(self, correction: Correction, first_update: Iterable[int]) -> None:
        self._correction = correction
        # The samples that are yet to meet the weights of the step's start.
        self._fresh = set(first_update)

    def __call__(
        self,
        fn: Callable[[Batch, Output], Any],
        samples: Sequence[int],
        batch: Batch,
        output: Output,
        *,
        stand_in: bool = False,
    ) -> Any:
        """A `stand_in` output is not the model's, and so says nothing of its gap to the sampler."""
        correction, logprobs = self._correction, output.logprobs
        if correction.anchor:
            anchor = batch[correction.anchor]
        elif self._fresh.issuperset(samples):
            self._fresh.difference_update(samples)
            anchor = logprobs.detach().clone()
        else:  # Only the metric lacks it: a loss that needs it has an anchor call.
            return fn(batch, output)

        sampler, weights = batch[correction.sampler], None
        known = torch.full_like(anchor, bool(correction.anchor or not stand_in), dtype=torch.bool)
        metrics = {"sampler_kl": Mean(kl_estimate(sampler, anchor), known)}
        if correction.mode != "none":
            values, capped = importance_weights(anchor, sampler, correction)
            weights, metrics["capped_share"] = ImportanceWeights(values), Mean(capped, known)
        keys = {**batch.keys, **dict.fromkeys(correction.detached, anchor)}
        returned = fn(replace(batch, keys=keys, importance=weights), output)
        if weights and not weights.applied and logprobs.requires_grad:
            # To weight a token's term is to weight the gradient of its log-prob.
            logprobs.register_hook(weights.values.mul)
        return {**metrics, **returned} if isinstance(returned, Mapping) else returned


def importance_weights(
    anchor: Tensor, sampler: Tensor, correction: Correction
) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether the cap or the floor changed it. All are [tokens]."""
    ratio = (anchor - sampler).exp()
    outside = (ratio > correction.cap) | (ratio < correction.floor)
    instead = 0.0 if correction.mode == "mask" else correction.cap
    return ratio.masked_fill(outside, instead), outside
