import math
from statistics import mean

import pytest
import torch

from conf.errors import InputError
from conf.sections import Train
from runtime.algorithms import grpo
from runtime.samples import Results
from runtime.training.optimizer import learning_rate
from search.plan.graph import Call, Kind
from tests.support.runs import at, difference, train
from tests.support.shared import ROOT, some
from toolkit import Batch, Mean

OWN = [ROOT / "examples/own_algorithm"]
LETTERS = {
    "generation.max_new_tokens": 6,
    "generation.samples_per_prompt": 8,
    "train.batch_size": 8,
    "train.lr": 1e-3,
    "train.kl_coef": 0.01,
}


@pytest.mark.parametrize("algorithm", some(["ppo", "grpo", "remax", "reinforce"], 0, 1))
def test_an_rl_algorithm_learns_to_repeat_a_letter(ranks, tmp_path, algorithm):
    keys = {**LETTERS, "algorithm": algorithm, "train.steps": 70, "train.minibatches": 2}
    rewards = train(ranks, tmp_path, keys, config_dirs=OWN).column("reward")
    assert mean(rewards[:3]) < 0.1 and mean(rewards[-5:]) > 0.4


@pytest.mark.parametrize(("algorithm", "most"), [("sft", 0.3), ("dpo", 0.45), ("rm", 0.45)])
def test_an_offline_algorithm_lowers_its_held_out_loss(ranks, tmp_path, algorithm, most):
    keys = {"algorithm": algorithm, "train.lr": 3e-3, "train.steps": 45, "eval.path": "letters"}
    evaluations = train(ranks, tmp_path, {**keys, "eval.every_steps": 20}).evaluations
    assert [each["step"] for each in evaluations] == [0, 20, 40, 45]
    assert evaluations[0]["loss"] > 0.69 and evaluations[-1]["loss"] < most


def test_a_users_algorithm_keeps_its_state_under_any_plan_and_across_a_resume(ranks, tmp_path):
    keys = {**LETTERS, "algorithm": "reinforce", "train.steps": 4}
    alone = train(ranks, tmp_path / "alone", keys, config_dirs=OWN)
    plan = {"actor_gen": at(1, dp=2), "actor_train": at(pp=2)}
    train(ranks, tmp_path / "split", {**keys, "train.steps": 2}, plan, OWN)
    split = train(ranks, tmp_path / "split", keys, plan, OWN)
    assert split.samples == alone.samples
    assert split.column("baseline") == pytest.approx(alone.column("baseline"))
    assert alone.column("baseline")[1] == pytest.approx(0.1 * alone.column("reward")[0])


def test_evaluation_changes_nothing_in_training(ranks, tmp_path):
    keys = {**LETTERS, "train.steps": 3, "algorithm.kl_target": 1.0, "algorithm.kl_horizon": 64}
    plan = {"actor_gen": at(dp=2, prefetch=1), "rest": at(1, offload=True, prefetch=1)}
    plain = train(ranks, tmp_path / "plain", keys, plan)
    held_out = {"eval.path": "letters", "eval.every_steps": 1, "eval.max_rows": 10}
    watched = train(ranks, tmp_path / "watched", {**keys, **held_out}, plan)
    assert watched.samples == plain.samples
    assert difference(watched.saved("actor"), plain.saved("actor")) == 0
    assert all(0 <= each["reward"] <= 1 for each in watched.evaluations)
    assert watched.column("kl_coef") == pytest.approx([0.01, 0.008, 0.0064])


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_the_first_update_sees_the_samplers_logprobs(ranks, tmp_path, algorithm):
    keys = {**LETTERS, "algorithm": algorithm, "train.steps": 1, "generation.temperature": 0.5}
    [metrics] = train(ranks, tmp_path, {**keys, "algorithm.clip": 1e-4}).metrics
    assert metrics["clip_share"] == 0 and abs(metrics["kl"]) < 1e-6


