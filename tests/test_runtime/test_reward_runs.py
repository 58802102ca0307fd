"""Rewards and templates, through whole runs."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.data import chat, save_rows, save_tokenizer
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


def test_the_export_has_the_chat_template_that_it_was_trained_with(ranks, tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", [chat("a", "b")])
    keys = {**SHORT, "algorithm": "sft", "data.path": data, "data.chat_template": "plain"}
    tokenizer = AutoTokenizer.from_pretrained(
        train(ranks, tmp_path / "run", keys).folder.export / "actor"
    )
    text = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, tokenize=False)
    assert text == "<s>User: a\n\nAssistant:"
