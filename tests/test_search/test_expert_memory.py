"""A printed plan's memory covers a run with experts, however its routers choose."""

from random import Random

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from search.plan.plan import load_plan
from tests.support.data import save_rows
from tests.support.models import save_tiny
from tests.support.planning import at, priced
from tests.support.runs import train

SIZES = {"num_experts": 8, "moe_intermediate_size": 96, "hidden_size": 96, "num_hidden_layers": 4}
GRPO = "algorithm=grpo generation.samples_per_prompt=4 reward.fn=letters"
PIPELINE = {"dp": 2, "ep": 2, "pp": 2, "micro_batch_tokens": 120}
soak = pytest.mark.soak


def save_model(folder, *, collapsed):
    """A router of zeros sends every token to the first two experts."""
    model = save_tiny(folder, "qwen3_moe", num_attention_heads=8, num_key_value_heads=4, **SIZES)
    tensors = load_file(model / "model.safetensors")
    for name in tensors if collapsed else ():
        if name.endswith("mlp.gate.weight"):
            tensors[name] = 0 * tensors[name]
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize(
    ("keys", "collapsed", "plan"),
    [
        ("algorithm=sft", True, {"rest": at(dp=4, ep=4, micro_batch_tokens=250)}),
        pytest.param(GRPO, True, {"rest": at(dp=4, ep=4, micro_batch_tokens=250)}, marks=soak),
        pytest.param("algorithm=sft", False, {"rest": at(**PIPELINE)}, marks=soak),
        pytest.param(
            GRPO,
            False,
            {"rest": at(dp=4, ep=4, micro_batch_tokens=150), "ref_inf": at(dp=3, ep=3)},
            marks=soak,
        ),
        pytest.param(GRPO, True, {"rest": at(tp=4, micro_batch_tokens=250)}, marks=soak),
        pytest.param(GRPO, True, {"rest": at(dp=2, tp=2, ep=2, recompute=True)}, marks=soak),
        pytest.param(GRPO, True, {"rest": at(micro_batch_tokens=250)}, marks=soak),
        pytest.param("algorithm=dpo", True, {"rest": at(dp=4, ep=2)}, marks=soak),
        pytest.param("algorithm=dpo", True, {"rest": at(dp=2, ep=2, pp=2)}, marks=soak),
        pytest.param(
            "algorithm=sft",
            True,
            {"rest": at(**PIPELINE, recompute=True, recompute_above=100)},
            marks=soak,
        ),
        pytest.param(
            "algorithm=sft",
            True,
            {"rest": at(dp=2, tp=2, ep=2, sequence_parallel=True, host_optimizer=True)},
            marks=soak,
        ),
        pytest.param(
            f"{GRPO} models.actor.lora_rank=4", True, {"rest": at(dp=4, ep=4)}, marks=soak
        ),
    ],
)
def test_no_device_holds_more_than_printed(ranks, tmp_path, keys, collapsed, plan):
    random, keys = Random(0), dict(key.split("=") for key in keys.split())
    columns = {"dpo": ("prompt", "chosen", "rejected")}.get(
        keys["algorithm"], ("prompt", "completion")
    )
    ends = list(zip(columns, "cde", strict=False))
    rows = [{name: "ab" * random.randint(1, 25) + end for name, end in ends} for _ in range(24)]
    keys |= {"models.actor.path": save_model(tmp_path / "model", collapsed=collapsed)}
    keys |= {"data.path": save_rows(tmp_path / "rows.jsonl", rows), "checkpoint.final": False}
    keys |= {"train.batch_size": 12, "train.steps": 2, "generation.max_new_tokens": 6}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": 4, "train.lr": 0}
    run = train(ranks, tmp_path / "run", keys, plan)

    chosen = priced(keys, load_plan(run.folder.plan))
    measured = np.max(run.column("memory_gb"), axis=0)
    predicted = np.array(chosen.plan.predicted.peak_memory_gb[: len(measured)])
    assert chosen.untraced is None
    assert (min(run.column("expert_load_max")) == 4) == collapsed
    print(f"predicted over measured: {predicted.max() / measured.max():.2f}")
    assert (predicted >= measured).all()
    # An even load uses half of the experts' room. A pass that runs in slices keeps nothing.
    assert collapsed or predicted.max() <= 1.5 * measured.max()
