"""PPO (Schulman et al., 2017), with the KL penalty in the reward (Ziegler et al., 2019)."""

import torch
from torch import Tensor

from conf.shared_options import SharedOptions
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import (
    ROUNDING,
    clipped_policy_loss,
    log_ratio,
    overlong_penalty,
    whiten,
)


def advantages(batch: Batch) -> dict[str, Tensor | Mean | float]:
    """Advantages, returns and `scored`, all [tokens]. `scored` is False for a masked answer."""
    options, shared = batch.options, SharedOptions.of(batch.options)
    scored = batch["reward"].isfinite() & (batch["ended"] if shared.mask_cut_off else True)
    counted = batch.per_token(scored)
    reward, metrics = batch["reward"].nan_to_num(), {}
    if shared.overlong_penalty:
        penalty = overlong_penalty(batch.full_lengths, options["max_new_tokens"], shared)
        reward, metrics["overlong_penalty"] = reward - penalty, Mean(penalty)
    if options["normalize_rewards"]:
        reward = whiten(reward, scored)
    if options["bootstrap"]:
        reward = torch.where(batch["ended"], reward, options["gamma"] * batch["last_value"])
    kl, has_reference = torch.zeros_like(batch["old_values"]), "ref_logprobs" in batch.keys
    if has_reference or options["kl_coef"]:
        kl = log_ratio(batch["old_logprobs"], batch["ref_logprobs"])
    kl_coef = options["kl_coef"] * batch.state.get("kl_scale", 1.0)
    rewards = (-kl_coef * kl).index_add(0, batch.last_tokens, reward)
    estimates = _gae(batch, rewards, batch["old_values"])
    if options["kl_target"] and has_reference and counted.any():
        _adapt_kl(batch, float(kl[counted].mean()))
    advantages = estimates
    if options["normalize_advantages"]:
        advantages = whiten(estimates, counted) * _has_signal(batch, reward[scored], kl[counted])
    return {
        "advantages": advantages,
        "returns": estimates + batch["old_values"],
        "scored": counted,
        "kl": Mean(kl, counted & has_reference),
        "kl_coef": kl_coef,
        **metrics,
    }


def actor_loss(batch: Batch, output: Output) -> dict[str, Mean]:
    loss, clipped = clipped_policy_loss(
        output.logprobs,
        batch["old_logprobs"],
        batch["advantages"],
        batch.options["clip"],
        dual_clip=SharedOptions.of(batch.options).dual_clip,
    )
    loss = batch.weighted(loss)
    if bonus := batch.options["entropy_coef"]:
        loss = loss - bonus * output.entropy
    return {
        "loss": Mean(loss, batch["scored"]),
        "entropy": Mean(output.entropy),
        "clip_share": Mean(clipped, batch["scored"]),
    }


def critic_loss(batch: Batch, output: Output) -> dict[str, Mean]:
    old, limit = batch["old_values"], batch.options["value_clip"]
    unclipped = (output.values - batch["returns"]).square()
    clipped = (output.values.clamp(old - limit, old + limit) - batch["returns"]).square()
    return {
        "loss": Mean(torch.maximum(unclipped, clipped) / 2, batch["scored"]),
        "clip_share": Mean(clipped > unclipped, batch["scored"]),
        "value": Mean(output.values),
    }


def _has_signal(batch: Batch, reward: Tensor, kl: Tensor) -> bool:
    """Whether the rewards differ, or there is a KL penalty beyond rounding.

    Otherwise no answer is better than another, and whitening would scale noise up to unit size.
    A step's only answer has none to equal, and is compared with the critic alone.
    """
    rounding = ROUNDING.get(batch.options.get("dtype", ""), max(ROUNDING.values()))
    penalized = batch.options["kl_coef"] and kl.abs().mean() > rounding
    return len(batch) == 1 or len(reward.unique()) > 1 or bool(penalized)


def _gae(batch: Batch, rewards: Tensor, values: Tensor) -> Tensor:
    """Generalized advantage estimation. All tensors are [tokens]."""
    gamma, lam = batch.options["gamma"], batch.options["lam"]
    next_values = values.roll(-1).index_fill(0, batch.last_tokens, 0)
    estimates = batch.pad(rewards + gamma * next_values - values)
    for position in reversed(range(estimates.shape[1] - 1)):
        estimates[:, position] += gamma * lam * estimates[:, position + 1]
    return batch.unpad(estimates)


def _adapt_kl(batch: Batch, kl: float) -> None:
    """Ziegler et al.'s proportional controller, which steers the KL towards `kl_target`."""
    error = min(max(kl / batch.options["kl_target"] - 1, -0.2), 0.2)
    change = 1 + error * min(len(batch) / batch.options["kl_horizon"], 1)
    batch.state["kl_scale"] = batch.state.get("kl_scale", 1.0) * change
