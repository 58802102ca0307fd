"""Formulas that several algorithms share."""

import torch
from torch import Tensor

from conf.shared_options import SharedOptions

# By precision: two passes through one model agree on a typical log-prob to well within this.
ROUNDING = {"float32": 2e-4, "bfloat16": 0.1}


def whiten(values: Tensor, where: Tensor | None = None) -> Tensor:
    """Zero mean and unit std over the entries `where`; zero elsewhere."""
    counted = torch.ones_like(values, dtype=torch.bool) if where is None else where.bool()
    count = counted.sum().clamp(min=1)
    # In fp64 equal values leave no rounding error for the division to blow up.
    exact = torch.where(counted, values.double(), 0)
    centred = torch.where(counted, exact - exact.sum() / count, 0)
    return (centred * (centred.square().sum() / count + 1e-8).rsqrt()).to(values.dtype)


def log_ratio(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Schulman's k1 estimate of the KL, [tokens]."""
    return logprobs - ref_logprobs


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of the KL, [tokens]: unbiased, and never negative."""
    gap = -log_ratio(logprobs, ref_logprobs)
    return gap.expm1() - gap


def pair_accuracy(margin: Tensor, terms: Tensor | int = 1) -> Tensor:
    """1, 0, or a half for a tie: a margin within the rounding of the `terms` that it sums up."""
    tied = margin.abs() < ROUNDING["float32"] * terms**0.5
    return torch.where(tied, 0.5, (margin > 0).float())


def clipped_policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip: float,
    clip_high: float | None = None,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate loss, and where a clip binds. All tensors are [tokens]."""
    ratio = (logprobs - old_logprobs).exp()
    return clipped_surrogate(ratio, advantages, clip, clip_high, dual_clip)


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """The same for any ratio. `dual_clip` bounds it for a negative advantage (Ye et al., 2020)."""
    bounded = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    unclipped, clipped = -advantages * ratio, -advantages * bounded
    loss, binds = torch.maximum(unclipped, clipped), clipped > unclipped
    if dual_clip is None:
        return loss, binds
    beyond = (advantages < 0) & (ratio > dual_clip)
    return torch.where(beyond, -advantages * dual_clip, loss), binds | beyond


def overlong_penalty(lengths: Tensor, max_length: int, options: SharedOptions) -> Tensor:
    """DAPO's soft length penalty, [samples]: it rises linearly over the last allowed tokens."""
    buffer = options.overlong_tokens or min(max(max_length // 4, 1), 4096)
    return options.overlong_penalty * ((lengths - max_length) / buffer + 1).clamp(0, 1)
