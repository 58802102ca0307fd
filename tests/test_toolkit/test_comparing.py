"""Scores, groups of seeds, and `status` and `stop` on campaigns and sweeps."""

import json
import subprocess

import pytest

from conf.convert import convert
from conf.schema import Config
from tests.support.campaigns import Trial, logged_run, results, write_lines
from tests.support.launches import command_line, until
from toolkit import launch, status, stop
from toolkit.campaign.folders import current_ledger, report_if_over
from toolkit.campaign.learning_charts import mean_and_std
from toolkit.campaign.ranking import rankings
from toolkit.campaign.table import Row
from toolkit.run_folder.health import learning_warnings
from toolkit.run_folder.multirun import Multirun
from toolkit.run_folder.scores import scores_of


def journal(**metrics):
    steps = enumerate(zip(*metrics.values(), strict=True), 1)
    return [{"step": step, **dict(zip(metrics, values, strict=True))} for step, values in steps]


@pytest.mark.parametrize(
    ("keys", "held_out", "expected"),
    [
        ({}, journal(reward=[1, 5, 3], loss=[3, 2, 1]), ("eval/reward", 3, 5, 2)),
        ({}, journal(accuracy=[0.5, 0.7], loss=[1, 2]), ("eval/accuracy", 0.7, 0.7, 2)),
        ({}, journal(loss=[3, 1, 2]), ("eval/loss", 2, 1, 2)),
        ({}, journal(loss=[3, 1, None]), ("eval/loss", None, 1, 2)),
        (
            {"checkpoint": {"keep_best": "a/pass@4"}},
            journal(reward=[1, 2], **{"a/pass@4": [0.9, 0.1]}),
            ("eval/a/pass@4", 0.1, 0.9, 1),
        ),
        ({}, [], ("train/reward", 3, 30.5, 27)),
    ],
)
def test_the_score_fits_the_algorithm(keys, held_out, expected):
    metrics = journal(reward=[*[0] * 24, 30, 31, 30.5, 9, 0, 0], loss=[1] * 30)
    found = scores_of(convert(keys, Config), metrics, held_out)
    assert (found.score.name, found.last, found.best, found.best_step) == expected


def test_a_benchmark_has_no_score_and_a_healthy_run_no_warning():
    metrics = journal(reward=[0, 1], cut_off_share=[1, 1])
    benchmark = convert({"data": {"path": "synthetic"}}, Config)
    assert scores_of(benchmark, metrics, []) is None
    assert learning_warnings(benchmark, metrics, []) == {}
    assert list(learning_warnings(Config(), metrics, [])) == ["cut-off answers"]
    healthy = journal(reward=[0, 1, 0.9], cut_off_share=[0.1] * 3, invalid_rewards=[0] * 3)
    assert learning_warnings(Config(), healthy, healthy) == {}


def test_results_that_often_do_not_fit_are_warned_of():
    assert learning_warnings(Config(), journal(tool_overflow_share=[0.1, 0.3]), []) == {}
    [text] = learning_warnings(Config(), journal(tool_overflow_share=[0.2, 0.6]), []).values()
    assert text.startswith("40% ") and "return less" in text


def ranked(finals, metric="eval/reward", axis="train.lr", repeats=1):
    """`finals` are each setting's scores by seed. A word is the state of a run that has none."""
    rows = {}
    cells = [(value, *each) for value, own in finals.items() for each in enumerate(own)]
    for cell, (value, seed, final) in enumerate(cells):
        ending = {"state": final, "best_score": 99.0}
        if not isinstance(final, str):
            ending = {"state": "finished", "final_score": final, "best_score": final}
        for repeat in range(repeats):
            place = {"cell": cell, "repeat": repeat, "values": {axis: value, "seed": seed}}
            rows[f"{cell}-{repeat}"] = Row(**place, score_metric=metric, **ending)
    return rankings(rows, ["seed"])


