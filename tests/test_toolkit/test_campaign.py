"""Campaigns on this machine, with stand-in ranks."""

import json
import shutil
import signal
import subprocess

import pytest

from runtime.data.rows import rows_for_step
from slurm.queue import Snapshot
from tests.support.campaigns import Trial, results
from tests.support.launches import command_line, until
from toolkit.campaign.cells import expand
from toolkit.campaign.file import read_campaign
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.preparation import Preparation
from toolkit.campaign.progress import look_at
from toolkit.campaign.table import Row
from toolkit.lifecycle import stages


def rehearsal(trial, capsys, *arguments):
    capsys.readouterr()
    assert trial.run("dry_run=true", "json=true", *arguments) == 0
    return json.loads(capsys.readouterr().out)["cells"]


def test_a_cell_that_fails_or_cannot_run_stops_no_other(tmp_path, capsys):
    cases = {
        "raises": {"cluster.env.STAND_IN": "error,finish"},
        "too large": {"cluster.device_memory_gb": 1e-6},
        "no data": {"data.path": "absent.jsonl"},
        "no steps": {"train.steps": 0},
        "fine": {},
    }
    trial = Trial(tmp_path).write({"case": cases})
    assert trial.run() == 1
    assert trial.column("state") == ["failed", "no_fit", "invalid", "invalid", "finished"]
    words = ["the service refused", "memory", "absent.jsonl", "only evaluates", ""]
    assert all(map(str.__contains__, trial.column("reason"), words))
    assert "torch 2." in trial.column("versions")[-1]

    assert trial.run("retry=false") == 1
    assert trial.starts() == [1, 0, 0, 0, 1]
    assert trial.run() == 0
    assert trial.starts() == [2, 0, 0, 0, 1]


def test_a_changed_grid_keeps_its_finished_cells(tmp_path):
    trial = Trial(tmp_path).write({"seed": [0, 1]})
    trial.run()
    kept = results(trial.path)[1]
    trial.write({"train.lr": [1e-6], "seed": [1]}, repeats=2).run()
    assert results(trial.path)[0] == {**kept, "cell": "1", "train.lr": "1e-06"}
    assert (trial.column("repeat"), trial.starts()) == (["1", "2"], [1, 1])
    trial.write({"seed": [0]}).run()
    assert (trial.column("state"), trial.starts()) == (["finished"], [1])


def test_a_finished_cell_with_no_record_of_its_saves_is_not_run_again_for_its_weights(tmp_path):
    trial = Trial(tmp_path).write({"seed": [0]})
    trial.run()
    run = trial.path / trial.column("folder")[0]
    (run / "metrics.jsonl").write_text('{"step": 3}\n')
    (run / "saved.json").unlink()  # The first release wrote none.
    for name in ("checkpoints", "export"):
        shutil.rmtree(run / name)
    assert trial.run() == 0
    assert (trial.column("state"), trial.starts()) == (["finished"], [1])


def test_an_interrupted_campaign_goes_on_where_it_was(tmp_path):
    trial = Trial(tmp_path)
    trial.write({"cluster.env.STAND_IN": ["finish", "linger,finish", "finish,finish"]})
    with subprocess.Popen(command_line("campaign", trial.file)) as command:
        until(lambda: trial.starts() == [1, 1, 0])
        command.send_signal(signal.SIGTERM)
    assert trial.column("state") == ["finished", "stopped", "planned"]
    assert trial.run() == 0
    assert (trial.column("state"), trial.starts()) == (["finished"] * 3, [1, 2, 1])


def test_a_dry_run_predicts_every_cell_and_writes_nothing(tmp_path, capsys):
    trial = Trial(tmp_path).write({"train.steps": [10, 30]})
    short, long = rehearsal(trial, capsys)
    assert long["predicted_gpu_hours"] == pytest.approx(30 * long["predicted_step_seconds"] / 3600)
    assert long["predicted_gpu_hours"] == pytest.approx(3 * short["predicted_gpu_hours"])
    assert not trial.path.exists()


def test_the_budget_buys_each_cell_once_before_any_repeat(tmp_path, capsys):
    trial = Trial(tmp_path).write({"seed": [0, 1]}, repeats=2)
    each = rehearsal(trial, capsys)[0]["predicted_gpu_hours"]
    states = [cell["state"] for cell in rehearsal(trial, capsys, f"max_gpu_hours={2.5 * each}")]
    assert states == ["planned", "over_budget", "planned", "over_budget"]


