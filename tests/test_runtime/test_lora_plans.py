"""With LoRA the reference is the base, a base stays in its layout, and only adapters move."""

import json
import os
import shutil

import numpy as np
import pytest

from conf.compose import compose
from conf.errors import InputError
from search.plan.plan import load_plan
from search.plan.shards import shard_on
from tests.support.data import save_rows
from tests.support.models import TINY, save_tiny, save_with_many_ends
from tests.support.runs import Finished, assert_same_result, at, difference, prepare, train
from tests.support.stale_runs import train_watched
from tests.test_runtime.test_cuda_jobs import ON_CUDA, serve_with_slow_rounds
from tests.test_search.test_traced_memory import SIZES, priced
from toolkit.inputs.check import check_inputs
from toolkit.lifecycle.sources import replaced, sources_of

soak = pytest.mark.soak
PLANS = {
    "three layouts on the same devices": {
        "actor_gen": at(dp=2),
        "ref_inf": at(pp=2),
        "actor_train": at(tp=2),
    },
    "bases that wait on the host, one beside another's": {
        "actor_gen": at(0, dp=3, offload=True, prefetch=1),
        "ref_inf": at(2),
        "actor_train": at(0, pp=2, offload=True),
    },
    "disjoint": {"actor_gen": at(0, tp=2), "ref_inf": at(2, offload=True), "rest": at(3, dp=2)},
    "the reference where answers are sampled": {
        "actor_gen": at(0, tp=2, offload=True),
        "ref_inf": at(0, tp=2),
        "actor_train": at(1, dp=2, pp=2),
    },
    "partly in the home's memory": {"actor_gen": at(dp=4), "ref_inf": at(2, dp=2), "rest": at(1)},
}
CASES = [each if n == 1 else pytest.param(each, marks=soak) for n, each in enumerate(PLANS)]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [{"prompt": "abcdefgh"[n:] * (1 + n % 3)} for n in range(7)]
    return {
        "algorithm": "grpo",
        "models.actor.path": save_with_many_ends(folder / "actor"),
        "models.actor.lora_rank": 4,
        "data.path": save_rows(folder / "rows.jsonl", rows),
        "reward.fn": "regex:[a-m]",
        "reward.try_first": False,
        "generation.max_new_tokens": 8,
        "generation.samples_per_prompt": 3,
        "train.steps": 3,
        "train.batch_size": 4,
        "train.kl_coef": 0.5,
        "train.lr": 1e-2,
        "train.eps": 1e-3,
        "train.beta1": 0,
        "checkpoint.every_steps": 2,
    }


@pytest.fixture(scope="module")
def with_own_reference(ranks, keys, tmp_path_factory):
    """One process, whose reference is a model of its own with the base's weights."""
    folder = tmp_path_factory.mktemp("alone")
    twin = shutil.copytree(keys["models.actor.path"], folder / "twin")
    run = train(ranks, folder / "run", keys | {"models.ref.path": twin})
    assert run.column("kl")[-1] > 1e-4  # The adapter has left the base.
    return run


def checked(keys):
    return check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))


def adapter_bytes_lacking(spec, home, layout):
    def held(layout, device):
        pieces = (piece for piece in shard_on(spec, layout, device) if "lora" in piece.name)
        return {(piece.name, n) for piece in pieces for n in range(piece.start, piece.stop)}

    return 4 * sum(len(held(layout, device) - held(home, device)) for device in layout.devices)


@pytest.mark.parametrize("name", CASES)
def test_a_plan_gives_one_process_s_result_and_moves_only_adapters(
    ranks, keys, with_own_reference, tmp_path, name
):
    run = train(ranks, tmp_path, keys, plan := PLANS[name])
    assert_same_result(run, with_own_reference, ["actor"], weights=1e-4)
    home, spec = plan.get("actor_train", plan.get("rest")).layout, checked(keys).specs["actor"]
    moved = adapter_bytes_lacking(spec, home, plan["actor_gen"].layout)
    assert run.column("realloc_bytes") == [moved] * 3 and moved


@soak
def test_experts_and_their_adapters_reach_another_split(ranks, keys, tmp_path):
    keys = keys | {"models.actor.path": save_tiny(tmp_path / "actor", "qwen3_moe", vocab_size=301)}
    plan = {
        "actor_gen": at(dp=2, ep=2, offload=True),
        "ref_inf": at(1, tp=2, sequence_parallel=True),
        "actor_train": at(dp=3, ep=3, host_optimizer=True),
    }
    alone, apart = (
        train(ranks, tmp_path / "alone", keys),
        train(ranks, tmp_path / "run", keys, plan),
    )
    assert_same_result(apart, alone, ["actor"], weights=1e-4)
    home, spec = plan["actor_train"].layout, checked(keys).specs["actor"]
    moved = adapter_bytes_lacking(spec, home, plan["actor_gen"].layout)
    assert apart.column("realloc_bytes") == [moved] * 3