def test_groups_are_ranked_by_their_finished_runs_and_the_others_are_named():
    (ranking,) = ranked({1: [1, 2, 3], 2: [7, 9, "failed", None], 3: ["running"]})
    assert [(g.label, str(g.final), str(g.best), g.left_out) for g in ranking.groups] == [
        ("train.lr=2", "8 ± 1.4", "8 ± 1.4", "1 failed, 1 with no score"),
        ("train.lr=1", "2 ± 1", "2 ± 1", ""),
        ("train.lr=3", "None", "None", "1 running"),
    ]
    result, detail = ranking.verdict()
    assert result == "Best so far: train.lr=2"
    assert detail.endswith(f"The lead is {6 / (2 / 2 + 1 / 3) ** 0.5:.1f} standard errors.")
    assert list(ranking.caveats()) == [
        "3 of 8 runs have no final score, and are in no mean. "
        "In the best group: 1 failed, 1 with no score."
    ]


@pytest.mark.parametrize(
    ("finals", "options", "says"),
    [
        ({1: [1, 2], 2: [3, 4]}, {"metric": "eval/loss"}, "Best: train.lr=1"),
        ({1: [1, 4], 2: [2, 5]}, {}, "may be noise"),
        ({1: [1, 3], 2: [2, 2]}, {}, "A tie: train.lr=1, train.lr=2"),
        ({1: [1], 2: [2]}, {"repeats": 3}, "It takes two seeds"),
        ({1: [1], 2: [2]}, {"repeats": 3}, "Repeats share a seed"),
        ({1: [1], 2: [2]}, {"metric": "train/reward"}, "no held-out data"),
        ({"a": [1], "b": [2]}, {"axis": "reward.fn"}, "reward.fn changes what the score measures"),
        ({1: ["failed"]}, {}, "No result"),
    ],
)
def test_the_verdict_claims_no_more_than_the_runs_show(finals, options, says):
    (ranking,) = ranked(finals, **options)
    assert says in " ".join([*ranking.verdict(), *ranking.caveats()])


def test_plans_are_compared_by_speed_unless_they_have_held_out_scores():
    finals = {"search": [1], "heuristic": [1]}
    assert not ranked(finals, "train/reward", "plan") and ranked(finals, "eval/reward", "plan")


def test_a_groups_curve_has_only_the_steps_of_all_its_runs():
    mean, std = mean_and_std([{0: 1, 5: 2, 10: 9}, {0: 3, 5: 2}])
    assert (mean, std) == ({0: 2, 5: 2}, {0: pytest.approx(2**0.5), 5: 0})


