"""Rewards and templates, through whole runs."""

import pytest
import torch
from transformers import AutoTokenizer

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from tests.support.data import END, TEMPLATE, chat, save_rows, save_tokenizer
from tests.support.models import load, save_tiny
from tests.support.runs import at, train

SHORT = {"train.steps": 1, "train.batch_size": 2, "generation.max_new_tokens": 6}


def test_a_reward_is_the_weighted_sum_of_a_foreign_model_and_a_function(ranks, tmp_path):
    scorer = save_tiny(tmp_path / "scorer", scores=True, vocab_size=320, pad_token_id=4)
    save_tokenizer(scorer)
    keys = {
        **SHORT,
        "algorithm": "grpo",
        "data.path": save_rows(tmp_path / "rows.jsonl", [{"prompt": chat("a cab")}]),
        "models.reward.path": scorer,
        "reward.model_weight": 2,
        "reward.fn": "regex:[a-d]",
        "reward.weights": [0.5],
    }
    run = train(ranks, tmp_path / "run", keys, {"reward_inf": at(pp=2)})
    model, tokenizer = load(scorer, scores=True), AutoTokenizer.from_pretrained(scorer)
    assert len(run.samples) == 16
    for sample in run.samples:
        tokens = tokenizer.apply_chat_template(
            chat("a cab", sample["completion"]), return_dict=False
        )
        score = model(torch.tensor([tokens])).logits.item()
        found = bool(set(sample["completion"]) & set("abcd"))
        assert sample["reward"] == pytest.approx(2 * score + 0.5 * found, abs=1e-4)


def test_a_model_that_is_only_logged_leaves_an_unscored_sample_invalid(ranks, tmp_path):
    (tmp_path / "r.py").write_text("def score(completions, **columns):\n    return [None, 1]")
    keys = {
        **SHORT,
        "algorithm": "grpo",
        "generation.samples_per_prompt": 2,
        "models.judge.path": "tiny",
        "models.judge.reward_weight": 0,
        "reward.fn": f"{tmp_path}/r.py:score",
        "reward.try_first": False,
    }
    run = train(ranks, tmp_path / "run", keys)
    assert [each["reward"] for each in run.samples] == [None, 1] * 2


