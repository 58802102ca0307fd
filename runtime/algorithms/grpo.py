"""GRPO (Shao et al., 2024): each response is compared with the others to its prompt."""

import torch
from torch import Tensor

from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import clipped_policy_loss, kl_estimate


def advantages(batch: Batch) -> dict[str, Tensor]:
    """Each reward against its group's, [samples]. `scored` masks out invalid (NaN) rewards."""
    # In fp64 equal rewards leave no rounding error for the division to blow up.
    reward = batch.by_row(batch["reward"]).double()
    scored = reward.isfinite()
    count = scored.sum(1, keepdim=True)
    others = (count - 1).clamp(min=1)
    centred = torch.where(scored, reward - reward.nanmean(1, keepdim=True), 0)
    std = (centred.square().sum(1, keepdim=True) / others).sqrt()
    if batch.options["baseline"] == "leave_one_out":
        centred = centred * count / others
    if batch.options["scale_by_std"]:
        centred = centred / (std + 1e-4)
    return {"advantages": centred.flatten().float(), "scored": scored.flatten()}


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    """The clipped policy loss plus a KL penalty, averaged over tokens or over samples."""
    options, counted = batch.options, batch.per_token(batch["scored"])
    by_token, clipped = clipped_policy_loss(
        output.logprobs,
        batch["old_logprobs"],
        batch.per_token(batch["advantages"]),
        options["clip"],
        options["clip_high"],
    )
    by_token, has_reference = batch.weighted(by_token), "ref_logprobs" in batch.keys
    kl = _kl(batch, output) if has_reference or options["kl_coef"] else torch.zeros_like(by_token)
    if options["kl_coef"]:
        by_token = by_token + options["kl_coef"] * kl
    over_tokens = options["average"] == "token"
    terms, where = (by_token, counted) if over_tokens else (batch.mean(by_token), batch["scored"])
    return {
        "loss": Mean(terms, where),
        "kl": Mean(kl, counted & has_reference),
        "entropy": Mean(output.entropy),
        "clip_share": Mean(clipped, counted),
    }


def _kl(batch: Batch, output: Output) -> Tensor:
    kl = kl_estimate(output.logprobs, batch["ref_logprobs"])
    if batch.options["weight_kl"]:
        kl = kl * (output.logprobs - batch["old_logprobs"]).exp()
    return kl
