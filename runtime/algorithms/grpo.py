"""GRPO (Shao et al., 2024): each response is compared with the others to its prompt.

DAPO (Yu et al., 2025) and Dr. GRPO (Liu et al., 2025) are this loss with other options.
"""

import torch
from torch import Tensor

from conf.shared_options import SharedOptions
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import clipped_policy_loss, kl_estimate, overlong_penalty


def advantages(batch: Batch) -> dict[str, Tensor | Mean]:
    """Each reward against its group's, [samples]. `scored` masks out invalid (NaN) rewards."""
    shared = SharedOptions.of(batch.options)
    # In fp64 equal rewards leave no rounding error for the division to blow up.
    reward, extras = batch["reward"].double(), dict[str, Tensor | Mean]()
    if shared.overlong_penalty:
        penalty = overlong_penalty(batch.full_lengths, batch.options["max_new_tokens"], shared)
        reward, extras["overlong_penalty"] = reward - penalty, Mean(penalty)
    reward = batch.by_row(reward)
    scored = reward.isfinite()
    count = scored.sum(1, keepdim=True)
    others = (count - 1).clamp(min=1)
    centred = torch.where(scored, reward - reward.nanmean(1, keepdim=True), 0)
    std = (centred.square().sum(1, keepdim=True) / others).sqrt()
    if batch.options["baseline"] == "leave_one_out":
        centred = centred * count / others
    if batch.options["scale_by_std"]:
        centred = centred / (std + 1e-4)
    centred, scored = centred.flatten().float(), scored.flatten()
    # A masked answer stays in its group's baseline, as in TRL.
    unmasked = batch["ended"] if shared.mask_cut_off else True
    if shared.entropy_coef:
        mean_length = (batch.lengths * (scored & unmasked)).sum() / scored.sum().clamp(min=1)
        extras["mean_length"] = mean_length.clamp(min=1e-8).expand(len(batch))
    return {"advantages": centred * unmasked, "scored": scored, **extras}


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    by_token, clipped = clipped_policy_loss(
        output.logprobs,
        batch["old_logprobs"],
        batch.per_token(batch["advantages"]),
        batch.options["clip"],
        batch.options["clip_high"],
        SharedOptions.of(batch.options).dual_clip,
    )
    return total_loss(batch, output, by_token, clipped)


def total_loss(batch: Batch, output: Output, policy: Tensor, clipped: Tensor) -> dict[str, Mean]:
    """The mean of a policy loss, [tokens], plus the KL penalty and minus the entropy bonus."""
    options, shared, scored = batch.options, SharedOptions.of(batch.options), batch["scored"]
    counted = batch.per_token(scored & batch["ended"] if shared.mask_cut_off else scored)
    by_token, has_reference = batch.weighted(policy), "ref_logprobs" in batch.keys
    kl = _kl(batch, output) if has_reference or options["kl_coef"] else torch.zeros_like(by_token)
    if options["kl_coef"]:
        by_token = by_token + options["kl_coef"] * kl
    if options["average"] == "token" and not shared.divide_by_max_length:
        terms, where = by_token, counted
        if shared.entropy_coef:
            terms = terms - shared.entropy_coef * output.entropy
    else:
        divisor = options["max_new_tokens"] if shared.divide_by_max_length else batch.lengths
        terms, where = batch.sum(by_token.where(counted, 0)) / divisor, scored
        if shared.entropy_coef:  # The bonus is a mean over tokens here too, as in TRL.
            entropy = batch.sum(output.entropy * counted) / batch["mean_length"]
            terms = terms - shared.entropy_coef * entropy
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
