"""With experts too, the plan changes the speed and never the result."""

import json
import os
from unittest.mock import patch

import pytest
import torch

from tests.support import models, runs, traffic
from tests.support.data import save_rows
from tests.support.runs import Finished, assert_same_result, at, prepare

soak = pytest.mark.soak
# No plan below deals 7 experts evenly. Many end tokens give answers of many lengths.
ACTOR = {"num_experts": 7, "vocab_size": 301, "eos_token_id": [2, *range(250, 290)]}
UNUSED_EXPERT = 6
# Half of the rows get equal rewards, so their samples are skipped. In the second step all do.
REWARD = """
def score(prompts, completion_ids, trainer_state, **rest):
    flat = trainer_state.global_step == 1
    return [1 if flat or len(p) % 2 else sum(ids) % 3 for p, ids in zip(prompts, completion_ids)]


def spread(completion_ids, **rest):
    return [sum(ids) % 7 for ids in completion_ids]
"""
KEPT_TOKENS = 28
PARTLY_RECOMPUTED = {"recompute": True, "recompute_above": KEPT_TOKENS}
# Each plan, and what must happen on some rank for it to test what it is there for.
PLANS = {
    "tp2": ({"rest": at(tp=2)}, ()),
    "ep2, different numbers of micro-batches": (
        {"rest": at(dp=2, ep=2, micro_batch_tokens=30)},
        ("more passes", "idle prefill"),
    ),
    "ep4, replicas with no sample": (
        {"rest": at(dp=4, ep=4, micro_batch_tokens=30)},
        ("no sample", "no sequence", "no pair"),
    ),
    "ep2 in dp4, recomputed": ({"rest": at(dp=4, ep=2, recompute=True)}, ("no sample",)),
    "ep2 tp2": ({"rest": at(dp=2, ep=2, tp=2, micro_batch_tokens=24)}, ()),
    "ep2 pp2, some passes recomputed": (
        {
            "actor_train": at(dp=2, ep=2, pp=2, micro_batch_tokens=30, **PARTLY_RECOMPUTED),
            "rest": at(dp=2, ep=2, pp=2, micro_batch_tokens=24, cache_tokens=64),
        },
        ("longer elsewhere",),
    ),
    "ep3, a sample at a time": ({"rest": at(dp=3, ep=3, micro_batch_tokens=1)}, ("idle pass",)),
    "a split for each call": (
        {"actor_gen": at(dp=3, ep=3), "ref_inf": at(tp=3), "actor_train": at(1, dp=2, ep=2)},
        (),
    ),
}
SOAK_PLANS = {
    "ep8, a rank with no expert": ({"rest": at(dp=8, ep=8)}, ("no sample",)),
    "tp6": ({"rest": at(tp=6, micro_batch_tokens=40)}, ("sliced",)),
    "ep2 tp2 pp2": ({"rest": at(dp=2, ep=2, tp=2, pp=2, micro_batch_tokens=20)}, ()),
    "ep4 tp2, recomputed": ({"rest": at(dp=4, ep=4, tp=2, recompute=True)}, ()),
    "ep2 pp3, a stage with no experts": (
        {"rest": at(dp=2, ep=2, pp=3, micro_batch_tokens=1)},
        ("idle pass",),
    ),
    "ep2 in dp4, pp2": ({"rest": at(dp=4, ep=2, pp=2, micro_batch_tokens=12)}, ("no sample",)),
    "ep4 tp2, sequence parallel, the optimizer on the host": (
        {
            "actor_gen": at(dp=4, ep=4, tp=2),
            "ref_inf": at(dp=4, ep=4, tp=2, sequence_parallel=True),
            "actor_train": at(dp=4, ep=4, tp=2, sequence_parallel=True, host_optimizer=True),
        },
        ("no sample",),
    ),
    "ep2 in dp6": ({"rest": at(dp=6, ep=2, micro_batch_tokens=12)}, ("no sample",)),
    "offloaded and prefetched beside calls that only ep joins": (
        {
            "actor_gen": at(dp=4, ep=4, prefetch=1, cache_tokens=32),
            "ref_inf": at(dp=4, ep=2, offload=True, prefetch=1),
            "actor_train": at(tp=2, pp=2, offload=True, prefetch=2),
        },
        (),
    ),
}


def serve_watched(mpi, path, environment, like_nccl):
    """The rank's traffic, and the cases that it met."""
    from runtime.distributed import lockstep
    from runtime.generation.model_runner import ModelRunner
    from runtime.model.token_exchange import TokenExchange
    from runtime.training import trainer
    from search.plan.batching import tokens_of

    met = set()

    def note(**cases):
        met.update(name.replace("_", " ") for name, happened in cases.items() if happened)

    def agree(mesh, batches):
        passes = lockstep.agree_on_passes(mesh, batches)
        note(
            no_sample=passes and not batches,
            more_passes=0 < len(batches) < len(passes),
            idle_pass=batches and not passes[0].units,
            longer_elsewhere=any(0 < tokens_of(own) <= KEPT_TOKENS < most for own, most in passes),
        )
        return passes

    def count(exchange, experts, real=TokenExchange.count):
        found = real(exchange, experts)
        note(sliced=found.slices and torch.is_grad_enabled(), no_pair=not found.pairs)
        return found

    def prefill(runner, chunk, real=ModelRunner.prefill):
        note(idle_prefill=not chunk)
        real(runner, chunk)

    def decode(runner, sequences, *rest, real=ModelRunner.decode):
        note(no_sequence=not sequences)
        return real(runner, sequences, *rest)

    with (
        patch.object(trainer, "agree_on_passes", agree),
        patch.object(TokenExchange, "count", count),
        patch.multiple(ModelRunner, prefill=prefill, decode=decode),
    ):
        return runs.serve_recorded(mpi, path, environment, like_nccl), met


