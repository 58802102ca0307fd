"""Weights & Biases, through its real client: against a stand-in on loopback, and offline."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from conf.compose import compose
from conf.errors import InputError
from runtime.journal import Journal
from slurm.ranks import MARK
from tests.support.launches import (
    QUICK,
    GatedRun,
    command_line,
    launch,
    launching,
    lines,
    processes,
    stand_in,
    toolkit,
    until,
)
from tests.support.wandb_server import KEY, WandbServer, assert_no_key_in
from toolkit.lifecycle import stages
from toolkit.run_folder.run import Run, tail
from toolkit.tracking.history import complete_rows, retrained_steps
from toolkit.tracking.target import target_of

HELD_OUT = ("eval.path=letters", "eval.every_steps=2", "eval.max_rows=4")


@pytest.fixture
def server():
    with closing(WandbServer()) as server:
        yield server


@pytest.fixture
def env(server, tmp_path):
    return server.env(tmp_path / "home")


def record(run, steps, evaluations, reward=1.0, after=-1):
    """Writes the journals as a job does that starts from the checkpoint of step `after`."""
    run.logs.mkdir(parents=True, exist_ok=True)
    run.launch_lock.touch()
    for path, numbers in ((run.metrics, steps), (run.evaluations, evaluations)):
        journal = Journal(path, range(after + 1), run.superseded)
        for step in numbers:
            journal.add(step, [{"reward": reward, "kl": float("nan"), "memory_gb": [1.0]}])


def assert_is_the_runs(history, folder):
    trained, held_out = lines(folder / "metrics.jsonl"), lines(folder / "eval.jsonl")
    assert [row["_step"] for row in history] == list(range(len(trained) + 1))
    for name, journal in (("reward", trained), ("eval/reward", held_out)):
        sent = {row["_step"]: row[name] for row in history if name in row}
        assert sent == {line["step"]: line["reward"] for line in journal} != {}


def test_a_step_waits_for_its_evaluation_and_shares_its_row(tmp_path):
    config, run = compose(HELD_OUT), Run(tmp_path)
    record(run, [1, 2], [0])
    assert complete_rows(run, config) == {0: {"eval/reward": 1.0}, 1: {"reward": 1.0}}
    assert list(complete_rows(run, compose())) == [0, 1, 2]
    record(run, [3], [2], reward=2.0, after=2)
    rows = complete_rows(run, config)
    assert (rows[2], rows[3]) == ({"reward": 1.0, "eval/reward": 2.0}, {"reward": 2.0})


def test_an_evaluation_that_is_done_again_counts_as_a_repeated_step(tmp_path):
    record(run := Run(tmp_path), [], [0])
    assert retrained_steps(run) == []
    record(run, [], [0], reward=2.0)
    assert retrained_steps(run) == [0]


def test_a_moved_folder_keeps_its_run_and_a_copy_gets_another(tmp_path, monkeypatch):
    (tmp_path / "rates/0").mkdir(parents=True)
    first = target_of(Run(tmp_path / "rates/0"), "team/maths")
    assert (first.entity, first.project, first.name) == ("team", "maths", "rates/0")
    monkeypatch.setenv("WANDB_PROJECT", "of-another-shell")
    moved = target_of(Run(shutil.move(tmp_path / "rates/0", tmp_path / "moved")), None)
    assert (moved.id, moved.project) == (first.id, "maths")
    assert target_of(Run(shutil.copytree(moved.run_dir, tmp_path / "copy")), None).id != first.id


@pytest.mark.parametrize("name", ["a/b/c", "https://wandb.ai/team", "maths?", "team/"])
def test_a_name_that_wandb_would_refuse_is_refused(name):
    with pytest.raises(InputError, match="is not PROJECT, ENTITY/PROJECT or true"):
        compose([f"log.wandb={name}"])


def test_a_missing_package_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        stages.check(compose(["log.wandb=true", f"run_dir={tmp_path}/run"]))
    assert not (tmp_path / "run").exists()
    assert not compose(["log.wandb=false"]).log.uses_wandb


def test_the_login_node_goes_on_where_a_job_left_off_and_sends_no_step_twice(tmp_path, server, env):
    run = Run(tmp_path / "run")
    keys = (*HELD_OUT, "log.wandb=team/maths")
    record(run, [1, 2, 3], [0, 2])
    compose(keys).save(run.config)
    assert "Sent steps 0 to 3" in toolkit("wandb_sync", run.path, env=env).stdout
    record(run, [3, 4, 5], [4], reward=2.0, after=2)
    said = toolkit("wandb_sync", run.path, env=env).stdout
    assert "Sent steps 4 to 5" in said
    assert "The run repeated step 3." in said
    [sent] = server.runs.values()
    assert [row["_step"] for row in sent.history] == [0, 1, 2, 3, 4, 5]
    assert [row.get("eval/reward") for row in sent.history] == [1, None, 1, None, 2, None]
    assert (sent.settings["entity"], sent.settings["project"]) == ("team", "maths")
    assert json.loads(sent.settings["config"])["eval"]["value"]["every_steps"] == 2
    assert_no_key_in(run.path)


@pytest.mark.soak
def test_a_run_with_a_killed_rank_is_one_wandb_run_with_each_step_once(tmp_path, server, env):
    run = GatedRun(tmp_path, steps=8)
    keys = (*run.keys, *HELD_OUT, "log.wandb=maths", "checkpoint.every_steps=4")
    run.hold_at(7)
    with launching(*keys, env=env | run.env) as process:
        until(lambda: any(len(each.history) == 8 for each in server.runs.values()), 400)
        os.kill(run.pid(1), signal.SIGKILL)
        until((run.path / "superseded/metrics.jsonl").exists, 400)
        run.hold_at(100)
        said = process.communicate()[0]
    assert process.returncode == 0, said
    assert "The run repeated step 5, 6, 7." in said
    launch(*keys, "train.steps=9", env=env | run.env)
    [sent] = server.runs.values()
    assert_is_the_runs(sent.history, run.path)
    assert json.loads(sent.settings["config"])["train"]["value"]["steps"] == 9
    assert (sent.exit_code, sent.summary["retrained_steps"]) == (0, 3)
    assert_no_key_in(run.path)


@pytest.mark.soak
def test_a_node_without_internet_trains_while_the_login_node_follows(tmp_path, server, env):
    run = GatedRun(tmp_path, steps=4)
    run.hold_at(3)
    with closing(WandbServer()) as firewall:
        firewall.answering.clear()
        on_the_node = firewall.env(tmp_path / "home") | run.env
        with launching(*run.keys, *HELD_OUT, "log.wandb=true", env=on_the_node) as job:
            until(run.is_held, 400)
            command = command_line("wandb_sync", "--follow", run.path)
            with subprocess.Popen(command, env=os.environ | env) as follower:
                until(lambda: any(len(each.history) == 4 for each in server.runs.values()), 400)
                run.hold_at(100)
                said = job.communicate()[0]
    assert (job.returncode, follower.returncode) == (0, 0), said
    assert said.count("python -m toolkit.wandb_sync --follow") == 1
    [sent] = server.runs.values()
    assert_is_the_runs(sent.history, run.path)
    assert_no_key_in(run.path)


@pytest.mark.soak
def test_a_server_that_goes_silent_does_not_keep_the_job_from_ending(tmp_path, server, env):
    run = Run(tmp_path / "run")
    keys = (*stand_in(tmp_path, "linger"), f"run_dir={run.path}", "log.wandb=true")
    with launching(*keys, env=env | {MARK: "shows it to `processes`"}) as job:
        until(lambda: run.progress.exists() and "Logging to W&B" in tail(run.train_log))
        server.answering.clear()
        run.request_stop()
        said = job.communicate(timeout=90)[0]
    assert job.returncode == 0, said
    assert "no answer within 30 s" in said
    until(lambda: not processes("WANDB_BASE_URL", env["WANDB_BASE_URL"]), 60)


@pytest.mark.soak
@pytest.mark.parametrize("source", ["variable", "netrc"])
def test_a_refused_key_ends_no_run_and_is_written_nowhere(tmp_path, server, env, source):
    if source == "netrc":
        (tmp_path / "home").mkdir()
        entry = f"machine 127.0.0.1:{server.server_port} login user password {KEY}"
        (tmp_path / "home/netrc").write_text(entry)
        del env["WANDB_API_KEY"]
    server.refuses, run = True, tmp_path / "run"
    said = launch(*stand_in(tmp_path, "finish"), f"run_dir={run}", "log.wandb=true", env=env).said
    said += toolkit("wandb_sync", run, env=env, status=1).said
    assert said.count("the key <WANDB_API_KEY> is not known") == 2
    assert_no_key_in(run)


@pytest.mark.soak
def test_offline_mode_leaves_one_run_for_wandb_sync(tmp_path, server, env):
    run = tmp_path / "run"
    keys = (*QUICK, *HELD_OUT, f"run_dir={run}", "log.wandb=maths")
    for steps in (2, 3):
        launch(*keys, f"train.steps={steps}", env=env | {"WANDB_MODE": "offline"})
    assert not server.runs
    assert_no_key_in(run)
    [written] = (run / "wandb").iterdir()
    sync = [sys.executable, "-m", "wandb", "sync", written]
    subprocess.run(sync, cwd=tmp_path, env=os.environ | env, check=True)
    [sent] = server.runs.values()
    assert_is_the_runs(sent.history, run)


@pytest.mark.soak
def test_runs_from_before_are_sent_to_a_named_project_and_again_as_new(tmp_path, server, env):
    runs = [Run(tmp_path / name) for name in ("a", "sweep/0")]
    for run in runs:
        record(run, [1, 2], [])
        compose().save(run.config)
    paths = [tmp_path / "a", tmp_path / "sweep"]
    assert "--project" in toolkit("wandb_sync", *paths, env=env, status=2).stderr
    toolkit("wandb_sync", *paths, "--project", "old", env=env)
    assert toolkit("wandb_sync", *paths, env=env).stdout.count("no new step") == 2
    toolkit("wandb_sync", paths[0], "--new", env=env)
    found = [
        (r.settings["displayName"], r.settings["project"], len(r.history))
        for r in server.runs.values()
    ]
    assert found == [("a", "old", 2), ("sweep/0", "old", 2), ("a", "old", 2)]
