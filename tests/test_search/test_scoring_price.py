"""The price of reward functions that run on all nodes and start early."""

from dataclasses import replace

import numpy as np
import pytest

from search.calibration import calibrate
from search.estimate.scoring import ScoringPrice
from search.plan.plan import Plan
from tests.support.planning import at, on_h100, predict

GRPO = "algorithm=grpo train.kl_coef=0 train.batch_size=64 cluster.devices_per_node=2"
VARIED = f"{GRPO} workload.response_spread=1 generation.max_new_tokens=2048"


def scoring(keys):
    return predict(on_h100(keys)).seconds["reward_fn"]


def test_nodes_divide_the_work_in_whole_calls():
    keys = f"{GRPO} reward.fn=regex:a workload.reward_seconds=1"
    for more, rows in {
        "cluster.nodes=1": 64,
        "cluster.nodes=4": 16,
        "cluster.nodes=4 reward.nodes=2": 32,
        "cluster.nodes=4 reward.prompts_per_call=24": 24,
        # One call takes four times as long as the pool needs for its samples.
        "cluster.nodes=4 reward.prompts_per_call=16 reward.workers=4": 64,
    }.items():
        assert scoring(f"{keys} {more}") == pytest.approx(8 * rows, rel=0.01), more


def test_only_answers_of_different_lengths_give_an_early_start():
    keys = "reward.fn=gsm8k workload.reward_seconds=0.002"
    late = scoring(f"{VARIED} {keys} reward.start_early=false")
    assert late == pytest.approx(512 * 0.002, rel=0.2)
    assert scoring(f"{GRPO} {keys}") == pytest.approx(late)
    by_answer = scoring(f"{VARIED} {keys}")
    assert by_answer < scoring(f"{VARIED} {keys} reward.fn=regex:a") < late
    assert by_answer < late / 2


@pytest.mark.parametrize("algorithm", ["grpo", "remax"])
def test_no_step_is_shorter_than_the_pools_work(algorithm):
    keys = f"{VARIED} algorithm={algorithm} generation.lag=2 generation.slices=2 reward.fn=gsm8k"
    problem = on_h100(f"{keys} workload.reward_seconds=0.5")
    samples = sum(problem.samples(c).count for n, c in problem.graph.calls.items() if "_fn" in n)
    assert predict(problem, actor_gen=at(1)).step_seconds >= 0.5 * samples


@pytest.mark.parametrize("function", ["gsm8k", "regex:a"])
@pytest.mark.parametrize("latency_share", [0, 0.5, 1])
def test_it_is_no_rosier_than_a_simulated_pool(function, latency_share):
    """A round of 10 s, whose time follows its decode steps, its tokens or both."""
    random = np.random.default_rng(0)
    for each in (0.002, 0.02, 0.1):
        problem = on_h100(f"{VARIED} reward.fn={function} workload.reward_seconds={each}")
        price, left = ScoringPrice(problem, problem.graph.calls["reward_fn"]), []
        for _ in range(10):
            lengths = problem.generated.sample(random, 512)
            tokens = np.minimum(lengths, lengths[:, None]).sum(axis=1) / lengths.sum()
            ends = 10 * (latency_share * lengths / lengths.max() + (1 - latency_share) * tokens)
            calls, clock = ends.reshape(-1, 1 if function == "gsm8k" else 8), 0
            for ready in np.sort(calls.max(axis=1)):
                clock = max(clock, ready) + each * calls.shape[1]
            left.append(clock - 10)
        assert np.mean(left) <= price.seconds(10) <= np.mean(left) + 10
        assert price.least_seconds <= price.seconds(1e6)


def test_calibration_reads_the_whole_work_and_else_an_older_runs_action():
    problem = on_h100(f"{GRPO} reward.fn=gsm8k reward.workers=4 cluster.nodes=2")
    plan = Plan(calls=dict.fromkeys(problem.graph.placed, at()))
    older = {"step_seconds": 200, "seconds/reward_fn": 128}
    newer = {"step_seconds": 70, "seconds/reward_fn": 3, "seconds/reward_fn/work": 512}
    for step in (older, newer):
        learnt = replace(problem, calibration=calibrate(problem, plan, [step]))
        assert predict(learnt).seconds["reward_fn"] == pytest.approx(64, rel=0.01)