def test_the_reference_follows_the_actor(ranks, tmp_path):
    keys = {"algorithm": "dpo", "train.steps": 2, "train.lr": 1e-2, "checkpoint.every_steps": 1}
    run = train(
        ranks, tmp_path, {**keys, "train.ref_ema": 0.25}, {"ref_inf": at(1, pp=2, offload=True)}
    )
    before, actor = run.saved("ref", step=1), run.saved("actor")
    expected = {name: 0.75 * before[name] + 0.25 * actor[name] for name in actor}
    assert difference(run.saved("ref"), expected) < 1e-6 < difference(before, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_rewards_without_spread_give_a_loud_warning_and_no_update(
    ranks, tmp_path, algorithm, dtype
):
    keys = {**LETTERS, "algorithm": algorithm, "reward.fn": "regex:never", "train.steps": 5}
    run = train(ranks, tmp_path, {**keys, "runtime.dtype": dtype})
    assert run.column("no_spread_share") == [1] * 5 and run.column("grad_norm") == [0] * 5
    assert "WARNING: rewards have had no spread for 5 steps" in ranks.output()


def test_tensorboard_gets_the_metrics(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(ranks, tmp_path, {**LETTERS, "train.steps": 2, "train.warmup_steps": 4})
    events = EventAccumulator(str(run.folder.tensorboard)).Reload()
    watched = "reward kl entropy clip_share response_length cut_off_share no_spread_share"
    for name in [*watched.split(), "tokens_per_second", "seconds/actor_gen", "peak_memory_gb"]:
        assert [event.value for event in events.Scalars(name)] == pytest.approx(run.column(name))
    assert run.column("lr") == pytest.approx([2.5e-4, 5e-4])


def group_advantages(rewards, **options):
    options = {"baseline": "mean", "scale_by_std": True, **options}
    ones, keys = torch.ones(len(rewards), dtype=torch.long), {"reward": torch.tensor(rewards)}
    found = grpo.advantages(
        Batch(keys=keys, lengths=ones, samples_per_row=len(rewards), options=options)
    )
    return found["advantages"].tolist(), found["scored"].tolist()


def test_equal_rewards_give_no_advantage():
    assert group_advantages([0.35] * 8)[0] == [0] * 8
    assert group_advantages([math.nan, 0.7])[0] == [0, 0]


def test_a_sample_without_a_reward_leaves_the_baseline():
    advantages, scored = group_advantages([1, math.nan, 1, 0.5])
    assert scored == [True, False, True, True] and advantages.pop(1) == 0
    assert advantages == group_advantages([1, 1, 0.5])[0]


def test_leave_one_out_compares_each_reward_with_the_others_mean():
    advantages, _ = group_advantages([1.0, 0, 0.5], baseline="leave_one_out", scale_by_std=False)
    assert advantages == [0.75, -0.75, 0]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.875, 0.75, 0.625]),
        ("cosine", [1, 0.927, 0.75, 0.573]),
    ],
)
def test_the_rate_warms_up_and_decays(schedule, rates):
    settings = Train(steps=6, warmup_steps=2, schedule=schedule, final_lr_share=0.5)
    found = [learning_rate(settings, 1.0, step) for step in range(1, 7)]
    assert found == pytest.approx([0.5, 1, *rates], abs=1e-3)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.ones(2), "must return a dict"),
        ({"share": Mean(torch.ones(2))}, "must return gain as a tensor"),
        (
            {"gain": torch.ones(3)},
            r"each sample \(2\) or for each token \(5\). It gave shape \[3\]",
        ),
        (
            {"gain": torch.ones(5), "gian": torch.ones(5)},
            "returned gian as a Tensor.*under `writes`",
        ),
    ],
)
def test_a_function_that_returns_the_wrong_thing_is_told_so(returned, message):
    call = Call(name="gains", kind=Kind.FUNCTION, fn="gains", writes={"gain": "gain"})
    with pytest.raises(InputError, match=message):
        Results(call).add([0, 1], [2, 3], returned)