def test_a_resumed_cell_is_priced_by_the_steps_that_it_has_left(tmp_path, capsys):
    trial = Trial(tmp_path, "train.steps=2", acts="advance,error").write({"seed": [0]})
    assert trial.run() == 1
    assert "Their checkpoints and exports take at most" in capsys.readouterr().out
    [row] = results(trial.path)
    spent, whole = float(row["gpu_hours"]), float(row["predicted_gpu_hours"])
    for share, state in ((0.4, "over_budget"), (0.6, "planned")):
        [cell] = rehearsal(trial, capsys, f"max_gpu_hours={spent + share * whole}")
        assert (cell["state"], cell["predicted_gpu_hours"]) == (state, whole)


def test_a_cell_that_trains_shares_no_check_with_one_that_only_evaluates(tmp_path):
    trial = Trial(tmp_path, "eval.path=letters").write({"train.steps": [0, 2, 3]})
    cells = expand(read_campaign(trial.file, [], [], None), Campaign(trial.path))
    assert cells[0].task != cells[1].task == cells[2].task


def test_runs_that_cost_more_than_predicted_use_up_the_budget(tmp_path, capsys):
    trial = Trial(tmp_path, "train.steps=1").write({"seed": [0, 1]})
    # Starting a process takes far longer than the tiny model's one step.
    trial.run(f"max_gpu_hours={2.5 * rehearsal(trial, capsys)[0]['predicted_gpu_hours']}")
    assert (trial.column("state"), trial.starts()) == (["finished", "over_budget"], [1, 0])
    trial.run("max_gpu_hours=1")
    assert (trial.column("state"), trial.starts()) == (["finished", "finished"], [1, 1])


def test_cells_of_equal_cost_share_one_plan(tmp_path, capsys, monkeypatch):
    planned, choose = [], stages.choose_plan
    monkeypatch.setattr(stages, "choose_plan", lambda *a: planned.append(a) or choose(*a))
    grid = {"seed": list(range(25)), "train.lr": [1e-3, 1e-4], "train.batch_size": [2, 4]}
    assert len(rehearsal(Trial(tmp_path).write(grid, repeats=2), capsys)) == 200
    assert [checked.config.train.batch_size for checked, _ in planned] == [2, 4]


def test_one_profiling_job_serves_all_shapes_on_a_kind_of_node(tmp_path):
    keys = ("profile=auto", f"cache_dir={tmp_path}/cache", "models.actor.random_weights=true")
    trial = Trial(tmp_path, *keys, "data.path=synthetic", "workload.prompt_tokens=8")
    trial.write({"cluster.nodes": [1, 2, 4], "models.actor.path": ["tiny", "smollm2-135m"]})
    cells = expand(read_campaign(trial.file), campaign := Campaign(trial.path))
    rows = {cell.name: Row(cell=cell.number, repeat=1, values={}) for cell in cells}
    ledger = Ledger(rows=rows, former={}, max_gpu_hours=None)
    preparation = Preparation(campaign, ledger, dry_run=True)
    preparation.check(cells)
    jobs = [(len(tasks), len({*job.specs.values()})) for tasks, job, _ in preparation.unprofiled()]
    assert jobs == [(2, 2), (4, 2)]


def test_the_step_time_is_the_median_without_the_first_step(tmp_path):
    trial = Trial(tmp_path).write({"seed": [0]})
    trial.run()
    ((name, row),) = Campaign(trial.path).load().rows.items()
    run = Campaign(trial.path).run(name)
    steps = ({"step": n, "step_seconds": s} for n, s in enumerate([90, 1, 2, 30], 1))
    run.metrics.write_text("".join(json.dumps(step) + "\n" for step in steps))
    assert look_at(run, Row(cell=1, repeat=1, values=row.values), Snapshot()).step_seconds == 2


def test_cells_whose_seed_or_steps_bring_a_longer_row_are_each_held_to_the_memory(tmp_path, capsys):
    rows = [{"prompt": "a" * length, "completion": "b"} for length in (2, 2, 2, 200)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    trial = Trial(tmp_path, f"data.path={tmp_path}/rows.jsonl")
    # The first seed alone has not come to the long row after three steps.
    seeds = [next(s for s in range(99) if rows_for_step(4, 1, s, n, True) == [3]) for n in (4, 1)]
    grid = {"train.batch_size": [1], "seed": seeds, "train.steps": [3, 4]}
    short, *long = (c["predicted_peak_memory_gb"] for c in rehearsal(trial.write(grid), capsys))
    assert 2 * short < min(long)
    trial.write({**grid, "cluster.device_memory_gb": [1.3 * short]})
    assert [cell["state"] for cell in rehearsal(trial, capsys)] == ["planned", *["no_fit"] * 3]
