"""SmolLM3, whose layers differ from each other, from its config to its export."""

import json
from collections import Counter

import pytest
import torch

from conf.errors import InputError
from runtime.data.rows import Rows
from runtime.model.weight_check import check_weights
from search.plan.model.config import read_json
from search.plan.model.reading import parse_spec, read_spec
from search.plan.placement import Layout
from tests.support import models, stages
from tests.support.data import save_rows
from tests.support.parity import ROWS, assert_matches, reference
from tests.support.runs import at, difference, train
from toolkit import plan as plan_command

# Of the published 3B model. All else is left to the family's defaults.
SIZES = {
    "model_type": "smollm3",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}
VARIANTS = {
    "tied, with NoPE in the last layer": {"tie_word_embeddings": True},
    "with biases, and a first stage of sliding NoPE layers": {
        "no_rope_layers": [0, 0, 1, 0],
        "attention_bias": True,
        "mlp_bias": True,
        **SLIDING,
    },
}


def save(folder, **config):
    sizes = {"vocab_size": 300, "num_hidden_layers": 4, "pad_token_id": 0}
    return models.save_tiny(folder, "smollm3", **sizes | config)


@pytest.mark.soak
@pytest.mark.parametrize("name", VARIANTS)
def test_logprobs_and_greedy_answers_match_transformers_under_tp_and_pp(ranks, tmp_path, name):
    folder = save(tmp_path, **VARIANTS[name])
    check_weights("key", folder, read_spec(folder), may_lack_head=False)
    expected = reference(models.load(folder), ROWS, 10)
    for layout in (Layout(), Layout(tp=2, pp=2), Layout(tp=4)):
        found = ranks.run(layout.size, stages.probe, folder, layout, ROWS, False, 10)
        assert_matches(found[-1], expected)


def test_gradients_match_transformers_under_tp_and_pp(ranks, tmp_path):
    folder = save(tmp_path / "model", tie_word_embeddings=True)
    data = save_rows(tmp_path / "rows.jsonl", [{"prompt": "abc", "completion": "defabc"}])
    keys = {"algorithm": "sft", "models.actor.path": folder, "data.path": data, "train.beta1": 0}
    keys |= {"train.steps": 1, "train.batch_size": 1, "train.max_grad_norm": 0}
    run = train(ranks, tmp_path / "run", keys, {"rest": at(tp=2, pp=2, recompute=True)})
    model, rows = models.load(folder), Rows(run.folder.load_inputs().data)
    (-models.logprobs(model, rows.prompt(0), rows.response(0, 0)).mean()).backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    assert difference(run.saved("actor", "exp_avg"), expected) < 1e-4


def test_ppo_resumes_under_another_plan_and_exports_for_transformers(ranks, tmp_path):
    source = save(tmp_path / "model", vocab_size=16, tie_word_embeddings=True)
    keys = {"models.actor.path": source, "data.path": "letters", "reward.fn": "letters"}
    keys |= {"train.batch_size": 4, "generation.max_new_tokens": 6, "train.steps": 2}
    keys |= {"train.lr": 1e-3, "train.eps": 1e-3}
    unbroken = train(ranks, tmp_path / "unbroken", keys)
    train(ranks, tmp_path / "run", keys | {"train.steps": 1}, {"rest": at(tp=2, pp=2)})
    run = train(ranks, tmp_path / "run", keys, {"actor_gen": at(tp=2), "rest": at(dp=2, pp=2)})
    assert run.column("step") == [1, 2] and run.samples == unbroken.samples
    for name, head in (("actor", "CausalLM"), ("critic", "SequenceClassification")):
        assert difference(run.saved(name), unbroken.saved(name)) < 1e-5
        exported, scores = run.folder.export / name, name == "critic"
        assert read_json(exported / "config.json")["architectures"] == [f"SmolLM3For{head}"]
        assert read_spec(exported, scores=scores) == read_spec(source, scores=scores)
        loaded = models.load(exported, scores)
        assert difference(dict(loaded.named_parameters()), run.saved(name)) == 0
    assert difference(dict(models.load(source).named_parameters()), run.saved("actor")) > 1e-4


def test_a_head_of_its_own_is_exported_as_untied_where_the_config_is_silent(ranks, tmp_path):
    source = save(tmp_path / "model", vocab_size=16, tie_word_embeddings=False)
    config = read_json(source / "config.json")
    del config["tie_word_embeddings"]
    (source / "config.json").write_text(json.dumps(config))
    keys = {"models.actor.path": source, "data.path": "letters", "reward.fn": "letters"}
    run = train(ranks, tmp_path / "run", keys | {"train.steps": 1, "generation.max_new_tokens": 4})
    assert read_json(run.folder.export / "actor/config.json")["tie_word_embeddings"] is False


@pytest.mark.parametrize("given", [{}, SLIDING, {"no_rope_layer_interval": 5}])
def test_a_silent_config_means_what_it_does_in_transformers(given):
    import transformers

    config = transformers.AutoConfig.for_model(**SIZES | given)
    spec = parse_spec(SIZES | given)
    assert spec == parse_spec(config.to_dict())
    assert spec.embedding.pad_token == config.pad_token_id
    with torch.device("meta"):
        theirs = [each.self_attn for each in transformers.AutoModel.from_config(config).layers]
    ours = [(bool(layer.attention.rope), layer.attention.window) for layer in spec.layers]
    assert ours == [(bool(each.use_rope), each.sliding_window) for each in theirs]


@pytest.mark.soak
def test_the_planner_places_it_and_prices_each_layers_window(tmp_path, capsys):
    def planned(config, *keys):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
        job = ["cluster=h100", "profile=datasheet", f"models.actor.path={tmp_path}", "json=true"]
        job += ["workload.prompt_tokens=512", "workload.response_tokens=8192"]
        assert plan_command.main([*job, *keys]) == 0
        return json.loads(capsys.readouterr().out)

    found = planned(SLIDING, "algorithm=grpo", "search.proposals=50")
    assert found["lower_bound_seconds"] < found["step_seconds"] <= found["heuristic_step_seconds"]
    assert sorted(Counter(read_spec(tmp_path).layers).values()) == [9, 27]
    full, quarter, sliding = (
        planned(config, "algorithm=sft", "plan=heuristic")["step_seconds"]
        for config in ({}, SLIDING, SLIDING | {"no_rope_layer_interval": 1})
    )
    assert sliding < 0.9 * full
    assert quarter == pytest.approx(0.75 * full + 0.25 * sliding, rel=0.01)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"no_rope_layers": [1, 0]}, "no_rope_layers must be a list with a value for each of 36"),
        ({"no_rope_layers": [2] * 36}, "2 in no_rope_layers is not supported"),
        ({"no_rope_layer_interval": 0}, "no_rope_layer_interval must be a positive"),
        ({"layer_types": ["chunked_attention"] * 36}, "chunked_attention in layer_types"),
        ({"layer_types": ["sliding_attention"] * 36}, "needs use_sliding_window"),
        (SLIDING | {"sliding_window": -1}, "sliding_window must be a positive"),
        ({"hidden_act": "gelu"}, "hidden_act gelu is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope type dynamic is not supported"),
        ({"architectures": ["SmolLM3ForQuestionAnswering"]}, "SmolLM3ForQuestionAnswering"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
    with pytest.raises(InputError, match=message):
        read_spec(tmp_path)
