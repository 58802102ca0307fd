"""The price of turns with tools, against episodes that are played out one round at a time."""

import heapq
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.planner_problems import problem_of
from conf.convert import Bounds
from conf.files import read_as, write_document
from runtime.generation.chunks import PrefillSpan, chunks
from search.calibration import calibrate
from search.estimate.decoding import cycle_seconds
from search.estimate.generation import chunk_times, generation_options
from search.estimate.prediction import complete_plan
from search.estimate.problem import Calibration, WithObservation
from search.estimate.stages import StageCosts
from search.plan.placement import Layout
from search.plan.plan import Plan
from search.planner import Planner
from search.staleness_gain import staleness_gain
from tests.support.planning import at, on_h100, predict
from toolkit.planning.tool_notes import tool_lines, tool_notes

JOB = (
    "algorithm=grpo train.batch_size=8 generation.max_new_tokens=2048 "
    "workload.response_tokens=600 workload.response_spread=0.5"
)
CHUNK = 8192


def tools(turns=3, tokens=240, seconds=None, longest=None):
    figures = {"turns": turns, "tokens": tokens, "seconds": seconds}
    keys = [f"workload.tool_{name}={value}" for name, value in figures.items() if value is not None]
    return " ".join(keys + [f"workload.longest_tool_seconds={longest}"] * bool(longest))