def train(ranks, path, keys, plan=None, cases=(), like_nccl=False):
    folder, devices = prepare(path, {"runtime.poison": True, **keys}, plan)
    found = ranks.run(devices, serve_watched, folder.path, dict(os.environ), like_nccl)
    logs, met = zip(*found, strict=True)
    traffic.check(logs)
    assert not set(cases).difference(*met)
    return Finished(folder)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = models.load(actor := models.save_tiny(folder / "actor", "qwen3_moe", **ACTOR))
    for name, router in model.requires_grad_(False).named_parameters():
        if name.endswith("mlp.gate.weight"):  # Three logits are above the last expert's zero.
            router[3:6], router[UNUSED_EXPERT] = -router[:3], 0
    model.save_pretrained(actor)
    rows = [
        {"prompt": "abcdefghijkl"[n:] * (1 + n % 3), "chosen": "lkjihgfed"[n:], "rejected": "c" * n}
        for n in range(1, 8)
    ]
    (folder / "reward.py").write_text(REWARD)
    return {
        "algorithm": "grpo",
        "models.actor.path": actor,
        "data.path": save_rows(folder / "rows.jsonl", rows),
        "reward.fn": f"{folder}/reward.py:spread",
        "reward.try_first": False,
        "generation.max_new_tokens": 11,
        "generation.samples_per_prompt": 2,
        "train.steps": 2,
        "train.batch_size": 3,
        "train.minibatches": 2,
        "train.kl_coef": 0.05,
        "train.lr": 1e-3,
        # Adam magnifies the rounding of gradients near zero, unless they are below its epsilon.
        "train.eps": 1e-3,
        "train.beta1": 0,
    }


@pytest.fixture(scope="module")
def alone(ranks, keys, tmp_path_factory):
    done = {}

    def run(changes):
        if (key := json.dumps(changes, default=str)) not in done:
            done[key] = train(ranks, tmp_path_factory.mktemp("alone"), keys | changes)
        return done[key]

    return run


@pytest.mark.parametrize("name", [*PLANS, *(pytest.param(each, marks=soak) for each in SOAK_PLANS)])
def test_a_plan_gives_the_result_of_one_process(ranks, keys, alone, tmp_path, name):
    run = train(ranks, tmp_path, keys, *(PLANS | SOAK_PLANS)[name])
    assert_same_result(run, alone({}), ["actor"], steps=[2])
    for layer in (0, 2):
        squares = run.saved("actor", "exp_avg_sq")[f"model.layers.{layer}.mlp.experts.down_proj"]
        assert squares.flatten(1).any(1).tolist() == [n != UNUSED_EXPERT for n in range(7)]


@soak
def test_ppo_over_nodes_with_the_collectives_of_a_cuda_run(ranks, keys, alone, tmp_path):
    critic = models.save_tiny(tmp_path / "critic", "mixtral", scores=True, vocab_size=301)
    changes = {"algorithm": "ppo", "models.critic.path": critic, "train.epochs": 2}
    plan = {"actor_gen": at(2, dp=4, ep=2), "critic_inf": at(dp=3, ep=3, tp=2)}
    plan["rest"] = at(dp=2, ep=2, pp=2, micro_batch_tokens=20)
    across = keys | changes | {"cluster.nodes": 3, "runtime.bucket_mb": 0.01}
    run = train(ranks, tmp_path / "run", across, plan, like_nccl=True)
    assert_same_result(run, alone(changes), ["actor", "critic"], steps=[2])


@soak
@pytest.mark.parametrize("plan", [at(dp=4, ep=4), at(dp=2, ep=2, pp=2, micro_batch_tokens=16)])
@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "dpo"},
        {"algorithm": "remax", "generation.lag": 1},
        {"generation.slices": 3, "generation.max_new_tokens": 24, "train.steps": 4},
        {"algorithm": "dapo", "train.oversample": 2},
        {"models.actor.lora_rank": 2, "train.lr": 1e-2},
        {"generation.routing_replay": True, "train.router_aux_loss_coef": 0.01},
        {"train.ref_ema": 0.3, "generation.stop": "[a,b,c]"},
    ],
    ids=["dpo", "lag", "slices", "filter", "lora", "replay", "ema"],
)
def test_other_graphs_stay_in_lockstep(ranks, keys, alone, tmp_path, changes, plan):
    run = train(ranks, tmp_path, keys | changes, {"rest": plan})
    assert_same_result(run, alone(changes), ["actor"], steps=[changes.get("train.steps", 2)])


@soak
@pytest.mark.parametrize("plan", [at(dp=3, ep=3), at(dp=2, ep=2, pp=2)])
def test_skipped_samples_and_evaluations_stay_in_lockstep(ranks, keys, alone, tmp_path, plan):
    held_out = save_rows(tmp_path / "held_out.jsonl", [{"prompt": "ab" * n} for n in range(1, 5)])
    changes = {"reward.fn": keys["reward.fn"].replace(":spread", ":score"), "train.kl_coef": 0}
    changes["models.ref.path"] = keys["models.actor.path"]
    changes |= {"train.steps": 3, "eval.path": held_out, "eval.samples_per_prompt": 1}
    run, expected = train(ranks, tmp_path / "run", keys | changes, {"rest": plan}), alone(changes)
    first, flat, _ = run.column("skipped_share")
    assert 0 < first < flat == 1
    assert_same_result(run, expected, ["actor"], steps=[3])
    ours, theirs = (runs.lines(each.folder.eval_samples) for each in (run, expected))
    assert ours and ours == theirs
