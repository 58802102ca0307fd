"""The closed forms of a generate call, against the runtime's own master and scheduler."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from benchmarks.planner_problems import problem_of
from conf.convert import Bounds
from conf.files import read_as, write_document
from runtime.generation.block_manager import cache_blocks
from search.calibration import calibrate, observed_lengths
from search.costs.shard_sizes import by_stage
from search.estimate.estimator import Estimator
from search.estimate.generation import generation_options, steady_round
from search.estimate.lengths import Lengths
from search.estimate.problem import Calibration
from search.estimate.stages import StageCosts
from search.plan.placement import Layout
from search.plan.plan import Plan
from tests.support.planning import at, on_h100, predict
from tests.support.rounds import rounds, steady_seconds

# The mean and the spread, under a limit of 1,024.
SHAPES = {"tail": (150, 1.5), "thinking": (400, 0.5), "crowded": (850, 0.4), "equal": (1024, 0)}
GRPO = "algorithm=grpo train.batch_size=12 generation.samples_per_prompt=8"


def lengths(shape):
    mean, spread = SHAPES[shape]
    return (
        f"{GRPO} workload.prompt_tokens=100 workload.response_tokens={mean} "
        f"workload.response_spread={spread} workload.force_lengths=true "
        "generation.max_new_tokens=1024"
    )


def stages_of(problem, **layout):
    return StageCosts(problem, problem.graph.calls["actor_gen"], Layout(**layout))


def priced_and_replayed(stages, cache_share, count):
    """The cache is a share of the one in which nothing waits."""
    samples = stages.problem.samples(stages.call)
    cache = int(cache_share * steady_round(stages, samples).peak_tokens)
    pinned = {"cache_tokens": cache, "micro_batch_tokens": 1024}
    [seconds] = generation_options(stages, samples, pinned).seconds
    return seconds, steady_seconds(stages, cache, 1024, count)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("slices", "layout", "cache_share"),
    [
        (1, {"dp": 1}, 0.3),
        (1, {"dp": 4}, 2),
        (2, {"dp": 2, "pp": 2}, 0.6),
        (4, {"dp": 1}, 0.6),
        (4, {"dp": 3, "tp": 2}, 2),
    ],
)
def test_a_round_takes_as_long_as_the_real_scheduler_does(shape, slices, layout, cache_share):
    problem = on_h100(f"{lengths(shape)} generation.slices={slices}", "llama-2-7b")
    count = {"equal": 1, "tail": 12}.get(shape, 4)
    priced, replayed = priced_and_replayed(stages_of(problem, **layout), cache_share, count)
    assert priced == pytest.approx(replayed, rel=0.1)


@pytest.mark.parametrize("slices", [1, 4])
def test_a_round_with_more_sequences_than_a_batch_holds_is_priced_too(slices):
    keys = "train.batch_size=160 workload.response_tokens=60 generation.max_new_tokens=256"
    problem = on_h100(f"{lengths('tail')} {keys} generation.slices={slices}")
    priced, replayed = priced_and_replayed(stages_of(problem), 2, 2)
    assert priced == pytest.approx(replayed, rel=0.1)


def test_short_answers_under_a_high_limit_wait_for_their_headroom():
    problem = on_h100(f"{lengths('thinking')} generation.max_new_tokens=30000 train.batch_size=64")
    priced, replayed = priced_and_replayed(stages_of(problem), 0.3, 2)
    assert priced == pytest.approx(replayed, rel=0.1)


@pytest.mark.parametrize("slices", [1, 4])
def test_the_cpus_twin_is_priced_by_the_longest_context_of_a_batch(slices):
    keys = f"{lengths('tail')} generation.samples_per_prompt=2 train.batch_size=24"
    problem = problem_of(f"models.actor.path=llama-3.2-1b {keys} generation.slices={slices}")
    priced, replayed = priced_and_replayed(stages_of(problem, dp=2), 2, 12)
    assert priced == pytest.approx(replayed, rel=0.1)


def test_slices_pay_on_a_long_tail_and_not_where_answers_crowd_the_limit():
    def gain(shape):
        keys = f"{lengths(shape)} generation.slices="
        whole, sliced = (predict(on_h100(f"{keys}{k}", "llama-2-7b")) for k in (1, 4))
        return whole.seconds["actor_gen"] / sliced.seconds["actor_gen"]

    assert gain("tail") > 1.5
    assert gain("crowded") < 1.1


def test_an_open_cache_is_priced_for_the_first_round_which_catches_up():
    problem = on_h100(f"{lengths('tail')} generation.slices=3 generation.lag=1")
    stages = stages_of(problem, dp=2)
    [[work]] = generation_options(
        stages, problem.samples(stages.call), {"cache_tokens": None, "micro_batch_tokens": 512}
    ).work
    first, *later = (max(cache_blocks(own, 16, None) for own in r) for r in rounds(stages, 4))
    block_bytes = 16 * by_stage(stages.spec, "cache", 1, 1).max() * stages.element_bytes
    assert first > 3 * max(later)
    assert first * block_bytes <= work <= 1.25 * first * block_bytes


def test_a_stale_plan_states_its_cache_and_leaves_room_for_longer_answers():
    keys = "generation.max_new_tokens=30000 workload.response_tokens=2000 generation.slices=2"
    problem = on_h100(f"{lengths('thinking')} {keys}")
    options = Estimator(problem).prices.call("actor_gen", Layout()).options
    expected = steady_round(stages_of(problem), problem.samples(problem.graph.calls["actor_gen"]))
    assert options.cache_tokens.all()
    assert options.cache_tokens[0] >= 1.5 * expected.peak_tokens


def test_begun_answers_count_in_the_hosts_memory_and_in_a_checkpoint():
    keys = f"{lengths('equal')} train.batch_size=1024 generation.lag="
    now, stale = (predict(on_h100(f"{keys}{k}"), at(cache_tokens=10**5)) for k in (0, 2))
    begun_gb = 2 * 8192 * 1024 * 8 / 1e9
    assert stale.host_memory_gb_per_node >= now.host_memory_gb_per_node + begun_gb
    assert stale.save_seconds - now.save_seconds == pytest.approx(begun_gb / 0.5)


def metrics_of(lengths):
    deciles = np.quantile(lengths, np.arange(11) / 10).round(1).tolist()
    return {"response_length": lengths.mean(), "response_length_deciles": deciles}


@pytest.mark.parametrize("rows", [2, 128])
@pytest.mark.parametrize(("mean", "spread"), [(1000, 2), (12000, 0.5), (30000, 0.4)])
def test_a_runs_metrics_give_back_its_lengths(tmp_path, rows, mean, spread):
    keys = f"{GRPO} train.batch_size={rows} generation.max_new_tokens=32000 data.path=x.jsonl"
    problem = problem_of(f"cluster=h100 models.actor.path=llama-3.2-1b {keys}")
    true = Lengths.lognormal(mean, spread).within(1, 32000).quantiles
    steps = np.random.default_rng(0).choice(true, (20, 8 * rows))
    learnt = observed_lengths(problem, [metrics_of(step) for step in steps])
    write_document(tmp_path / "history.json", asdict(learnt))
    learnt = read_as(tmp_path / "history.json", Calibration, Bounds(min=0))

    found = replace(problem, calibration=learnt).generated
    assert found.mean == pytest.approx(steps.mean(), rel=0.05)
    assert found.mean_square == pytest.approx((steps**2).mean(), rel=0.2)
    assert found.longest_of(8 * rows) == pytest.approx(steps.max(axis=1).mean(), rel=0.15)
    older = replace(problem, calibration=replace(learnt, response_quantiles=())).generated
    assert np.median(older.quantiles) == pytest.approx(np.median(steps), rel=0.15)


def test_a_round_that_catches_up_is_left_out_of_a_calibration():
    problem = on_h100(f"{lengths('tail')} generation.slices=4")
    seconds = predict(problem).seconds["actor_gen"]
    steps = [
        {"step_seconds": 1e4, "staleness": age, "seconds/actor_gen": times * seconds}
        for age, times in [(0, 4), (1.5, 1.2)]
    ]
    plan = Plan(calls=dict.fromkeys(problem.graph.placed, at()))
    assert calibrate(problem, plan, steps).factors["actor_gen"] == pytest.approx(1.2, rel=0.02)


def test_skipped_samples_are_priced_from_a_key_or_from_the_last_run():
    job = f"{lengths('tail')} train.kl_coef=0 reward.fn=letters"
    problem = on_h100(job)
    whole, given = predict(problem), predict(on_h100(f"{job} workload.skipped_share=0.4"))
    seconds = given.seconds["actor_train"]
    assert seconds == pytest.approx(0.6 * whole.seconds["actor_train"])
    assert given.peak_memory_gb == whole.peak_memory_gb
    steps = [{"step_seconds": 1e4, "skipped_share": 0.4, "seconds/actor_train": seconds}]
    steps.append({"step_seconds": 1, "skipped_share": None})
    learnt = calibrate(problem, Plan(calls=dict.fromkeys(problem.graph.placed, at())), steps)
    assert learnt.skipped_shares == {"actor_train": 0.4}
    assert learnt.factors["actor_train"] == pytest.approx(1, rel=0.1)
