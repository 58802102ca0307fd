"""The planner prices sequence parallelism and the host optimizer, and chooses them where due."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from conf.compose import compose
from search.costs.datasheet import datasheet
from search.costs.shard_sizes import parameters
from search.estimate.prediction import complete_plan
from search.plan.plan import Plan, load_plan, load_user_plan
from search.planner import Planner, price
from tests.support.data import save_rows
from tests.support.models import TINY
from tests.support.planning import at, on_h100, predict
from tests.support.runs import train
from toolkit.inputs.check import check_inputs, data_lengths
from toolkit.inputs.unused import unused_in_plan
from toolkit.planning import selection

ONE_GPU = "algorithm=grpo cluster.devices_per_node=1 generation.max_new_tokens=256"
LONG = "algorithm=sft train.batch_size=8 workload.response_tokens=32000"
SIZES = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 6, "head_dim": 16}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 300}
SIZES |= {"max_position_embeddings": 1024}
ANSWERS = "cd" * 9, "ef" * 9
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"architectures": ["MixtralForCausalLM"], "intermediate_size": 48}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def searched(problem):
    planner = Planner(problem)
    best = planner.search().best
    assert best.fits and planner.lower_bound <= best.step_seconds
    return complete_plan(planner.estimator, best)


def from_file(problem, tmp_path, **calls):
    (path := tmp_path / "plan.json").write_text(json.dumps({"format": 1, "calls": calls}))
    priced = price(problem, *load_user_plan(path, problem.graph))
    return complete_plan(priced.estimator, priced.estimate), priced.estimate.fits


@pytest.mark.parametrize("host_gb", [128, 256])
def test_8b_trains_in_full_on_one_gpu_with_its_optimizer_on_the_host(host_gb):
    problem = on_h100(f"{ONE_GPU} cluster.host_memory_gb={host_gb}", "qwen3-8b")
    plan, state_gb = searched(problem), 12e-9 * parameters(problem.specs["actor"])
    assert plan.calls["actor_train"].host_optimizer and not plan.calls["actor_train"].offload
    # A checkpoint takes a snapshot only where the host can hold the state twice.
    assert plan.predicted.saves_in_place == (host_gb < 2 * state_gb)
    copies = 1 if plan.predicted.saves_in_place else 2
    assert 0 < plan.predicted.host_memory_gb_per_node - copies * state_gb < 25
    # Training waits only if there is no snapshot: after each half hour, and the steps in flight.
    predicted = plan.predicted
    steps = -(-1800 // predicted.step_seconds) + 2
    waits = predicted.run_seconds(steps) - steps * predicted.step_seconds
    assert waits == pytest.approx((2 - copies) * predicted.save_seconds, abs=1e-6)


def test_a_host_that_cannot_hold_the_state_gets_no_plan():
    problem = on_h100(f"{ONE_GPU} cluster.host_memory_gb=64", "qwen3-8b")
    assert not Planner(problem).search().best.fits


def test_an_optimizer_stays_on_a_device_with_room_for_it():
    plan = searched(on_h100(f"{ONE_GPU} train.batch_size=2"))
    assert not plan.calls["actor_train"].host_optimizer


@pytest.mark.parametrize("updates", [1, 4])
def test_every_update_streams_the_whole_state(updates):
    problem = on_h100(f"algorithm=sft cluster.devices_per_node=2 train.minibatches={updates}")
    device, host = (predict(problem, at(dp=2, host_optimizer=on)) for on in (False, True))
    state = 12 * parameters(problem.specs["actor"]) / 2
    added = host.step_seconds - device.step_seconds
    assert added == pytest.approx(updates * state / problem.profile.rates.streaming, rel=0.05)
    freed = device.peak_memory_gb[0] - host.peak_memory_gb[0]
    assert freed == pytest.approx(state / 1e9, rel=0.05)


def test_70b_trains_on_64k_tokens_only_with_sequence_parallelism():
    keys = "algorithm=sft cluster.nodes=8 train.batch_size=64 workload.response_tokens=65280"
    problem = on_h100(keys, "llama-3.1-70b")
    found = searched(problem).calls["actor_train"]
    assert found.sequence_parallel
    without = replace(found, sequence_parallel=False, recompute=True, recompute_above=None)
    assert not price(problem, Plan(calls={"actor_train": without})).estimate.fits


def test_a_plan_file_gets_them_only_where_it_is_silent_and_memory_is_short(tmp_path):
    def chosen(keys, **given):
        problem = on_h100(f"cluster.devices_per_node=4 {keys}", "llama-3.1-8b")
        plan, fits = from_file(problem, tmp_path, actor_train={"tp": 4, **given})
        own = plan.calls["actor_train"]
        return own.sequence_parallel, own.host_optimizer, fits

    assert chosen("algorithm=sft train.batch_size=8") == (False, False, True)
    tight = f"{LONG} cluster.device_memory_gb=26"
    assert chosen(tight) == (True, True, True)
    assert chosen(tight, sequence_parallel=False) == (False, True, False)
    assert chosen(tight, host_optimizer=False) == (True, False, False)
    assert chosen(tight, offload=True) == (True, False, False)


def test_settings_without_effect_are_named():
    both = {"sequence_parallel": True, "host_optimizer": True}
    calls = {
        "actor_gen": at(tp=2, **both),
        "ref_inf": at(tp=2, sequence_parallel=True),
        "actor_train": at(offload=True, **both),
    }
    sentences = unused_in_plan(Plan(calls=calls), on_h100("algorithm=grpo").graph)
    assert [each.split(" has no effect")[0].removeprefix("the plan's ") for each in sentences] == [
        "sequence_parallel for actor_gen",
        "host_optimizer for actor_gen",
        "sequence_parallel for actor_train",
        "offload for actor_train",
    ]


@pytest.mark.parametrize(
    "placement",
    [
        at(tp=8, recompute=True, sequence_parallel=True),
        soak(at(tp=4, pp=2, recompute=True, recompute_above=9000, sequence_parallel=True)),
    ],
)
def test_the_closed_forms_are_a_little_over_the_traced_memory(placement):
    problem = on_h100(LONG)
    task = problem.config, problem.graph, problem.specs, problem.profile
    traced = selection.price_plan(*task, Plan(calls={"actor_train": placement}))
    ranked = predict(problem, placement).peak_memory_gb
    assert traced.untraced is None
    assert 1 <= max(ranked) / max(traced.plan.predicted.peak_memory_gb) < 1.15


@pytest.mark.parametrize(
    ("setting", "keys", "config", "plain"),
    [
        ("sequence_parallel", {}, {}, at(tp=3, recompute=True)),
        ("host_optimizer", {}, {}, at(recompute=True)),
        soak("sequence_parallel", {"algorithm": "rm"}, {}, at(tp=2, pp=2, micro_batch_tokens=1)),
        soak("sequence_parallel", {"models.actor.lora_rank": 4}, {}, at(tp=3)),
        soak("sequence_parallel", {}, EXPERTS, at(dp=2, ep=2, tp=2)),
        soak("host_optimizer", {"runtime.dtype": "bfloat16"}, EXPERTS, at(dp=2, ep=2)),
    ],
)
def test_live_bytes_fall_as_predicted(ranks, tmp_path, setting, keys, config, plain):
    model = shutil.copytree(TINY, tmp_path / "model")
    tiny = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(tiny | SIZES | config))
    columns = ("chosen", "rejected") if keys.get("algorithm") == "rm" else ("completion",)
    rows = [
        {"prompt": "ab" * (150 + n), **dict(zip(columns, ANSWERS, strict=False))} for n in range(2)
    ]
    keys = {"algorithm": "sft", "train.batch_size": 2, "train.steps": 1, **keys}
    keys |= {"models.actor.path": model, "models.actor.random_weights": True}
    keys |= {"data.path": save_rows(tmp_path / "rows.jsonl", rows), "checkpoint.final": False}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": plain.layout.size}
    checked = check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))
    task = checked.config, checked.graph, checked.specs, datasheet(checked.config)

    def weighed(on):
        run = train(ranks, tmp_path / str(on), keys, {"rest": replace(plain, **{setting: on})})
        plan, lengths = load_plan(run.folder.plan), data_lengths(checked.inputs)
        chosen = selection.price_plan(*task, plan, lengths)
        assert chosen.untraced is None
        return np.array([run.column("memory_gb")[0], chosen.plan.predicted.peak_memory_gb])

    without, (measured, predicted) = weighed(False), weighed(True)
    assert (predicted >= measured).all()
    fall, predicted_fall = without.max(axis=1) - (measured.max(), predicted.max())
    print(f"{setting}: {without[0].max() * 1e3:.2f} MB fall by {fall * 1e3:.2f}", end=", ")
    print(f"and by {predicted_fall * 1e3:.2f} as predicted")
    assert fall > 0.05 * without[0].max()
    assert fall == pytest.approx(predicted_fall, rel=0.15)
