"""Campaigns on the test cluster."""

import json
import os
import shutil
import signal
import subprocess
from collections import defaultdict
from functools import partial
from itertools import accumulate
from statistics import mean, stdev

import pytest

from slurm import batch, queue
from tests.support.campaigns import EXAMPLES, Trial, results
from tests.support.cluster import running_cluster
from tests.support.launches import command_line, launch, lines, status_of, toolkit, until
from toolkit.campaign.ledger import Campaign
from toolkit.campaign.progress import refresh

SPOILED_REWARD = '''
import os
from pathlib import Path

def score(prompts, completions, completion_ids, **columns):
    """Fails in one cell. The parent is a rank, whose last argument is the run's folder."""
    run = Path(f"/proc/{os.getppid()}/cmdline").read_text().split("\\0")[-2]
    config = Path(run, "config.yaml").read_text()
    if "name: grpo" in config and "plan: heuristic" in config:
        raise ValueError("=made to fail")
    return [float(ids[0]) for ids in completion_ids]
'''


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(NODES=2, ACCOUNTING=0) as running:
        yield running


def states(campaign):
    return [row["state"] for row in results(campaign)]


@pytest.mark.soak
def test_the_small_campaign_ends_with_one_row_a_cell_after_an_interruption(cluster, tmp_path):
    (tmp_path / "reward.py").write_text(SPOILED_REWARD)
    out = tmp_path / "out"
    arguments = (
        *(
            EXAMPLES / "small.yaml",
            f"run_dir={out}",
            "cluster=slurm",
            "max_jobs=2",
            "train.steps=3",
        ),
        *(f"reward.fn={tmp_path}/reward.py:score", "profile=datasheet", "search.proposals=50"),
        "reward.try_first=false",
        # Two nodes, so that no plan has tp, whose import would double the test's time.
        *("cluster.nodes=2", "cluster.devices_per_node=1", "cluster.poll_seconds=2"),
    )
    with subprocess.Popen(command_line("campaign", *arguments, "wait=true")) as command:
        until(lambda: "finished" in states(out) or command.poll() is not None, seconds=400)
        command.send_signal(signal.SIGKILL)
    cluster.ask("scancel", f"--user={os.getuid()}")
    until(lambda: not cluster.ask("squeue", "--noheader"), pause=0.5)
    done = [row for row in results(out) if row["state"] == "finished"]
    assert 0 < len(done) < 7

    summary = json.loads(toolkit("campaign", *arguments, "wait=true", "json=true", status=1).stdout)
    assert summary["states"] == {"finished": 7, "failed": 1}
    rows = {(row["algorithm"], row["plan"]): row for row in results(out)}
    assert len(rows) == len(results(out)) == 8
    assert "=made to fail" in rows.pop(("grpo", "heuristic"))["reason"]
    figures = ("step_seconds", "predicted_step_seconds", "tokens_per_second", "peak_memory_gb")
    assert all(float(row[name]) > 0 for row in rows.values() for name in figures)
    assert all(rows[row["algorithm"], row["plan"]]["job"] == row["job"] for row in done)


@pytest.mark.slurm
def test_the_jobs_alone_keep_the_cap_across_arrays_and_finish_the_table(cluster, tmp_path):
    trial = Trial(tmp_path, "cluster=slurm", acts="linger")
    with cluster.queue_held():
        assert trial.write({"cluster.nodes": [1, 2]}, repeats=2, max_jobs=2).run() == 0
        # A later command's jobs count against the same cap. Slurm refuses three nodes.
        assert trial.write({"cluster.nodes": [1, 2, 3]}, repeats=3, max_jobs=2).run() == 0
    assert trial.column("state") == ["queued"] * 6 + ["invalid"] * 3
    runs = [trial.path / name for name in trial.column("folder")[:6]]
    waiting = list(runs)
    while waiting:
        # A run stays until it is told to stop, which gives a third job the time to start.
        started = until(lambda: [run for run in waiting if (run / "starts.jsonl").exists()])
        (started[0] / "logs/stop-request").write_text("stop\n")
        waiting.remove(started[0])
    until(lambda: trial.column("state")[:6] == ["stopped"] * 6)
    marks = {"starts.jsonl": 1, "logs/progress.json": -1}
    events = sorted(((run / f).stat().st_mtime, n) for run in runs for f, n in marks.items())
    assert max(accumulate(change for _, change in events)) <= 2


@pytest.mark.slurm
def test_arrays_keep_to_their_cap_across_slurm_s_size_limit(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "largest_array", lambda cluster: 2)
    trial = Trial(tmp_path, "cluster=slurm").write({"seed": [0, 1, 2]}, max_jobs=1)
    with cluster.queue_held():
        assert trial.run() == 0
        # The first array's last task fails, and the second array must start all the same.
        (trial.path / trial.column("folder")[1] / "plan.yaml").unlink()
    assert len({job.partition("_")[0] for job in trial.column("job")}) == 2

    def ended():
        seen = queue.Snapshot().jobs(None).values()
        assert sum(job.state == "RUNNING" and "array" in job.name for job in seen) <= 1
        return not {"queued", "running"} & set(trial.column("state"))

    until(ended, pause=0.3)
    assert trial.column("state") == ["finished", "failed", "finished"]


