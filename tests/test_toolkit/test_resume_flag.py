import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from conf.errors import InputError
from conf.schema import Config
from tests.support.launches import launch, stand_in
from tests.support.runs import lines
from tests.support.shared import ROOT
from toolkit.launch import main
from toolkit.lifecycle.stored_launch import resumed_config

OWN = ("--config-dir", "own", "algorithm=reinforce", "reward.fn=mine.py:score")
REWARD = "def score(completions, **_): return [len(open('rows.txt').read())] * len(completions)"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A finished run of the user's own algorithm, whose reward opens a relative path."""
    shutil.copytree(ROOT / "examples/own_algorithm", (folder := tmp_path / "project") / "own")
    (folder / "mine.py").write_text(REWARD)
    (folder / "rows.txt").write_text("a\nb\n")
    monkeypatch.chdir(folder)
    odd = r"+cluster.env.ODD='\${no.key} 007'"
    keys = [*stand_in(tmp_path, "finish"), *OWN, "data.path=rows.txt", odd, "json=true"]
    assert main([*keys, "train.steps=2", "train.lr=1e-5", "run_dir=runs/first"]) == 0
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_run_goes_on_from_any_folder_with_only_the_given_keys_changed(project, capsys):
    before = Config.load(stored := project / "runs/first/config.yaml")
    assert before.cluster.env["ODD"] == "${no.key} 007"
    Path("held.txt").write_text("c\n")
    keys = ["train.steps=3", "train.lr=1e-6", "eval.path=held.txt", "algorithm=reinforce"]
    assert main(["--resume", "project/runs/first", *keys]) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    train = replace(before.train, steps=3, lr=1e-6)
    held_out = replace(before.eval, path=str(project.parent / "held.txt"))
    assert Config.load(stored) == replace(before, train=train, eval=held_out, json=False)

    assert resumed_config(str(stored.parent), ["cluster=h100"], []).cluster.devices_per_node == 8
    for keys, message in [
        (["seed=1", "train.steps=4"], "seed: 0 -> 1"),
        (["algorithm=ppo"], "keeps the algorithm, reinforce"),
        (["run_dir=other"], "leave run_dir out"),
        (["train.stepz=4"], "Did you mean train.steps"),
        (["--multirun", "seed=1,2"], "leave out --multirun"),
    ]:
        with pytest.raises(InputError, match=message):
            main(["--resume", str(stored.parent), *keys])


def test_a_project_may_move_with_its_run(project):
    moved = project.rename(project.with_name("moved"))
    assert main(["--resume", "moved/runs/first", "train.steps=3"]) == 0
    config = Config.load(moved / "runs/first/config.yaml")
    assert config.data.path == str(moved / "rows.txt") and not project.exists()
    assert config.algorithm["module"] == str(moved / "own/algorithm/reinforce.py")


def test_a_released_run_gets_the_options_that_came_after_it(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "by-hand.yaml").unlink()
    config = resumed_config(str(tmp_path / "run"), ["algorithm.dual_clip=3"], [])
    assert (config.algorithm["dual_clip"], config.algorithm["kl_horizon"]) == (3, 16)
    assert config.models["actor"].path == str(tmp_path / "model")
    assert config.plan == str(tmp_path / "run/plan.yaml")


@pytest.mark.soak
def test_a_released_run_goes_on_as_it_would_have_and_is_forked_with_its_settings(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path, dirs_exist_ok=True)
    keys = ("--resume", tmp_path / "run", "train.steps=4", "profile=datasheet")
    launch(*keys, "from_checkpoint=run/checkpoints/step-2", "run_dir=fork", cwd=tmp_path)
    launch(*keys, cwd=os.sep)
    unbroken = [line["grad_norm"] for line in lines(tmp_path / "unbroken.jsonl")]
    for run, first in (("run", 0), ("fork", 2)):
        found = [line["grad_norm"] for line in lines(tmp_path / run / "metrics.jsonl")]
        assert found == pytest.approx(unbroken[first:], rel=1e-3)


def test_a_fork_does_not_fall_back_to_the_demo(project):
    fork = ["from_checkpoint=project/runs/first/checkpoints/step-2", "train.steps=3"]
    for keys, message in [
        ([], "no algorithm and no data.path, and its source had reinforce and .*rows.txt"),
        (["algorithm=ppo"], "sets no data.path.*--resume project/runs/first"),
        (["data.path=letters"], "sets no algorithm,"),
    ]:
        with pytest.raises(InputError, match=message):
            main([*fork, *keys])
