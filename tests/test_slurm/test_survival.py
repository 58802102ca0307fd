"""Real training on the test cluster, through everything that a night can bring."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from safetensors.numpy import load

from runtime.checkpoint.manifest import describe, latest_step, published, read_manifest
from search.plan.plan import load_plan
from tests.support.cluster import running_cluster
from tests.support.launches import (
    LENGTH_REWARD,
    QUICK,
    SPREAD_PLAN,
    GatedRun,
    command_line,
    document,
    launch,
    lines,
    processes,
    stand_in,
    starts,
    status_of,
    toolkit,
    until,
)
from tests.support.shared import shared_data
from tests.support.wandb_server import WandbServer, assert_no_key_in
from toolkit.run_folder.run import tail

SLURM = ("cluster=slurm", "cluster.poll_seconds=1")
TWO_DEVICE_PLAN = """format: 1
calls:
  actor_gen:    {dp: 2}
  ref_inf:      {first_device: 0}
  critic_inf:   {first_device: 1}
  actor_train:  {pp: 2}
  critic_train: {dp: 2}
"""
APART_PLAN = """format: 1
calls:
  actor_gen:    {first_device: 1, prefetch: 1}
  ref_inf:      {first_device: 0}
  critic_inf:   {first_device: 0}
  actor_train:  {first_device: 0}
  critic_train: {first_device: 0}
"""


@pytest.fixture(scope="module")
def cluster(own_cache):
    with running_cluster(DISK="12m") as started:
        yield started


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    """Started from a script of the user's own."""
    run = GatedRun(folder := tmp_path_factory.mktemp("unbroken"))
    command = shlex.join(command_line("launch", *run.keys, *SLURM, "checkpoint.keep=20"))
    (script := folder / "own.sh").write_text(
        f"#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 "
        f"--output={folder}/out\nGATED_RUN={run.path} {command}\n"
    )
    before = cluster.jobs()
    run.job = cluster.ask("sbatch", "--parsable", script).strip()
    until(lambda: cluster.field(run.job, "State") in ("COMPLETED", "FAILED"), pause=0.5)
    assert cluster.field(run.job, "State") == "COMPLETED", (folder / "out").read_text()
    run.new_jobs = cluster.jobs().keys() - before.keys()
    return run


def submit(run, *keys):
    return json.loads(launch(*run.keys, *SLURM, *keys, "json=true", env=run.env).stdout)["job"]


def wait_for(cluster, run, job, condition):
    def holds():
        outcome = document(run.path / "logs/supervisor.json")
        assert outcome.get("state") != "failed", outcome
        cluster.hurry(job)
        return condition()

    until(holds, pause=0.3)


def wait_for_end(cluster, run, job):
    wait_for(cluster, run, job, lambda: cluster.field(job, "State") == "COMPLETED")
    assert not run.processes()


def assert_whole(checkpoints):
    for folder in published(checkpoints):
        files = read_manifest(folder).files
        assert files == {name: describe(folder / name) for name in files} != {}


@pytest.mark.slurm
def test_a_run_from_the_user_s_own_script_stays_in_its_allocation(unbroken):
    assert unbroken.new_jobs == {unbroken.job}
    log = (unbroken.path / "logs/train.log").read_text()
    assert (log.count("on node1"), log.count("on node2")) == (2, 2)
    assert all(line["realloc_bytes"] for line in lines(unbroken.path / "metrics.jsonl"))


