"""`search.replan` under the real supervisor, and the long first step of a stale run."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from conf.compose import compose
from conf.schema import Config
from conf.sections import WatchdogConfig
from runtime.context import RunContext
from runtime.control import watchdog
from runtime.control.background import HangError
from runtime.control.dispatch import Completion, Task
from runtime.control.recorder import Recorder
from runtime.folder import Progress
from search.plan.graph_config import build_graph
from search.plan.plan import Plan, Prediction, load_plan
from tests.support.campaigns import Trial
from tests.support.launches import launch, lines, stand_in, starts
from tests.support.runs import Finished, at, difference
from tests.support.stand_in import save
from toolkit.lifecycle import jobs, pipeline, replan, stages
from toolkit.lifecycle.supervisor import supervise
from toolkit.planning import replanning
from toolkit.planning.replanning import find_growth
from toolkit.report import run_page
from toolkit.run_folder.run import Run
from toolkit.run_folder.status import status_of
from toolkit.run_folder.summary import describe, notes_on

# The plan expects 4 tokens, and a random model's answers are far longer.
JOB = (
    *("algorithm=grpo", "train.kl_coef=0", "profile=datasheet", "train.lr=1e-3", "train.steps=4"),
    *("cluster.devices_per_node=2", "cluster.threads=1", "train.batch_size=4"),
    *("generation.max_new_tokens=32", "workload.response_tokens=4", "search.replan=true"),
    *("generation.slices=2", "generation.lag=1", "checkpoint.every_steps=2"),
)
# One sequence at a time, as if all were short.
CRAMPED = {"actor_gen": at(cache_tokens=16), "actor_train": at()}


def record(run, *means):
    steps = (
        {"step": n, "step_seconds": 1.0, "response_length": m, "response_length_deciles": [m] * 11}
        for n, m in enumerate(means, 1)
    )
    run.metrics.write_text("".join(json.dumps(step) + "\n" for step in steps))


@pytest.fixture
def run(tmp_path):
    """A run of stand-in ranks that was requeued at step 2, with answers of 30 tokens."""
    checked = stages.check(compose([*stand_in(tmp_path, "finish"), *JOB, f"run_dir={tmp_path}/r"]))
    profile = pipeline.profile_job.find_profile(checked)
    run = stages.write_run(checked, stages.choose_plan(checked, profile).plan, profile)
    run.logs.mkdir(exist_ok=True)
    save(run, 2)
    record(run, 30, 30)
    return run


def cramp(run):
    plan = load_plan(run.plan)
    calls = {name: replace(own, micro_batch_tokens=64) for name, own in CRAMPED.items()}
    Plan(calls=calls, predicted=plan.predicted).save(run.plan)
    return load_plan(run.plan)


@pytest.mark.soak
def test_a_run_that_is_planned_again_ends_as_the_unbroken_one(tmp_path):
    launch(*JOB, "plan=heuristic", f"run_dir={tmp_path}/whole")
    whole = Run(tmp_path / "whole")
    assert "Planning again" not in whole.train_log.read_text()
    metrics = lines(whole.metrics)
    assert [line["staleness"] > 0 for line in metrics] == [False, True, True, True]

    # The same run as a requeue after step 2 leaves it, with a plan that is bad for its answers.
    unwanted = shutil.ignore_patterns("step-4", "export", "saved.json", "logs", "report.html")
    run = Run(shutil.copytree(whole.path, tmp_path / "requeued", ignore=unwanted))
    run.logs.mkdir()
    old = cramp(run)
    assert supervise(run).state == "finished"
    new = load_plan(run.plan)
    assert new.calls["actor_gen"].layout.size == 2 and new.predicted.after_step == 2
    assert new.predicted.response_tokens == pytest.approx(metrics[1]["response_length"], rel=0.1)
    assert "Planned again" in run.train_log.read_text()
    assert "After step 2: Answers have grown from 4 to" in describe(run, status_of(run))
    assert lines(run.samples) == lines(whole.samples) != []
    assert difference(Finished(run).saved("actor"), Finished(whole).saved("actor")) < 1e-4

    own = lines(run.metrics)
    steps = [plan.predicted.step_seconds for plan in (old, old, new, new)]
    assert [line["predicted_step_seconds"] for line in own] == steps
    page = run_page._page(run)
    assert (page["predicted"], page["step_seconds"]) == (new.predicted, own[3]["step_seconds"])
    # No reference ran.
    assert own[3]["kl"] is None and "slices 2, lag 1" in whole.report.read_text()


def test_a_plan_that_is_still_good_is_kept_with_a_new_prediction_and_not_tried_again(run):
    old = load_plan(run.plan)
    growth = find_growth(Config.load(run.config), old.predicted, run, 2)
    replanning.replan(run, growth, 100)[0].save(run.plan)
    good = load_plan(run.plan)
    replace(good, predicted=old.predicted).save(run.plan)
    assert supervise(run).state == "finished"
    assert "Keeping the plan: a step is estimated at" in run.train_log.read_text()
    assert load_plan(run.plan) == good and good.predicted.step_seconds > old.predicted.step_seconds
    record(run, 30, 30, 31, 31)
    assert not find_growth(Config.load(run.config), good.predicted, run, 4)


def test_a_faster_plan_that_needs_more_host_memory_than_the_job_has_is_not_taken(run):
    old = cramp(run)
    growth = find_growth(Config.load(run.config), old.predicted, run, 2)
    assert replanning.replan(run, growth, 100)[0].calls != old.calls
    plan, sentence = replanning.replan(run, growth, 0.01)
    assert "of host memory" in sentence and plan.calls["actor_gen"] == old.calls["actor_gen"]


def test_if_planning_fails_the_run_goes_on_under_its_plan(run):
    run.profile.write_text("{")
    before = run.plan.read_bytes()
    assert supervise(run).state == "finished"
    assert "planning again failed" in (log := run.train_log.read_text()) and "profile.json" in log
    assert run.plan.read_bytes() == before and len(starts(run.path)) == 1


def test_a_stop_ends_the_search_and_leaves_the_plan(run, monkeypatch):
    before, start = run.plan.read_bytes(), replan.subprocess.Popen

    def stopped_meanwhile(*arguments, **options):
        run.request_stop()
        return start(*arguments, **options)

    monkeypatch.setattr(replan.subprocess, "Popen", stopped_meanwhile)
    assert supervise(run).state == "stopped"
    assert run.plan.read_bytes() == before and not starts(run.path)


@pytest.mark.parametrize(
    ("planned", "means", "keys", "grown"),
    [
        (10, (10, 10, 20, 20), (), True),
        (10, (10, 10, 11, 11), (), False),
        (10, (10, 10, 10, 10, 50), (), False),  # The checkpoint is of step 4.
        (10, (10, 10, 20, 20), ("search.replan=false",), False),
        (10, (10, 10, 20, 20), ("plan=mine.yaml",), False),
        # The plan knew no lengths, and took the limit.
        (256, (10, 10, 20, 20), (), True),
        (256, (20, 20, 10, 10), (), False),
    ],
)
def test_only_grown_answers_of_a_run_that_allows_it_count(tmp_path, planned, means, keys, grown):
    record(run := Run(tmp_path), *means)
    config, predicted = compose(["search.replan=true", *keys]), Prediction(response_tokens=planned)
    assert bool(find_growth(config, predicted, run, 4)) == grown


def test_the_first_step_counts_once_in_the_time_left_and_the_time_limit(run, tmp_path):
    predicted = Prediction(step_seconds=1000, catch_up_seconds=7000)
    replace(load_plan(run.plan), predicted=predicted).save(run.plan)
    assert status_of(run).seconds_left == 2000
    shutil.rmtree(run.checkpoints)
    run.metrics.unlink()
    run.save_progress(Progress(state="running", step=0))
    assert status_of(run).seconds_left == 11000
    # A stop waits for two steps, or for a batch of evaluation, which is like a first step.
    config = Config.load(run.config)
    evaluating = replace(config, eval=replace(config.eval, path="letters"))
    leads = [jobs.warning_seconds(each, predicted, 1e6) for each in (config, evaluating)]
    assert leads == [4060, 16060]


@pytest.mark.parametrize(
    ("lag", "staleness", "pace"), [(1, 0.0, None), (1, 1.0, 9.0), (0, 0.0, 9.0)]
)
def test_a_step_that_caught_up_sets_no_pace(tmp_path, lag, staleness, pace):
    config, run = compose([f"generation.lag={lag}"]), Run(tmp_path)
    recorder = Recorder(run, config, build_graph(config), Prediction(), 0)
    batch = SimpleNamespace(step=1, logged_lines=list, tasks={})
    recorder.add_step(batch, {"step_seconds": 9.0, "staleness": staleness})
    assert (run.load_progress().step, run.load_progress().step_seconds) == (1, pace)
    recorder.close("stopped", 1)


@pytest.mark.parametrize(("staleness", "kl", "warnings"), [(2, 0.3, 3), (2, 0.05, 0), (0, 0.3, 0)])
def test_a_sampler_that_stays_far_from_the_trainer_is_warned_of(
    tmp_path, capsys, staleness, kl, warnings
):
    config, run = compose(["generation.lag=2"]), Run(tmp_path)
    recorder = Recorder(run, config, build_graph(config), Prediction(), 0)
    for step in range(1, 10):
        batch = SimpleNamespace(step=step, logged_lines=list, tasks={})
        recorder.add_step(batch, {"step_seconds": 1, "staleness": staleness, "sampler_kl": kl})
    recorder.close("stopped", 9)
    assert capsys.readouterr().err.count("sampler_kl was over 0.1") == warnings
    assert len(notes_on(run, run.read_metrics())) == bool(warnings)


def test_a_round_that_caught_up_does_not_loosen_the_watchdog(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_FOR_STACKS", 0)
    transport = SimpleNamespace(rank=0, size=1, send=lambda *_: None, flush=lambda: None)
    dog = watchdog.Watchdog(WatchdogConfig(), tmp_path / "heartbeat", transport)

    def round_(stretch):
        own = {"name": "actor_gen", "ranks": [1], "lanes": ["compute"], "job": "action"}
        return Task(**own, requests=list, expected_seconds=100, stretch=stretch, issued=0)

    dog._check_tasks([first := round_(5)], 4900)
    first.completions[1] = Completion({}, 500, 0)
    with pytest.raises(HangError, match="100 s were expected"):
        dog._check_tasks([round_(1)], 1100)


def test_a_campaign_plans_each_staleness_by_itself(tmp_path, capsys):
    trial = Trial(tmp_path, "algorithm=grpo", "train.minibatches=2", "cluster.devices_per_node=2")
    trial.write({"generation.slices": [1, 3], "generation.lag": [0, 1], "seed": [0, 1]})
    assert trial.run("dry_run=true", "json=true") == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    steps = [cell["predicted_gpu_hours"] for cell in cells]
    assert steps[::2] == steps[1::2] and len({*steps}) == 4


def test_planning_again_counts_held_out_prompts_in_memory(tmp_path):
    (held_out := tmp_path / "held_out.txt").write_text("ab" * 100)
    checked = stages.check(compose([*JOB, f"eval.path={held_out}", f"run_dir={tmp_path}/r"]))
    plan = Plan(calls=dict.fromkeys(checked.graph.placed, at()))
    record(run := stages.write_run(checked, plan, pipeline.profile_job.find_profile(checked)), 30)
    growth = replanning.Growth(step=1, tokens_before=4, lines=run.read_metrics())
    problem = replanning._with_own_lengths(RunContext.open(run, checked.config), growth)
    assert problem.prompts.max >= 200
