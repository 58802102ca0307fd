"""What the planner makes of dropped samples and of evaluations."""

import pytest

from tests.support.planning import at, on_h100, predict

GRPO = "algorithm=grpo reward.fn=gsm8k cluster.devices_per_node=2"
SAME = {"micro_batch_tokens": 4096}


def priced(keys):
    return predict(on_h100(f"{GRPO} {keys}"), at(dp=2, **SAME))


def test_oversampling_pays_for_all_drawn_rows_only_up_to_the_reward():
    drawn, trained = priced("train.batch_size=48"), priced("train.batch_size=16")
    dynamic = priced("train.batch_size=16 train.oversample=3")
    assert dynamic.seconds["actor_gen"] == pytest.approx(drawn.seconds["actor_gen"])
    for name in ("ref_inf", "actor_train"):
        assert dynamic.seconds[name] == pytest.approx(trained.seconds[name])
        assert dynamic.starts[name] >= dynamic.starts["dynamic_sampling"]


def test_samples_that_a_filter_drops_save_time_and_no_memory():
    own = "+algorithm.calls.pick={kind:filter,fn:pick,reads:[reward]}"
    full, half = priced(own), priced(f"{own} workload.dropped_share=0.5")
    assert half.seconds["actor_train"] == pytest.approx(full.seconds["actor_train"] / 2)
    assert half.seconds["actor_gen"] == full.seconds["actor_gen"]
    assert half.peak_memory_gb == full.peak_memory_gb


def test_a_runs_time_includes_its_evaluations():
    held_out = "eval.path=synthetic eval.max_rows=64 eval.every_steps=4"
    plain, run = priced(""), priced(held_out)
    assert run.eval_seconds == pytest.approx(4 * plain.seconds["actor_gen"], rel=0.1)
    assert run.run_seconds(10) == pytest.approx(plain.run_seconds(10) + 4 * run.eval_seconds)
    more = priced(f"{held_out} eval.samples_per_prompt=16")
    assert more.eval_seconds == pytest.approx(2 * run.eval_seconds)
    assert priced(f"{held_out} eval.max_new_tokens=64").eval_seconds < run.eval_seconds / 2


def test_a_run_that_only_evaluates_holds_no_optimizer_and_no_reference():
    held_out = "eval.path=synthetic eval.max_rows=64"
    run, alone = priced(held_out), priced(f"{held_out} train.steps=0")
    assert alone.run_seconds(0) == pytest.approx(run.eval_seconds, rel=0.05)
    assert max(alone.peak_memory_gb) < max(run.peak_memory_gb) / 2
