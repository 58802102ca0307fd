"""How a config.json with experts is read, or refused."""

import json

import pytest

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from search.plan.model.experts import Experts
from search.plan.model.reading import parse_spec, read_spec
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan, check_plan
from search.plan.shards import shard
from tests.support.shared import ROOT, shared_data

SHAPES = ROOT / "conf/shapes"


def config_of(shape, without=(), **changes):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in without} | changes


@pytest.mark.parametrize(
    ("shape", "real", "parameters"),
    [
        ("qwen3-30b-a3b", "Qwen3-30B-A3B", 30_532_122_624),
        ("mixtral-8x7b", "Mixtral-8x7B-v0.1", 46_702_792_704),
    ],
)
def test_a_built_in_shape_is_the_published_model(shape, real, parameters):
    spec = read_spec(SHAPES / shape)
    assert sum(piece.size for piece in shard(spec)) == parameters
    assert spec == read_spec(shared_data("configs") / real)


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "mixtral-8x7b"])
def test_both_spellings_of_the_count_of_experts_are_read(shape):
    keys = ("num_experts", "num_local_experts")
    one, other = (parse_spec(config_of(shape, keys, **{key: 12})) for key in keys)
    assert one == other and one.experts.count == 12


@pytest.mark.parametrize(
    ("changes", "sparse"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"decoder_sparse_step": 2}, [1, 3, 5]),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [0, 3]}, [1, 5]),
        ({"mlp_only_layers": None, "num_experts": 0}, []),
    ],
)
def test_dense_layers_are_where_transformers_has_them(changes, sparse):
    spec = parse_spec(config_of("tiny-moe", num_hidden_layers=6, **changes))
    assert [n for n, layer in enumerate(spec.layers) if isinstance(layer.mlp, Experts)] == sparse


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "mixtral-8x7b"])
def test_a_silent_config_means_what_it_means_to_transformers(shape):
    from transformers import AutoConfig

    needed = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    silent = {key: config_of(shape)[key] for key in needed} | {"num_hidden_layers": 2}
    assert parse_spec(silent) == parse_spec(AutoConfig.for_model(**silent).to_dict())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_local_experts": 4}, "num_experts and num_local_experts differ"),
        ({"num_experts": "8"}, "number of experts must be a whole number"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9, and there are 8 experts"),
        ({"shared_expert_intermediate_size": 64}, r"shared experts \(shared_expert_inter"),
        ({"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive"),
        ({"hidden_act": "gelu"}, "hidden_act gelu is not supported"),
    ],
)
def test_a_setting_that_cannot_run_is_refused_by_name(tmp_path, changes, said):
    (tmp_path / "config.json").write_text(json.dumps(config_of("tiny-moe", **changes)))
    with pytest.raises(InputError, match=said):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "shared"),
    [
        ("deepseek_v3", True),
        ("qwen2_moe", True),
        ("glm4_moe", True),
        ("gpt_oss", False),
        ("llama4", False),
        ("olmoe", False),
        ("qwen3_vl_moe", False),
    ],
)
def test_other_mixtures_of_experts_are_refused_by_name(tmp_path, model_type, shared):
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    kind = "a mixture of experts" + " with shared experts" * shared
    with pytest.raises(InputError, match=f"{model_type}. is {kind}, of a family .* Qwen3Moe"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("shape", "dp", "cause"),
    [("tiny-moe", 3, "ep=2, which does not divide its dp=3"), ("tiny", 2, "has no experts")],
)
def test_an_ep_that_cannot_run_is_refused_by_name(shape, dp, cause):
    graph = build_graph(compose(["algorithm=sft"]))
    plan = Plan(calls={"actor_train": Placement(layout=Layout(dp=dp, ep=2))})
    with pytest.raises(InputError, match=cause):
        check_plan(plan, graph, {"actor": read_spec(SHAPES / shape)}, devices=4)
