"""LoRA's keys, PEFT's files in and out, and what a checkpoint of adapters needs of its base."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.compose import compose
from conf.errors import InputError
from runtime.checkpoint import merge
from search.plan.graph_config import build_graph
from tests.support import lora, models
from tests.support.checkpoints import EVERY_STEP, files_in, overrides, trained, write
from tests.support.runs import at, difference
from toolkit.export import main
from toolkit.inputs.check import check_inputs
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.unused import unused_keys
from toolkit.lifecycle import stages
from toolkit.lifecycle.fork import describe_fork
from toolkit.lifecycle.resume import check_restart
from toolkit.lifecycle.stored_launch import resumed_config
from toolkit.planning.disk import DiskUse
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState

soak = pytest.mark.soak
SAMPLE = [1, 4, 5], [6, 7, 8, 2]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def keys(base, tmp_path_factory):
    return {
        **lora.one_step_keys(tmp_path_factory.mktemp("rows")),
        **EVERY_STEP,
        "models.actor.path": base,
        "models.actor.lora_rank": 4,
        "models.critic.lora_rank": 2,
        "models.critic.lora_targets": "[v_proj,model.layers.1.mlp.down_proj]",
        "reward.fn": "letters",
        "reward.try_first": False,
        "generation.max_new_tokens": 6,
        "generation.samples_per_prompt": 3,
        "train.steps": 2,
        "train.lr": 1e-2,
        "train.eps": 1e-3,
    }


@pytest.fixture(scope="module")
def run(ranks, keys, tmp_path_factory):
    return trained(ranks, tmp_path_factory.mktemp("runs") / "ppo", keys, {"rest": at(dp=2)})


@pytest.fixture
def adapter(run, tmp_path):
    return Path(shutil.copytree(run.folder.export / "actor-adapter", tmp_path / "adapter"))


def check(keys):
    keys = {"algorithm": "dpo", "data.path": "letters", "generation.max_new_tokens": 6, **keys}
    return check_inputs(compose(overrides(keys)))


def edit(adapter, **options):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def assert_exports_agree(folder, base, role="actor", tolerance=1e-5):
    """The merged model is PEFT's with the adapter, and is not the base."""
    scores = role != "actor"
    output = models.scores if scores else models.logprobs
    adapted = lora.load_adapter(folder / f"{role}-adapter", base, scores).base_model.model
    with torch.no_grad():
        merged = output(models.load(folder / role, scores), *SAMPLE)
        assert (merged - output(adapted, *SAMPLE)).abs().max() < tolerance
        assert (merged - output(models.load(base, scores), *SAMPLE)).abs().max() > 1e-3


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_both_exports_load_and_hold_the_trained_adapter(run, base, role):
    assert_exports_agree(run.folder.export, base, role)
    stored = load_file(run.folder.export / f"{role}-adapter/adapter_model.safetensors")
    stored = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
    assert difference(stored, run.saved(role)) == 0


def test_a_checkpoint_holds_only_what_trains_and_the_disk_estimate_follows(run, keys):
    folder = run.folder
    files = [*folder.checkpoints.glob("step-2/*.safetensors")]
    names = {name.split("/")[2] for path in files for name in load_file(path)}
    assert {name for name in names if ".lora_" not in name} == {"score.weight"}
    checked = check_inputs(RunState(folder).config)
    use = DiskUse.of(checked.config, checked.graph, checked.specs, folder.stored_plan())
    for path, bound in (
        (folder.checkpoints / "step-2", use.checkpoint_bytes),
        (folder.export, use.export_bytes),
    ):
        assert 0.7 * bound < sum(map(len, files_in(path).values())) <= bound


