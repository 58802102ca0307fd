"""`make gpu-check`: its rehearsal on CPU, and its verdicts on made-up figures."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from conf.compose import compose
from search.costs.datasheet import datasheet
from search.plan.kernels import EXPERT_OPERATIONS, TRITON_OPERATIONS
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan, Prediction
from tests.support.launches import document, toolkit
from tests.support.shared import ROOT
from toolkit import gpu_check
from toolkit.checkup import launches, rates, suite
from toolkit.checkup.setup import PartError, Setup
from toolkit.run_folder.run import Run


@pytest.mark.soak
def test_the_rehearsal_runs_every_part_and_ends_with_one_table(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"WHEELS={tmp_path}", "VENV=none"]
    command.append(f"ARGS=--rehearse --folder {tmp_path}")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    findings = document(tmp_path / "findings.json")["findings"]
    topics = {each["topic"] for each in findings}
    assert {*TRITON_OPERATIONS, "plans", "reallocation", "teardown", "learning"} < topics
    assert {"training", "decoding", "step time", "memory", "profiler", "bfloat16"} < topics
    assert "from step 4 on" in done.stdout
    table = done.stdout.partition("\n\n")[2].splitlines()
    assert [line.split()[0] for line in table[: len(findings)]] == ["ok"] * len(findings)
    assert "shows nothing about a GPU" in table[len(findings)]


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_starts_nothing(tmp_path):
    assert "sees no GPU" in toolkit("gpu_check", "--folder", tmp_path / "x", status=2).said
    assert "Did you mean rates" in toolkit("gpu_check", "rate", status=2).said
    assert not (tmp_path / "x").exists()


def test_the_time_limits_add_up_to_under_eight_minutes():
    assert gpu_check._TOGETHER.keys() | gpu_check._ALONE.keys() == suite.PARTS.keys()
    assert max(gpu_check._TOGETHER.values()) + sum(gpu_check._ALONE.values()) <= 450


def test_each_rank_on_the_one_gpu_is_a_host_of_its_own_to_nccl(tmp_path):
    config = gpu_check._config_of("ranks", "cuda", tmp_path)
    setup = Setup(config=config, folder=tmp_path, seconds=60)
    setup.require(["printenv", "NCCL_HOSTID"])
    assert len(set((tmp_path / "log.txt").read_text().split())) == config.cluster.devices == 4


@pytest.mark.soak
def test_ranks_that_hang_are_ended_in_time_and_leave_their_stacks(tmp_path):
    program = (
        "import time; from conf.compose import compose; from runtime import bootstrap\n"
        "def stuck_here(): print('ready'); time.sleep(600)\n"
        "bootstrap.start(compose([])); stuck_here()"
    )
    setup = Setup(config=compose([]), folder=tmp_path, seconds=15)
    with pytest.raises(PartError, match="had not ended after 15 s"):
        setup.require([sys.executable, "-c", program])
    assert "in stuck_here" in (tmp_path / "log.txt").read_text()


@pytest.mark.soak
def test_a_kernel_that_ends_its_process_hides_no_other(tmp_path):
    dies = 'case "$*" in *swiglu*) exit 3;; *rope*) exit 4;; esac; exec "$@"'
    config = compose(["runtime.kernels=triton"])
    config = replace(config, cluster=replace(config.cluster, prefix=["sh", "-c", dies, "sh"]))
    verdicts = {
        each.topic: each.verdict for each in suite.run_part("kernels", config, tmp_path, 600)
    }
    failed = dict.fromkeys(["kernels", "swiglu", "rope"], "FAILED")
    assert verdicts == dict.fromkeys(TRITON_OPERATIONS + EXPERT_OPERATIONS, "ok") | failed


@pytest.mark.parametrize(
    ("seconds", "gb", "verdicts"),
    [(2.2, 7.9, ["ok", "ok", "ok"]), (3.0, 9.1, ["note", "note", "FAILED"])],
)
def test_a_gpus_prediction_is_judged(tmp_path, seconds, gb, verdicts):
    run = Run(tmp_path)
    predicted = Prediction(step_seconds=2.0, seconds={"train": 2.0}, peak_memory_gb=[10.0])
    Plan(calls={"train": Placement(layout=Layout())}, predicted=predicted).save(run.plan)
    datasheet(compose(["cluster=h100"])).save(run.profile)  # Its reserve is 2 of those GB.
    line = {"step": 1, "step_seconds": seconds, "seconds/train": seconds, "peak_memory_gb": gb}
    run.metrics.write_text(json.dumps(line) + "\n")
    assert [each.verdict for each in launches.judge_prediction(run, "", True)] == verdicts


def test_rates_are_shares_of_the_cards_stated_peaks():
    assert rates.describe("training", 494.5e12, "NVIDIA H100 80GB HBM3")[1] == 0.5
    assert rates.describe("decoding", 2.4e12, "NVIDIA H200")[1] == 0.5
    assert rates.describe("decoding", 2.4e12, "NVIDIA L4")[1] is None
