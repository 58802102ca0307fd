"""The doctor's judgement, on made-up findings. It runs for real on the test cluster."""

import json
from dataclasses import replace

import pytest

from conf.cluster_keys import Cluster
from conf.compose import compose
from runtime.folder import Progress
from search.plan.plan import check_plan
from slurm import batch, discovery, mpi
from slurm.parsers import Node, Partition
from toolkit.checkup import site, trial
from toolkit.inputs.check import check_inputs
from toolkit.run_folder.run import Run


def finished_run(path, completion="aaaa", grad_norm=2.0):
    run = Run(path)
    run.save_progress(Progress(state="finished", step=1))
    run.metrics.write_text(
        json.dumps({"step": 1, "grad_norm": grad_norm, "realloc_bytes": 8}) + "\n"
    )
    run.samples.write_text(json.dumps({"completion": completion}) + "\n")
    return run


@pytest.mark.parametrize(
    ("other", "verdict"),
    [({}, "ok"), ({"completion": "aaab"}, "FAILED"), ({"grad_norm": 2.1}, "FAILED")],
)
def test_plans_that_disagree_fail(tmp_path, other, verdict):
    runs = [finished_run(tmp_path / "one"), finished_run(tmp_path / "all", **other)]
    assert trial.judge_runs(runs, {})[0].verdict == verdict


def test_the_trial_s_plans_fit_any_number_of_devices():
    checked = check_inputs(compose(trial._TASK))
    for devices in range(1, 17):
        for plan in trial.plans(devices):
            check_plan(plan, checked.graph, checked.specs, devices)
        assert len(plan.calls["actor_gen"].layout.devices) == devices


def test_the_trial_generates_with_tp_so_that_graphs_capture_collectives():
    assert all(trial.plans(n)[1].calls["actor_gen"].layout.tp == 2 for n in (2, 4, 8, 16))


def test_the_partition_with_gpus_is_found_and_given_keys_win(monkeypatch, tmp_path):
    def node(name, partition, gpus, usable=True):
        return Node(
            name=name, cpus=64, memory_mb=1, gpus=gpus, partitions=(partition,), usable=usable
        )

    nodes = [node("c", "cpu", {}), node("x", "booster", {"v100": 8}, usable=False)]
    nodes += [node(name, "booster", {"nvidia_a100": 4}) for name in "abd"]
    partitions = [
        Partition(name=name, default=name == "cpu", up=True, max_seconds=3600, nodes=1)
        for name in ("cpu", "booster")
    ]
    monkeypatch.setattr(discovery, "nodes", lambda on: nodes)
    monkeypatch.setattr(discovery, "partitions", lambda on: partitions)
    monkeypatch.setattr(batch, "accepts", lambda cluster: True)
    monkeypatch.setattr(mpi, "choose_plugin", lambda cluster: "pmix")
    found = site.fill_in(Cluster(), set(), tmp_path)
    assert (found.partition, found.nodes, found.devices_per_node) == ("booster", 2, 4)
    assert (found.device, found.gpu_type, found.hardware) == ("cuda", "nvidia_a100", "a100")
    on_cpu = site.fill_in(Cluster(), {"device"}, tmp_path)
    assert (on_cpu.partition, on_cpu.nodes, on_cpu.gpu_type) == ("cpu", 1, None)


def test_a_site_file_gives_back_the_cluster_that_was_tested(tmp_path, monkeypatch):
    tested = Cluster(launcher="slurm", nodes=2, least_time="15:00", setup=['. "${HOME}/env.sh"'])
    site.write_site_file(tested, tmp_path)
    monkeypatch.setenv("RESHARD_SITE", str(tmp_path))
    assert compose().cluster == replace(tested, nodes=1)
