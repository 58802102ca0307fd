"""What the supervisor checks before it starts the ranks again. The ranks are stand-ins."""

import json
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.launches import stand_in, starts
from tests.support.models import save_tiny
from tests.support.shared import some
from toolkit import launch

REWARD = """
from helper import VALUE

def score(completions, **_):
    return [VALUE] * len(completions)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(("model", "other")):
        save_tiny(folder / name, seed=seed)
    return folder


@pytest.fixture
def restarted(models, tmp_path, capsys):
    """Launches a run whose first start saves a step, runs `harm` in a shell, and is killed."""
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "helper.py").write_text("VALUE = 1.0\n")
    (tmp_path / "rows.txt").write_text("a\nb\n")
    keys = [
        *(f"run_dir={tmp_path}/run", f"models.actor.path={tmp_path}/model", "algorithm=grpo"),
        *(f"data.path={tmp_path}/rows.txt", f"reward.fn={tmp_path}/reward.py:score"),
        *(f"cache_dir={tmp_path}/cache", "cluster.devices_per_node=1", "json=true"),
    ]

    def run(harm, acts="advance,finish"):
        keys.extend(stand_in(tmp_path, acts))
        start = (script := tmp_path / "stand-in").read_text().splitlines()[-1]
        once = f"cd {shlex.quote(str(tmp_path))}; [ -e run/starts.jsonl ] || {harm}"
        script.write_text(f'#!/bin/sh\ncase "$*" in *runtime.main*) ({once});; esac\n{start}\n')
        launch.main(keys)
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run


@pytest.mark.parametrize(
    ("harm", "cause"),
    some(
        [
            ("cp other/model.safetensors model", "models.actor.path: "),
            ("rm -r model", "is gone"),
            ("shred -n0 -zx cache/data/*/tokens.bin", "builds them again, and goes on"),
            ("truncate -s0 run/plan.yaml", "plan.yaml is missing or damaged"),
        ],
        0,
        2,
    ),
)
def test_a_restart_stops_where_a_launch_would_refuse(restarted, tmp_path, harm, cause):
    result, _ = restarted(harm)
    assert result["state"] == "failed" and cause in result["message"]
    assert len(starts(tmp_path / "run")) == 1


def test_a_change_to_one_small_tensor_of_a_large_file_is_noticed(restarted, tmp_path):
    tensors = load_file(path := tmp_path / "model/model.safetensors")
    # The file is sampled in 16 places, and these put the model's tensors between two of them.
    tensors |= {name: np.zeros(size, "f4") for name, size in (("a", 1 << 15), ("z", 1 << 22))}
    save_file(tensors, path)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    save_file(tensors, tmp_path / "other/model.safetensors")
    result, _ = restarted("cp other/model.safetensors model")
    assert result["state"] == "failed" and "has been replaced" in result["message"]


@pytest.mark.parametrize("name", ["reward.py", "helper.py"])
def test_a_restart_reports_code_that_has_changed(restarted, tmp_path, name):
    result, said = restarted(f"echo 'VALUE = 2.0' >> {name}")
    note = f"{tmp_path / name} has changed, and is used as it is now."
    assert f"warning: {note}" in said
    assert (result["state"], result["notes"]) == ("finished", [f"After step 1: {note}"])


def test_a_model_that_is_replaced_after_the_last_start_casts_doubt_on_the_export(restarted):
    result, _ = restarted("cp other/model.safetensors model", "finish")
    assert result["state"] == "finished" and "was replaced while the run" in result["notes"][0]


def test_what_a_killed_rank_printed_does_not_decide_on_a_restart(restarted):
    assert restarted("echo 'judge: No space left on device'")[0]["state"] == "finished"
