"""Plans must fit a node's host memory too, and the advice on those that do not is true."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from conf.compose import compose
from conf.errors import InputError
from runtime.context import RunContext
from search import advice
from search.costs.datasheet import datasheet, machine_memory_gb
from search.estimate.prediction import complete_plan
from search.estimate.problem import ASSUMED_HOST, NodeSize
from search.plan.plan import Plan
from search.planner import Planner, price
from slurm import discovery
from tests.support.cluster import forget_discoveries
from tests.support.planning import at, on_h100
from toolkit.campaign.shared_plans import SharedPlans
from toolkit.lifecycle import pipeline, stages
from toolkit.planning import replanning, selection
from toolkit.planning.nodes import node_size
from toolkit.planning.refusals import NoFit

ONE_GPU = "algorithm=grpo cluster.devices_per_node=1 search.proposals=300"
SMALL_JOB = (
    *("cluster=h100", "cluster.devices_per_node=1", "profile=datasheet", "algorithm=sft"),
    *("data.path=synthetic", "workload.prompt_tokens=8", "workload.response_tokens=8"),
    *("models.actor.path=llama-3.2-1b", "models.actor.random_weights=true"),
)


def best(keys, model):
    return Planner(on_h100(keys, model)).search().best


def refusal(keys, model):
    problem = on_h100(keys, model)
    with pytest.raises(NoFit) as raised:
        selection.check_plan_input(problem.config, problem.graph, problem.specs)
    return str(raised.value)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Sets the megabytes of each node that Slurm lists."""

    def with_nodes(*megabytes):
        rows = [f"n{n}|96|{mb}|gpu:h100:4|gpu*|idle|(null)" for n, mb in enumerate(megabytes)]
        listed = "\n".join(["NODELIST|CPUS|MEMORY|GRES|PARTITION|STATE|AVAIL_FEATURES", *rows])
        partition = "PartitionName=gpu\n   Default=YES QoS=N/A\n   MaxTime=UNLIMITED State=UP"
        for name, text in {"sinfo": listed, "scontrol": partition}.items():
            Path(tmp_path, name).write_text(f"#!/bin/sh\necho '{text}'\n")
            Path(tmp_path, name).chmod(0o755)
        forget_discoveries()

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    yield with_nodes
    forget_discoveries()


def test_the_search_gives_up_speed_to_stay_within_the_host():
    keys = f"{ONE_GPU} cluster.device_memory_gb=31 checkpoint.every_minutes=0"
    keys += " workload.response_tokens=2048 generation.max_new_tokens=2048"
    free = best(keys, "llama-3.2-1b")
    tight = best(f"{keys} cluster.host_memory_gb=6", "llama-3.2-1b")
    assert free.host_bytes > 6e9 >= tight.host_bytes
    assert tight.fits and tight.step_seconds > free.step_seconds


def test_a_checkpoint_in_flight_counts_only_if_training_goes_on_meanwhile():
    keys = "algorithm=sft cluster.devices_per_node=1 search.proposals=100"
    periodic, last = (best(f"{keys} checkpoint.every_minutes={n}", "llama-3.2-1b") for n in (30, 0))
    assert periodic.host_bytes - last.host_bytes == pytest.approx(12 * 1.2358e9, rel=1e-3)


def test_each_advice_on_a_small_request_works():
    keys = f"{ONE_GPU} cluster.memory_gb=64"
    said = refusal(keys, "qwen3-8b")
    assert re.search(r"GB of host memory \(.*\), and has 64.0 GB \(cluster.memory_gb\)", said)
    assert "With LoRA, which changes the result, it fits on these devices" in said
    remedies = re.findall(r"(?:cluster|models)\.[\w.]+=\d+", said)
    assert [each.split("=")[0] for each in remedies] == [
        "cluster.memory_gb",
        "cluster.nodes",
        "models.actor.lora_rank",
    ]
    for remedy in remedies:
        assert best(f"{keys} {remedy}", "qwen3-8b").fits, remedy


def test_the_advised_host_has_no_room_to_spare_for_a_snapshot():
    keys = "algorithm=sft cluster.devices_per_node=1 search.proposals=100"
    keys += " cluster.device_memory_gb=16 cluster.host_memory_gb={}"
    said = refusal(keys.format(8), "llama-3.2-1b")
    advised = int(re.search(r"host_memory_gb=(\d+), if [\w ]+ \(training then waits", said)[1])
    assert best(keys.format(advised), "llama-3.2-1b").fits
    assert not best(keys.format(advised - 1), "llama-3.2-1b").fits


def test_advice_says_what_it_needs_of_a_host_that_is_only_assumed(monkeypatch):
    monkeypatch.setattr(advice, "_SAFE_HOST_SHARE", 0.005)
    keys = "algorithm=sft cluster.devices_per_node=1 cluster.device_memory_gb=8"

    def remedies(host):
        problem = replace(on_h100(keys), node_size=NodeSize(memory=host, devices=2))
        return advice.remedies(problem, lambda each: advice.fitting_plan(each, lambda plan: plan))

    monkeypatch.setattr(advice, "_PROPOSALS", 50)
    needed = re.search(
        r"node=2 \(2 devices in all\) if a node has (\d+) GB", remedies(ASSUMED_HOST)
    )
    sized = f"{keys} cluster.devices_per_node=2 cluster.host_memory_gb={needed[1]}"
    assert best(f"{sized} search.proposals=100", "llama-3.2-1b").fits
    assert "if a node has" not in remedies(ASSUMED_HOST._replace(source="Slurm"))