def played(stages, lengths, waits):
    """One replica's seconds, by the estimator's curves. `waits` has each episode's turns."""
    problem, count, turns = stages.problem, len(waits), np.array([len(each) for each in waits])
    every, prompt = problem.sizes.round_steps, int(problem.prompts.mean)
    share = problem.tool_use.sampled_share(problem.generated.mean)
    sampled, result = np.ceil(lengths * share / (turns + 1)), lengths * (1 - share) // turns + 1
    left, context, turn = sampled.copy(), np.full(count, prompt), np.zeros(count, int)
    workers, away = [0.0] * (problem.config.generation.tool_workers or count), []

    def prefill(spans):
        for chunk in chunks([PrefillSpan(None, *each) for each in spans], CHUNK):
            start, stop = np.array([each[1:] for each in chunk]).T
            tokens = (stop - start).sum()
            size = np.array([tokens]), np.array([len(chunk)]), (stop**2 - start**2).sum() / tokens
            yield chunk_times(stages, *size, start.sum()).total[0]

    now, running = sum(prefill([(0, prompt)] * -(-count // 8))), list(range(count))
    while running or away:
        now, back = now if running else max(now, away[0][0]), []
        while away and away[0][0] <= now:
            back.append(heapq.heappop(away)[1])
        now += sum(prefill([(context[n], context[n] + int(result[n])) for n in back]))
        context[back] += result[back].astype(int)
        running += back
        now += (
            every * cycle_seconds(stages, np.array([len(running)]), context[running].mean())[0][0]
        )
        context[running] += np.minimum(every, left[running]).astype(int)
        left[running] -= every
        for n in (n for n in running if left[n] <= 0 and turn[n] < turns[n]):
            end = max(now, heapq.heappop(workers)) + waits[n][turn[n]] + 1e-6
            heapq.heappush(workers, end)
            heapq.heappush(away, (end, n))
            turn[n] += 1
        running = [n for n in running if left[n] > 0]
        left[left <= 0] = sampled[left <= 0]
    return now


def priced_and_played(keys, wait, turns=3, dp=1, steps=3, make=on_h100):
    """`wait` draws the seconds of turns. A longer answer has more of them."""
    random, job = np.random.default_rng(0), f"{JOB} {keys} "
    answers, count = make(job).generated, make(job).config.train.batch_size * 8
    lengths = random.choice(answers.quantiles, (steps * dp, count // dp))
    counts = np.maximum(1, np.round(turns * lengths / answers.mean)).astype(int)
    waits = [[wait(random, n) for n in replica] for replica in counts]
    totals = np.reshape([[each.sum() for each in replica] for replica in waits], (steps, count))
    problem = make(job + tools(counts.mean(), 240, totals.mean(), totals.max(axis=1).mean()))
    stages = StageCosts(problem, problem.graph.calls["actor_gen"], Layout(dp=dp))
    pinned = {"cache_tokens": None, "micro_batch_tokens": CHUNK}
    [seconds] = generation_options(stages, problem.samples(stages.call), pinned).seconds
    replicas = [played(stages, *own) for own in zip(lengths, waits, strict=True)]
    return seconds, np.reshape(replicas, (steps, dp)).max(axis=1).mean()


WAITS = {
    "fast": lambda random, shape: np.zeros(shape),
    "even": lambda random, shape: np.full(shape, 0.3),
    "one in ten": lambda random, shape: 2.0 * (random.random(shape) < 0.1),
    "long tail": lambda random, shape: random.lognormal(-2, 1, shape),
}


@pytest.mark.parametrize(
    ("wait", "keys", "dp"),
    [
        pytest.param(
            wait, *job, marks=[pytest.mark.soak] * ((wait, job) != ("one in ten", ("", 1)))
        )
        for job in [("", 1), ("", 2), ("generation.tool_workers=8", 1)]
        for wait in WAITS
    ],
)
def test_a_round_with_tools_takes_as_long_as_its_episodes_played_out(wait, keys, dp):
    priced, actual = priced_and_played(keys, WAITS[wait], dp=dp)
    assert priced == pytest.approx(actual, rel=0.15)


def test_results_are_not_decoded_and_skip_the_head_but_take_as_much_memory():
    job, placement = f"{JOB} workload.response_spread=0", at(micro_batch_tokens=4096)
    plain, called = (predict(on_h100(f"{job} {k}"), placement) for k in ("", tools(1, 480)))
    assert 0.2 < called.seconds["actor_gen"] / plain.seconds["actor_gen"] < 0.5
    assert 0.7 < called.seconds["actor_train"] / plain.seconds["actor_train"] < 0.9
    assert all(called.memory_gb[name] >= size for name, size in plain.memory_gb.items())
    assert called.host_memory_gb_per_node > plain.host_memory_gb_per_node + 0.3


def test_tools_of_which_nothing_is_known_are_priced_as_decoding_with_a_note():
    plain, unknown = on_h100(JOB), on_h100(f"{JOB} generation.tools=[tools.py:add]")
    seconds = [predict(each).seconds["actor_gen"] for each in (plain, unknown)]
    assert seconds[1] == pytest.approx(seconds[0], rel=0.01)
    [note] = tool_notes(unknown)
    assert "not priced" in note and "workload.tool_seconds" in note
    assert not [*tool_notes(plain), *tool_lines(plain), *tool_lines(unknown)]


def test_the_last_run_gives_the_use_of_tools_and_their_time_counts_once(tmp_path):
    job = f"{JOB} generation.tools=[tools.py:add]"

    def seconds(keys, calibration):
        return predict(replace(on_h100(f"{job} {keys}"), calibration=calibration)).seconds

    slow = Calibration(factors={"actor_gen": 1.5})
    measured = seconds(tools(3, 240, 1, 2), slow)["actor_gen"]
    line = {"step_seconds": 1e4, "seconds/actor_gen": measured}
    line |= {"response_length": 600, "response_length_deciles": [600] * 11}
    line |= {"tool_turns": 3, "tool_tokens": 240, "tool_seconds": 1, "longest_tool_seconds": 2}
    # The run had been planned for other tools than it met.
    problem = on_h100(f"{job} {tools(1, 10, 30)}")
    learnt = calibrate(problem, Plan(calls=dict.fromkeys(problem.graph.placed, at())), [line])
    write_document(tmp_path / "history.json", asdict(learnt))
    learnt = read_as(tmp_path / "history.json", Calibration, Bounds(min=0))

    assert learnt.factors["actor_gen"] == pytest.approx(1.5, rel=0.05)
    assert seconds("", learnt)["actor_gen"] == pytest.approx(measured, rel=0.03)
    assert seconds("workload.tool_seconds=500", learnt)["actor_gen"] == pytest.approx(
        1000, rel=0.01
    )
    [said] = tool_lines(replace(on_h100(job), calibration=learnt))
    assert "from the last run" in said and "3 turns" in said and "slowest 2 s" in said


def test_a_last_runs_queue_for_the_workers_counts_once():
    # 64 calls of 1 s, on 4 workers.
    problem = on_h100(f"{JOB} generation.tools=[tools.py:add] generation.tool_workers=4")
    line = {"step_seconds": 20, "seconds/actor_gen": 17}
    line |= {"response_length": 600, "response_length_deciles": [600] * 11}
    line |= {"tool_turns": 1, "tool_tokens": 240, "tool_seconds": 8, "longest_tool_seconds": 15}
    learnt = calibrate(problem, Plan(calls=dict.fromkeys(problem.graph.placed, at())), [line])
    seconds = predict(replace(problem, calibration=learnt)).seconds["actor_gen"]
    assert seconds == pytest.approx(17, rel=0.1)


def test_slow_tools_are_a_reason_for_a_lag_also_where_slices_are_refused():
    def advice(seconds):
        keys = f"{JOB} train.batch_size=64 cluster.devices_per_node=4 search.proposals=50"
        keys += " generation.environment=tools.py:Game data.max_prompt_tokens=256"
        planner = Planner(on_h100(f"{keys} {tools(3, 240, seconds)}"))
        best = planner.search().best
        assert seconds < planner.lower_bound <= best.step_seconds
        return staleness_gain(planner.space, complete_plan(planner.estimator, best))

    fast, slow = advice(0), advice(3)
    assert (slow.staleness.slices, slow.staleness.lag) == (1, 1)
    assert slow.gain > 1.05 * fast.gain


def test_an_environments_prompts_take_the_observations_time_and_the_limits_memory():
    keys = f"cluster=h100 models.actor.path=llama-3.2-1b {JOB} data.max_prompt_tokens=3000"
    rows = SimpleNamespace(
        prompt_lengths=np.full(8, 100), by_step=lambda steps, *_: np.tile(np.arange(8), (steps, 1))
    )
    observed = replace(
        problem_of(f"{keys} generation.environment=tools.py:Game"), data=WithObservation(rows, 50)
    )
    assert observed.prompts.mean == 150
    assert replace(observed, calibration=Calibration(prompt_tokens=400)).prompts.mean == 400
    placement = at(micro_batch_tokens=256, cache_tokens=16)
    longest = predict(problem_of(f"{keys} workload.prompt_tokens=3000"), placement).memory_gb
    assert all(
        size >= longest[name] for name, size in predict(observed, placement).memory_gb.items()
    )
