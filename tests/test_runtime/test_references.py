"""Our steps against a plain PPO step on transformers' models, and against TRL's trainers."""

import json

import numpy as np
import pytest
import torch

from conf.compose import compose
from runtime.algorithms import grpo
from runtime.algorithms.batch import Batch
from search.plan.batching import micro_batches
from tests.support import models, stages
from tests.support.references import PROMPTS, RECORDING_REWARD, gradients_of, tokens, trl_trainer
from tests.support.runs import at, difference, lines, train

PAIRS = [
    {"prompt": prompt, "chosen": "lkjihgfed"[2 * n :], "rejected": "ab" * n + "c"}
    for n, prompt in enumerate(PROMPTS)
]


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    return {
        "models.actor.path": models.save_tiny(tmp_path / "actor"),
        "models.ref.path": models.save_tiny(tmp_path / "ref", seed=1),
        "data.path": tmp_path / "rows.jsonl",
        "data.shuffle": False,
        "train.batch_size": len(PAIRS),
        "train.steps": 1,
        "train.beta1": 0,
        "train.max_grad_norm": 0,
    }


def plain_advantages(samples, actor, ref, critic, bootstrap):
    for sample in samples:
        text = (sample["prompt"], sample["answer"])
        sample["old"] = models.logprobs(actor, *text, 0.7)
        numbers = models.scores(critic, *text)
        sample["values"] = numbers[:-1]
        rewards = -0.1 * (sample["old"] - models.logprobs(ref, *text, 0.7))
        following, running, estimates = 0.0, 0.0, []
        if bootstrap and sample["answer"][-1] != 2:
            following = numbers[-1]
        else:
            rewards[-1] += sum(sample["answer"]) % 7 / 7
        for reward, value in zip(rewards.flip(0), sample["values"].flip(0), strict=True):
            running = reward + 0.9 * following - value + 0.9 * 0.95 * running
            estimates.insert(0, running)
            following = value
        sample["advantages"] = torch.stack(estimates)
        sample["returns"] = sample["advantages"] + sample["values"]
    every = torch.cat([sample["advantages"] for sample in samples])
    for sample in samples:
        sample["advantages"] = (sample["advantages"] - every.mean()) / every.std(correction=0)


def plain_actor_loss(actor, sample):
    logits = actor(torch.tensor([sample["prompt"] + sample["answer"]])).logits[0]
    policy = torch.distributions.Categorical(logits=logits[len(sample["prompt"]) - 1 : -1] / 0.7)
    ratio = (policy.log_prob(torch.tensor(sample["answer"])) - sample["old"]).exp()
    gain = torch.min(ratio * sample["advantages"], ratio.clamp(0.8, 1.2) * sample["advantages"])
    return -gain - 0.01 * policy.entropy()


