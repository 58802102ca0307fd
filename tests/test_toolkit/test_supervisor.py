"""The supervisor's rules, under the real mpiexec, with stand-in ranks."""

import json
import os
import signal

import pytest

from tests.support.launches import (
    ODD,
    document,
    launch,
    launching,
    processes,
    stand_in,
    starts,
    status_of,
    toolkit,
    until,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / ODD


@pytest.fixture
def keys(tmp_path, run):
    return lambda acts: (*stand_in(tmp_path, acts), f"run_dir={run}")


def is_training(run):
    return document(run / "logs/progress.json").get("state") == "running"


def test_restarts_go_on_while_they_bring_checkpoints(keys, run, tmp_path):
    acts = "die,advance,die,advance,finish"
    own = {"MALLOC_MMAP_MAX_": "7", "SLURM_NODELIST": "elsewhere"}
    done = launch(*keys(acts), "cluster.max_tries=2", "json=true", env=own, cwd=tmp_path)
    assert json.loads(done.stdout)["export"] == {"actor": str(run / "export/actor")}
    assert len(starts(run)) == 5
    seen = starts(run)[0]
    assert (seen["MALLOC_MMAP_MAX_"], seen["MALLOC_TRIM_THRESHOLD_"]) == ("7", "17179869184")
    assert (seen["HF_HUB_OFFLINE"], seen["cwd"]) == ("1", str(tmp_path))
    assert "SLURM_NODELIST" not in seen and not (tmp_path / "ran").exists()


def test_restarts_without_a_new_checkpoint_are_few(keys, run):
    done = launch(*keys("advance,die"), status=1)
    assert "Gave up after 4 starts with no checkpoint beyond step 1" in done.stderr
    assert len(starts(run)) == 5


def test_an_error_ends_the_run_at_once_and_shows_no_secret(keys, run):
    secret = "not-a-real-key"
    done = launch(*keys("error"), status=1, env={"JUDGE_API_KEY": secret})
    assert len(starts(run)) == 1
    for said in (done.stderr, toolkit("status", run, status=1).stdout):
        assert "Rank 0 failed: the service refused <JUDGE_API_KEY>" in said
    assert not [p for p in run.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def test_frozen_ranks_are_restarted_and_none_of_their_processes_stay(keys, run):
    done = launch(*keys("freeze,finish"), "watchdog.silent_seconds=0.5", env={"OF": str(run)})
    assert "no sign of life" in done.stdout
    assert not processes("OF", run)


def test_ctrl_c_saves_and_stops(keys, run):
    with launching(*keys("linger")) as process:
        until(lambda: is_training(run))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
    assert (status_of(run)["state"], status_of(run)["checkpoint_step"]) == ("stopped", 1)


def test_two_launches_at_once_start_the_ranks_once_and_stop_ends_them(keys, run):
    arguments = keys("linger")
    with launching(*arguments) as one, launching(*arguments) as other:
        until(lambda: is_training(run) and 0 in (one.poll(), other.poll()))
        assert status_of(run)["state"] == "running"
        assert "stopped at step 1" in toolkit("stop", run).stdout
        assert (one.wait(), other.wait()) == (0, 0)
        assert (one.stdout.read() + other.stdout.read()).count("no second job") == 1
    assert len(starts(run)) == 1


def test_a_launch_that_is_killed_takes_its_ranks_along(keys, run):
    with launching(*keys("idle"), env={"OF": str(run)}) as process:
        until(lambda: is_training(run))
        assert processes("OF", run)
        process.kill()
    until(lambda: not processes("OF", run), seconds=30)
    assert status_of(run)["state"] == "cancelled"


def test_a_sweep_runs_every_combination_though_one_fails(tmp_path):
    keys = (*stand_in(tmp_path, "finish")[:-1], "+cluster.env.STAND_IN=error,finish")
    done = launch("-m", *keys, "seed=range(2)", f"run_dir={tmp_path}", "json=true", status=1)
    runs = json.loads(done.stdout)["runs"]
    assert [each["state"] for each in runs] == ["failed", "failed", "finished", "finished"]
    assert "seed: 1" in (tmp_path / "3/config.yaml").read_text()


def test_a_sweep_with_one_bad_value_starts_nothing(tmp_path):
    keys = (*stand_in(tmp_path, "finish"), f"run_dir={tmp_path}/sweep")
    launch("--multirun", *keys, "data.path=letters,missing.jsonl", status=2)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_folder_that_is_no_run_is_refused(command, tmp_path):
    assert "not a run's folder" in toolkit(command, tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == []
