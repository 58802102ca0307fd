"""Reward functions on several nodes, and their early start, through whole runs."""

import os
import time
from collections import Counter
from pathlib import Path
from threading import Event
from unittest.mock import patch

import pytest

from tests.support import runs
from tests.support.data import save_rows
from tests.support.runs import Finished, at, lines, prepare, train

# Its scores and logs depend on all that a call gets: the samples, the seed and the state.
FUNCTION = """
import json, os, random, time
from pathlib import Path

HERE, calls = Path(__file__).parent, 0

def noisy(prompts, completion_ids, trainer_state, log_metric, log_extra):
    global calls
    calls, step = calls + 1, trainer_state.global_step
    seen = {"step": step, "prompts": prompts, "ids": completion_ids, "rank": os.getppid()}
    with open(HERE / "calls.jsonl", "a") as file:
        file.write(json.dumps(seen) + "\\n")
    if (HERE / f"hang-{step}").exists():
        time.sleep(600)
    if "c" in prompts and completion_ids[0][0] % 2:
        raise ValueError("odd")
    log_metric("draw", random.random())
    log_extra("company", [len(prompts)] * len(prompts))
    return [random.random() + step + sum(ids) % 7 for ids in completion_ids]

def counting(completions):
    global calls
    calls += 1
    return [calls] * len(completions)
"""
ONE_PROCESS = {"reward.nodes": 1, "reward.start_early": False}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "scores.py").write_text(FUNCTION)
    rows = [{"prompt": letter, "answer": "1"} for letter in "abcde"]
    return {
        "algorithm": "grpo",
        "data.path": save_rows(tmp_path / "rows.jsonl", rows),
        "reward.fn": f"{tmp_path}/scores.py:noisy",
        "reward.on_error": "skip",
        "reward.try_first": False,
        "generation.samples_per_prompt": 2,
        "generation.max_new_tokens": 6,
        "train.batch_size": 7,
        "train.steps": 3,
        "train.lr": 0,
    }


def take_calls(folder):
    calls = lines(folder / "calls.jsonl")
    (folder / "calls.jsonl").unlink()
    return calls


def inputs(calls):
    return Counter(str([call["step"], call["prompts"], call["ids"]]) for call in calls)


def rewards(records):
    return [{n: v for n, v in each.items() if n.startswith(("reward", "inv"))} for each in records]


@pytest.mark.soak
@pytest.mark.parametrize(
    "more",
    [
        {"reward.prompts_per_call": 2},
        {"algorithm": "remax", "generation.samples_per_prompt": 1, "generation.slices": 2},
    ],
    ids=["grpo", "remax"],
)
def test_three_nodes_make_the_calls_of_one_process_and_give_its_results(
    ranks, tmp_path, keys, more
):
    # The last held-out batch has one row, which leaves two nodes without any.
    held_out = save_rows(tmp_path / "held.jsonl", [{"prompt": p, "answer": "1"} for p in "ab" * 4])
    keys |= {"eval.path": held_out, "eval.every_steps": 2, **more}
    keys["reward.fn"] = f"[{keys['reward.fn']},gsm8k]"
    one = train(ranks, tmp_path / "one", keys | ONE_PROCESS)
    expected = take_calls(tmp_path)
    many = train(ranks, tmp_path / "many", keys | {"cluster.nodes": 3}, {"rest": at(dp=3)})
    calls = take_calls(tmp_path)
    assert inputs(calls) == inputs(expected)
    assert len({call["rank"] for call in calls}) == 3
    assert many.samples == one.samples and "company" in many.samples[0]
    assert rewards(many.metrics) == rewards(one.metrics) and any(one.column("reward_failed_share"))
    assert rewards(many.evaluations) == rewards(one.evaluations) and len(one.evaluations) == 3
    assert all(seconds > 0 for seconds in many.column("seconds/reward_fn/work"))


def serve_holding_rounds(mpi, path, environment, due, stop_at):
    """The round of step s ends only when a call has begun with the `global_step` `due[s]`."""
    from runtime.worker.generate_calls import GenerateCalls

    perform, log, stop = GenerateCalls.perform, Path(path).parent / "calls.jsonl", Event()

    def wait(until):
        deadline = time.monotonic() + 120
        while not until():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def held(self, stage, call, request, shares):
        reply = perform(self, stage, call, request, shares)
        if request.step in due:
            wait(lambda: log.exists() and f'"step": {due[request.step]},' in log.read_text())
        if request.step == stop_at:
            stop.set()
            wait(lambda: not stop.is_set())
        return reply

    with patch.object(GenerateCalls, "perform", held), patch.object(runs, "Event", lambda: stop):
        runs.serve_recorded(mpi, path, environment, False)


def train_holding_rounds(ranks, path, keys, plan, due, stop_at=None):
    folder, devices = prepare(path, keys, plan)
    ranks.run(devices, serve_holding_rounds, folder.path, dict(os.environ), due, stop_at)
    return Finished(folder)


@pytest.mark.parametrize("lag", [0, 1])
def test_calls_begin_before_their_round_ends_and_none_is_beyond_the_last_step(
    ranks, tmp_path, keys, lag
):
    keys |= {"cluster.nodes": 2, "generation.lag": lag, "data.shuffle": False}
    keys |= {"data.path": save_rows(tmp_path / "ab.jsonl", [{"prompt": "a"}, {"prompt": "b"}])}
    due = {step: step - 1 + lag for step in range(1, 4 - lag)}
    plan = {"actor_gen": at(tp=2), "rest": at(2, dp=2)}
    train_holding_rounds(ranks, tmp_path / "run", keys, plan, due)
    calls = take_calls(tmp_path)
    assert Counter(call["step"] for call in calls) == {0: 7, 1: 7, 2: 7}
    assert len({call["rank"] for call in calls}) == 2


def test_a_stop_leaves_early_work_and_the_resumed_run_makes_up_for_it(ranks, tmp_path, keys):
    keys |= {"cluster.nodes": 2, "generation.lag": 2, "generation.slices": 2, "train.steps": 5}
    keys |= {"reward.timeout_seconds": 600, "reward.workers": 2, "train.batch_size": 2}
    plan, path = {"rest": at(dp=2)}, tmp_path / "run"
    whole = train(ranks, tmp_path / "whole", keys, plan)
    take_calls(tmp_path)
    # The round of step 2 ends the answers of step 4.
    (tmp_path / "hang-3").touch()
    stopped = train_holding_rounds(ranks, path, keys, plan, {2: 3}, stop_at=2)
    assert len(stopped.metrics) in (1, 2)
    (tmp_path / "hang-3").unlink()
    resumed = train(ranks, path, keys, plan)
    assert resumed.samples == whole.samples and rewards(resumed.metrics) == rewards(whole.metrics)


def test_a_function_that_keeps_state_can_have_all_calls_in_one_process_in_order(
    ranks, tmp_path, keys
):
    keys |= {"reward.fn": f"{tmp_path}/scores.py:counting", "data.shuffle": False}
    keys |= {"cluster.nodes": 2, "generation.lag": 1, **ONE_PROCESS}
    run = train(ranks, tmp_path / "run", keys, {"rest": at(dp=2)})
    assert [line["reward"] for line in run.samples] == [1 + n // 2 for n in range(42)]