@pytest.mark.soak
def test_a_queued_fork_outlives_its_source_and_keeps_its_best_through_faults(
    cluster, unbroken, tmp_path
):
    source, run = tmp_path / "source", GatedRun(tmp_path)
    shutil.copytree(unbroken.path, source)
    keys = (f"from_checkpoint={source}/checkpoints/step-10", "checkpoint.keep=1")
    keys += ("eval.path=letters", "eval.max_rows=8", "eval.every_steps=1")
    run.hold_at(3)  # It counts the fork's own steps.
    with cluster.queue_held():
        job = submit(run, *keys, "checkpoint.keep_best=reward")
        shutil.rmtree(source)
        assert status_of(run.path)["step"] == 10

    def reach(steps):
        run.hold_at(steps)
        wait_for(cluster, run, job, lambda: len(lines(run.path / "metrics.jsonl")) >= steps)

    reach(3)
    os.kill(run.pid(0), signal.SIGKILL)
    reach(5)
    toolkit("export", run.path, "step=best", f"to={tmp_path}/meanwhile")
    cluster.ask("scontrol", "requeue", job)
    reach(7)
    assert f"--resume {run.path}" in toolkit("stop", run.path).stdout
    run.release()
    job = json.loads(launch("--resume", run.path, "json=true", env=run.env, cwd="/").stdout)["job"]
    wait_for_end(cluster, run, job)

    assert run.weights() == unbroken.weights()
    scores = {line["step"]: line["reward"] for line in lines(run.path / "eval.jsonl")}
    assert list(scores) == list(range(10, 21))
    best = max(range(11, 21), key=scores.get)
    assert status_of(run.path)["best_step"] == best
    assert set(os.listdir(run.path / "checkpoints")) == {f"step-{best}", "step-20"}
    assert_whole(run.path / "checkpoints")


@pytest.mark.slurm
def test_one_run_suffers_every_fault_and_ends_as_the_unbroken_one(cluster, unbroken, tmp_path):
    run = GatedRun(tmp_path)
    run.hold_at(3)
    job = submit(run, "watchdog.silent_seconds=8", "cluster.time=60")

    def kill_in_a_save():
        # Rank 1 blocks on this pipe, after the others have written their files.
        (draft := run.path / "checkpoints/.draft-10").mkdir()
        os.mkfifo(draft / "rank-1.safetensors")
        run.hold_at(11)
        until(lambda: len(list(draft.iterdir())) > 1)
        os.kill(run.pid(1), signal.SIGKILL)
        assert latest_step(run.path / "checkpoints") == 8

    def cut_the_power():
        cluster.control("off", "node2")
        until(lambda: cluster.field(job, "State") != "RUNNING", pause=0.5)
        cluster.control("on", "node2")

    faults = {
        3: lambda: os.kill(run.pid(2), signal.SIGKILL),
        5: lambda: os.kill(run.pid(0), signal.SIGKILL),
        7: lambda: os.kill(run.pid(3), signal.SIGSTOP),
        9: kill_in_a_save,
        13: lambda: cluster.ask("scontrol", "requeue", job),
        17: cut_the_power,
    }
    for step, fault in faults.items():
        run.hold_at(step)
        wait_for(cluster, run, job, run.is_held)
        harmed = set(run.processes())
        fault()
        wait_for(cluster, run, job, lambda harmed=harmed: harmed.isdisjoint(run.processes()))
    run.release()
    wait_for_end(cluster, run, job)
    log = (run.path / "logs/train.log").read_text()
    assert "Rank 3 has sent no heartbeat" in log and "killed or crashed (node" in log
    assert cluster.field(job, "RestartCnt") == "2"
    run.assert_same_as(unbroken)


@pytest.mark.slurm
def test_at_its_time_limit_a_run_saves_requeues_and_ends_as_the_unbroken_one(
    cluster, unbroken, tmp_path
):
    run = GatedRun(tmp_path)
    run.hold_at(3)
    job = submit(run, "cluster.time=60", "checkpoint.every_steps=0")
    wait_for(cluster, run, job, lambda: len(lines(run.path / "metrics.jsonl")) == 3)
    # Meanwhile a neighbour trains on the same nodes.
    launch(*QUICK, *SLURM, "cluster.nodes=2", "train.steps=1", "wait=true", cwd=tmp_path)
    # The limit is set only now, so that a slow start cannot use it up.
    *_, minutes, seconds = map(int, cluster.field(job, "TimeUsed").split(":"))
    cluster.ask("scontrol", "update", f"jobid={job}", f"TimeLimit={minutes + 1 + (seconds > 35)}")
    wait_for(cluster, run, job, lambda: cluster.field(job, "RestartCnt") == "1")
    assert latest_step(run.path / "checkpoints") in (3, 4)
    run.release()
    cluster.ask("scontrol", "update", f"jobid={job}", "TimeLimit=60")
    wait_for_end(cluster, run, job)
    run.assert_same_as(unbroken)


