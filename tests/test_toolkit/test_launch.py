"""The commands on this machine, with the real ranks."""

import json

from tests.support.launches import QUICK, launch, lines, processes, toolkit

RAISING_LOSS = """
from mpi4py import MPI
from runtime.algorithms.ppo import *
from runtime.algorithms import ppo

def actor_loss(*arguments, **options):
    if MPI.COMM_WORLD.Get_rank() == 1:
        raise ZeroDivisionError("only here")
    return ppo.actor_loss(*arguments, **options)
"""


def test_a_launch_shows_the_plan_the_steps_and_the_result(tmp_path):
    for name in ("conf", "slurm"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the user has this name')")
    said = launch(*QUICK, "train.steps=2", cwd=tmp_path).stdout
    (run,) = (tmp_path / "runs").iterdir()
    first, last = (line["reward"] for line in lines(run / "metrics.jsonl"))
    assert said.index("actor_gen") < said.index("step 1/2") < said.index("step 2/2")
    assert f"{first:.4g} at the first step, {last:.4g} at the last" in said
    assert str(run / "export/actor") in said
    assert (run / "profile.json").exists()


def test_a_rank_that_raises_while_another_waits_ends_the_run_with_its_error(tmp_path):
    (tmp_path / "raising.py").write_text(RAISING_LOSS)
    keys = (f"algorithm.module={tmp_path}/raising.py", "plan=heuristic", "cluster.nodes=2")
    done = launch(*QUICK, *keys, f"run_dir={tmp_path}/run", status=1, env={"OF": str(tmp_path)})
    assert "Rank 1 failed: ZeroDivisionError: only here" in done.stderr
    assert "Starting again" not in done.said
    assert not processes("OF", tmp_path)


def test_the_doctor_reports_ranks_that_cannot_start(tmp_path):
    keys = ("cluster=local", "cluster.prefix=[false]", f"run_dir={tmp_path}", "json=true")
    result = json.loads(toolkit("doctor", *keys, status=1).stdout)
    assert [each["verdict"] for each in result["findings"]] == ["FAILED"]
    assert result["site_file"] is None
