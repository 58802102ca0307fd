"""REINFORCE, with a moving average of past rewards as its baseline."""

from torch import Tensor

from toolkit import Batch, Mean, Output


def advantages(batch: Batch) -> dict[str, Tensor | float]:
    reward, memory = batch["reward"], batch.options["memory"]
    baseline = batch.state.get("baseline", 0.0)
    if reward.isfinite().any():
        batch.state["baseline"] = memory * baseline + (1 - memory) * float(reward.nanmean())
    return {"advantages": reward - baseline, "baseline": baseline}


def loss(batch: Batch, output: Output) -> dict[str, Mean]:
    weights = batch.per_token(batch["advantages"])
    # A sample that got no reward has NaN, and is left out.
    return {"loss": Mean(-weights.nan_to_num() * output.logprobs, weights.isfinite())}
