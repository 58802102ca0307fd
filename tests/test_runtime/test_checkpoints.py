import json
import shutil

import pytest

from runtime.checkpoint.manifest import published
from tests.support.checkpoints import ppo_keys
from tests.support.runs import at, difference, train

SPREAD = {"actor_gen": at(dp=4), "actor_train": at(dp=2, tp=2), "rest": at(1, pp=2, offload=True)}
POISONED = """
from runtime.algorithms.batch import Mean

calls = 0

def loss(batch, output):
    global calls
    calls += 1
    return {"loss": Mean(-output.logprobs * (float("inf") if calls in %s else 1))}
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return ppo_keys(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def unbroken(ranks, keys, tmp_path_factory):
    every = {"checkpoint.every_steps": 1, "checkpoint.keep": 6}
    return train(ranks, tmp_path_factory.mktemp("unbroken"), {**keys, **every}, SPREAD)


def copy_up_to(unbroken, path, step):
    """As if the job had died at the end, with its last checkpoint at `step`."""
    shutil.copytree(unbroken.folder.path, path, dirs_exist_ok=True)
    for later in published(path / "checkpoints")[: 6 - step]:
        shutil.rmtree(later)


def assert_same_run(run, unbroken, tolerance=0):
    assert run.column("step") == unbroken.column("step")
    assert run.samples == unbroken.samples
    assert run.column("kl_coef") == unbroken.column("kl_coef")
    for model in ("actor", "critic", "ref"):
        assert difference(run.saved(model), unbroken.saved(model)) <= tolerance


@pytest.mark.parametrize("step", [3, 5], ids=["in the second epoch", "at an epoch's end"])
def test_a_resumed_run_is_bit_identical(ranks, keys, unbroken, tmp_path, step):
    copy_up_to(unbroken, tmp_path, step)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "half a li')
    run = train(ranks, tmp_path, keys, SPREAD)
    assert_same_run(run, unbroken)
    assert run.column("step_seconds")[:step] == unbroken.column("step_seconds")[:step]
    assert [each.name for each in published(run.folder.checkpoints)] == ["step-6", f"step-{step}"]


@pytest.mark.parametrize("plan", [at(pp=3), at()], ids=["3 ranks", "1 rank"])
def test_a_run_goes_on_under_another_plan(ranks, keys, unbroken, tmp_path, plan):
    copy_up_to(unbroken, tmp_path, 2)
    assert_same_run(train(ranks, tmp_path, keys, {"rest": plan}), unbroken, 1e-5)


def test_a_resumed_bf16_run_is_bit_identical(ranks, keys, tmp_path):
    keys, plan = {**keys, "runtime.dtype": "bfloat16", "train.steps": 3}, {"rest": at(dp=2)}
    unbroken = train(ranks, tmp_path / "unbroken", keys, plan)
    train(ranks, tmp_path / "resumed", {**keys, "train.steps": 2}, plan)
    assert_same_run(train(ranks, tmp_path / "resumed", keys, plan), unbroken)


@pytest.mark.parametrize("harm", ["cut short", "missing", "one bit", "manifest"])
def test_a_damaged_checkpoint_gives_a_warning_and_the_one_before(
    ranks, keys, unbroken, tmp_path, harm
):
    copy_up_to(unbroken, tmp_path, 5)
    file = tmp_path / "checkpoints/step-5/rank-1.safetensors"
    content = file.read_bytes()
    if harm == "missing":
        file.unlink()
    elif harm == "manifest":
        manifest = file.with_name("manifest.json")
        manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "state": {}}))
    else:
        file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if harm == "one bit" else b""))
    ranks.output()
    assert_same_run(train(ranks, tmp_path, keys, SPREAD), unbroken)
    said = ranks.output()
    assert "rank 0 WARNING:" in said and "damaged-step-5" in said and "checkpoints/step-4" in said


def test_a_non_finite_gradient_never_reaches_the_weights(ranks, tmp_path):
    (module := tmp_path / "poisoned.py").write_text(POISONED % "(2,)")
    keys = {"algorithm": "sft", "algorithm.module": module, "train.steps": 3, "train.lr": 1e-2}
    every = {"checkpoint.every_steps": 1, "checkpoint.keep": 3}
    run = train(ranks, tmp_path / "run", {**keys, **every}, {"rest": at(dp=2, pp=2)})
    assert run.column("skipped_updates") == [0, 1, 0] and run.metrics[1]["grad_norm"] is None
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        first, second, third = (run.saved("actor", kind, step) for step in (1, 2, 3))
        assert difference(second, first) == 0 < difference(third, first)
        assert all(tensor.isfinite().all() for tensor in third.values())


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.soak), "bfloat16"])
def test_a_reference_that_no_longer_follows_keeps_its_average(ranks, keys, tmp_path, dtype):
    keys, plan = {**keys, "runtime.dtype": dtype}, {"ref_inf": at(dp=2, offload=True)}
    train(ranks, tmp_path / "unbroken", {**keys, "train.steps": 1, "train.ref_ema": 0.5}, plan)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "restarted")
    frozen = {**keys, "train.ref_ema": 0, "train.steps": 3}
    unbroken = train(ranks, tmp_path / "unbroken", frozen, plan)
    train(ranks, tmp_path / "restarted", {**frozen, "train.steps": 2}, plan)
    restarted = train(ranks, tmp_path / "restarted", frozen, plan)
    assert restarted.column("kl") == unbroken.column("kl")
    assert_same_run(restarted, unbroken)