@pytest.mark.soak
def test_a_run_saved_on_four_ranks_goes_on_with_three_and_with_one(cluster, unbroken, tmp_path):
    run = GatedRun(tmp_path)
    shutil.copytree(unbroken.path, run.path, ignore=shutil.ignore_patterns("step-1?", "step-2?"))
    for devices, steps in ((3, 14), (1, 20)):
        size = ("cluster.nodes=1", f"cluster.devices_per_node={devices}", f"train.steps={steps}")
        done = launch(
            *run.keys,
            *SLURM,
            *size,
            "plan=split" if devices > 1 else "plan=search",
            "wait=true",
            env=run.env,
        )
        assert "Planned again" in done.stdout
    assert [line["step"] for line in lines(run.path / "metrics.jsonl")] == list(range(1, 21))
    assert lines(run.path / "samples.jsonl") == lines(unbroken.path / "samples.jsonl")
    for ours, theirs in zip(map(load, run.weights()), map(load, unbroken.weights()), strict=True):
        for name, tensor in theirs.items():
            np.testing.assert_allclose(ours[name], tensor, atol=1e-4)


@pytest.mark.slurm
def test_at_a_requeue_a_run_whose_answers_have_grown_is_planned_again(cluster, tmp_path):
    run = tmp_path / "run"
    keys = (*stand_in(tmp_path, "linger,finish"), *SLURM, f"run_dir={run}", "cluster.time=60")
    lengths = ("generation.max_new_tokens=256", "workload.response_tokens=2", "search.replan=true")
    job = json.loads(launch(*keys, *lengths, "algorithm=grpo", "json=true").stdout)["job"]
    until(lambda: document(run / "logs/progress.json"))
    grown = {"step": 1, "response_length": 200, "response_length_deciles": [200] * 11}
    (run / "metrics.jsonl").write_text(json.dumps(grown) + "\n")
    cluster.ask("scontrol", "requeue", job)
    until(lambda: cluster.hurry(job) or cluster.field(job, "State") == "COMPLETED", pause=0.3)
    predicted = load_plan(run / "plan.yaml").predicted
    assert (predicted.after_step, predicted.response_tokens, len(starts(run))) == (1, 200, 2)
    assert "Answers have grown from 2 to 200 tokens" in status_of(run)["notes"][0]


@pytest.mark.slurm
def test_a_full_disk_gives_a_clear_error_and_leaves_the_checkpoint_whole(cluster):
    inside = cluster.folder / "disk/run"
    run = cluster.seen_from_outside(inside)
    keys = (*QUICK, *SLURM, f"run_dir={inside}", "checkpoint.keep=1", "wait=true")
    launch(*keys, "train.steps=2", before=cluster.login)
    (run / "../ballast").write_bytes(bytes(shutil.disk_usage(run).free - 600_000))
    done = launch(*keys, "train.steps=4", before=cluster.login, status=1)
    assert "No space left on device" in done.stderr and "Starting again" not in done.said
    assert latest_step(run / "checkpoints") == 2
    assert_whole(run / "checkpoints")


@pytest.mark.slurm
def test_the_wrong_mpi_plugin_stops_the_run_before_any_write_and_is_named(cluster, tmp_path):
    keys = (*QUICK, *SLURM, "cluster.nodes=2", "cluster.mpi=none", f"run_dir={tmp_path}")
    assert "cluster.mpi=none" in launch(*keys, "wait=true", status=1).stderr
    assert not (tmp_path / "metrics.jsonl").exists() and not (tmp_path / "checkpoints").exists()


@contextmanager
def controller_ended(cluster, run):
    cluster.control(
        "exec", "sh", "-c", 'kill "$(cat "$0")"', cluster.folder / "run/slurmctld.nspid"
    )
    try:
        until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode)
        yield
        time.sleep(120)
    finally:
        cluster.control("exec", "slurmctld")


@contextmanager
def commands_refused(cluster, run):
    """Slurm's commands fail at once, where the real ones would try for a minute."""
    (flag := run.with_name("down")).touch()
    yield
    until(lambda: re.search("waiting for it|handed back", tail(run / "logs/train.log")))
    flag.unlink()


