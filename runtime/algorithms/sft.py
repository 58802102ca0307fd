"""Supervised fine-tuning, on the assistant's tokens."""

from runtime.algorithms.batch import Batch, Mean, Output


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    trained = batch["response_mask"]
    return {"loss": Mean(-output.logprobs, trained), "entropy": Mean(output.entropy, trained)}
