"""ReMax (Li et al., 2023): the greedy response's reward is the baseline."""

from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import clipped_policy_loss


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    advantages = batch.per_token(batch["reward"] - batch["greedy_reward"])
    scored = advantages.isfinite()
    by_token, clipped = clipped_policy_loss(
        output.logprobs, batch["old_logprobs"], advantages.nan_to_num(), batch.options["clip"]
    )
    return {
        "loss": Mean(batch.weighted(by_token), scored),
        "entropy": Mean(output.entropy),
        "clip_share": Mean(clipped, scored),
    }