@pytest.mark.parametrize(
    "outage",
    [
        pytest.param(commands_refused, marks=pytest.mark.slurm),
        pytest.param(controller_ended, marks=pytest.mark.soak),
    ],
)
def test_a_rank_that_dies_while_the_controller_is_down_is_restarted_when_it_returns(
    cluster, tmp_path, outage
):
    (front := tmp_path / "bin").mkdir()
    refusal = "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"
    for name in ("squeue", "srun", "scontrol", "sbatch"):
        script = f'[ -e {tmp_path}/down ] && {{ {refusal}; }}\nexec {shutil.which(name)} "$@"'
        (front / name).write_text(f"#!/bin/sh\n{script}\n")
        (front / name).chmod(0o755)
    run = tmp_path / "run"
    keys = (*stand_in(tmp_path, "idle,finish"), *SLURM, f"run_dir={run}", "cluster.time=60")
    env = {"OF": str(run), "PATH": f"{front}:{os.environ['PATH']}"}
    job = json.loads(launch(*keys, "json=true", env=env).stdout)["job"]
    until(lambda: starts(run))
    with outage(cluster, run):
        [rank] = (pid for pid, seen in processes("OF", run).items() if "PMI_RANK" in seen)
        os.kill(rank, signal.SIGKILL)
    until(lambda: cluster.field(job, "State") != "RUNNING", pause=0.5)
    assert (status_of(run)["state"], len(starts(run))) == ("finished", 2)


@pytest.mark.slurm
def test_a_queued_job_is_found_and_not_submitted_twice_when_the_logs_are_gone(cluster, tmp_path):
    keys = (*stand_in(tmp_path, "finish"), *SLURM, f"run_dir={tmp_path}/run", "json=true")
    with cluster.queue_held():
        job = json.loads(launch(*keys).stdout)["job"]
        shutil.rmtree(tmp_path / "run/logs")
        again = json.loads(launch(*keys).stdout)
        toolkit("stop", tmp_path / "run")
    assert (again["job"], again["state"]) == (job, "queued")
    assert cluster.field(job, "State") == "CANCELLED"


@pytest.mark.soak
def test_a_one_minute_limit_is_met_by_the_supervisor_s_own_clock(cluster, unbroken, tmp_path):
    run = GatedRun(tmp_path)
    run.hold_at(3)
    job = submit(run, "cluster.time=1")
    wait_for(cluster, run, job, lambda: cluster.field(job, "RestartCnt") == "1")
    run.release()
    wait_for_end(cluster, run, job)
    assert "The time limit is near" in (run.path / "logs/train.log").read_text()
    run.assert_same_as(unbroken)


@pytest.mark.soak
def test_a_time_limit_that_brings_no_checkpoint_is_not_requeued(cluster, tmp_path):
    keys = (*stand_in(tmp_path, "idle"), *SLURM, f"run_dir={tmp_path}/run", "cluster.time=1")
    assert "Raise cluster.time" in launch(*keys, "wait=true", status=1).stderr
    assert len(starts(tmp_path / "run")) == 1


@pytest.mark.soak
def test_a_requeued_run_on_nodes_without_internet_is_one_wandb_run(cluster, tmp_path):
    run = GatedRun(tmp_path, steps=6)
    run.hold_at(3)
    with closing(WandbServer()) as server:
        # The nodes have their own loopback, where nothing listens.
        run.env |= server.env(tmp_path / "home")
        job = submit(run, "log.wandb=maths")
        wait_for(cluster, run, job, run.is_held)
        until(lambda: "toolkit.wandb_sync" in (run.path / "logs/train.log").read_text())
        assert "Sent steps 1 to 3" in toolkit("wandb_sync", run.path, env=run.env).stdout
        cluster.ask("scontrol", "requeue", job)
        wait_for(cluster, run, job, lambda: cluster.field(job, "RestartCnt") == "1")
        run.release()
        wait_for_end(cluster, run, job)
        toolkit("wandb_sync", run.path, env=run.env)
    [sent] = server.runs.values()
    trained = lines(run.path / "metrics.jsonl")
    assert [row["_step"] for row in sent.history] == [1, 2, 3, 4, 5, 6]
    assert [row["reward"] for row in sent.history] == [line["reward"] for line in trained]
    assert_no_key_in(run.path)


