"""Dropping samples: dynamic sampling, and a filter in a user's graph."""

import json

import numpy as np
import pytest

from conf.compose import compose
from conf.errors import InputError
from runtime.control.update_check import UpdateCheck
from runtime.worker.filters import choose
from search.plan.graph_config import build_graph
from tests.support.data import save_rows
from tests.support.runs import at, difference, train

REWARD = """
def score(completion_ids, flat, number, unscored=(), **columns):
    return [
        None if n in unscored else 1.0 if same else sum(ids) % 7 / 7
        for ids, same, n in zip(completion_ids, flat, number)
    ]
"""
OWN_GRAPH = """
name: picky
module: picky.py
masks: false
calls:
  actor_gen: {kind: generate, model: actor, writes: {response: tokens}}
  reward: {kind: reward, writes: [reward]}
  FILTER
  ref_inf: {kind: infer, model: ref, writes: {ref_logprobs: logprobs}}
  centre: {kind: function, fn: centre, reads: [reward], writes: [advantage]}
  actor_train: {kind: train, model: actor, fn: loss, reads: [reward, advantage, ref_logprobs]}
"""
OWN_CODE = """
from toolkit import Mean

def pick(batch):
    keep = batch["reward"] > 0.4
    return {"keep": keep, "good_share": Mean(keep)}

def centre(batch):
    rewards = batch.by_row(batch["reward"])
    return {"advantage": (rewards - rewards.mean(1, keepdim=True)).flatten()}

def loss(batch, output):
    terms = (0.1 * batch["ref_logprobs"] - batch.per_token(batch["advantage"])) * output.logprobs
    good = batch.per_token(batch["reward"] > 0.4)
    return {"loss": Mean(terms, good if batch.options["masks"] else None)}
"""
SPLIT = {"actor_gen": at(dp=2), "ref_inf": at(1), "actor_train": at(dp=3), "rest": at(pp=2)}


def task(folder, flat_rows):
    """Eight rows, in order. All answers to one of `flat_rows` get the same reward."""
    rows = ({"prompt": "abcdefgh"[n:], "number": n, "flat": n in flat_rows} for n in range(8))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "score.py").write_text(REWARD)
    return {
        "data.path": folder / "rows.jsonl",
        "reward.fn": f"{folder}/score.py:score",
        "algorithm": "grpo",
        "data.shuffle": False,
        "reward.try_first": False,
        "generation.samples_per_prompt": 4,
        "generation.max_new_tokens": 6,
        "train.steps": 1,
        "train.beta1": 0,
        "train.lr": 1e-3,
        "train.batch_size": 4,
    }


def trained_rows(run):
    return sorted({line["row"] for line in run.samples if not line["dropped"]})


def gradient(run):
    return run.saved("actor", "exp_avg")


def test_rows_rank_by_any_sample_kept_then_by_priority_then_as_drawn():
    priority = np.array([[9, 9], [1, 7], [np.nan, np.nan], [2, 2], [2, 2]])
    keep = np.array([[0, 0], [1, 0], [1, 1], [1, 1], [1, 1]], bool)
    assert choose(priority, keep, 1) == ([3], [])
    assert choose(priority, keep, 3) == ([1, 3, 4], [3])
    assert choose(priority, keep, 4) == ([1, 2, 3, 4], [3])
    assert choose(priority, keep, 5) == ([0, 1, 2, 3, 4], [0, 1, 3])


def test_dynamic_sampling_trains_rows_with_spread_as_if_no_others_had_a_reward(ranks, tmp_path):
    keys = task(tmp_path, flat_rows={0, 2, 3})
    run = train(ranks, tmp_path / "a", {**keys, "train.oversample": 2}, SPLIT)
    assert trained_rows(run) == [1, 4, 5, 6]
    [metrics] = run.metrics
    shares = [metrics[f"{name}_share"] for name in ("dropped", "no_spread", "kept_no_spread")]
    assert shares == [0.5, 3 / 8, 0]

    (tmp_path / "score.py").write_text(REWARD.replace("unscored=()", "unscored=(0, 2, 3, 7)"))
    plain = train(ranks, tmp_path / "b", {**keys, "train.batch_size": 8})
    assert difference(gradient(run), gradient(plain)) < 1e-4