def test_a_job_that_lacks_only_the_room_for_a_snapshot_is_told_so():
    keys = "algorithm=sft cluster.devices_per_node=1 cluster.host_memory_gb=16 search.proposals=100"
    said = refusal(f"{keys} checkpoint.every_steps=5", "llama-3.2-1b")
    [remedy] = re.findall(r"with (checkpoint\..*?) \(a crash", said)
    assert best(f"{keys} checkpoint.every_steps=5 {remedy}", "llama-3.2-1b").fits


def test_nothing_is_said_to_fit_on_gpus_of_unknown_memory():
    keys = "algorithm=sft cluster.devices_per_node=1 cluster.host_memory_gb=500"
    problem = on_h100(keys, "llama-3.1-70b")
    unnamed = replace(advice.changed(problem, "cluster", hardware=None).config, profile="auto")
    with pytest.raises(NoFit, match=r"host memory.*cluster.hardware") as raised:
        selection.check_plan_input(unnamed, problem.graph, problem.specs)
    assert "t fits" not in str(raised.value)


@pytest.mark.soak
def test_fuller_nodes_come_first_and_are_the_least_that_fit():
    keys = "algorithm=dpo cluster.devices_per_node=4 search.proposals=300"
    problem = on_h100(f"{keys} cluster.device_memory_gb=40", "qwen2.5-72b")

    def remedies(most):
        sized = replace(problem, node_size=NodeSize(devices=most))
        return advice.remedies(sized, lambda each: advice.fitting_plan(each, lambda plan: plan))

    # No node has room for enough, so it takes more nodes, with or without more devices in each.
    assert re.match(r"It fits with cluster.nodes=\d+ \(\d+ devices in all\)\. With", remedies(4))
    count = int(re.match(r"It fits with cluster.devices_per_node=(\d+) \(", remedies(16))[1])
    for devices in (count - 1, count):
        trial = advice.changed(problem, "cluster", devices_per_node=devices)
        assert bool(advice.fitting_plan(trial, lambda plan: plan)) is (devices == count)


def test_a_launch_asks_slurm_and_stops_before_any_job(site, tmp_path):
    site(64_000)
    keys = "cluster=h100 cluster.devices_per_node=4 algorithm=sft data.path=synthetic"
    keys += " workload.prompt_tokens=8 workload.response_tokens=8"
    keys += f" models.actor.path=qwen3-8b models.actor.random_weights=true run_dir={tmp_path}/run"
    with pytest.raises(InputError, match=r"host memory .* has 67.1 GB \(Slurm\)"):
        stages.check(compose(keys.split()))
    assert stages.check(compose([*keys.split(), "cluster.host_memory_gb=200"]))


def test_a_search_job_does_not_plan_for_its_own_memory(site, tmp_path, monkeypatch):
    site(64_000)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3815")
    monkeypatch.setattr(discovery, "current_allocation", lambda _: "7")
    monkeypatch.setattr(pipeline, "launch", lambda checked, **_: launched.append(checked))
    config, launched = compose([*SMALL_JOB, f"run_dir={tmp_path}/run"]), []
    with pytest.raises(NoFit, match=r"has 4 GB \(job 7\)"):
        stages.check(config)
    config.save(tmp_path / "config.yaml")
    pipeline._go_on_in_search_job([str(tmp_path / "config.yaml")])
    assert launched


@pytest.fixture
def cramped_host(site, tmp_path, monkeypatch):
    """A job whose host has room for the optimizer's state once, and the plan of its launch."""
    site(26_000)
    monkeypatch.setattr(selection, "traced", lambda priced: (priced, None))
    checked = stages.check(compose([*SMALL_JOB, f"run_dir={tmp_path}/run"]))
    plan = Plan(calls=dict.fromkeys(checked.graph.placed, at(host_optimizer=True)))
    plan = stages.choose_plan(checked, datasheet(checked.config), plan).plan
    assert plan.predicted.saves_in_place
    return checked, plan


def test_the_note_on_waiting_for_checkpoints_names_their_interval(cramped_host):
    checked, plan = cramped_host
    notes = stages.choose_plan(checked, datasheet(checked.config), plan).notes
    share = plan.predicted.save_seconds / 1800
    assert f"checkpoint.every_minutes=30 that adds {share:.0%}" in " ".join(notes)


def test_a_campaign_s_shared_plan_still_saves_in_place(cramped_host):
    checked, plan = cramped_host
    shared = SharedPlans(datasheet(checked.config), plan)
    assert shared.plan_for(checked).predicted.saves_in_place


def test_a_plan_that_is_priced_again_for_longer_answers_still_saves_in_place(cramped_host):
    checked, plan = cramped_host
    run = stages.write_run(checked, plan, datasheet(checked.config))
    growth = replanning.Growth(step=1, tokens_before=4, lines=[])
    problem = replanning._with_own_lengths(RunContext.open(run, checked.config), growth)
    priced = price(problem, plan)
    assert complete_plan(priced.estimator, priced.estimate).predicted.saves_in_place


def test_a_node_s_memory_comes_from_slurm_or_this_machine_or_is_assumed(site, monkeypatch):
    def memory(keys, *, launching=True):
        return node_size(compose(keys.split()), launching=launching).memory

    gpus = "cluster=h100 cluster.devices_per_node=2"
    site(100_000, 400_000, 200_000)
    assert memory(f"{gpus} cluster.nodes=2") == (pytest.approx(209.7, abs=0.1), "Slurm")
    assert memory(gpus, launching=False).source == "Slurm"
    assert node_size(compose(gpus.split()), launching=True).devices == 4
    assert memory(f"{gpus} profile=datasheet", launching=False).gb == 2000
    site(1)  # Slurm's default, where a site does not count memory.
    assert memory(gpus).source.startswith("assumed")
    for megabytes, expected in ((1, machine_memory_gb()), (1000, 1.048576)):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(megabytes))
        assert memory("cluster=local").gb == expected
