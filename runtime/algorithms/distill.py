"""On-policy distillation: a policy gradient on the reverse KL to a teacher, token by token."""

from conf.shared_options import SharedOptions
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.algorithms.maths import clipped_policy_loss


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    advantages = batch["teacher_logprobs"] - batch["old_logprobs"]
    by_token, clipped = clipped_policy_loss(
        output.logprobs,
        batch["old_logprobs"],
        advantages,
        batch.options["clip"],
        dual_clip=SharedOptions.of(batch.options).dual_clip,
    )
    return {
        "loss": Mean(batch.weighted(by_token)),
        "teacher_kl": Mean(batch.weighted(-advantages)),
        "entropy": Mean(output.entropy),
        "clip_share": Mean(clipped),
    }
