import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conf.compose import compose
from conf.errors import InputError
from runtime.data.rows import Rows
from search.plan.shards import shard
from tests.support.data import TEMPLATE, Workspace, chat, save_model, save_rows
from tests.support.shared import shared_data
from toolkit.inputs import hub
from toolkit.inputs.check import check_data_for_planning, check_inputs
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.models import find_specs, shape_names

TEXT = [{"prompt": "Q", "chosen": "yes", "rejected": "no"}]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "responses"),
    [("ppo", 0), ("grpo", 0), ("remax", 0), ("sft", 1), ("dpo", 2), ("rm", 2)],
)
def test_with_nothing_given_the_tiny_model_learns_letters(tmp_path, algorithm, responses):
    checked = check_inputs(compose([f"algorithm={algorithm}", f"cache_dir={tmp_path}"]))
    rows = Rows(checked.inputs.data)
    assert checked.inputs.random_weights == list(checked.graph.models) == list(checked.specs)
    assert checked.config.reward.fn == (None if responses else "letters")
    assert rows.response_lengths.shape == (64, responses) and not rows.summary.notes
    if responses:
        assert rows.response(3, 0).tolist() == [rows.prompt(3)[-1]] * 4 + checked.inputs.end_tokens
    assert with_defaults(checked.config) == checked.config


def test_paths_hold_from_any_folder_and_names_stay_names(space, monkeypatch):
    monkeypatch.chdir(space.folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    keys = {"models__actor__path": "model", "models__reward__path": "owner/name", "plan": "p.yaml"}
    config = space.config(data__path="a.csv", reward__fn=["r.py:f", "regex:a:b"], **keys)
    config = with_defaults(config)
    assert (config.models["actor"].path, config.models["reward"].path) == (
        str(space.model),
        "owner/name",
    )
    assert (config.data.path, config.plan) == (f"{space.folder}/a.csv", f"{space.folder}/p.yaml")
    assert config.reward.fn == [f"{space.folder}/r.py:f", "regex:a:b"]


def test_a_real_model_needs_data_and_rl_needs_a_reward(space):
    with pytest.raises(InputError, match=r"data\.path is not set"):
        space.check("sft")
    with pytest.raises(InputError, match=r"ppo needs a reward\. Set reward\.fn"):
        space.check("ppo", TEXT)


def test_the_checks_of_cached_rows_load_neither_torch_nor_transformers(space):
    data = save_rows(space.folder / "chat.jsonl", [{"prompt": chat("Q"), "answer": 1}])
    keys = [f"models.actor.path={space.model}", f"data.path={data}", f"cache_dir={space.folder}"]
    check_inputs(compose([*keys, "reward.fn=gsm8k"]))
    program = (
        "import sys; from conf.compose import compose\n"
        "from toolkit.inputs.check import check_inputs\n"
        "check_inputs(compose(sys.argv[1:])); print({'torch', 'transformers'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", program, *keys, "reward.fn=gsm8k"]
    assert subprocess.check_output(command, text=True) == "set()\n"


BILLIONS = {
    "smollm2-135m": 0.1345,
    "llama-2-7b": 6.738,
    "llama-2-13b": 13.02,
    "llama-2-70b": 68.98,
    "llama-3-8b": 8.03,
    "llama-3-70b": 70.55,
    "llama-3.1-405b": 405.9,
    "llama-3.2-1b": 1.236,
    "llama-3.2-3b": 3.213,
    "mistral-7b": 7.248,
    "qwen2.5-32b": 32.76,
    "qwen2.5-72b": 72.71,
    "qwen3-32b": 32.76,
    "real-34b": 33.74,
}


def test_built_in_shapes_have_their_published_sizes(space):
    specs = {name: find_specs(space.config(models__actor__path=name)) for name in shape_names()}
    for name, billions in BILLIONS.items():
        size = sum(each.size for each in shard(specs[name]["actor"]))
        assert size / 1e9 == pytest.approx(billions, rel=1e-3), name
    assert all(each["critic"].scores and each["ref"] == each["actor"] for each in specs.values())


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-2-7b", "Llama-2-7b-hf"),
        ("llama-3.1-8b", "Meta-Llama-3.1-8B"),
        ("llama-3.1-70b", "Meta-Llama-3.1-70B"),
        ("mistral-7b", "Mistral-7B-Instruct-v0.3"),
        ("qwen2.5-1.5b", "Qwen2.5-1.5B"),
        ("qwen2.5-7b", "Qwen2.5-7B"),
        ("qwen3-0.6b", "Qwen3-0.6B"),
        ("qwen3-8b", "Qwen3-8B"),
    ],
)
def test_built_in_shapes_equal_the_published_configs(space, name, published):
    theirs = find_specs(space.config(models__actor__path=shared_data(f"configs/{published}")))
    assert find_specs(space.config(models__actor__path=name)) == theirs


