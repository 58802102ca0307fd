"""Whole runs of DAPO, GSPO, CISPO, distillation and the shared options."""

from statistics import mean

import pytest

from conf.compose import compose
from conf.errors import InputError
from tests.support import models
from tests.support.data import save_tokenizer
from tests.support.references import RECORDING_REWARD, gradients_of, tokens
from tests.support.runs import at, difference, lines, train
from toolkit.inputs.check import check_inputs

CASES = {
    "dapo": {"algorithm": "dapo"},
    "gspo": {"algorithm": "gspo"},
    "cispo": {"algorithm": "cispo"},
    "distill": {"algorithm": "distill"},
    "dr_grpo": {
        "algorithm": "grpo",
        "algorithm.divide_by_max_length": True,
        "algorithm.scale_by_std": False,
        "train.kl_coef": 0,
    },
    "gspo_options": {
        "algorithm": "gspo",
        "algorithm.entropy_coef": 0.02,
        "algorithm.dual_clip": 1.01,
        "algorithm.mask_cut_off": True,
        "algorithm.overlong_penalty": 0.5,
    },
    "ppo_options": {
        "algorithm": "ppo",
        "algorithm.dual_clip": 1.1,
        "algorithm.mask_cut_off": True,
        "algorithm.overlong_penalty": 0.5,
    },
}
PLANS = {
    "dp": {"rest": at(dp=3, micro_batch_tokens=30)},
    "tp and pp": {"rest": at(tp=2, pp=2, micro_batch_tokens=40)},
    "apart": {"actor_gen": at(2, dp=2), "actor_train": at(tp=2), "rest": at(1, pp=2)},
}
MODES = {
    "plain": {"train.oversample": 1},
    "dynamic": {"train.oversample": 1.5},
    "stale": {"train.oversample": 1, "generation.slices": 2, "generation.lag": 1},
    "both": {"train.oversample": 1.5, "generation.slices": 2, "generation.lag": 1},
}
BY_DEFAULT = {("gspo_options", "both"), ("distill", "stale")}
# Some rows' answers all get one reward.
REWARD = """
def score(prompts, completion_ids, **_):
    return [len(p) % 3 and sum(ids) % 3 for p, ids in zip(prompts, completion_ids)]
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "rows.txt").write_text("\n".join("abcdefgh"[n:] for n in range(8)))
    (folder / "reward.py").write_text(REWARD)
    models.save_with_many_ends(folder / "actor")
    models.save_with_many_ends(folder / "teacher", family="qwen3", seed=1)
    return folder


def keys_of(inputs, case):
    own = {"reward.fn": f"{inputs}/reward.py:score", "reward.try_first": False}
    if case == "distill":
        own = {"models.teacher.path": inputs / "teacher"}
    return {
        **CASES[case],
        **own,
        "models.actor.path": inputs / "actor",
        "data.path": inputs / "rows.txt",
        "generation.max_new_tokens": 12,
        "generation.samples_per_prompt": 4,
        "train.batch_size": 4,
        "train.minibatches": 2,
        "train.steps": 3,
        "train.lr": 3e-3,
        "train.eps": 1e-3,
    }


@pytest.mark.parametrize(
    ("case", "mode", "plans"),
    [
        *((case, mode, ["apart"]) for case, mode in sorted(BY_DEFAULT)),
        *(
            pytest.param(case, mode, list(PLANS), marks=pytest.mark.soak)
            for case in CASES
            for mode in MODES
            if case != "distill" or mode in ("plain", "stale")
        ),
    ],
)
def test_the_plan_does_not_change_the_result(ranks, inputs, tmp_path, case, mode, plans):
    keys = keys_of(inputs, case) | MODES[mode]
    # So that the comparison also shows that skipping changes nothing.
    alone = train(ranks, tmp_path / "alone", keys | {"train.skip_zero_advantages": False})
    assert all(alone.column("grad_norm")) and alone.samples
    assert (alone.metrics[-1]["staleness"] > 0) == ("generation.lag" in keys)
    assert ("dropped_share" in alone.metrics[-1]) == (keys["train.oversample"] > 1)
    for name in plans:
        run = train(ranks, tmp_path / name, keys, PLANS[name])
        assert run.samples == alone.samples
        for metric in ("loss", "grad_norm", "clip_share"):
            assert run.column(metric) == pytest.approx(alone.column(metric), rel=1e-3, abs=1e-5)
        error = difference(run.saved("actor"), alone.saved("actor"))
        print(f"{case}, {mode}, {name}: weights differ by {error:.0e}")
        assert error < 1e-4


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.soak)])
def test_an_entropy_bonus_alone_has_the_gradient_that_transformers_gives(
    ranks, inputs, tmp_path, kernels
):
    """Rewards are equal, so no sample may be skipped, and only the answers that end count."""
    (reward := tmp_path / "reward.py").write_text(RECORDING_REWARD.replace("sum(ids)", "0"))
    (rows := tmp_path / "rows.txt").write_text("abc")
    keys = keys_of(inputs, "cispo") | {"data.path": rows, "reward.fn": f"{reward}:score"}
    keys |= {"algorithm.entropy_coef": 0.5, "algorithm.mask_cut_off": True}
    keys |= {"train.batch_size": 2, "train.minibatches": 1, "train.steps": 1, "train.beta1": 0}
    keys |= {"train.max_grad_norm": 0, "generation.temperature": 0.7, "runtime.kernels": kernels}
    run = train(ranks, tmp_path / "run", keys, {"actor_train": at(tp=2)})
    model = models.load(inputs / "actor")
    answers = lines(tmp_path / "reward.py.jsonl")
    ended = [answer for answer in answers if answer[-1] in model.config.eos_token_id]
    assert 0 < len(ended) < len(answers)
    output = models.outputs(model, [tokens("abc")] * len(ended), ended, 0.7)
    (loss := -0.5 * output.entropy.mean()).backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert difference(run.saved("actor", "exp_avg"), gradients_of(model)) < 1e-4


@pytest.mark.parametrize("reward", [None, "regex:a"])
def test_distillation_is_evaluated_by_its_kl_and_by_a_reward_if_it_has_one(
    ranks, inputs, tmp_path, reward
):
    keys = keys_of(inputs, "distill") | {"eval.path": inputs / "rows.txt", "train.steps": 1}
    run = train(ranks, tmp_path, keys | {"reward.fn": reward or "null"})
    assert len(run.samples) == 16 and "no_spread_share" not in run.metrics[0]
    assert [line["step"] for line in run.evaluations] == [0, 1]
    for line in (*run.metrics, *run.evaluations):
        assert line["teacher_kl"] > 0.1 and ("reward" in line) == bool(reward)


def test_a_teacher_with_other_tokens_is_refused(inputs, tmp_path):
    teacher = models.save_tiny(tmp_path / "teacher", vocab_size=320)
    save_tokenizer(teacher)
    keys = keys_of(inputs, "distill")
    for path, message in [(teacher, "another tokenizer"), ("tiny", "a vocabulary of 16 tokens")]:
        keys["models.teacher.path"] = path
        with pytest.raises(InputError, match=f"^models.teacher.path has {message}.*$"):
            check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))


LETTERS = {
    "generation.max_new_tokens": 6,
    "generation.samples_per_prompt": 8,
    "train.batch_size": 8,
    "train.minibatches": 2,
    "train.lr": 1e-3,
    "train.steps": 120,
}


@pytest.mark.soak
@pytest.mark.parametrize("case", CASES)
def test_it_learns_to_repeat_a_letter(ranks, tmp_path, case):
    keys = LETTERS | CASES[case]
    if case == "distill":
        sft = {"algorithm": "sft", "train.steps": 60, "train.lr": 3e-3}
        keys["models.teacher.path"] = train(ranks, tmp_path / "sft", sft).folder.export / "actor"
    rewards = train(ranks, tmp_path / "run", keys).column("reward")
    first, last = mean(rewards[:3]), mean(rewards[-5:])
    print(f"{case}: the reward rises from {first:.2f} to {last:.2f}")
    assert first < 0.1 and last > 0.4
