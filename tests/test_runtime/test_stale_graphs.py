"""Staleness in graphs unlike the built-in ones: no plan, delay or stop changes the result."""

import json

import pytest

from tests.support.models import save_with_many_ends
from tests.support.runs import at, difference
from tests.support.stale_runs import train_watched

MODULE = """
from toolkit import Mean

def loss(batch, output):
    weight = batch.per_token(batch["reward"] - 3) if "reward" in batch.keys else 1.0
    return {"loss": Mean(-weight * output.logprobs)}

def distil(batch, output):
    return {"loss": Mean((batch["taught"] - output.logprobs).square())}

def score(completion_ids, **rest):
    return [sum(ids) % 7 for ids in completion_ids]
"""
# Each has its kind of data, its calls, and the places of those that are not on device 2.
GRAPHS = {
    "a frozen model samples": (
        "prompts",
        """
  teach: {kind: generate, model: teacher, writes: {response: tokens, taught: logprobs}}
  reward: {kind: reward, writes: [reward]}
  learn: {kind: train, model: actor, fn: distil, reads: [taught]}
""",
        {"teach": at(0, dp=2, prefetch=1)},
    ),
    "answers beside the data's": (
        "completions",
        """
  sample: {kind: generate, model: actor, writes: {drawn: tokens, old: logprobs}}
  reward: {kind: reward, response: drawn, writes: [reward]}
  learn: {kind: train, model: actor, response: drawn, fn: loss, reads: [reward, old]}
  imitate: {kind: train, model: teacher, fn: loss}
""",
        {"sample": at(0, dp=2, prefetch=1), "imitate": at(1)},
    ),
    "two trained models sample": (
        "prompts",
        """
  sample: {kind: generate, model: actor, writes: {response: tokens}}
  teach: {kind: generate, model: teacher, writes: {other: tokens, taught: logprobs}}
  reward: {kind: reward, writes: [reward]}
  learn: {kind: train, model: actor, fn: loss, reads: [reward]}
  imitate: {kind: train, model: teacher, response: other, fn: loss, reads: [taught, reward]}
""",
        {"sample": at(0, dp=2, prefetch=1), "teach": at(1, prefetch=1)},
    ),
}


def results(run):
    """The metrics that no plan may change."""
    varying = ("second", "memory", "realloc", "deciles", "time")
    return [
        {name: value for name, value in line.items() if not any(part in name for part in varying)}
        for line in run.metrics + run.evaluations
    ]


@pytest.mark.soak
@pytest.mark.parametrize("name", GRAPHS)
def test_a_stopped_run_on_separate_devices_equals_an_unbroken_one(ranks, tmp_path, name):
    data, calls, plan = GRAPHS[name]
    (folder := tmp_path / "algorithm").mkdir()
    (folder / "own.py").write_text(MODULE)
    (folder / "own.yaml").write_text(f"name: own\nmodule: own.py\ndata: {data}\ncalls:{calls}")
    rows = ({"prompt": "abcdefgh"[n:], "completion": "ijk" * (n + 1)} for n in range(7))
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {
        "algorithm": "own",
        "models.actor.path": save_with_many_ends(tmp_path / "actor"),
        "models.teacher.path": save_with_many_ends(tmp_path / "teacher", seed=3),
        "data.path": path,
        "eval.path": path,
        "eval.every_steps": 2,
        "reward.fn": f"{folder}/own.py:score",
        "reward.try_first": False,
        "generation.max_new_tokens": 22,
        "generation.samples_per_prompt": 3,
        "generation.slices": 2,
        "generation.lag": 1,
        "train.steps": 5,
        "train.batch_size": 4,
        "train.minibatches": 2,
        "train.lr": 3e-3,
        "train.eps": 1e-3,
    }
    unbroken = train_watched(ranks, tmp_path / "unbroken", keys, None, [tmp_path])
    apart = (ranks, tmp_path / "apart", keys, {**plan, "rest": at(2)}, [tmp_path])
    train_watched(*apart, delays=1, stop_at=9)
    resumed = train_watched(*apart, delays=2)
    assert unbroken.column("staleness")[-1] > 1
    assert results(resumed) == [pytest.approx(line, abs=1e-3) for line in results(unbroken)]
    assert difference(resumed.saved("actor"), unbroken.saved("actor")) < 1e-4