def test_a_named_shape_runs_only_with_random_weights_on_synthetic_data(space):
    keys = {"models__actor__path": "llama-3-8b"}
    with pytest.raises(InputError, match=r"no weights.*models\.actor\.random_weights=true"):
        space.check("dpo", "synthetic", **keys)
    keys["models__actor__random_weights"] = True
    with pytest.raises(InputError, match="needs a tokenizer"):
        space.check("dpo", TEXT, **keys)
    with pytest.raises(InputError, match=r"set workload\.prompt_tokens"):
        space.check("dpo", "synthetic", **keys)
    keys |= {"workload__prompt_tokens": 7, "workload__response_tokens": 3}
    rows = space.rows("synthetic", "dpo", **keys)
    assert (set(rows.prompt_lengths), set(rows.response_lengths.flat)) == ({7}, {3})
    checked = space.check("grpo", "synthetic", **keys)
    assert (checked.config.reward.fn, checked.inputs.end_tokens) == ("synthetic", [])
    assert checked.config.generation.max_new_tokens == 3
    with pytest.raises(InputError, match="8,193 tokens, over the model's 8,192 positions"):
        space.check("grpo", "synthetic", **keys | {"workload__response_tokens": 8186})


def test_planning_reads_lengths_where_it_can_and_needs_no_weights(space):
    path = save_rows(space.folder / "rows.jsonl", ["12", "1234"])
    (space.model / "model.safetensors").unlink()
    assert check_data_for_planning(space.config(data__path=path)).prompt_lengths.tolist() == [3, 5]
    assert check_data_for_planning(space.config()) is None
    assert not check_data_for_planning(space.config(data__path=path, models__actor__path="real-7b"))


def test_planning_says_in_a_line_that_the_data_cannot_be_opened(space):
    with pytest.raises(InputError, match="cannot be used: File name too long"):
        check_data_for_planning(space.config(data__path="x" * 300 + ".jsonl"))


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_what_transformers_saves_passes_the_checks(space, family):
    import transformers

    sizes = json.loads((space.model / "config.json").read_text())
    del sizes["model_type"]
    config = getattr(transformers, f"{family}Config")(**sizes, num_key_value_heads=1, num_labels=1)
    keys = {"workload__prompt_tokens": 4}
    for name, head in (("actor", "CausalLM"), ("reward", "SequenceClassification")):
        model = getattr(transformers, f"{family}For{head}")(config).bfloat16()
        model.save_pretrained(space.folder / name, max_shard_size=3000)
        keys[f"models__{name}__path"] = space.folder / name
    assert (space.folder / "actor" / hub.WEIGHTS_INDEX).exists()
    assert space.check("ppo", "synthetic", **keys).inputs.random_weights == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}"),
        (lambda t: t.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda t: t.update({UP: t[UP].T.copy()}), r"shape \[8, 12\].*implies \[12, 8\]"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), "quantized"),
        (lambda t: t.update({UP.replace("0", "1"): t[UP].copy()}), "layers.1.*has no place"),
    ],
)
def test_tensors_that_differ_from_the_config_are_named(tmp_path, edit, message):
    with pytest.raises(InputError, match=rf"models\.actor\.path: .*{message}"):
        Workspace(tmp_path, edit=edit).check("sft", TEXT)


