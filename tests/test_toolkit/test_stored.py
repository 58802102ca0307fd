"""Run folders that earlier releases stored. Never change one: add a folder for a new format."""

import json
import shutil

import pytest

from tests.support.launches import launch, toolkit
from tests.support.runs import lines
from tests.support.shared import ROOT


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda p: p.name)
def test_a_stored_run_opens_and_goes_on_as_it_would_have(tmp_path, stored):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    keys = [*(tmp_path / "keys.txt").read_text().split(), "profile=run/profile.json"]
    assert "finished at step 2 of 2" in toolkit("status", "run", cwd=tmp_path).stdout
    toolkit("report", "run", cwd=tmp_path)
    priced = toolkit("plan", *keys, "plan=run/plan.yaml", "json=true", cwd=tmp_path)
    assert json.loads(priced.stdout)["calls"]["actor_train"]["pp"] == 2

    assert (
        "Resuming from step 2" in launch(*keys, "run_dir=run", "train.steps=4", cwd=tmp_path).said
    )
    resumed, unbroken = lines(tmp_path / "run/metrics.jsonl"), lines(tmp_path / "unbroken.jsonl")
    for ours, theirs in zip(resumed, unbroken, strict=True):
        for name in ("step", "reward", "kl", "kl_coef", "grad_norm", "critic_loss"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name