@pytest.mark.soak
def test_a_run_outlives_the_node_of_its_supervisor_and_master(cluster, unbroken, tmp_path):
    run = GatedRun(tmp_path)
    run.hold_at(5)
    job = submit(run)
    wait_for(cluster, run, job, run.is_held)
    cluster.control("off", "node1")
    until(lambda: cluster.field(job, "State") != "RUNNING", pause=0.5)
    cluster.control("on", "node1")
    run.release()
    wait_for_end(cluster, run, job)
    run.assert_same_as(unbroken)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("stale", [False, True], ids=["synchronous", "stale"])
def test_fifty_kills_at_random_moments_lose_no_checkpoint_and_leave_no_process(
    cluster, tmp_path, stale
):
    def gated(name):
        run = GatedRun(tmp_path, name, steps=306)
        run.keys += ("cluster.devices_per_node=1", "checkpoint.every_steps=1")
        run.keys += ("generation.slices=3", "generation.lag=1") * stale
        (tmp_path / "spread.yaml").write_text(APART_PLAN if stale else TWO_DEVICE_PLAN)
        return run

    run, whole, chance = gated("run"), gated("whole"), random.Random(0)
    checkpoints, saved = run.path / "checkpoints", [0]
    run.hold_at(6)
    job = submit(run, "cluster.max_tries=60", "cluster.time=60")
    for _ in range(50):
        run.hold_at(saved[-1] + 6)
        rank = chance.randrange(2)
        wait_for(cluster, run, job, lambda rank=rank: run.pid(rank))
        if chance.random() < 0.25:
            time.sleep(chance.uniform(0, 3))  # While the ranks start, or load.
        else:
            until(lambda: latest_step(checkpoints) > saved[-1], pause=0.005)
            time.sleep(chance.uniform(0, 0.15))  # In a step, or in a save.
        harmed, before = set(run.processes()), latest_step(checkpoints)
        os.kill(run.pid(rank), signal.SIGKILL)
        wait_for(cluster, run, job, lambda harmed=harmed: harmed.isdisjoint(run.processes()))
        saved.append(latest_step(checkpoints))
        assert saved[-2] <= before <= saved[-1]
        assert_whole(checkpoints)
    assert len(set(saved)) > 25
    run.release()
    wait_for_end(cluster, run, job)
    assert "damaged" not in (run.path / "logs/train.log").read_text()
    wait_for_end(cluster, whole, submit(whole))
    run.assert_same_as(whole)


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_one_launch_profiles_searches_and_trains_a_real_model(cluster, smollm, tmp_path):
    from transformers import AutoModelForCausalLM

    (tmp_path / "own.yaml").write_text(SPREAD_PLAN.replace("dp: 2, pp: 2", "tp: 2, pp: 2"))
    (tmp_path / "reward.py").write_text(LENGTH_REWARD)
    keys = (
        *(
            *SLURM,
            "cluster.nodes=2",
            "cluster.devices_per_node=2",
            "wait=true",
            "search.seconds=10",
        ),
        "models.actor.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"reward.fn=[gsm8k,{tmp_path}/reward.py:length]",
        *(f"data.path={shared_data('gsm8k/train.jsonl')}", "train.steps=2", "train.batch_size=4"),
        "generation.max_new_tokens=16",
    )
    original = AutoModelForCausalLM.from_pretrained(smollm, dtype="float32").lm_head.weight
    before, samples = set(cluster.jobs()), []
    for name, plan in (("searched", "search"), ("by-file", tmp_path / "own.yaml")):
        print(launch(*keys, f"plan={plan}", f"run_dir={tmp_path / name}").said)
        assert status_of(tmp_path / name)["step"] == 2
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / name / "export/actor")
        assert 0 < (trained.lm_head.weight - original).abs().max() < 1e-4
        samples.append([s for s in lines(tmp_path / name / "samples.jsonl") if s["step"] == 1])
        shutil.rmtree(tmp_path / name / "checkpoints")
    assert samples[0] == samples[1] != []
    assert all(line["realloc_bytes"] for line in lines(tmp_path / "by-file/metrics.jsonl"))
    ours = ",".join(cluster.jobs().keys() - before)
    names = cluster.ask("sacct", "-nPX", "--format=JobName", f"--jobs={ours}").split()
    assert "reshard-profile" in " ".join(names) and "reshard-train" in names[-1]
