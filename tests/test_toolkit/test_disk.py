import shutil

import pytest

from runtime.context import RunContext
from tests.support.checkpoints import files_in, ppo_keys, trained
from tests.support.runs import at
from toolkit import plan
from toolkit.planning.disk import DiskUse
from toolkit.run_folder.state import RunState


@pytest.mark.parametrize(
    ("more", "placement"),
    [
        ({"runtime.dtype": "bfloat16", "generation.slices": 2}, at(dp=2, pp=2)),
        pytest.param({}, at(), marks=pytest.mark.soak),
        pytest.param({"train.ref_ema": 0}, at(dp=2, tp=3), marks=pytest.mark.soak),
    ],
)
def test_the_predicted_sizes_are_just_above_the_real_ones(ranks, tmp_path, more, placement):
    keys = ppo_keys(tmp_path) | more | {"train.steps": 1}
    folder = trained(ranks, tmp_path / "run", keys, {"rest": placement}).folder
    run = RunContext.open(folder, RunState(folder).config)
    disk = DiskUse.of(run.config, run.graph, run.specs, run.plan)
    checkpoint, export = (
        sum(map(len, files_in(each).values())) for each in (folder.checkpoints, folder.export)
    )
    # The small files weigh more here than beside any real model.
    assert checkpoint <= disk.checkpoint_bytes < 1.05 * checkpoint
    assert export <= disk.export_bytes < export + 60_000


def test_the_plan_counts_the_kept_the_best_and_the_draft_and_warns(tmp_path, monkeypatch, capsys):
    keys = ["cluster=h100", "profile=datasheet", "plan=heuristic", "algorithm=sft"]
    keys += ["models.actor.path=llama-3.1-8b", "checkpoint.keep=3", "checkpoint.keep_best=loss"]
    keys += ["workload.prompt_tokens=8", "workload.response_tokens=8", f"run_dir={tmp_path}/a/b"]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=490e9))
    plan.main(keys)
    said = capsys.readouterr().out
    # 8.03 billion parameters, at 12 bytes in each of five checkpoints and 2 in the export.
    assert "at most 497.9 GB: 96.4 GB for each checkpoint (3 kept, the best and one" in said
    assert f"Warning: {tmp_path} has 490.0 GB free" in said
