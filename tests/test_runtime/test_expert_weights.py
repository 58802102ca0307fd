"""The weights of mixtures of experts: from either stored form, through a run, to its export."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from conf.errors import InputError
from runtime.checkpoint import export
from runtime.model.pretrained import Pretrained
from runtime.model.weight_check import check_weights
from search.plan.model.reading import read_spec
from search.plan.placement import Layout
from search.plan.shards import shard
from tests.support import models, stages
from tests.support.parity import ROWS, assert_matches, reference
from tests.support.runs import at, difference, train
from tests.test_runtime.test_loading import bytes_read, load, stored
from tests.test_runtime.test_models import Loaded

soak = pytest.mark.soak
FORMS = [(family, fused) for family in models.EXPERTS for fused in (False, True)]
SFT = {"algorithm": "sft", "data.path": "letters", "train.batch_size": 4, "train.steps": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder for each family and form."""
    root, sizes = tmp_path_factory.mktemp("experts"), {"vocab_size": 300, "shard_size": "60KB"}
    return {
        (family, fused): models.save_tiny(root / f"{family}-{fused}", family, fused=fused, **sizes)
        for family, fused in FORMS
    }


def rewritten(source, target, change):
    """A copy of a model in one file, whose tensors are `change(tensors)`."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
    save_file(change(stored(source)), target / "model.safetensors", {"format": "pt"})
    return target


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in stored(folder).items()}


def assert_parity(ranks, folder, *layouts):
    expected = reference(models.load(folder), ROWS, 4)
    for layout in layouts:
        found = ranks.run(len(layout.devices), stages.probe, folder, layout, ROWS, False, 4)
        assert_matches(found[-1], expected)


@pytest.mark.parametrize("form", [FORMS[0], FORMS[-1]], ids=str)
def test_either_form_matches_transformers_under_ep(ranks, saved, form):
    assert_parity(ranks, saved[form], Layout(dp=2, ep=2))


@soak
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_either_form_matches_transformers_under_tp_pp_and_ep(ranks, saved, form):
    assert_parity(ranks, saved[form], Layout(dp=2, ep=2, tp=2, pp=2))


@soak
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "num_experts_per_tok": 5}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 4, "attention_bias": True}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "num_experts_per_tok": 1}),
        ("mixtral", {"sliding_window": 5, "tie_word_embeddings": True, "num_local_experts": 3}),
    ],
)
def test_a_familys_options_match_transformers_on_any_split(ranks, tmp_path, family, config):
    folder = models.save_tiny(tmp_path, family, vocab_size=300, **config)
    layouts = Layout(), Layout(tp=6), Layout(dp=4, ep=2, pp=2), Layout(dp=4, ep=4, tp=2)
    assert_parity(ranks, folder, *layouts)


@soak
@pytest.mark.parametrize("family", models.EXPERTS)
def test_a_classifier_with_experts_matches_transformers(ranks, tmp_path, family):
    folder = models.save_tiny(tmp_path, family, scores=True, vocab_size=300)
    model = models.load(folder, scores=True).requires_grad_(False)
    found = ranks.run(4, stages.probe, folder, Layout(dp=2, ep=2, tp=2), ROWS, True)[-1]
    expected = [model(torch.tensor([p + a])).logits[0] for p, group in ROWS for a in group]
    np.testing.assert_allclose(found["score"], np.stack(expected), atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_each_byte_of_an_expert_is_read_once_and_masters_are_exact(ranks, saved, tmp_path, fused):
    folder = saved["mixtral", fused]
    keys = {**SFT, "models.actor.path": folder, "runtime.dtype": "bfloat16"}
    loaded = load(ranks, tmp_path, keys, {"rest": at(dp=4, ep=2)})
    total = sum(tensor.nbytes for tensor in stored(folder).values())
    each = [bytes_read(rank, folder) for rank in loaded]
    assert sum(each) == total and max(each) < 1.3 * total / 4
    assert max(rank["extra_bytes"] for rank in loaded) < 100
    source, pieces = Loaded(folder), {p.name: p for p in shard(read_spec(folder))}
    for rank in loaded:
        for (_, kind, name), (start, values) in rank["tensors"].items():
            expected = source.read(pieces[name], start, start + len(values))
            if kind in ("held", "weight"):
                expected = expected.bfloat16().float() if kind == "held" else expected
                assert expected.equal(torch.from_numpy(values)), (kind, name)


def test_experts_that_are_neighbours_in_a_file_are_one_read(ranks, saved, tmp_path):
    folder = rewritten(saved["mixtral", False], tmp_path / "model", dict)
    keys = {**SFT, "models.actor.path": folder}
    [rank] = load(ranks, tmp_path / "run", keys, None, None, 1 << 20)
    others = [name for name in stored(folder) if ".experts." not in name]
    assert len(rank["reads"][folder / "model.safetensors"]) == len(others) + 3  # One a layer.


EXPERT = "model.layers.2.mlp.experts.3.up_proj.weight"
FUSED = "model.layers.2.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("fused", "change", "said"),
    [
        (False, lambda t: {n: v for n, v in t.items() if n != EXPERT}, f"lacks {EXPERT}, which"),
        (False, lambda t: t | {EXPERT: t[EXPERT][1:]}, rf"{EXPERT} .* has the shape \[23, 48\]"),
        (False, lambda t: t | {EXPERT: t[EXPERT].to(torch.int8)}, "is quantized"),
        (
            False,
            lambda t: t | {EXPERT.replace("3", "5"): torch.zeros(24, 48)},
            "5.up_proj.*no place",
        ),
        (False, lambda t: t | {FUSED: torch.zeros(5, 48, 24)}, f"holds {FUSED}, for which"),
        (True, lambda t: t | {FUSED: t[FUSED].mT.contiguous()}, r"implies \[5, 48, 24\]"),
        (
            True,
            lambda t: t | {"model.layers.0.mlp.shared_expert_gate.weight": torch.zeros(1, 48)},
            "shared_expert_gate.weight, for which config.json has no place",
        ),
    ],
)
def test_experts_that_do_not_fit_the_config_are_named(saved, tmp_path, fused, change, said):
    folder = rewritten(saved["qwen3_moe", fused], tmp_path / "model", change)
    with pytest.raises(InputError, match=said):
        check_weights("models.actor.path", folder, read_spec(folder), may_lack_head=False)


def test_fused_experts_under_mixtrals_own_name_are_read_as_transformers_reads_them(saved, tmp_path):
    def rename(tensors):
        return {name.replace(".mlp.", ".block_sparse_moe."): t for name, t in tensors.items()}

    folder = rewritten(saved["mixtral", True], tmp_path / "model", rename)
    weights = stages.load_weights(folder, stages.local_mesh())
    check_weights("models.actor.path", folder, weights.spec, may_lack_head=False)
    for name, tensor in models.load(folder).state_dict().items():
        assert weights.arrangement.view(weights.flat, name).equal(tensor)


@pytest.mark.parametrize(
    "form",
    [pytest.param(form, marks=[soak] * (n != 2)) for n, form in enumerate(FORMS)],
    ids=str,
)
def test_an_export_is_the_trained_model_in_its_sources_form(ranks, saved, tmp_path, form):
    keys = {**SFT, "models.actor.path": saved[form], "train.lr": 1e-2}
    run = train(ranks, tmp_path, keys, {"rest": at(dp=2, ep=2, tp=2)})
    exported = run.folder.export / "actor"
    assert shapes_in(exported) == shapes_in(saved[form])
    assert difference(models.load(exported).state_dict(), run.saved("actor")) == 0
    assert difference(stored(exported), stored(saved[form])) > 1e-3
    assert_parity(ranks, exported, Layout(dp=3, ep=3))


@pytest.mark.parametrize("fused", [False, True])
def test_an_export_holds_a_part_of_one_expert_at_a_time(saved, tmp_path, monkeypatch, fused):
    source, largest = saved["mixtral", fused], 0

    class Measured(Loaded):
        def read(self, piece, start, stop):
            nonlocal largest
            largest = max(largest, stop - start)
            return super().read(piece, start, stop)

    monkeypatch.setattr(export, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(export, "_FILE_BYTES", 60_000)
    job = export.Export(
        spec=read_spec(source), origin=source, target=tmp_path / "out", dtype="float32"
    )
    for rank in range(2):
        job.write_weights(Measured(source), rank, 2)
    job.publish()
    assert 4 * largest <= 1024
    assert difference(stored(job.target), stored(source)) == 0
    assert Pretrained(job.target).weight_map.keys() == stored(source).keys()


PPO = {
    "algorithm": "ppo",
    "models.actor.path": "tiny-moe",
    "train.batch_size": 6,
    "train.lr": 1e-3,
    "train.eps": 1e-3,
    "train.ref_ema": 0.3,
    "train.steps": 2,
    "generation.max_new_tokens": 4,
}
SAVED_ON = {"rest": at(dp=4, ep=2), "critic_train": at(dp=2, ep=2, tp=2), "ref_inf": at(dp=3, ep=3)}


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    every = {"checkpoint.every_steps": 1}
    return train(ranks, tmp_path_factory.mktemp("unbroken"), {**PPO, **every}, SAVED_ON)


@pytest.mark.parametrize(
    ("plan", "tolerance"),
    [
        ({"rest": at(dp=3, ep=3), "ref_inf": at(tp=2)}, 1e-5),
        pytest.param(SAVED_ON, 0, marks=soak),
        pytest.param({"rest": at()}, 1e-5, marks=soak),
        pytest.param({"rest": at(tp=3, pp=2)}, 1e-5, marks=soak),
        pytest.param({"rest": at(dp=4, ep=4, pp=2)}, 1e-5, marks=soak),
    ],
)
def test_a_run_saved_under_one_split_resumes_under_another(
    ranks, unbroken, tmp_path, plan, tolerance
):
    shutil.copytree(unbroken.folder.path, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints/step-2")
    run = train(ranks, tmp_path, PPO, plan)
    assert run.column("step_seconds")[0] == unbroken.column("step_seconds")[0]
    assert [s["completion"] for s in run.samples] == [s["completion"] for s in unbroken.samples]
    for model in ("actor", "critic", "ref"):
        assert difference(run.saved(model), unbroken.saved(model)) <= tolerance
    for kind in ("exp_avg", "exp_avg_sq"):
        assert difference(run.saved("actor", kind), unbroken.saved("actor", kind)) <= 10 * tolerance


def test_the_reference_follows_the_actors_experts_across_two_splits(unbroken):
    before, actor = unbroken.saved("ref", step=1), unbroken.saved("actor")
    expected = {name: before[name].lerp(actor[name], 0.3) for name in actor if "experts" in name}
    assert difference({name: before[name] for name in expected}, expected) > 1e-4
    assert difference({name: unbroken.saved("ref")[name] for name in expected}, expected) < 1e-6


def test_random_weights_are_exported_as_transformers_saves_them(unbroken):
    for model, scores in (("actor", False), ("critic", True)):
        exported = unbroken.folder.export / model
        assert "model.layers.1.mlp.experts.7.up_proj.weight" in stored(exported)
        assert difference(models.load(exported, scores).state_dict(), unbroken.saved(model)) == 0