@soak
def test_the_reference_takes_no_memory_where_its_shard_already_is(ranks, keys, tmp_path):
    keys = keys | {"train.steps": 1, "runtime.count_tensors": True, "checkpoint.final": False}
    plan = {"actor_gen": at(1, dp=2), "ref_inf": at(0, dp=2), "actor_train": at(0)}
    shared = train(ranks, tmp_path / "shared", keys, plan).column("memory_gb")
    twin = shutil.copytree(keys["models.actor.path"], tmp_path / "twin")
    own = train(ranks, tmp_path / "own", keys | {"models.ref.path": twin}, plan).column("memory_gb")
    base = sum(piece.size for piece in shard_on(checked(keys).specs["actor"].base, at().layout, 0))
    saved = (np.array(own) - shared)[0] * 1e9 / (4 * base)
    assert saved == pytest.approx([1, 1, 0], abs=0.05)


@pytest.mark.parametrize(
    ("more", "plan"),
    [
        ({}, {"actor_gen": at(dp=2, offload=True), "rest": at(pp=2, micro_batch_tokens=90)}),
        pytest.param(
            {}, {"actor_gen": at(1, dp=2), "ref_inf": at(2), "rest": at(tp=2)}, marks=soak
        ),
        pytest.param(
            {"models.actor.lora_targets": "[q_proj,v_proj]", "models.actor.lora_rank": 64},
            {"actor_gen": at(tp=2), "rest": at(dp=2, recompute=True)},
            marks=soak,
        ),
        pytest.param(
            {"algorithm": "ppo", "models.critic.lora_rank": 32, "generation.lag": 1},
            {"actor_gen": at(2, prefetch=1), "critic_inf": at(1, dp=2), "rest": at(dp=2)},
            marks=soak,
        ),
    ],
)
def test_no_device_holds_more_than_printed(ranks, keys, tmp_path, more, plan):
    model = shutil.copytree(TINY, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | SIZES))
    keys = keys | {"models.actor.path": model, "models.actor.random_weights": True}
    keys |= {"runtime.count_tensors": True, "checkpoint.final": False, "checkpoint.every_steps": 0}
    keys |= {"train.steps": 2, "cluster.devices_per_node": 3, "generation.min_new_tokens": 8} | more
    run = train(ranks, tmp_path / "run", keys, plan)
    chosen = priced(keys, load_plan(run.folder.plan))
    measured = np.max(run.column("memory_gb"), axis=0)
    predicted = np.array(chosen.plan.predicted.peak_memory_gb[: len(measured)])
    assert chosen.untraced is None
    assert (predicted >= measured).all() and predicted.max() <= 1.15 * measured.max()


@pytest.mark.soak
def test_a_stale_run_resumes_under_another_plan(ranks, keys, tmp_path):
    keys = keys | {"generation.lag": 1, "generation.slices": 2, "train.steps": 5}
    keys |= {"train.minibatches": 2, "eval.path": keys["data.path"], "eval.every_steps": 2}
    unbroken = train_watched(ranks, tmp_path / "unbroken", keys)
    apart = {"actor_gen": at(0, tp=2, prefetch=1), "ref_inf": at(0, offload=True), "rest": at(2)}
    stopped = train_watched(ranks, tmp_path / "run", keys, apart, delays=1, stop_at=9)
    assert 0 < len(stopped.metrics) < 5
    other = {"actor_gen": at(2, prefetch=1, offload=True), "rest": at(pp=2)}
    resumed = train_watched(ranks, tmp_path / "run", keys, other, delays=2)
    assert_same_result(resumed, unbroken, ["actor"], weights=1e-4, steps=(5,))
    rewards = [[line["reward"] for line in run.evaluations] for run in (resumed, unbroken)]
    assert rewards[0] == pytest.approx(rewards[1])


@soak
@pytest.mark.parametrize("offload", [False, True])
def test_graphs_stay_valid_while_adapters_arrive_over_a_kept_base(ranks, keys, tmp_path, offload):
    keys = keys | {"generation.lag": 1, "train.steps": 4, "runtime.poison": True}
    keys |= {"generation.min_new_tokens": 8, "train.batch_size": 2}
    plan = {"actor_gen": at(1, prefetch=1, cache_tokens=256, offload=offload)}
    folder, devices = prepare(tmp_path / "cuda", keys | ON_CUDA, plan)
    _, log = ranks.run(devices, serve_with_slow_rounds, folder.path, os.environ["XDG_CACHE_HOME"])
    calls = [n for n, name in enumerate(log) if name == "call"]
    assert len(calls) >= 4 and "capture" in log and "capture" not in log[calls[1] :]
    assert offload or "second copy" in log
    ours, theirs = Finished(folder), train(ranks, tmp_path / "cpu", keys)
    assert ours.samples == theirs.samples
    assert difference(ours.saved("actor"), theirs.saved("actor")) < 1e-3


def test_a_resume_cannot_trade_the_base_for_another_reference(keys, tmp_path):
    other = save_with_many_ends(tmp_path / "other", seed=3)
    before, after = checked(keys), checked(keys | {"models.ref.path": other})
    sources = (sources_of(each.config, each.inputs) for each in (before, after))
    assert replaced(*sources) == ["models.ref.path"]


def test_a_moving_reference_is_refused(keys):
    with pytest.raises(InputError, match=r"train.ref_ema .*models.actor.lora_rank"):
        checked(keys | {"train.ref_ema": 0.1})