def test_damaged_and_foreign_folders_are_refused_with_the_cause(space):
    def refused(message):
        with pytest.raises(InputError, match=message):
            space.check("sft", TEXT)

    weights, index = space.model / hub.WEIGHTS, space.model / hub.WEIGHTS_INDEX
    tensors = load_file(weights)
    (space.model / "tokenizer.json").write_text("{")
    refused(r"tokenizer\.json cannot be loaded")
    weights.write_bytes(weights.read_bytes()[:-4])
    refused("cut short or damaged")
    weights.unlink()
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "part.safetensors")}))
    refused(r"names part\.safetensors, which is not in")
    save_file({UP: tensors[UP]}, space.model / "part.safetensors")
    refused("which lacks it")
    index.unlink()
    (space.model / "pytorch_model.bin").touch()
    refused("pickles.*save_pretrained")
    (space.model / "config.json").rename(space.model / "adapter_config.json")
    refused("LoRA adapter")


def test_a_path_that_is_no_model_gets_a_suggestion(space):
    with pytest.raises(InputError, match=r"not a folder.*Did you mean llama-3-8b\?"):
        find_specs(space.config(models__actor__path="llama3-8b"))
    with pytest.raises(InputError, match=rf"no config\.json\. Did you mean {space.model}\?"):
        find_specs(space.config(models__actor__path=space.folder))


def test_a_path_that_the_system_refuses_is_bad_input(space):
    with pytest.raises(InputError, match="too long"):
        space.check("sft", TEXT, models__actor__path="/" + "x" * 300)


def test_a_tied_model_may_store_either_of_its_two_tensors(tmp_path):
    def keep_the_head(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    space = Workspace(tmp_path, edit=keep_the_head, tie_word_embeddings=True)
    assert space.check("sft", TEXT).specs["actor"].tied


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_head_is_tied_only_if_all_of_it_equals_the_embedding(tmp_path, dtype, change):
    import torch
    from safetensors.torch import load_file, save_file

    space = Workspace(tmp_path, tie_word_embeddings=True)
    tensors = {name: each.clone() for name, each in load_file(space.model / hub.WEIGHTS).items()}
    table = tensors["model.embed_tokens.weight"].random_(-100, 100)
    tensors["lm_head.weight"] = table.to(getattr(torch, dtype), copy=True)
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, space.model / hub.WEIGHTS)
    specs = space.check("dpo", TEXT).specs
    assert specs["actor"].tied == specs["ref"].tied == (not change)


def test_only_a_model_that_learns_scores_may_start_without_a_head(space):
    scorer = save_model(space.folder / "scorer", scores=True)
    assert space.check("rm", TEXT).inputs.models == {"reward": str(space.model)}
    assert space.check("ppo", TEXT, models__reward__path=scorer).specs["critic"].scores
    with pytest.raises(InputError, match=r"models\.reward\.path: .* has no score\.weight"):
        space.check("ppo", TEXT, models__reward__path=space.model)
    with pytest.raises(InputError, match=r"models\.actor\.path: .* is a classifier"):
        space.check("sft", TEXT, models__actor__path=scorer)
    head = {"score.weight": np.zeros((2, 8), np.float32)}
    two = save_model(space.folder / "two", scores=True, edit=lambda tensors: tensors.update(head))
    with pytest.raises(InputError, match="has 2 labels"):
        space.check("ppo", TEXT, models__reward__path=two)


@pytest.mark.parametrize("name", ["ref", "critic"])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"vocab_size": 260}, "vocabulary of 260"),
        ({"tokenizer": {"size": 270}}, "another tokenizer"),
    ],
)
def test_reference_and_critic_must_read_the_actors_tokens(space, name, other, message):
    keys = {f"models__{name}__path": save_model(space.folder / "other", **other)}
    with pytest.raises(InputError, match=rf"models\.{name}\.path has .*{message}"):
        space.rows(TEXT, **keys)