def save_with_tokenizer(folder, tokenizer=None, **config):
    sizes = {"vocab_size": 320, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": END}
    save_tiny(folder, **sizes, **config)
    save_tokenizer(folder, **(tokenizer or {}))
    return folder


def scorer_in_transformers(folder):
    """Plain text ends with the end token, as it does where TRL trains a reward model."""
    model, tokenizer = load(folder, scores=True), AutoTokenizer.from_pretrained(folder)

    def score(prompt, answer):
        if isinstance(prompt, str):
            tokens = tokenizer(prompt + answer + tokenizer.eos_token).input_ids
        else:
            whole = [*prompt, {"role": "assistant", "content": answer}]
            tokens = tokenizer.apply_chat_template(whole, return_dict=False)
        return model(torch.tensor([tokens])).logits.item()

    return score


# TEMPLATE ends as ChatML does, with a line break after the end token.
ENDS_AT_END = TEMPLATE.replace("</s>\n", "</s>")
PROMPTS = [chat("a cab"), "the cat:"]


@pytest.mark.parametrize(
    ("template", "tokenizer", "pad"),
    [
        (TEMPLATE, {}, 4),
        (ENDS_AT_END, {}, END),
        (TEMPLATE, {"kind": "pieces", "size": 120}, None),
        (TEMPLATE, {"size": 270, "template": ENDS_AT_END}, END),
    ],
    ids=["chatml", "pad is end", "other tokenizer", "other tokenizer whose pad is end"],
)
def test_a_reward_model_scores_as_in_transformers(ranks, tmp_path, template, tokenizer, pad):
    actor = save_with_tokenizer(tmp_path / "actor", {"template": template})
    tokenizer = {"template": template, **tokenizer}
    scorer = save_with_tokenizer(tmp_path / "scorer", tokenizer, scores=True, pad_token_id=pad)
    keys = {
        **SHORT,
        "algorithm": "grpo",
        "generation.samples_per_prompt": 2,
        "data.path": save_rows(tmp_path / "rows.jsonl", [{"prompt": each} for each in PROMPTS]),
        "data.shuffle": False,
        "models.actor.path": actor,
        "models.reward.path": scorer,
    }
    samples, score = train(ranks, tmp_path / "run", keys).samples, scorer_in_transformers(scorer)
    expected = [score(PROMPTS[n // 2], each["completion"]) for n, each in enumerate(samples)]
    assert len(samples) == 4
    assert [each["reward"] for each in samples] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("algorithm", ["grpo", pytest.param("remax", marks=pytest.mark.soak)])
def test_several_reward_models_have_their_own_weights_tokenizers_and_places(
    ranks, tmp_path, algorithm
):
    tokenizers = {"reward": {}, "safety": {"kind": "pieces", "size": 120}, "style": {"size": 270}}
    weights = {"reward": 2, "safety": -0.5, "style": 0}
    keys = {
        **SHORT,
        "algorithm": algorithm,
        "generation.samples_per_prompt": 2,
        "data.path": save_rows(tmp_path / "rows.jsonl", [{"prompt": each} for each in PROMPTS]),
        "data.shuffle": False,
        "models.actor.path": save_with_tokenizer(tmp_path / "actor"),
        "reward.model_weight": weights["reward"],
        **{f"models.{name}.reward_weight": weights[name] for name in ("safety", "style")},
    }
    for seed, (name, tokenizer) in enumerate(tokenizers.items()):
        folder = save_with_tokenizer(tmp_path / name, tokenizer, scores=True, seed=seed)
        keys[f"models.{name}.path"] = folder
    plan = {"reward_safety_inf": at(1, tp=2), "reward_style_inf": at(dp=2, offload=True)}
    run, totals = train(ranks, tmp_path / "run", keys, plan), torch.zeros(4)
    for name, weight in weights.items():
        score = scorer_in_transformers(tmp_path / name)
        own = [score(PROMPTS[n // 2], each["completion"]) for n, each in enumerate(run.samples)]
        assert run.metrics[0][f"reward/models.{name}"] == pytest.approx(sum(own) / 4, abs=1e-4)
        logged = [each["scores"][f"models.{name}"] for each in run.samples]
        assert logged == pytest.approx(own, abs=1e-4)
        totals += weight * torch.tensor(own)
    assert [each["reward"] for each in run.samples] == pytest.approx(totals.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("models.safety.path=tiny", "also set models.safety.reward_weight"),
        ("models.safety.reward_weight=1", "is set, and models.safety.path is not"),
        ("models.reward.reward_weight=1", "reward.model_weight"),
        ("models.safety.reward_weight=1 models.safety.head=lm", "a reward model"),
        (
            "algorithm=distill models.teacher.path=tiny models.teacher.reward_weight=1",
            "a name of its own",
        ),
    ],
)
def test_a_half_named_reward_model_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        build_graph(compose(keys.split()))


@pytest.mark.parametrize(
    ("template", "scores", "pad"),
    [(TEMPLATE, False, None), (ENDS_AT_END, False, END), (ENDS_AT_END, True, END)],
    ids=["chatml", "language model whose pad is end", "classifier whose pad is end"],
)
def test_the_held_out_margin_is_the_exports_in_transformers(ranks, tmp_path, template, scores, pad):
    source = save_with_tokenizer(
        tmp_path / "source", {"template": template}, scores=scores, pad_token_id=pad
    )
    pairs = [{"prompt": prompt, "chosen": " yes", "rejected": " no mat"} for prompt in PROMPTS]
    pairs.append({"prompt": "the mat", "chosen": " sat", "rejected": ""})
    data = save_rows(tmp_path / "rows.jsonl", pairs)
    keys = {"algorithm": "rm", "models.reward.path": source, "data.path": data, "eval.path": data}
    run = train(ranks, tmp_path / "run", {**SHORT, **keys, "train.lr": 1e-2})
    score = scorer_in_transformers(run.folder.export / "reward")
    margins = [score(p["prompt"], p["chosen"]) - score(p["prompt"], p["rejected"]) for p in pairs]
    assert run.evaluations[-1]["margin"] == pytest.approx(sum(margins) / 3, abs=1e-4)


def test_dpo_starts_with_ties_that_count_a_half_under_any_plan(ranks, tmp_path):
    pairs = [{"prompt": "abc" * n, "chosen": "lk" * n, "rejected": "ab"} for n in range(1, 8)]
    keys = {
        **SHORT,
        "algorithm": "dpo",
        "models.actor.path": save_tiny(tmp_path / "actor"),
        "data.path": save_rows(tmp_path / "rows.jsonl", pairs),
        "train.batch_size": len(pairs),
    }
    for n, plan in enumerate([{}, {"ref_inf": at(micro_batch_tokens=8)}]):
        assert train(ranks, tmp_path / f"run-{n}", keys, plan).metrics[0]["accuracy"] == 0.5


LOGGING_REWARD = """
def score(completion_ids, **kwargs):
    kwargs["log_metric"]("seen_step", kwargs["trainer_state"].global_step)
    kwargs["log_extra"]("tokens", [len(ids) for ids in completion_ids])
    kwargs["log_extra"]("reward", ["theirs"] * len(completion_ids))
    return [len(ids) for ids in completion_ids]
"""


def test_a_function_knows_the_step_and_what_it_logs_is_recorded(ranks, tmp_path):
    (tmp_path / "reward.py").write_text(LOGGING_REWARD)
    data = save_rows(tmp_path / "rows.jsonl", ["a", "b"])
    keys = {"algorithm": "grpo", "data.path": data, "eval.path": data, "train.steps": 2}
    run = train(
        ranks, tmp_path / "run", SHORT | keys | {"reward.fn": f"{tmp_path}/reward.py:score"}
    )
    assert run.column("reward/score/seen_step") == [0, 1]
    assert [line["reward/score/seen_step"] for line in run.evaluations] == [0, 2]
    assert {(s["tokens"] - s["reward"], s["extra/reward"]) for s in run.samples} == {(0, "theirs")}


def test_the_export_has_the_chat_template_that_it_was_trained_with(ranks, tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", [chat("a", "b")])
    keys = {**SHORT, "algorithm": "sft", "data.path": data, "data.chat_template": "plain"}
    tokenizer = AutoTokenizer.from_pretrained(
        train(ranks, tmp_path / "run", keys).folder.export / "actor"
    )
    text = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, tokenize=False)
    assert text == "<s>User: a\n\nAssistant:"