def status_of(folder, capsys):
    capsys.readouterr()
    assert status.main([str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_sweeps_axes_are_found_in_its_runs_and_unlike_scores_are_ranked_apart(tmp_path, capsys):
    grpo = {"algorithm": {"name": "grpo", "clip": 0.2}, "generation": {"samples_per_prompt": 8}}
    kinds = [(grpo, "reward"), ({"algorithm": {"name": "sft"}}, "loss")]
    for number in range(12):
        (keys, metric), rate, seed = kinds[number // 6], number // 3 % 2, number % 3
        keys = {**keys, "seed": seed, "train": {"lr": [1e-6, 1e-3][rate]}}
        logged_run(tmp_path / str(number), keys, [{}], journal(**{metric: [10 * rate + seed]}))
    for name in ("results.csv", "report.html"):
        (tmp_path / name).write_text("mine")
    groups = status_of(tmp_path, capsys)["groups"]
    assert [
        (*g["values"].values(), g["rank"], g["final_mean"], g["final_std"]) for g in groups
    ] == [
        *(("grpo", 1e-3, 1, 11, 1), ("grpo", 1e-6, 2, 1, 1)),
        *(("sft", 1e-6, 1, 1, 1), ("sft", 1e-3, 2, 11, 1)),
    ]
    report_if_over(sweep := Multirun(tmp_path), current_ledger(sweep)[0])
    assert sweep.results.read_text() == (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("keys", "groups"),
    [
        ({"cluster": {"time": "4:00:00", "devices_per_node": 1}}, [2, 2]),
        ({"checkpoint": {"keep": 5}}, [2, 2]),
        ({"generation": {"temperature": 0.5}}, [1, 1, 2]),
    ],
)
def test_a_resumed_run_of_a_sweep_leaves_its_group_only_if_it_learns_otherwise(
    tmp_path, capsys, keys, groups
):
    for number in range(4):
        own = {"seed": number % 2, "train": {"lr": [1e-6, 1e-3][number // 2]}}
        logged_run(tmp_path / str(number), own | (keys if number == 1 else {}), [{"reward": 1}])
    assert sorted(group["runs"] for group in status_of(tmp_path, capsys)["groups"]) == groups


def test_runs_that_differ_in_more_than_the_seed_are_not_averaged(tmp_path, capsys):
    for seed, rate in enumerate([1e-6, 1e-3]):
        logged_run(tmp_path / str(seed), {"seed": seed, "train": {"lr": rate}}, [{"reward": seed}])
    assert [g["values"] for g in status_of(tmp_path, capsys)["groups"]] == [
        {"train.lr": 1e-3},
        {"train.lr": 1e-6},
    ]


@pytest.mark.soak
def test_a_cell_that_was_resumed_by_itself_counts(tmp_path, capsys):
    trial = Trial(tmp_path, acts="error,finish").write({"seed": [0]})
    assert trial.run() == 1
    assert launch.main(["--resume", str(trial.path / trial.column("folder")[0])]) == 0
    assert status_of(trial.path, capsys)["states"] == {"finished": 1}


def test_a_run_that_lost_its_last_evaluation_has_no_final_score(tmp_path, capsys):
    logged_run(tmp_path / "0", {}, [{}] * 2, journal(reward=[5]))
    (cell,) = status_of(tmp_path, capsys)["cells"]
    assert (cell["state"], cell["final_score"], cell["best_score"]) == ("finished", None, 5)


def test_a_campaign_from_before_scores_gets_them_and_keeps_its_columns(tmp_path, capsys):
    trials = {"first": {"seed": 1}, "second": {"seed": 2}}
    trial = Trial(tmp_path).write({"trial": trials})
    assert trial.run() == 0
    assert "Without eval.path" in capsys.readouterr().out
    for folder, loss in zip(trial.column("folder"), (1, 3), strict=True):
        write_lines(trial.path / folder / "eval.jsonl", journal(loss=[0.5, 2, loss]))
    ledger = json.loads((file := trial.path / "campaign.json").read_text())
    for row in ledger["rows"].values():
        for name in ("score_metric", "final_score", "best_score", "best_step"):
            del row[name]
    file.write_text(json.dumps(ledger))
    assert status.main([str(trial.path)]) == 0
    assert "final held-out loss" in capsys.readouterr().out
    row = results(trial.path)[1]
    assert list(row).index("reason") == 19
    assert list(row.values())[20:] == [
        *("eval/loss", "3.0", "0.5", "1"),
        *("1", "2", "2.0", str(2**0.5), "0.5", "0.0"),
    ]


@pytest.mark.parametrize("kind", ["campaign", pytest.param("sweep", marks=pytest.mark.soak)])
def test_a_stop_ends_the_running_run_starts_no_other_and_the_same_command_goes_on(
    tmp_path, capsys, kind
):
    trial = Trial(tmp_path, acts="linger,finish").write({"seed": [0, 1]})
    command = command_line("campaign", trial.file)
    if kind == "sweep":
        command = command_line("launch", "-m", *trial.base, "seed=0,1", f"run_dir={trial.path}")
    with subprocess.Popen(command) as first:
        try:
            run = until(lambda: next(trial.path.glob("**/starts.jsonl"), None)).parent
            assert status_of(trial.path, capsys)["states"] == {"running": 1, "planned": 1}
            assert stop.main([str(trial.path)]) == first.wait(60) == 0
        finally:
            first.terminate()
    assert "goes on from here" in capsys.readouterr().out
    assert (trial.column("state"), trial.column("seed")) == (["stopped", "planned"], ["0", "1"])
    assert trial.starts() == [1, 0] and (run / "checkpoints/step-1").exists()

    (second := trial.path / trial.column("folder")[1]).mkdir(exist_ok=True)
    (second / "starts.jsonl").write_text("{}\n")  # So that its ranks finish.
    subprocess.run(command, check=True)
    assert (trial.column("state"), trial.starts()) == (["finished"] * 2, [2, 2])
