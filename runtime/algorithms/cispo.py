"""CISPO (MiniMax, 2025): the capped ratio only weights a token, so each keeps its gradient."""

from runtime.algorithms import grpo
from runtime.algorithms.batch import Batch, Mean, Output

advantages = grpo.advantages


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    ratio, cap = (
        (output.logprobs.detach() - batch["old_logprobs"]).exp(),
        batch.options["ratio_cap"],
    )
    by_token = -ratio.clamp(max=cap) * batch.per_token(batch["advantages"]) * output.logprobs
    return grpo.total_loss(batch, output, by_token, clipped=ratio > cap)
