"""What a second launch on a run folder does, and what a first one refuses."""

import json
import shutil
from dataclasses import replace

import pytest

from conf.errors import InputError
from conf.schema import Config
from search.plan.plan import load_plan
from tests.support.launches import SPREAD_PLAN, stand_in, starts
from tests.support.models import save_tiny
from toolkit import launch


def write_prompts(path, letters):
    path.write_text("".join(json.dumps({"prompt": letter}) + "\n" for letter in letters))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_prompts(folder / "prompts.jsonl", "abcdef")
    for seed, name in enumerate(("model", "other-model")):
        save_tiny(folder / name, seed=seed)
    keys = [
        *stand_in(folder, "finish"),
        *(f"data.path={folder}/prompts.jsonl", f"models.actor.path={folder}/model"),
        *("reward.fn=letters", "train.steps=3", "cluster.devices_per_node=2"),
    ]
    assert launch.main([*keys, f"run_dir={folder}/run"]) == 0
    return folder, keys


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0] / "run", tmp_path / "run")


@pytest.fixture
def again(finished, run, capsys):
    def relaunch(*keys):
        capsys.readouterr()
        assert launch.main([*finished[1], f"run_dir={run}", *keys]) == 0
        return capsys.readouterr().out

    return relaunch


def test_a_resumed_run_may_drop_its_reference_and_take_it_up_again(again, run):
    for steps, kl_coef in enumerate([0, 0.1], 4):
        assert "Resuming from step" in again(f"train.steps={steps}", f"train.kl_coef={kl_coef}")
        assert ("ref_inf" in load_plan(run / "plan.yaml").calls) == bool(kl_coef)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("steps", [2, 3])
def test_a_finished_run_trains_no_more(again, run, steps):
    before = files(run)
    assert "has finished 3 steps" in again(f"train.steps={steps}")
    assert files(run) == before


def test_more_steps_and_another_rate_are_applied_and_reported_on_the_same_plan(again, run):
    plan = run / "plan.yaml"
    plan.write_text(plan.read_text().replace("recompute: false", "recompute: true"))
    kept = load_plan(plan).calls
    said = again("train.steps=5", "train.lr=0.5")
    assert "Resuming from step 3" in said and "train.lr: 1e-06 -> 0.5" in said
    assert Config.load(run / "config.yaml").train.lr == 0.5
    assert load_plan(plan).calls == kept
    assert len(starts(run)) == 2


def test_another_number_of_devices_is_planned_again(again, run):
    assert "Planned again" in again("train.steps=5", "cluster.devices_per_node=1")
    assert {len(p.layout.devices) for p in load_plan(run / "plan.yaml").calls.values()} == {1}


def test_a_kept_plan_that_no_longer_fits_is_planned_again(again, run):
    again("train.steps=4", "cluster.device_memory_gb=0.05")
    plan = load_plan(run / "plan.yaml")
    wasteful = replace(plan.calls["actor_gen"], cache_tokens=10**7)
    replace(plan, calls={**plan.calls, "actor_gen": wasteful}).save(run / "plan.yaml")
    assert "Planned again" in again("train.steps=5", "cluster.device_memory_gb=0.05")
    assert load_plan(run / "plan.yaml").calls["actor_gen"] != wasteful


def test_a_plan_file_that_was_edited_is_read_again(again, run, tmp_path):
    keys = ("cluster.devices_per_node=4", f"plan={tmp_path}/own.yaml")
    (tmp_path / "own.yaml").write_text(SPREAD_PLAN)
    again(*keys, "train.steps=4")
    assert "Keeping the run's plan" in again(*keys, "train.steps=5")
    (tmp_path / "own.yaml").write_text(SPREAD_PLAN.replace("dp: 4", "dp: 3"))
    again(*keys, "train.steps=6")
    assert load_plan(run / "plan.yaml").calls["actor_gen"].layout.dp == 3


@pytest.mark.parametrize(
    ("key", "difference"),
    [
        ("seed=1", "seed: 0 -> 1"),
        ("train.batch_size=5", "train.batch_size: 4 -> 5"),
        ("algorithm=remax", "algorithm.name: ppo -> remax"),
        ("data.path=letters", r"data.path: .*prompts.jsonl -> letters"),
        ("models.actor.path={}/other-model", r"models.actor.path: .*model -> .*other-model"),
    ],
)
def test_another_task_is_refused_with_the_difference(again, run, finished, key, difference):
    before = files(run)
    with pytest.raises(InputError, match=difference):
        again("train.steps=5", key.format(finished[0]))
    assert files(run) == before


def test_data_may_move_but_not_change(again, tmp_path):
    write_prompts(moved := tmp_path / "moved.jsonl", "abcdef")
    assert "Resuming" in again("train.steps=4", f"data.path={moved}")
    write_prompts(moved, "abcdeg")
    with pytest.raises(InputError, match=r"data.path: \(other rows"):
        again("train.steps=5", f"data.path={moved}")


def test_a_run_that_saved_nothing_may_start_again_as_any_task(again, run):
    for name in ("checkpoints", "export"):
        shutil.rmtree(run / name)
    (run / "saved.json").unlink()
    assert "Resuming" not in again("seed=1", "data.path=letters")
    assert len(starts(run)) == 2


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "inputs.json", "eval_samples.jsonl", "checkpoints/step-1/model.bin"),
        *("checkpoints/start/rank-0.pt", "checkpoints/warmstart/rank-0.safetensors"),
    ],
)
def test_somebody_s_files_are_never_overwritten(finished, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        launch.main([*finished[1], f"run_dir={tmp_path}"])
    assert files(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.step=3"], "Did you mean train.steps"),
        (["data.path=missing.jsonl"], "missing.jsonl"),
        (["plan=spread.yaml"], "the cluster has devices 0 to 1"),
        (["cluster.device_memory_gb=0.00001"], "memory|fit"),
        (["run_dir=spread.yaml/run"], "not a folder"),
        (["cluster.time=1h"], "not a time"),
    ],
)
def test_bad_input_is_refused_before_anything_is_left(
    finished, tmp_path, monkeypatch, keys, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spread.yaml").write_text(SPREAD_PLAN)
    with pytest.raises(InputError, match=message):
        launch.main([*finished[1], "run_dir=run", *keys])
    assert [path.name for path in tmp_path.iterdir()] == ["spread.yaml"]