def plain_critic_loss(critic, sample):
    values = models.scores(critic, sample["prompt"], sample["answer"])[:-1]
    near = sample["values"] + (values - sample["values"]).clamp(-0.2, 0.2)
    return 0.5 * torch.max((values - sample["returns"]) ** 2, (near - sample["returns"]) ** 2)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_ppo_matches_a_plain_ppo_on_transformers_models(ranks, keys, tmp_path, bootstrap):
    (reward := tmp_path / "reward.py").write_text(RECORDING_REWARD)
    keys |= {
        "models.critic.path": models.save_tiny(tmp_path / "critic", scores=True, seed=2),
        "reward.fn": f"{reward}:score",
        "reward.workers": 1,
        "reward.try_first": False,
        "reward.start_early": False,  # The record must be in the samples' order.
        "algorithm.bootstrap": bootstrap,
        "generation.max_new_tokens": 9,
        "generation.samples_per_prompt": 3,
        "generation.temperature": 0.7,
        "algorithm.gamma": 0.9,
        "algorithm.entropy_coef": 0.01,
        "train.steps": 2,
        "train.minibatches": 2,
        "train.lr": 3e-3,
        "train.eps": 1e-3,
        "train.kl_coef": 0.1,
        "train.max_grad_norm": 1.0,
    }
    run = train(ranks, tmp_path / "run", keys)
    assert 0 < run.metrics[0]["cut_off_share"] < 1
    assert run.metrics[0]["clip_share"] > 0 and run.metrics[0]["critic_clip_share"] > 0
    answers = iter(lines(tmp_path / "reward.py.jsonl"))
    actor, ref = (models.load(keys[f"models.{name}.path"]) for name in ("actor", "ref"))
    critic = models.load(keys["models.critic.path"], scores=True)
    learners = {
        prefix: (model, loss, torch.optim.AdamW(model.parameters(), 3e-3, (0.0, 0.999), 1e-3, 0))
        for prefix, model, loss in [
            ("", actor, plain_actor_loss),
            ("critic_", critic, plain_critic_loss),
        ]
    }
    for metrics in run.metrics:
        samples = [
            {"prompt": tokens(p), "answer": next(answers)} for p in PROMPTS for _ in range(3)
        ]
        with torch.no_grad():
            plain_advantages(samples, actor, ref, critic, bootstrap)
        for prefix, (model, loss_of, optimizer) in learners.items():
            seen = []
            for minibatch in (samples[:6], samples[6:]):
                optimizer.zero_grad()
                loss = torch.cat([loss_of(model, sample) for sample in minibatch]).mean()
                loss.backward()
                seen.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
                optimizer.step()
            ours = [metrics[f"{prefix}loss"], metrics[f"{prefix}grad_norm"]]
            assert ours == pytest.approx(np.mean(seen, 0).tolist(), rel=1e-4, abs=1e-5), prefix
    for name, model in [("actor", actor), ("critic", critic)]:
        assert difference(run.saved(name, "exp_avg"), gradients_of(model)) < 1e-4
        assert difference(run.saved(name), dict(model.named_parameters())) < 1e-5


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "rm"])
def test_loss_and_gradient_match_trl(ranks, keys, tmp_path, algorithm):
    keys, name, size = {**keys, "algorithm": algorithm}, "actor", len(PAIRS)
    if algorithm == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
        trainer = trl_trainer("SFT", tmp_path, keys["models.actor.path"], rows, size)
    elif algorithm == "dpo":
        ref = models.load(keys["models.ref.path"])
        trainer = trl_trainer(
            "DPO", tmp_path, keys["models.actor.path"], PAIRS, size, ref_model=ref
        )
    else:
        name, folder = "reward", models.save_tiny(tmp_path / "reward", scores=True)
        keys |= {"models.reward.path": folder, "algorithm.center_coef": 0.1}
        # With the end token as its pad, TRL would read the score one token early.
        settings = {"center_rewards_coefficient": 0.1, "pad_token": "?"}
        trainer = trl_trainer("Reward", tmp_path, folder, PAIRS, size, settings)
    loss = trainer.compute_loss(
        trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))
    )
    loss.backward()
    run = train(ranks, tmp_path / "run", keys, {"rest": at(micro_batch_tokens=20)})
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert difference(run.saved(name, "exp_avg"), gradients_of(trainer.model)) < 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {}),
        (
            ["average=sequence", "clip_high=0.28", "scale_by_std=false", "weight_kl=false"],
            {
                "loss_type": "grpo",
                "epsilon_high": 0.28,
                "scale_rewards": "none",
                "use_bias_correction_kl": False,
            },
        ),
    ],
)
def test_grpo_matches_trl_on_the_batch_that_trl_drew(keys, tmp_path, ours, theirs):
    def reward(completion_ids, **_):
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    settings = {"num_generations": 3, "max_completion_length": 9, "beta": 0.1, **theirs}
    rows, actor = [{"prompt": prompt} for prompt in PROMPTS], keys["models.actor.path"]
    trainer = trl_trainer("GRPO", tmp_path, actor, rows, 12, settings, reward_funcs=reward)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    drawn = trainer._generate_and_score_completions([row for row in rows for _ in range(3)])
    real = drawn["completion_mask"].bool()
    # As if the actor had moved since, so that the clip binds and the KL is not zero.
    start = drawn["ref_per_token_logps"]
    drawn["old_per_token_logps"] = start + 0.3 * torch.randn_like(start)
    drawn["ref_per_token_logps"] = start + 0.3 * torch.randn_like(start)
    expected = trainer.compute_loss(trainer.model, drawn)
    expected.backward()

    def by_sample(key):
        return [values[mask].numpy() for values, mask in zip(drawn[key], real, strict=True)]

    config = compose(["algorithm=grpo", *(f"algorithm.{each}" for each in ours)])
    options, answers = {**config.algorithm, "kl_coef": 0.1}, by_sample("completion_ids")
    scores = {"reward": torch.tensor(reward(answers), dtype=torch.float32)}
    found = grpo.advantages(
        Batch(keys=scores, lengths=real.sum(1), samples_per_row=3, options=options)
    )
    readout, units = stages.readout_of(
        [(tokens(prompt), answers[3 * n : 3 * n + 3]) for n, prompt in enumerate(PROMPTS)],
        fn=grpo.loss,
        options=options,
        old_logprobs=by_sample("old_per_token_logps"),
        ref_logprobs=by_sample("ref_per_token_logps"),
        **{key: values[:, None].numpy() for key, values in found.items()},
    )
    mesh = stages.local_mesh()
    weights = stages.load_weights(actor, mesh)
    loss, gradient = stages.gradients(weights, mesh, readout, micro_batches(units, 25))
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert difference(gradient, gradients_of(trainer.model)) < 1e-4