@pytest.mark.slurm
def test_a_search_job_plans_and_submits_in_the_commands_place(cluster, tmp_path):
    trial = Trial(tmp_path, "cluster=slurm", "cluster.search_job=true").write({"seed": [0, 1]})
    with cluster.queue_held():
        assert trial.run() == trial.run() == 0
        assert trial.column("predicted_step_seconds") == ["", ""]
        assert sum("search" in name for name in cluster.jobs().values()) == 1
    until(lambda: trial.column("state") == ["finished"] * 2)
    assert trial.starts() == [1, 1]


@pytest.mark.soak
def test_a_thousand_cells_stay_within_the_array_limit_and_are_polled_in_one_call(
    cluster, tmp_path, monkeypatch
):
    trial = Trial(tmp_path, "cluster=slurm")
    trial.write({"seed": list(range(335)), "train.batch_size": [2, 4, 8]})
    with cluster.queue_held():
        assert trial.run() == 0
        tasks = [job.split("_") for job in trial.column("job")]
        assert len({tuple(task) for task in tasks}) == 1005 > batch.largest_array()
        assert max(int(index) for _, index in tasks) < batch.largest_array()
        assert len({array for array, _ in tasks}) == 2

        (spies := tmp_path / "bin").mkdir()
        for tool in ("squeue", "sacct", "scontrol", "sbatch", "sinfo"):
            script = f'#!/bin/sh\necho {tool} >>{spies}/calls\nexec {shutil.which(tool)} "$@"\n'
            (spies / tool).write_text(script)
            (spies / tool).chmod(0o755)
        monkeypatch.setenv("PATH", str(spies), prepend=os.pathsep)
        refresh(campaign := Campaign(trial.path), ledger := campaign.load())
        assert trial.run() == 0
        assert {row.state for row in ledger.rows.values()} == {"queued"}
        assert (spies / "calls").read_text() == "squeue\n" * 2

        assert trial.run("stop=true") == 0
    assert set(trial.column("state")) == {"cancelled"}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("campaign", marks=pytest.mark.slurm),
        pytest.param("sweep", marks=pytest.mark.soak),
    ],
)
def test_a_stop_saves_what_runs_cancels_what_waits_and_the_same_command_goes_on(
    cluster, tmp_path, kind
):
    trial = Trial(tmp_path, "cluster=slurm", "cluster.poll_seconds=1", acts="linger,finish")
    if kind == "campaign":
        start = trial.write({"seed": [0, 1, 2]}, max_jobs=1).run
    else:
        alone = "cluster.sbatch_args=[--exclusive,--nodelist=node1]"
        start = partial(launch, "-m", *trial.base, alone, "seed=0,1,2", f"run_dir={trial.path}")
    start()
    first = until(lambda: next(trial.path.glob("**/starts.jsonl"), None)).parent
    assert status_of(trial.path)["states"] == {"running": 1, "queued": 2}
    assert "3 stopped" in toolkit("stop", trial.path).stdout
    assert (first / "checkpoints/step-1").exists() and sorted(trial.starts()) == [0, 0, 1]
    until(lambda: not cluster.ask("squeue", "--noheader"), pause=0.5)
    assert status_of(trial.path)["states"] == {"stopped": 3}

    for folder in trial.column("folder"):  # From now on the ranks finish.
        (trial.path / folder / "starts.jsonl").write_text("{}\n")
    start()
    until(lambda: status_of(trial.path)["states"] == {"finished": 3}, pause=1)


@pytest.mark.soak
def test_a_campaign_over_rates_and_seeds_ends_with_a_report_that_names_the_best_rate(
    cluster, tmp_path
):
    out = tmp_path / "learning-rate"
    toolkit("campaign", EXAMPLES / "learning_rate.yaml", f"run_dir={out}", "cluster=slurm")
    # No command follows the jobs: the last of them writes the report.
    until((out / "report.html").exists, seconds=800, pause=1)
    assert states(out) == ["finished"] * 9
    finals = defaultdict(list)
    for row in results(out):
        finals[row["train.lr"]].append(lines(out / row["folder"] / "eval.jsonl")[-1]["reward"])
    best = finals.pop("2e-3")
    assert min(best) > max(map(max, finals.values()))
    page = (out / "report.html").read_text()
    assert "Best: train.lr=2e-3" in page and f"{mean(best):.3g} ± {stdev(best):.2g}" in page
    assert "may be noise" not in page


@pytest.mark.soak
def test_each_kind_of_node_is_profiled_once_with_nobody_waiting(cluster, tmp_path):
    keys = ("cluster=slurm", "cluster.search_job=true", "profile=auto", f"cache_dir={tmp_path}/c")
    trial = Trial(tmp_path, *keys)
    trial.write({"runtime.deterministic": [False, True], "train.batch_size": [2, 4]})
    before = cluster.jobs()
    assert trial.run() == 0
    until(lambda: trial.column("state") == ["finished"] * 4, seconds=600)
    assert trial.column("profile_source") == ["measured"] * 4
    assert sum("profile" in name for job, name in cluster.jobs().items() if job not in before) == 2
