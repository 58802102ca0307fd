import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

from tests.support.launches import launch
from tests.support.runs import lines
from tests.support.shared import ROOT


@pytest.mark.soak
def test_three_stages_each_read_the_last_ones_export(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "examples/three_stages.sh", tmp_path, "profile=datasheet"]
    subprocess.run(command, check=True, env={**os.environ, "PATH": path})
    rewards = [line["reward"] for line in lines(tmp_path / "ppo/metrics.jsonl")]
    assert lines(tmp_path / "rm/metrics.jsonl")[-1]["accuracy"] > 0.7
    assert mean(rewards[-5:]) > mean(rewards[:5]) + 0.5
    assert (tmp_path / "ppo/export/actor/model.safetensors").exists()


@pytest.mark.soak
@pytest.mark.parametrize("name", ["definitions", "definitions_lora"])
def test_smollm2_learns_to_write_short_definitions(tmp_path, name):
    example = ("--config-dir", "examples/short_definitions", "--config-name", name)
    launch(*example, f"run_dir={tmp_path}", cwd=ROOT)
    scores = [line["reward"] for line in lines(tmp_path / "eval.jsonl")]
    assert scores[0] < 0.3 and scores[-1] > 0.85


@pytest.mark.soak
def test_smollm2_learns_to_look_rooms_up(tmp_path):
    example = ("--config-dir", "examples/room_numbers", "--config-name", "rooms")
    launch(*example, f"run_dir={tmp_path}", cwd=ROOT)
    scores = [line["reward"] for line in lines(tmp_path / "eval.jsonl")]
    assert scores[0] < 0.5 and scores[-1] > 0.85