@pytest.mark.parametrize(
    "more",
    [
        {"train.kl_coef": 0, "generation.slices": 2, "generation.lag": 1},
        pytest.param({"algorithm": "ppo"}, marks=pytest.mark.soak),
        pytest.param({"algorithm": "remax"}, marks=pytest.mark.soak),
    ],
)
def test_flat_rows_fill_the_batch_alike_on_any_plan(ranks, tmp_path, more):
    keys = task(tmp_path, flat_rows={0, 1, 2, 4, 5, 7})
    keys |= {"train.oversample": 2, "train.steps": 3, "train.minibatches": 2, **more}
    one, split = train(ranks, tmp_path / "a", keys), train(ranks, tmp_path / "b", keys, SPLIT)
    assert trained_rows(one) == [0, 1, 3, 6] and one.column("kept_no_spread_share") == [0.5] * 3
    assert one.samples == split.samples
    assert difference(one.saved("actor"), split.saved("actor")) < 1e-4
    if "train.kl_coef" in more:
        assert all(0.3 < share < 0.7 for share in split.column("skipped_share"))


def test_a_reward_models_rounding_is_no_spread(ranks, tmp_path):
    keys = task(tmp_path, flat_rows=range(8)) | {"models.reward.path": "tiny"}
    keys |= {"train.oversample": 2, "generation.top_k": 1}
    noise = "def score(completions, **columns):\n    return [1e-5, 0, 0, 0]"
    (tmp_path / "score.py").write_text(noise)
    [metrics] = train(ranks, tmp_path / "run", keys).metrics
    assert (metrics["no_spread_share"], metrics["kept_no_spread_share"]) == (0, 1)


def test_samples_that_a_users_filter_drops_count_as_if_its_loss_masked_them(ranks, tmp_path):
    keys = task(tmp_path, flat_rows=()) | {"algorithm": "picky", "train.minibatches": 2}
    runs = []
    for name, call in (("a", "pick: {kind: filter, fn: pick, reads: [reward]}"), ("b", "")):
        (folder := tmp_path / name / "algorithm").mkdir(parents=True)
        (folder / "picky.yaml").write_text(OWN_GRAPH.replace("FILTER", call))
        (folder / "picky.py").write_text(OWN_CODE)
        own = {**keys, "algorithm.masks": not call}
        runs.append(train(ranks, folder.parent / "run", own, call and SPLIT, [folder.parent]))
    filtered, masked = runs
    dropped = [line["dropped"] for line in filtered.samples]
    assert dropped == [line["reward"] < 0.4 for line in masked.samples] and 0 < sum(dropped) < 16
    [metrics] = filtered.metrics
    assert metrics["dropped_share"] == 1 - metrics["good_share"] == sum(dropped) / 16
    assert difference(gradient(filtered), gradient(masked)) < 1e-4


def test_a_pair_with_one_answer_dropped_gives_way_to_a_whole_one(ranks, tmp_path):
    pairs = [("aaaaaa", "b"), ("c", "dd"), ("e", "ffffff"), ("gg", "h")]
    rows = [{"prompt": "a", "chosen": one, "rejected": other} for one, other in pairs]
    (tmp_path / "pick.py").write_text(
        "from runtime.algorithms.dpo import loss\n"
        "def pick(batch):\n    return {'keep': batch.lengths < 5}"
    )
    keys = {"algorithm": "dpo", "data.shuffle": False, "train.steps": 1, "train.beta1": 0}
    keys |= {"train.batch_size": 2, "data.path": save_rows(tmp_path / "whole.jsonl", rows[1::2])}
    own = {
        "algorithm.module": tmp_path / "pick.py",
        "+algorithm.calls.pick": "{kind:filter,fn:pick}",
        "data.path": save_rows(tmp_path / "all.jsonl", rows),
        "train.oversample": 2,
    }
    filtered = train(ranks, tmp_path / "a", keys | own, {"actor_train": at(dp=2)})
    assert difference(gradient(filtered), gradient(train(ranks, tmp_path / "b", keys))) < 1e-4


def test_a_filter_that_drops_everything_is_named_as_the_cause():
    check = UpdateCheck({"actor": ""}, compose(["train.steps=1"]), [])
    with pytest.raises(InputError, match="the filter dropped every sample"):
        check.add(1, {"skipped_updates": 1, "dropped_share": 1.0, "reward": 0.5})


def test_only_calls_that_no_function_reads_lose_single_samples():
    own = "+algorithm.calls.pick={kind:filter,fn:pick,reads:[reward]}"
    calls = build_graph(compose(["algorithm=ppo", "reward.fn=gsm8k", own])).calls
    filtered = {name: call.drops_samples for name, call in calls.items() if call.filtered_by}
    assert {name for name, drops in filtered.items() if drops} == {"actor_train", "critic_train"}
    assert {"ref_inf", "critic_inf"} <= filtered.keys() and "reward_fn" not in filtered


@pytest.mark.parametrize(
    ("algorithm", "message"), [("sft", "from no reward"), ("ppo", "must be at least 2")]
)
def test_dynamic_sampling_without_groups_of_rewards_is_refused(algorithm, message):
    with pytest.raises(InputError, match=f"train.oversample=1.5 .*{message}"):
        build_graph(compose([f"algorithm={algorithm}", "train.oversample=1.5"]))
