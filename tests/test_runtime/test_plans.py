"""The plan changes the speed, never the result."""

import json

import pytest
import torch

from conf.sections import Train
from tests.support.models import load, save_tiny
from tests.support.runs import assert_same_result, at, difference, train
from tests.support.shared import some

STEPS = 3
PPO_PLANS = {
    "dp2": {"rest": at(dp=2)},
    "tp2, uneven heads": {"rest": at(tp=2)},
    "pp2, uneven layers": {"rest": at(pp=2, micro_batch_tokens=24)},
    "dp2 tp2 pp2": {"rest": at(dp=2, tp=2, pp=2, micro_batch_tokens=20)},
    "dp3": {"rest": at(dp=3, recompute=True)},
    "pp3, one sample at a time": {"rest": at(pp=3, micro_batch_tokens=1, cache_tokens=64)},
    "tp4, more than the KV heads and the vocabulary's blocks": {"rest": at(tp=4)},
    "dp8, replicas with no samples": {"rest": at(dp=8)},
    "same devices, other layouts": {
        "actor_gen": at(dp=3),
        "actor_train": at(tp=3),
        "critic_inf": at(tp=3),
        "rest": at(pp=3),
    },
    "disjoint": {
        "actor_gen": at(0, tp=2),
        "ref_inf": at(2),
        "reward_inf": at(3),
        "critic_inf": at(2, dp=2),
        "actor_train": at(4, pp=2, micro_batch_tokens=30),
        "critic_train": at(6, dp=2),
    },
    "partly overlapping": {
        "actor_gen": at(0, dp=2, pp=2),
        "actor_train": at(2, dp=2, tp=2, recompute=True),
        "critic_inf": at(1, tp=3),
        "critic_train": at(0, dp=2),
        "rest": at(3, pp=2),
    },
    "offloaded, prefetched and reordered": {
        "actor_gen": at(dp=2, prefetch=1, cache_tokens=32),
        "actor_train": at(pp=2, offload=True, prefetch=2),
        "critic_inf": at(1, prefetch=3),
        "critic_train": at(0, offload=True),
        "rest": at(dp=2, offload=True, prefetch=1),
        "order": (
            "actor_gen",
            "critic_inf",
            "reward_inf",
            "ref_inf",
            "actor_train",
            "critic_train",
        ),
    },
    "a copy that shares its home's memory": {"actor_gen": at(dp=4), "rest": at(1, dp=2)},
}
OTHER_PLANS = {
    "dp3": {"rest": at(dp=3, micro_batch_tokens=16)},
    "tp2 pp2": {"rest": at(tp=2, pp=2, micro_batch_tokens=16, recompute=True)},
    "mixed": {
        "rest": at(dp=2, tp=2),
        "actor_train": at(dp=2, pp=2, micro_batch_tokens=1),
        "reward_train": at(dp=2, pp=2, micro_batch_tokens=1),
    },
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [
        {
            "prompt": "abcdefghijkl"[n:] * (1 + n % 3),
            "chosen": "lkjihgfed"[n:],
            "rejected": "ab" * n + "c",
        }
        for n in range(7)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # Many end tokens give answers of many lengths.
    spec = {"vocab_size": 301, "eos_token_id": [2, *range(250, 290)]}
    return {
        "models.actor.path": save_tiny(folder / "actor", tie_word_embeddings=True, **spec),
        "models.reward.path": save_tiny(folder / "reward", "qwen3", scores=True, seed=1, **spec),
        "data.path": folder / "rows.jsonl",
        "generation.max_new_tokens": 11,
        "generation.samples_per_prompt": 3,
        "generation.temperature": 0.8,
        "train.steps": STEPS,
        "train.batch_size": 5,
        "train.minibatches": 2,
        "train.lr": 1e-3,
        # Adam magnifies the rounding of gradients near zero, unless they are below its epsilon.
        "train.eps": 1e-3,
        "train.beta1": 0,
        "++algorithm.bootstrap": True,
        "train.weight_decay": 0.1,
        "checkpoint.every_steps": 2,
    }


@pytest.fixture(scope="module")
def alone(ranks, keys, tmp_path_factory):
    runs = {}

    def run(**changes):
        key = json.dumps(changes)
        if key not in runs:
            runs[key] = train(ranks, tmp_path_factory.mktemp("alone"), {**keys, **changes})
        return runs[key]

    return run


@pytest.mark.parametrize("name", some(PPO_PLANS, 3, 10, 11))
def test_ppo_gives_the_result_of_one_process(ranks, keys, alone, tmp_path, name):
    assert len({len(sample["completion"]) for sample in alone().samples}) > 5
    run = train(ranks, tmp_path, keys, PPO_PLANS[name])
    assert_same_result(run, alone(), ["actor", "critic"])


def test_ppo_over_nodes_with_the_collectives_of_a_cuda_run(ranks, keys, alone, tmp_path):
    plan = {"actor_gen": at(2, dp=4), "critic_inf": at(4, tp=2), "rest": at(dp=2, pp=2)}
    across = {**keys, "cluster.nodes": 3, "runtime.bucket_mb": 0.01}
    run = train(ranks, tmp_path, across, plan, like_nccl=True)
    assert_same_result(run, alone(), ["actor", "critic"])
    assert min(run.column("realloc_bytes")) > 0


@pytest.mark.parametrize("name", some(OTHER_PLANS, 2))
@pytest.mark.parametrize("algorithm", ["grpo", "remax", "dpo", "sft", "rm"])
def test_each_algorithm_gives_the_result_of_one_process(
    ranks, keys, alone, tmp_path, algorithm, name
):
    changes = {"algorithm": algorithm}
    if algorithm == "grpo":
        changes |= {"generation.top_k": 200, "generation.top_p": 0.9, "train.ref_ema": 0.3}
    run = train(ranks, tmp_path, {**keys, **changes}, OTHER_PLANS[name])
    assert_same_result(run, alone(**changes), ["reward" if algorithm == "rm" else "actor"])


@pytest.mark.soak
@pytest.mark.parametrize(("rows", "plan"), [(1, at(dp=2)), (3, at(pp=2, micro_batch_tokens=1))])
@pytest.mark.parametrize("algorithm", ["ppo", "dpo"])
def test_a_tiny_batch_keeps_its_meaning(ranks, keys, alone, tmp_path, algorithm, rows, plan):
    changes = {"algorithm": algorithm, "train.batch_size": rows, "train.minibatches": 1}
    changes["generation.samples_per_prompt"] = 1
    run = train(ranks, tmp_path, {**keys, **changes}, {"rest": plan})
    assert_same_result(run, alone(**changes), ["actor"])


def test_biases_and_per_head_norms_train_alike_under_tp(ranks, keys, alone, tmp_path):
    actor = save_tiny(tmp_path / "actor", "qwen3", attention_bias=True, num_key_value_heads=2)
    changes = {"algorithm": "sft", "models.actor.path": str(actor)}
    run = train(ranks, tmp_path / "run", {**keys, **changes}, {"rest": at(tp=4, dp=2)})
    assert_same_result(run, alone(**changes), ["actor"])


@pytest.mark.parametrize(("dp", "tp"), [(1, 1), (3, 2)])
def test_weight_decay_spares_what_transformers_trainer_spares(ranks, keys, tmp_path, dp, tp):
    from transformers import Trainer

    actor = save_tiny(tmp_path / "actor", attention_bias=True, mlp_bias=True)
    changes = {"algorithm": "sft", "models.actor.path": actor, "train.weight_decay": 100}
    changes |= {"train.steps": 1, "train.minibatches": 1}
    run = train(ranks, tmp_path / "run", keys | changes, {"rest": at(dp=dp, tp=tp)})
    model, gradients = load(actor), run.saved("actor", "exp_avg")
    decayed, groups = Trainer.get_decay_parameter_names(None, model), []
    for name, parameter in model.named_parameters():
        parameter.grad = gradients[name].contiguous()
        groups.append({"params": [parameter], "weight_decay": 100 * (name in decayed)})
    torch.optim.AdamW(groups, lr=1e-3, betas=(0.0, 0.999), eps=1e-3).step()
    assert difference(run.saved("actor"), dict(model.named_parameters())) < 1e-6


@pytest.mark.soak
@pytest.mark.parametrize(
    ("algorithm", "plan"), [("ppo", PPO_PLANS["partly overlapping"]), ("dpo", OTHER_PLANS["mixed"])]
)
def test_the_default_adam_gives_the_result_of_one_process(
    ranks, keys, alone, tmp_path, algorithm, plan
):
    defaults = Train()
    names = ("eps", "beta1", "weight_decay")
    changes = {"algorithm": algorithm, **{f"train.{n}": getattr(defaults, n) for n in names}}
    run = train(ranks, tmp_path, {**keys, **changes}, plan)
    # A gradient near epsilon turns its rounding into part of a step, and a whole step is 1e-3.
    models = ["actor", "critic"] if algorithm == "ppo" else ["actor"]
    assert_same_result(run, alone(**changes), models, weights=1e-4)


def test_calls_on_disjoint_devices_overlap_in_the_trace(ranks, keys, tmp_path):
    plan = {"rest": at(0, micro_batch_tokens=1), "critic_train": at(1, micro_batch_tokens=1)}
    run = train(ranks, tmp_path, keys, plan)
    events = json.loads(run.folder.trace.read_text())["traceEvents"]
    actor, critic = ([e for e in events if e["name"] == n] for n in ("actor_train", "critic_train"))
    assert {e["pid"] for e in actor} == {0} and {e["pid"] for e in critic} == {1}
    assert any(
        max(a["ts"], c["ts"]) < min(a["ts"] + a["dur"], c["ts"] + c["dur"])
        for a, c in zip(actor, critic, strict=True)
    )


@pytest.mark.soak
def test_compiling_the_code_between_the_linear_layers_changes_nothing(ranks, keys, alone, tmp_path):
    run = train(ranks, tmp_path, {**keys, "runtime.compile": True}, {"rest": at(tp=2)})
    assert_same_result(run, alone(), ["actor", "critic"])
