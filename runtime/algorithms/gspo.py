"""GSPO (Zheng et al., 2025): GRPO with one probability ratio for a whole response."""

from conf.shared_options import SharedOptions
from runtime.algorithms import grpo
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import clipped_surrogate

advantages = grpo.advantages


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    """The ratio is the geometric mean of the tokens' ratios."""
    ratio = batch.mean(output.logprobs - batch["old_logprobs"]).exp()
    by_sample, clipped = clipped_surrogate(
        ratio,
        batch["advantages"],
        batch.options["clip"],
        batch.options["clip_high"],
        SharedOptions.of(batch.options).dual_clip,
    )
    return grpo.total_loss(batch, output, batch.per_token(by_sample), batch.per_token(clipped))