def test_the_export_command_merges_in_blocks_from_the_base(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(merge, "CHUNK_BYTES", 1000)
    assert main([str(run.folder.path), f"to={tmp_path}", "json=true"]) == 0
    names = json.loads(capsys.readouterr().out)["export"].keys()
    assert names == {"actor", "actor-adapter", "critic", "critic-adapter"}
    assert files_in(tmp_path).keys() == files_in(run.folder.export).keys()
    for path in tmp_path.glob("*/*.safetensors"):
        own = load_file(run.folder.export / path.relative_to(tmp_path))
        assert difference(load_file(path), own) < 1e-6


def test_a_base_that_is_gone_or_changed_is_noticed_everywhere(ranks, keys, base, tmp_path):
    own = Path(shutil.copytree(base, tmp_path / "base"))
    keys = keys | {"algorithm": "sft", "models.actor.path": own, "data.response_key": "chosen"}
    keys = {name: value for name, value in keys.items() if not name.startswith("reward.")}
    folder = trained(ranks, tmp_path / "run", keys | {"train.steps": 1}).folder
    fork = keys | {"from_checkpoint": folder.checkpoints / "step-1"}
    tensors = load_file(own / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(tensors, own / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"models.actor.path: \(other weights"):
        write(folder.path, keys)
    with pytest.raises(InputError, match=r"models.actor.path: .*base has been replaced"):
        check_restart(RunState(folder))
    with pytest.raises(InputError, match=r"models.actor.path: .* is another model"):
        write(tmp_path / "fork", fork)
    for _ in ("changed", "gone"):
        with pytest.raises(InputError, match=r"only the actor's adapter.*models.actor.path=DIR"):
            main([str(folder.path)])
        shutil.rmtree(own, ignore_errors=True)
    for launch in (
        lambda: resumed_config(str(folder.path), [], []),
        lambda: write(tmp_path / "fork", fork | {"models.actor.path": None}),
    ):
        with pytest.raises(InputError, match=r"only the actor's adapter.*models.actor.path=DIR"):
            launch()
    stages.check(resumed_config(str(folder.path), [f"models.actor.path={base}"], []))
    assert main([str(folder.path), f"models.actor.path={base}", f"to={tmp_path}/moved"]) == 0
    config = json.loads((tmp_path / "moved/actor-adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)


@pytest.mark.parametrize(
    "change",
    [
        {"models.actor.lora_rank": 0},
        {"models.actor.lora_alpha": 8},
        {"models.critic.lora_targets": "v_proj"},
    ],
)
def test_a_resume_and_a_fork_refuse_other_lora_keys(run, keys, tmp_path, change):
    [name], keys = change, keys | change | {"train.steps": 3}
    with pytest.raises(InputError, match=f"(?s)must keep:.*  {name}: .*toolkit.export"):
        write(run.folder.path, keys)
    with pytest.raises(InputError, match=f"was trained with {name}="):
        write(tmp_path, keys | {"from_checkpoint": run.folder.checkpoints / "step-1"})


def test_a_fork_says_that_it_has_its_sources_adapter(run, keys, tmp_path):
    keys = {name: value for name, value in keys.items() if not name.startswith("models.")}
    keys |= {"from_checkpoint": run.folder.checkpoints / "step-1", "models.actor.lora_rank": 0}
    checked = stages.check(compose(overrides(keys | {"run_dir": tmp_path})))
    told = "\n".join(describe_fork(checked, Run(tmp_path)))
    assert "The actor goes on with its source's LoRA adapter, of rank 4" in told


def test_a_fork_of_a_reward_model_heeds_the_actors_lora_keys(ranks, tmp_path):
    keys = {"algorithm": "rm", "train.steps": 1, "train.batch_size": 2, "models.actor.lora_rank": 2}
    start = trained(ranks, tmp_path / "run", keys).folder.checkpoints / "step-1"
    keys |= {"from_checkpoint": start, "train.steps": 2}
    write(tmp_path / "same", keys)
    with pytest.raises(InputError, match=r"was trained with models.reward.lora_rank=2"):
        write(tmp_path / "other", keys | {"models.actor.lora_rank": 4})


def test_an_adapter_of_random_weights_needs_their_seed(ranks, base, tmp_path):
    keys = {"algorithm": "sft", "data.path": "letters", "train.steps": 1, "train.batch_size": 2}
    own = {"models.actor.random_weights": True, "seed": 7}
    first = keys | own | {"models.actor.path": base, "models.actor.lora_rank": 2}
    export = trained(ranks, tmp_path / "run", first).folder.export
    keys["models.actor.path"] = export / "actor-adapter"
    with pytest.raises(InputError, match=r"Set seed=7 models.actor.random_weights=true, or"):
        write(tmp_path / "other", keys)
    write(tmp_path / "same", keys | own)


def test_an_adapter_on_another_base_names_its_own(adapter, base):
    with pytest.raises(InputError, match=f"made for {base}, and its base here is tiny-moe"):
        check({"models.actor.path": "tiny-moe", "models.actor.lora_path": adapter})


def test_targets_need_no_brackets():
    config = compose(["models.actor.lora_rank=2", "models.actor.lora_targets=v_proj,q_proj"])
    assert with_defaults(config).models["actor"].lora_targets == ["q_proj", "v_proj"]


def test_a_fork_cannot_trade_a_reference_adapter_for_its_base(ranks, keys, adapter, base, tmp_path):
    keys = keys | {"algorithm": "grpo", "models.ref.path": adapter, "train.steps": 1}
    keys = {name: value for name, value in keys.items() if not name.startswith("models.critic.")}
    start = trained(ranks, tmp_path / "run", keys).folder.checkpoints / "step-1"
    fork = keys | {"from_checkpoint": start, "train.steps": 2}
    with pytest.raises(InputError, match=r"was trained with models.ref.lora_rank=4"):
        write(tmp_path / "base", fork | {"models.ref.path": base})
    inherited = write(tmp_path / "fork", fork | {"models.ref.path": None})[0]
    assert inherited.load_inputs().adapters == {"ref": str(adapter)}


def test_a_fork_has_its_sources_adapters_and_goes_on_under_another_plan(ranks, run, keys, tmp_path):
    bare = {name: value for name, value in keys.items() if not name.startswith("models.")}
    bare["from_checkpoint"] = run.folder.checkpoints / "step-1"
    fork = trained(ranks, tmp_path / "fork", bare, {"rest": at(pp=2)})
    assert fork.column("loss") == pytest.approx(run.column("loss")[1:], abs=1e-6)
    for role in ("actor", "critic"):
        assert difference(fork.saved(role), run.saved(role)) < 1e-5


@soak
def test_a_checkpoint_and_both_exports_evaluate_alike(ranks, run, keys, tmp_path):
    keys = {name: value for name, value in keys.items() if not name.startswith("models.")}
    keys |= {"train.steps": 0, "eval.path": keys["data.path"]}
    found = []
    for n, source in enumerate(
        [
            {"from_checkpoint": run.folder.checkpoints / "step-2"},
            {"models.actor.path": run.folder.export / "actor-adapter"},
            {"models.actor.path": run.folder.export / "actor"},
        ]
    ):
        folder = trained(ranks, tmp_path / str(n), keys | source).folder
        found.append(folder.eval_samples.read_text().replace('"step": 2', '"step": 0'))
    assert found[0] == found[1] == found[2]


@soak
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mixtral"])
def test_a_bf16_run_resumes_exactly_and_merges_from_the_clean_base(ranks, tmp_path, family):
    base = models.save_tiny(tmp_path / "base", family, shard_size="40KB")
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "dpo", "models.actor.path": base}
    keys |= {"models.actor.lora_rank": 2, "train.lr": 1e-2, "train.steps": 3}
    keys |= {"runtime.dtype": "bfloat16", "checkpoint.export_dtype": "float32"}
    plan = {"rest": at(dp=2, tp=2)}
    unbroken = trained(ranks, tmp_path / "unbroken", keys, plan).folder
    trained(ranks, tmp_path / "resumed", keys | {"train.steps": 1}, plan)
    resumed = trained(ranks, tmp_path / "resumed", keys, plan).folder
    assert files_in(resumed.export) == files_in(unbroken.export)
    assert_exports_agree(resumed.export, base)


@soak
def test_random_weights_are_merged_too(ranks, tmp_path):
    keys = {"algorithm": "sft", "train.steps": 1, "train.lr": 0}
    full = trained(ranks, tmp_path / "full", keys).folder
    merged = trained(ranks, tmp_path / "lora", keys | {"models.actor.lora_rank": 2}).folder
    assert files_in(merged.export / "actor") == files_in(full.export / "actor")


@soak
def test_a_frozen_reference_and_reward_model_may_be_adapters(ranks, base, tmp_path):
    start, reward = (lora.save_adapter(tmp_path / str(n), base, scores=n) for n in (False, True))
    merged = lora.load_adapter(reward, base, scores=True).merge_and_unload()
    merged.save_pretrained(whole := shutil.copytree(base, tmp_path / "whole"))
    keys = {"algorithm": "grpo", "data.path": "letters", "generation.max_new_tokens": 6}
    keys |= {"train.steps": 1, "models.actor.path": start, "models.ref.path": start}
    keys |= {"reward.fn": "letters", "train.batch_size": 2}
    ours, theirs = (
        trained(ranks, tmp_path / f"run-{each.name}", keys | {"models.reward.path": each})
        for each in (reward, whole)
    )
    assert ours.column("kl") == pytest.approx([0], abs=1e-8)
    assert ours.column("reward") == pytest.approx(theirs.column("reward"), rel=1e-5)


@soak
def test_a_trained_reward_adapter_scores_the_token_that_its_merged_export_does(ranks, tmp_path):
    base = models.save_tiny(tmp_path / "base", pad_token_id=2)
    settings = json.loads((path := base / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"pad_token": settings["eos_token"]}))
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "rm", "train.steps": 2, "train.lr": 0.01}
    keys |= {"models.actor.path": base, "models.actor.lora_rank": 2}
    export = trained(ranks, tmp_path / "rm", keys).folder.export
    keys = {"algorithm": "grpo", "data.path": "letters", "generation.max_new_tokens": 12}
    keys |= {"train.steps": 1, "models.actor.path": base, "train.batch_size": 2}
    ours, theirs = (
        trained(ranks, tmp_path / name, keys | {"models.reward.path": export / name})
        for name in ("reward-adapter", "reward")
    )
    assert ours.column("cut_off_share") < [1]
    assert ours.column("reward") == pytest.approx(theirs.column("reward"), rel=1e-4)


def test_an_adapter_as_the_path_sets_the_keys_and_other_roles_get_its_base(adapter, base):
    checked = check({"algorithm": "ppo", "models.actor.path": adapter})
    actor = checked.config.models["actor"]
    assert (actor.path, actor.lora_path, actor.lora_rank) == (str(base), str(adapter), 4)
    assert with_defaults(checked.config) == checked.config
    assert checked.inputs.models["critic"] == str(base) and not checked.specs["critic"].has_lora
    assert check({"algorithm": "rm", "models.actor.path": adapter}).specs["reward"].has_lora
    edit(adapter, base_model_name_or_path="/elsewhere/base")
    with pytest.raises(
        InputError, match=r"(?s)its base_model_name_or_path=/elsewhere.*as models.actor.path"
    ):
        check({"models.actor.path": adapter})
    apart = check({"models.actor.path": base, "models.actor.lora_path": adapter})
    assert apart.specs["actor"] == checked.specs["actor"]


def test_a_reference_that_is_the_base_is_on_record_as_untied_with_it(base, tmp_path):
    own = Path(shutil.copytree(base, tmp_path / "base"))
    tensors = load_file(own / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * 2
    save_file(tensors, own / "model.safetensors", {"format": "pt"})
    inputs = check({"models.actor.path": own, "models.actor.lora_rank": 2}).inputs
    assert inputs.untied == ["actor", "ref"]


def test_an_adapter_and_its_base_come_from_the_hubs_cache(adapter, base, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    edit(adapter, base_model_name_or_path="owner/base", revision="v2")
    for name, revision, folder in (("adapter", "main", adapter), ("base", "v2", base)):
        repository = tmp_path / f"hub/models--owner--{name}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / revision).write_text("a" * 40)
    actor = check({"models.actor.path": "owner/adapter"}).config.models["actor"]
    assert (actor.path, actor.lora_path) == ("owner/base@v2", "owner/adapter")


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3]},
        {"peft_type": "IA3"},
        {"an_option_to_come": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_change_the_maths_are_refused_by_name(adapter, option):
    edit(adapter, **option)
    with pytest.raises(InputError, match=rf"{next(iter(option))}\b.* is not supported"):
        check({"models.actor.path": adapter})


def test_an_adapter_must_be_what_its_config_and_the_keys_say(adapter):
    def refused(pattern, **keys):
        with pytest.raises(InputError, match=pattern):
            check({f"models.actor.{k}": v for k, v in {"path": adapter, **keys}.items()})

    refused(r"models.actor.lora_rank=8, and .* has 4", lora_rank=8)
    refused(r"models.actor.lora_targets=\['q_proj'\], and", lora_targets="q_proj")
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file(tensors | {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 48)}, file)
    refused(r"holds base_model.model.lm_head.lora_A.weight")
    save_file(dict(list(tensors.items())[1:]), file)
    refused(r"lacks base_model.model.model.layers.0")
    save_file(tensors, file)
    edit(adapter, r=5)
    refused(r"has the shape \[48, 4\], and adapter_config.json and the base imply \[48, 5\]")
    file.rename(adapter / "adapter_model.bin")
    refused("is a pickle")


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"actor.lora_targets": "[q_proj,v_porj]"}, r"targets: v_porj names no .* mean v_proj\?"),
        ({"actor.lora_targets": "lm_head"}, r"lm_head cannot have one.*has q_proj, k_proj"),
        ({"actor.lora_targets": "'(q'"}, r"\(q is no module's name, and no regex"),
        ({"actor.lora_targets": "[]"}, r"lora_targets=\[\] must be all-linear"),
        ({"ref.lora_rank": 2}, r"models.ref.lora_rank is set, and dpo does not train that model"),
    ],
)
def test_keys_that_cannot_work_are_refused_by_name(keys, pattern):
    with pytest.raises(InputError, match=pattern):
        check({f"models.{k}": v for k, v in {"actor.lora_rank": 2, **keys}.items()})


@pytest.mark.parametrize(
    ("keys", "rank"),
    [("", 4), ("actor.path=tiny", 4), ("reward.path=tiny", 0), ("reward.lora_rank=8", 8)],
)
def test_the_actors_rank_draws_a_warning_only_where_a_reward_model_does_not_take_it(keys, rank):
    keys = [f"models.{key}" for key in ("actor.lora_rank=4", *keys.split())]
    config = with_defaults(compose(["algorithm=rm", *keys]))
    idle = [each.split(" has no effect")[0] for each in unused_keys(config, build_graph(config))]
    assert config.models["reward"].lora_rank == rank
    assert idle == ["models.actor.lora_rank"] * (rank != 4)


def test_lora_keys_without_a_rank_draw_a_warning():
    config = with_defaults(compose(["algorithm=sft", "models.actor.lora_alpha=8"]))
    assert unused_keys(config, build_graph(config)) == [
        "models.actor.lora_alpha has no effect: models.actor.lora_rank is 0."
    ]
