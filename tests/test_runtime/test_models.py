"""Our layers against transformers' own models."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from runtime.checkpoint import export
from runtime.model.sources import Pretrained
from search.plan.placement import Layout
from search.plan.shape import read_shape
from tests.support import models, stages
from tests.support.runs import at, difference, train

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 6}),
    "llama 3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3, **SHORT_CONTEXT}}),
    "llama with biases, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama with linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2 with a window in some layers": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "qwen3 with yarn": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **SHORT_CONTEXT}},
    ),
}
_draw = np.random.default_rng(0).integers
ROWS = [
    (_draw(3, 300, prompt).tolist(), [_draw(3, 300, n).tolist() for n in answers])
    for prompt, answers in [(19, (9, 1)), (1, (3, 14)), (33, (7, 8))]
]


@torch.no_grad()
def reference(model, rows, new_tokens):
    logprobs = [
        models.logprobs(model, prompt, answer) for prompt, group in rows for answer in group
    ]
    greedy = []
    for prompt, _ in rows:
        tokens = list(prompt)
        for _ in range(new_tokens):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        greedy.append(tokens[len(prompt) :])
    return np.concatenate(logprobs), greedy


def assert_matches(found, expected):
    np.testing.assert_allclose(np.concatenate(found["logprobs"]), expected[0], atol=1e-4, rtol=0)
    assert [answer.tokens for answer in found["greedy"]] == expected[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_under_tp_and_pp(ranks, tmp_path, name):
    family, config = FAMILIES[name]
    folder = models.save_tiny(tmp_path, family, vocab_size=300, shard_size="60KB", **config)
    expected = reference(models.load(folder), ROWS, 10)
    for layout in (Layout(), Layout(tp=2, pp=2)):
        found = ranks.run(len(layout.devices), stages.probe, folder, layout, ROWS, False, 10)
        assert_matches(found[-1], expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_classifier_matches_transformers_under_tp_and_pp(ranks, tmp_path, family):
    folder = models.save_tiny(tmp_path, family, scores=True, vocab_size=300)
    model = models.load(folder, scores=True).requires_grad_(False)
    found = ranks.run(4, stages.probe, folder, Layout(tp=2, pp=2), ROWS, True)[-1]
    texts = [(prompt, answer) for prompt, group in ROWS for answer in group]
    for (prompt, answer), values, score in zip(texts, found["values"], found["score"], strict=True):
        np.testing.assert_allclose(values, models.scores(model, prompt, answer)[:-1], atol=1e-4)
        np.testing.assert_allclose(
            score, model(torch.tensor([prompt + answer])).logits[0], atol=1e-4
        )


@cache
def smollm_reference(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [
        ("The capital of France is", " Paris, a city on the Seine."),
        ("def add(a, b):", " pass"),
    ]
    rows = [(tokenizer.encode(p).ids, [tokenizer.encode(answer).ids]) for p, answer in texts]
    return rows, reference(models.load(folder), rows, 6)


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_smollm2_matches_transformers(ranks, smollm, tp, pp):
    rows, expected = smollm_reference(smollm)
    found = ranks.run(tp * pp, stages.probe, smollm, Layout(tp=tp, pp=pp), rows, False, 6)
    assert_matches(found[-1], expected)


def test_both_spellings_of_a_config_give_one_shape(tmp_path):
    new = models.save_tiny(tmp_path, **FAMILIES["llama 3"][1]) / "config.json"
    shape, config = read_shape(tmp_path), json.loads(new.read_text())
    scaling = config.pop("rope_parameters")
    new.write_text(
        json.dumps({**config, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling})
    )
    assert read_shape(tmp_path) == shape


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_is_the_trained_model_for_transformers(ranks, tmp_path, name):
    family, config = FAMILIES[name]
    source = models.save_tiny(tmp_path / "source", family, vocab_size=300, **config)
    keys = {
        "algorithm": "sft",
        "models.actor.path": source,
        "data.path": "letters",
        "train.steps": 1,
    }
    run = train(ranks, tmp_path / "run", {**keys, "train.lr": 1e-2}, {"rest": at(dp=2, pp=2)})
    exported, mesh = run.folder.export / "actor", stages.local_mesh()
    model = models.load(exported)
    assert difference(dict(model.named_parameters()), run.saved("actor")) == 0
    assert difference(dict(models.load(source).named_parameters()), run.saved("actor")) > 1e-3
    for file in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        assert json.loads((exported / file).read_text()) == json.loads((source / file).read_text())
    ours = stages.forward(stages.load_weights(exported, mesh), mesh, ROWS, ["logprobs"])
    np.testing.assert_allclose(
        np.concatenate(ours["logprobs"]), reference(model, ROWS, 0)[0], atol=1e-4
    )


def test_a_large_export_is_sharded_over_the_ranks(tmp_path, monkeypatch):
    source = models.save_tiny(tmp_path / "source")
    monkeypatch.setattr(export, "_FILE_BYTES", 30_000)
    job = export.Export(
        shape=read_shape(source), origin=source, target=tmp_path / "out", dtype="bfloat16"
    )
    for rank in range(2):
        job.write_weights(Pretrained(source), rank, 2)
    job.publish()
    assert len(list(job.target.glob("model-*.safetensors"))) > 2
    rounded = {name: p.bfloat16().float() for name, p in models.load(source).named_parameters()}
    assert difference(dict(models.load(job.target).named_parameters()), rounded) == 0


def test_an_exported_reward_model_scores_its_end_token_in_a_padded_batch(ranks, tmp_path):
    import transformers

    source = models.save_tiny(tmp_path / "source", pad_token_id=2)
    keys = {
        "algorithm": "rm",
        "models.reward.path": source,
        "data.path": "letters",
        "train.steps": 2,
    }
    exported = train(ranks, tmp_path / "run", {**keys, "train.lr": 1e-2}).folder.export / "reward"
    tokenizer, mesh = transformers.AutoTokenizer.from_pretrained(exported), stages.local_mesh()
    padded = tokenizer(["aaaaa</s>", "ab</s>"], padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    rows = [([1, 4], [[4, 4, 4, 4, 2], [5, 2]])]
    ours = stages.forward(stages.load_weights(exported, mesh, True), mesh, rows, ["score"])["score"]
    assert abs(ours[0] - ours[1]) > 1e-3
    np.testing.assert_allclose(ours, model(**padded).logits.detach(), atol=1e-4)


def test_a_tied_model_stored_with_its_head_trains_alike_on_two_stages(ranks, tmp_path):
    from safetensors.torch import load_file, save_file

    source = models.save_tiny(tmp_path / "source", tie_word_embeddings=True)
    keys = {"algorithm": "sft", "models.actor.path": source, "data.path": "letters"}
    keys |= {"train.steps": 3, "train.lr": 1e-2, "train.eps": 1e-3}
    alone = train(ranks, tmp_path / "alone", keys)
    tensors = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    split = train(ranks, tmp_path / "split", keys, {"rest": at(pp=2)})
    assert split.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
    assert difference(split.saved("actor"), alone.saved("actor")) < 1e-5
