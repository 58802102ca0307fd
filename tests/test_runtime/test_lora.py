"""LoRA against PEFT, on any plan."""

import numpy as np
import pytest
import torch

from tests.support import lora, models, stages
from tests.support.runs import assert_same_result, at, difference, train

soak = pytest.mark.soak
PLANS = {
    "alone": {"rest": at()},
    "dp2 tp2 pp2, recomputed": {"rest": at(dp=2, tp=2, pp=2, micro_batch_tokens=9, recompute=True)},
    "tp4, with a KV head on two ranks": {"rest": at(tp=4)},
    "dp5, a replica with no sample": {"rest": at(dp=5)},
    "sequence parallel, optimizer on the host": {
        "actor_train": at(dp=2, tp=2, sequence_parallel=True, host_optimizer=True),
        "rest": at(tp=3, sequence_parallel=True),
    },
    "the reference elsewhere": {"actor_train": at(tp=3), "rest": at(2, pp=3)},
}
TARGETS = {
    "all": {},
    "q and v": {"target_modules": ["q_proj", "v_proj"], "r": 1},
    "k, up and down": {"target_modules": ["k_proj", "up_proj", "down_proj"], "use_rslora": True},
    "one layer": {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
    "a regex": {"target_modules": r".*\.[02]\.self_attn\..*_proj", "exclude_modules": ["k_proj"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With biases, norms on the heads, and a tied head."""
    folder = tmp_path_factory.mktemp("base")
    return models.save_tiny(folder, "qwen3", attention_bias=True, tie_word_embeddings=True)


def assert_matches(run, role, model, loss):
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-4)
    ours, theirs = run.saved(role, "exp_avg"), lora.peft_gradients(model)
    assert ours.keys() == theirs.keys()
    errors = [difference({name: ours[name]}, {name: theirs[name]}) for name in ours]
    print(f"loss {abs(run.column('loss')[0] - loss.item()):.1e}, gradient {max(errors):.1e}")
    assert max(errors) < 1e-4


IN_CI = [("all", "dp2 tp2 pp2, recomputed"), ("q and v", "tp4, with a KV head on two ranks")]


@pytest.mark.parametrize(
    ("targets", "plan"),
    [pytest.param(t, p, marks=() if (t, p) in IN_CI else soak) for t in TARGETS for p in PLANS],
)
def test_dpo_has_the_loss_and_gradient_of_peft(ranks, base, tmp_path, targets, plan):
    adapter = lora.save_adapter(tmp_path / "adapter", base, **TARGETS[targets])
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "dpo", "models.actor.path": adapter}
    run = train(ranks, tmp_path / "run", keys, PLANS[plan])
    model = lora.load_adapter(adapter, base)
    assert_matches(run, "actor", model, lora.dpo_loss(model))


def test_a_reward_model_trains_its_adapter_and_its_whole_head(ranks, base, tmp_path):
    adapter = lora.save_adapter(tmp_path / "adapter", base, scores=True)
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "rm", "models.reward.path": adapter}
    run = train(ranks, tmp_path / "run", keys, {"rest": at(dp=2, tp=2)})
    model = lora.load_adapter(adapter, base, scores=True)
    chosen, rejected = (
        torch.stack([models.scores(model.base_model.model, *s)[-1] for s in lora.answers(side)])
        for side in ("chosen", "rejected")
    )
    assert_matches(run, "reward", model, -torch.nn.functional.logsigmoid(chosen - rejected).mean())


@soak
@pytest.mark.parametrize("plan", [at(), at(dp=2, tp=2, ep=2), at(dp=2, pp=2, ep=2, recompute=True)])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_attention_adapters_on_a_mixture_of_experts(ranks, tmp_path, family, plan):
    base = models.save_tiny(tmp_path / "base", family)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapter = lora.save_adapter(tmp_path / "adapter", base, target_modules=targets)
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "dpo", "models.actor.path": adapter}
    run = train(ranks, tmp_path / "run", keys, {"rest": plan})
    model = lora.load_adapter(adapter, base)
    assert_matches(run, "actor", model, lora.dpo_loss(model))


@soak
def test_ppo_with_new_adapters_gives_one_result_on_all_plans(ranks, base, tmp_path):
    keys = lora.one_step_keys(tmp_path) | {
        "models.actor.path": base,
        "models.actor.lora_rank": 4,
        "models.critic.lora_rank": 2,
        "models.critic.lora_targets": "[v_proj,down_proj]",
        "reward.fn": "letters",
        "generation.max_new_tokens": 8,
        "generation.samples_per_prompt": 3,
        "train.steps": 3,
        "train.lr": 1e-2,
        "train.eps": 1e-3,
        "train.weight_decay": 0.1,
        "checkpoint.every_steps": 2,
    }
    alone = train(ranks, tmp_path / "alone", keys)
    assert abs(alone.column("kl")[0]) < 1e-6 < 1e-3 < abs(alone.column("kl")[-1])
    spread = {"actor_gen": at(tp=4), "critic_train": at(2, dp=2), "rest": at(dp=2, pp=2)}
    for n, plan in enumerate([PLANS["dp2 tp2 pp2, recomputed"], spread]):
        assert_same_result(train(ranks, tmp_path / str(n), keys, plan), alone, ["actor", "critic"])


def test_a_new_adapter_is_drawn_as_peft_draws_it(base):
    mesh = stages.local_mesh()
    weights, other = (lora.adapted_weights(mesh, base, seed=seed, rank=64) for seed in (0, 1))
    for name, piece in weights.arrangement.slices.items():
        values = weights.arrangement.view(weights.flat, name)
        if "lora_A" in name:
            theirs = torch.nn.init.kaiming_uniform_(torch.empty(values.shape), a=5**0.5)
            assert values.abs().max().item() == pytest.approx(theirs.abs().max().item(), rel=0.01)
            assert values.std().item() == pytest.approx(theirs.std().item(), rel=0.06)
            assert not values.equal(other.arrangement.view(other.flat, name))
        elif piece.param.adapts:
            assert not values.any()


def one_pass(weights, mesh):
    """The gradient's elements, those kept for the backward pass, and that pass's FLOPs."""
    from torch.utils.flop_counter import FlopCounterMode

    from runtime.algorithms import sft
    from runtime.model.stage import Stage
    from runtime.training.gradients import Gradients
    from runtime.training.micro_batch import MicroBatch

    mask = [np.ones(4, bool)]
    head, units = stages.readout_of([([1, 4, 5], [[6, 7, 8, 2]])], fn=sft.loss, response_mask=mask)
    gradients, kept = Gradients(weights, mesh), []
    batch = MicroBatch(Stage(weights, mesh, gradients.flat), head, units, recompute=0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        batch.forward(None)
    flops = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=flops) as counter:
        batch.backward(None, None)
    return len(gradients.flat), sum(t.numel() for t in kept), counter.get_total_flops()


def test_frozen_weights_cost_no_gradient_and_keep_no_input(base):
    mesh = stages.local_mesh()
    size, kept, flops = one_pass(stages.load_weights(base, mesh), mesh)
    lean = one_pass(lora.adapted_weights(mesh, base, rank=1, targets=("q_proj",)), mesh)
    tokens, layers, hidden, width = 6, 3, 48, 70
    assert lean[0] < size / 100
    assert kept - lean[1] >= tokens * layers * (2 * hidden + width)  # The inputs of o, up and down.
    assert lean[2] < 0.56 * flops
