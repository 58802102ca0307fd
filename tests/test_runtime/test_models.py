"""Our layers against transformers' own models."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from runtime.checkpoint import export
from search.plan.model import reading
from search.plan.model.config import read_json
from search.plan.model.reading import read_spec
from search.plan.placement import Layout
from tests.support import models, stages
from tests.support.data import save_rows
from tests.support.parity import ROWS, assert_matches, reference
from tests.support.runs import at, difference, train
from tests.support.shared import some

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
OLD_ROPE_KEYS = ("rope_theta", "rope_scaling")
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


# Every file in families/ is compared, also one that has just been added.
UNLISTED = sorted(reading.FAMILIES.keys() - {family for family, _ in FAMILIES.values()})


@pytest.mark.parametrize("name", [*FAMILIES, *UNLISTED])
def test_a_family_matches_transformers_under_tp_and_pp(ranks, tmp_path, name):
    family, config = FAMILIES.get(name, (name, {"pad_token_id": 0, "num_hidden_layers": 4}))
    folder = models.save_tiny(tmp_path, family, vocab_size=300, shard_size="60KB", **config)
    expected = reference(models.load(folder), ROWS, 10)
    for layout in (Layout(), Layout(tp=2, pp=2)):
        found = ranks.run(len(layout.devices), stages.probe, folder, layout, ROWS, False, 10)
        assert_matches(found[-1], expected)


@pytest.mark.parametrize("family", some(["llama", "mistral", "qwen2", "qwen3"], 0, 3))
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


@pytest.mark.soak
@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_smollm2_matches_transformers(ranks, smollm, tp, pp):
    rows, expected = smollm_reference(smollm)
    found = ranks.run(tp * pp, stages.probe, smollm, Layout(tp=tp, pp=pp), rows, False, 6)
    assert_matches(found[-1], expected)


def test_both_spellings_of_a_config_give_one_shape(tmp_path):
    new = models.save_tiny(tmp_path, **FAMILIES["llama 3"][1]) / "config.json"
    spec, config = read_spec(tmp_path), json.loads(new.read_text())
    scaling = config.pop("rope_parameters")
    new.write_text(
        json.dumps({**config, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling})
    )
    assert read_spec(tmp_path) == spec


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
        settings = read_json(exported / file)
        added = {name: settings[name] for name in OLD_ROPE_KEYS if name in settings}
        assert settings == read_json(source / file) | added
    ours = stages.forward(stages.load_weights(exported, mesh), mesh, ROWS, ["logprobs"])
    np.testing.assert_allclose(
        np.concatenate(ours["logprobs"]), reference(model, ROWS, 0)[0], atol=1e-4
    )


class Loaded:
    """What transformers loads from a folder, as a source for an export."""

    def __init__(self, folder):
        self.tensors = models.load(folder).state_dict()

    def read(self, piece, start, stop):
        whole = self.tensors[piece.name]
        return (whole.t() if piece.transposed else whole).flatten()[start:stop]


def export_of(source):
    job = export.Export(
        spec=read_spec(source), origin=source, target=source.with_name("out"), dtype="float32"
    )
    job.write_weights(Loaded(source), 0, 1)
    job.publish()
    return job.target


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 5e5},
        {"rope_type": "llama3", **LLAMA3, **SHORT_CONTEXT},
        {"rope_type": "yarn", "factor": 4.0, **SHORT_CONTEXT},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_an_export_keeps_its_rope_for_a_reader_of_only_the_older_keys(tmp_path, rope):
    source = models.save_tiny(tmp_path / "source", vocab_size=300, rope_parameters=rope)
    exported = export_of(source)
    config = read_json(exported / "config.json")
    del config["rope_parameters"]  # transformers 4 ignores it.
    (exported / "config.json").write_text(json.dumps(config))
    ours, theirs = (reference(models.load(each), ROWS, 0)[0] for each in (exported, source))
    np.testing.assert_array_equal(ours, theirs)


def test_an_exports_tokenizer_has_the_older_spellings_and_the_same_tokens(tmp_path):
    from transformers import AutoTokenizer

    source = models.save_tiny(tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(source, extra_special_tokens=["<x>"])
    tokenizer.save_pretrained(source)
    exported = export_of(source)
    settings = read_json(exported / "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<x>"]
    assert "extra_special_tokens" not in settings
    again = AutoTokenizer.from_pretrained(exported)
    assert again.all_special_tokens == tokenizer.all_special_tokens
    assert again("a<x>b").input_ids == tokenizer("a<x>b").input_ids


def test_a_large_export_is_sharded_over_the_ranks(tmp_path, monkeypatch):
    source = models.save_tiny(tmp_path / "source")
    monkeypatch.setattr(export, "_FILE_BYTES", 30_000)
    job = export.Export(
        spec=read_spec(source), origin=source, target=tmp_path / "out", dtype="bfloat16"
    )
    for rank in range(2):
        job.write_weights(Loaded(source), rank, 2)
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


def test_a_tied_config_with_a_head_of_its_own_runs_and_exports_as_in_transformers(ranks, tmp_path):
    source = models.save_tiny(tmp_path / "source", shard_size="60KB")
    config = read_json(source / "config.json") | {"tie_word_embeddings": True}
    (source / "config.json").write_text(json.dumps(config))
    keys = {"algorithm": "sft", "models.actor.path": source, "data.path": "letters"}
    run = train(ranks, tmp_path / "run", {**keys, "train.steps": 1, "train.lr": 1e-9})
    theirs, exported = models.load(source), run.folder.export / "actor"
    assert not torch.equal(theirs.lm_head.weight, theirs.model.embed_tokens.weight)
    assert difference(models.load(exported).state_dict(), theirs.state_dict()) < 1e-6
    assert read_json(exported / "config.json")["tie_word_embeddings"] is False


def padded(folder, size):
    """The model of 16 tokens, with spare rows that would take most of the probability."""
    model = models.load(models.save_tiny(folder))
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.soak
@pytest.mark.parametrize(
    "kernels", [{}, pytest.param({"runtime.kernels": "triton"}, marks=pytest.mark.soak)]
)
def test_padding_beyond_the_tokenizer_changes_nothing_in_a_run(ranks, tmp_path, kernels):
    keys = {"algorithm": "ppo", "data.path": "letters", "reward.fn": "letters"}
    keys |= {"train.steps": 2, "train.batch_size": 8, "train.lr": 1e-3, "train.eps": 1e-3}
    keys |= {"generation.max_new_tokens": 4, "generation.temperature": 0.7, "generation.top_k": 20}
    keys |= {"generation.top_p": 0.9, "algorithm.entropy_coef": 0.1, **kernels}
    plain = train(
        ranks, tmp_path / "a", {**keys, "models.actor.path": padded(tmp_path / "plain", 16)}
    )
    # With tp=2, the second rank holds nothing but padding.
    keys["models.actor.path"] = padded(tmp_path / "actor", 200)
    keys["models.ref.path"] = padded(tmp_path / "ref", 24)
    run = train(ranks, tmp_path / "b", keys, {"rest": at(tp=2)})
    assert len(plain.samples) > 1
    assert [s["completion"] for s in run.samples] == [s["completion"] for s in plain.samples]
    for name in ("response_length", "entropy", "kl", "loss", "grad_norm", "critic_loss"):
        assert run.column(name) == pytest.approx(plain.column(name), rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.soak)])
def test_padding_is_never_drawn_at_any_temperature_or_truncation(tmp_path, kernels):
    mesh = stages.local_mesh(f"runtime.kernels={kernels}")
    plain = stages.load_weights(padded(tmp_path / "plain", 16), mesh)
    wide = stages.load_weights(padded(tmp_path / "wide", 200), mesh)
    wide.spec = wide.spec.with_head(used_vocab=16)
    for temperature, cut in product((0, 1e-6, 1e9), ({}, {"top_k": 50}, {"top_p": 0.999})):
        keys = {"temperature": temperature, "logprob_temperature": temperature or 1, **cut}
        ours, theirs = (
            stages.sample(each, mesh, [[1, 4]], 8, max_new_tokens=2, **keys)
            for each in (wide, plain)
        )
        assert [list(a.tokens) for a in ours] == [list(a.tokens) for a in theirs], keys
        np.testing.assert_allclose(
            [a.logprobs for a in ours], [a.logprobs for a in theirs], atol=1e-5
        )


def test_learning_from_given_answers_uses_the_whole_head_as_transformers_does(ranks, tmp_path):
    source = padded(tmp_path / "source", 200)
    data = save_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "bc"}])
    keys = {"algorithm": "sft", "models.actor.path": source, "data.path": data}
    run = train(ranks, tmp_path / "run", {**keys, "train.steps": 1, "train.batch_size": 1})
    theirs = models.logprobs(models.load(source), [1, 4], [5, 6, 2])
    assert run.column("loss") == pytest.approx([-theirs.mean().item()], rel=1e-5)