@pytest.mark.parametrize("name", ["ref", "critic"])
@pytest.mark.parametrize("size", [310, 384])
def test_reference_and_critic_may_have_other_padding(space, name, size):
    other = save_model(space.folder / "other", vocab_size=size)
    keys = {f"models__{name}__path": other, "reward__fn": "letters"}
    assert space.check("ppo", TEXT, **keys).specs[name].vocab == size


def test_other_padding_needs_a_tokenizer_to_show_that_it_is_padding(space):
    other = save_model(space.folder / "other", vocab_size=384)
    (other / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="vocabulary of 384"):
        space.check("dpo", TEXT, models__ref__path=other)


def test_an_averaged_reference_needs_the_actors_sizes(space):
    other = save_model(space.folder / "other", vocab_size=384)
    with pytest.raises(
        InputError, match=r"train\.ref_ema .*models\.ref\.path has tensors of other"
    ):
        space.check("dpo", TEXT, models__ref__path=other, train__ref_ema=0.9)


OTHER_TEMPLATE = {"tokenizer": {"template": TEMPLATE + " "}}


@pytest.mark.parametrize(
    ("other", "data", "retokenize"),
    [
        ({"vocab_size": 330, "tokenizer": {"pad_token": "<unk>"}}, [chat("Q")], False),
        ({"vocab_size": 310}, TEXT, True),
        ({"tokenizer": {"start": False}}, TEXT, True),
        (OTHER_TEMPLATE, TEXT, False),
        (OTHER_TEMPLATE, [chat("Q")], True),
    ],
)
def test_text_is_tokenized_anew_only_for_a_random_reward_model_that_needs_it(
    space, other, data, retokenize
):
    scorer = save_model(space.folder / "scorer", scores=True, **other)
    keys = {"models__reward__path": scorer, "models__reward__random_weights": True}
    assert space.check("ppo", data, **keys).inputs.retokenize == retokenize


def test_a_conversation_that_the_reward_models_template_refuses_is_named(space):
    template = "{{ raise_exception('one turn only') if messages | length > 2 }}"
    scorer = save_model(space.folder / "scorer", scores=True, tokenizer={"template": template})
    with pytest.raises(InputError, match=r"line 2: for the reward model.*one turn only"):
        space.check("ppo", [chat("Q"), chat("Q", "A", "Q")], models__reward__path=scorer)


def test_end_tokens_come_from_the_tokenizer_and_both_configs(tmp_path):
    space = Workspace(tmp_path, eos_token_id=[4, 1])
    (space.model / "generation_config.json").write_text('{"eos_token_id": 3}')
    assert space.check("sft", TEXT).inputs.end_tokens == [1, 3, 4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def los(batch): ...", r"fn=loss is not defined in .*Did you mean los\?"),
        ("def outer():\n  def loss(): ...", "fn=loss is not defined"),
        ("import torch\ndef loss(:", "line 2: invalid syntax"),
        ("from elsewhere import f as loss", None),
        ("if True:\n  loss = print", None),
    ],
)
def test_an_algorithms_functions_are_looked_for_without_running_it(space, source, message):
    (space.folder / "mine.py").write_text(source)
    keys = {"algorithm__module": space.folder / "mine.py"}
    if message is None:
        assert space.check("sft", TEXT, **keys).graph.name == "sft"
    else:
        with pytest.raises(InputError, match=message):
            space.check("sft", TEXT, **keys)


def test_an_algorithm_module_must_exist(space):
    config = space.config("sft")
    with pytest.raises(InputError, match=r"neither a \.py file nor an installed module"):
        check_inputs(replace(config, algorithm=config.algorithm | {"module": "runtime.absent.sft"}))


def test_a_hub_model_is_taken_from_the_cache_and_a_missing_one_is_explained(space, monkeypatch):
    from huggingface_hub import constants

    repository = space.folder / "hub/models--owner--name"
    snapshot = save_model(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checked = space.check("sft", TEXT, models__actor__path="owner/name")
    assert checked.inputs.models == {"actor": str(snapshot)}
    with pytest.raises(InputError, match="owner/other is not a folder here, and the hub did not"):
        space.check("sft", TEXT, models__actor__path="owner/other")
