"""The anchor and the importance weight of stale samples, and the KL with and without a penalty."""

import pytest
import torch

from conf.compose import compose
from runtime.algorithms import ppo
from runtime.algorithms.maths import kl_estimate
from tests.support import models
from tests.support.references import (
    PROMPTS,
    RECORDING_REWARD,
    gradients_of,
    tokens,
)
from tests.support.runs import at, difference, lines, train
from tests.support.shared import ROOT
from toolkit import Batch

OWN = [ROOT / "examples/own_algorithm"]
LETTERS = {
    "generation.max_new_tokens": 6,
    "generation.samples_per_prompt": 4,
    "train.batch_size": 8,
    "train.steps": 3,
    "train.lr": 3e-3,
    "train.eps": 1e-3,
}


@pytest.mark.parametrize(
    ("algorithm", "mode", "minibatches"),
    [
        ("reinforce", "truncate", 1),
        ("reinforce", "mask", 2),
        ("grpo", "truncate", 1),
        ("grpo", "none", 2),
    ],
)
def test_stale_steps_match_a_plain_loop_on_transformers(
    ranks, tmp_path, algorithm, mode, minibatches
):
    """With a lag of 1, the weights at the start sample both steps. REINFORCE knows of no weight."""
    (reward := tmp_path / "reward.py").write_text(RECORDING_REWARD)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    keys = {
        **LETTERS,
        "algorithm": algorithm,
        "algorithm.correction": mode,
        "algorithm.correction_cap": 1.2,
        "algorithm.correction_floor": 0.8,
        "models.actor.path": models.save_tiny(tmp_path / "actor"),
        "data.path": prompts,
        "data.shuffle": False,
        "reward.fn": f"{reward}:score",
        "reward.try_first": False,
        "generation.lag": 1,
        "generation.temperature": 0.7,
        "train.batch_size": 4,
        "train.steps": 2,
        "train.minibatches": minibatches,
        "train.kl_coef": 0,
        "train.beta1": 0,
        "train.max_grad_norm": 0,
    }
    run = train(ranks, tmp_path / "run", keys, {"rest": at(micro_batch_tokens=30)}, OWN)
    recorded = lines(tmp_path / "reward.py.jsonl")
    sampler, actor = (models.load(keys["models.actor.path"]) for _ in range(2))
    optimizer = torch.optim.AdamW(actor.parameters(), 3e-3, (0.0, 0.999), 1e-3, 0)
    for step, metrics in enumerate(run.metrics):
        answers = recorded[16 * step :][:16]
        texts = [(tokens(PROMPTS[n // 4]), answer, 0.7) for n, answer in enumerate(answers)]
        rewards = torch.tensor([sum(answer) % 7 / 7 for answer in answers]).view(4, 4)
        if algorithm == "grpo":
            gains = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        else:
            gains = rewards - metrics["baseline"]
        with torch.no_grad():
            anchors = [models.logprobs(actor, *text) for text in texts]
            ratios = [
                (anchor - models.logprobs(sampler, *text)).exp()
                for anchor, text in zip(anchors, texts, strict=True)
            ]
        for minibatch in torch.arange(16).chunk(minibatches):
            terms = []
            for n in minibatch:
                now, gain, rho = models.logprobs(actor, *texts[n]), gains.flatten()[n], ratios[n]
                ratio = (now - anchors[n]).exp()
                clipped = torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
                weight = {"truncate": rho.clamp(max=1.2), "mask": rho * ((rho - 1).abs() <= 0.2)}
                term = clipped if algorithm == "grpo" else gain * now
                terms.append(-weight.get(mode, 1) * term)
            optimizer.zero_grad()
            torch.cat(terms).mean().backward()
            optimizer.step()
    rho = torch.cat(ratios)
    assert metrics["sampler_kl"] == pytest.approx((rho - 1 - rho.log()).mean().item(), rel=1e-3)
    if mode != "none":
        capped = (rho > 1.2) | (rho < 0.8) & (mode == "mask")
        assert 0 < metrics["capped_share"] == pytest.approx(capped.float().mean().item())
    assert difference(run.saved("actor", "exp_avg"), gradients_of(actor)) < 1e-4


def test_the_plan_changes_neither_a_stale_ppo_nor_its_metrics(ranks, tmp_path):
    keys = {**LETTERS, "generation.slices": 2, "generation.lag": 1, "train.minibatches": 2}
    keys |= {"algorithm.correction_cap": 1.1}
    alone = train(ranks, tmp_path / "alone", keys)
    plan = {
        "actor_gen": at(2),
        "actor_gen_anchor": at(1, dp=2),
        "actor_train": at(pp=2, micro_batch_tokens=20),
    }
    split = train(ranks, tmp_path / "split", keys, plan)
    assert split.samples == alone.samples and alone.metrics[-1]["capped_share"] > 0
    for name in ("kl", "loss", "grad_norm", "sampler_kl", "capped_share"):
        assert split.column(name) == pytest.approx(alone.column(name), rel=1e-3, abs=1e-6)
    # Step 2's answers are from the reference's weights, so only the anchor differs from it.
    assert abs(alone.column("kl")[1]) > 1e-4


def test_a_synchronous_sampler_kl_is_of_the_first_update_alone(ranks, tmp_path):
    keys = {**LETTERS, "algorithm": "reinforce", "train.minibatches": 2, "train.epochs": 2}
    run = train(ranks, tmp_path, {**keys, "generation.top_k": 5}, {"rest": at(dp=2)}, OWN)
    assert max(run.column("sampler_kl")) < 1e-9 and "capped_share" not in run.metrics[0]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_reference_without_a_penalty_only_watches(ranks, tmp_path, algorithm):
    keys = {**LETTERS, "algorithm": algorithm, "train.kl_coef": 0}
    bare = train(ranks, tmp_path / "bare", keys)
    watched = train(ranks, tmp_path / "watched", {**keys, "models.ref.path": "tiny"})
    assert bare.column("kl") == [None] * 3 and "seconds/ref_inf" not in bare.metrics[0]
    assert watched.column("kl")[-1] and difference(bare.saved("actor"), watched.saved("actor")) == 0


def test_a_small_kl_is_not_rounded_away():
    logprobs = torch.tensor([1e-4], dtype=torch.float64, requires_grad=True)
    kl_estimate(logprobs, torch.zeros(1)).backward()
    assert logprobs.grad.item() == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "gap", "rewards", "std"),
    [
        ("float32", 1e-5, [0.3] * 4, 0),
        ("bfloat16", 3e-2, [0.3] * 4, 0),
        ("float32", 3e-2, [0.3] * 4, 1),
        ("bfloat16", 3e-2, [0.3, 0.3, 0.3, 0.31], 1),
    ],
)
def test_ppo_whitens_only_where_there_is_more_than_rounding(dtype, gap, rewards, std):
    noise = torch.randn(20, generator=torch.Generator().manual_seed(0))
    keys = {"reward": torch.tensor(rewards), "old_values": torch.zeros(20)}
    keys |= {"old_logprobs": gap * noise, "ref_logprobs": torch.zeros(20)}
    options = compose([f"runtime.dtype={dtype}"]).options
    found = ppo.advantages(Batch(keys=keys, lengths=torch.full((4,), 5), options=options))
    assert found["advantages"].std(correction=0) == pytest.approx(std, abs=1e-3)


def test_ppo_learns_from_a_steps_only_answer():
    keys = {"reward": torch.ones(1), "old_values": torch.zeros(5)}
    options = compose(["train.kl_coef=0"]).options
    found = ppo.advantages(Batch(keys=keys, lengths=torch.tensor([5]), options=options))
    assert found["advantages"].std(correction=0) == pytest.approx(1, abs=1e-3)
