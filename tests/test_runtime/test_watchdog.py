"""Faults inside a call, through a real launch."""

import pytest
from safetensors.numpy import load_file, save_file

from runtime.control.background import FileThread
from tests.support.launches import QUICK, launch, lines, status_of
from tests.support.models import save_tiny

FAULTY = """
import time

import torch

from toolkit import Mean


def loss(batch, output):
    %s
    return {"loss": Mean(-output.logprobs)}
"""
# From the second step on, every use of the run's folder blocks for a while.
STALLING = """
import sys
import time

from toolkit import Mean

calls, until = 0, 0


def stall(event, arguments):
    if event in ("open", "os.utime") and str(arguments[0]).startswith(sys.argv[1]):
        time.sleep(max(0, until - time.monotonic()))


def loss(batch, output):
    global calls, until
    if (calls := calls + 1) == 2:
        until = time.monotonic() + 10
        sys.addaudithook(stall)
    return {"loss": Mean(-output.logprobs)}
"""
# The first %d steps have valid rewards.
INVALID = """
calls = 0

def score(completions, **_):
    global calls
    calls += 1
    return [float(len(each)) if calls <= %d else None for each in completions]
"""


def launch_faulty(tmp_path, fault, *keys):
    (module := tmp_path / "faulty.py").write_text(FAULTY % fault)
    algorithm = ("algorithm=sft", f"algorithm.module={module}")
    return launch(*QUICK, *algorithm, f"run_dir={tmp_path / 'run'}", *keys, status=1).said


def test_running_out_of_memory_names_the_call_its_peaks_and_the_setting(tmp_path):
    keys = ("runtime.count_tensors=true", "cluster.device_memory_gb=0.05")
    said = " ".join(launch_faulty(tmp_path, "torch.empty(25_000_000)", *keys).split())
    assert "actor_train ran out of memory on device 0. It was predicted to peak at 0.00" in said
    assert "had reached 0.10" in said and "lower cluster.device_memory_gb" in said


def test_a_call_that_hangs_has_its_stack_logged_and_is_restarted(tmp_path):
    watchdog = ("watchdog.least_seconds=2", "watchdog.silent_seconds=8", "cluster.max_tries=2")
    said = launch_faulty(tmp_path, "time.sleep(600)", *watchdog)
    log = (tmp_path / "run/logs/train.log").read_text()
    assert "Gave up after 2 starts" in said and "actor_train has run for" in said
    assert log.count('faulty.py", line 10 in loss') == 2


def test_a_device_error_is_retried_within_the_limit(tmp_path):
    fault = 'raise RuntimeError("CUDA error: uncorrectable ECC error encountered")'
    said = " ".join(launch_faulty(tmp_path, fault, "cluster.max_tries=2").split())
    assert "Gave up after 2 starts" in said
    assert "Rank 0 crashed: RuntimeError: CUDA error: uncorrectable ECC" in said


def test_a_bug_in_the_algorithm_ends_the_run_at_once_and_shows_its_line(tmp_path):
    said = launch_faulty(tmp_path, "1 / 0")
    assert "Rank 0 failed: ZeroDivisionError" in said and "Starting again" not in said
    assert 'faulty.py", line 10, in loss' in said


@pytest.mark.soak
def test_a_file_system_that_stalls_is_not_taken_for_a_hang(tmp_path):
    (module := tmp_path / "stalling.py").write_text(STALLING)
    keys = ("algorithm=sft", f"algorithm.module={module}", "cluster.devices_per_node=2")
    limits = ("watchdog.silent_seconds=4", "cluster.max_tries=1", "train.steps=4")
    launch(*QUICK, *keys, *limits, f"run_dir={tmp_path}/run")
    assert [line["step"] for line in lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("valid", "steps", "idle", "final"),
    [(1, 12, 10, True), (0, 3, 3, True), (0, 3, 3, False)],
)
def test_a_run_whose_rewards_are_all_invalid_fails_with_the_cause(
    tmp_path, valid, steps, idle, final
):
    (tmp_path / "invalid.py").write_text(INVALID % valid)
    keys = ("algorithm=grpo", f"reward.fn={tmp_path}/invalid.py:score", "reward.try_first=false")
    run = tmp_path / "run"
    keys += (f"train.steps={steps}", f"checkpoint.final={final}")
    said = launch(*QUICK, *keys, f"run_dir={run}", status=1).said
    assert f"no update for {idle} steps in a row" in said and "every reward was invalid" in said
    assert status_of(run)["state"] == "failed" and not (run / "export").exists()
    assert "every reward was invalid" in (run / "report.html").read_text()


def test_nothing_is_written_after_a_write_that_failed(tmp_path):
    files = FileThread(60)
    files.start((tmp_path / "absent/metrics").touch)
    with pytest.raises(FileNotFoundError):
        list(files.finish((tmp_path / "finished").touch))
    assert not (tmp_path / "finished").exists()


@pytest.mark.soak
def test_a_model_with_a_nan_weight_is_named_and_never_exported(tmp_path):
    weights = load_file(path := save_tiny(tmp_path / "model") / "model.safetensors")
    weights["model.embed_tokens.weight"][-1, 0] = float("nan")
    save_file(weights, path)
    keys = (f"models.actor.path={path.parent}", "data.path=letters", "train.steps=12")
    said = launch(*QUICK, "algorithm=sft", *keys, f"run_dir={tmp_path}/run", status=1).said
    assert "model.embed_tokens.weight holds NaN" in said
    assert not (tmp_path / "run/export").exists()


@pytest.mark.soak
def test_weights_that_overflow_in_the_last_step_are_not_saved(tmp_path):
    keys = ("algorithm=sft", "train.lr=1e39", "train.steps=1", f"run_dir={tmp_path}")
    assert "Training has left NaN or infinity" in launch(*QUICK, *keys, status=1).said
    assert not list(tmp_path.glob("*/*/*.safetensors"))
