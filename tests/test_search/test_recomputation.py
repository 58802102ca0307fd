"""Long micro-batches recompute, short ones do not, and the planner's memory covers all lengths."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import InputError
from profiler.footprint import footprint
from runtime.model.block import Block
from search.estimate.stages import StageCosts
from search.exact.memory import Probe, working_bytes
from search.exact.pricing import exactly
from search.exact.steps import RowTokens
from search.plan.kernels import TWINS
from search.plan.placement import KEEP_ALL
from search.plan.plan import Plan, load_plan, load_user_plan
from search.plan.recomputation import Recomputation
from search.planner import price
from tests.support.data import save_rows
from tests.support.models import TINY
from tests.support.planning import at, on_h100
from tests.support.runs import difference, train
from tests.test_search.test_traced_memory import SIZES, priced

LONG_TAIL = (
    "algorithm=grpo train.batch_size=256 workload.prompt_tokens=300 "
    "workload.response_tokens=1500 workload.response_spread=0.5"
)


def above(tokens, **settings):
    return at(recompute=True, recompute_above=tokens, **settings)


@given(st.integers(1, 50_000), st.integers(1, 130), st.integers(5, 60), st.integers(1, 200_000))
def test_a_micro_batch_recomputes_the_fewest_layers_that_keep_it_within_the_budget(
    keep_tokens, layers, ratio, tokens
):
    def memory(tokens, recomputed):
        return tokens * ((layers - recomputed + 1) * ratio + recomputed)

    rule = Recomputation(keep_tokens=keep_tokens, layers=layers, ratio=ratio)
    enough = (n for n in range(layers) if memory(tokens, n) <= memory(keep_tokens, 0))
    assert rule.recomputed(tokens) == (fewest := next(enough, layers))
    assert (fewest == 0) == (tokens <= keep_tokens)
    assert fewest == layers or tokens <= rule.longest(fewest)
    assert fewest == 0 or tokens > rule.longest(fewest - 1)
    assert replace(rule, keep_tokens=0).recomputed(tokens) == layers
    assert replace(rule, keep_tokens=KEEP_ALL).recomputed(tokens) == 0


def chosen(tmp_path, entry, limit=30_000):
    """The settings and the exact seconds of training, for its entry in a plan file."""
    problem = on_h100(f"{LONG_TAIL} generation.max_new_tokens={limit}", "qwen3-8b")
    calls = {name: {"tp": 8} for name in problem.graph.placed}
    calls["actor_train"] = {"dp": 4, "tp": 2, **entry}
    (path := tmp_path / "plan.yaml").write_text(json.dumps({"format": 1, "calls": calls}))
    exact = exactly(price(problem, *load_user_plan(path)))
    options, pick = exact.options["actor_train"]
    return options.settings(pick), options.seconds[pick]


def test_a_high_limit_hardly_slows_training(tmp_path):
    (_, low), (settings, high) = chosen(tmp_path, {}, 6000), chosen(tmp_path, {})
    assert 4000 < settings["recompute_above"] < 30_000
    assert high < 1.03 * low
    assert chosen(tmp_path, {"recompute": True})[1] > 1.12 * low


@pytest.mark.parametrize(
    ("entry", "recompute", "tokens"),
    [
        ({"recompute": True}, True, None),
        ({"recompute": False}, False, None),
        ({"recompute_above": None}, True, None),
        ({"recompute_above": 2000}, True, 2000),
        ({"recompute": True, "recompute_above": 2000}, True, 2000),
    ],
)
def test_a_plan_file_pins_recomputation(tmp_path, entry, recompute, tokens):
    settings, _ = chosen(tmp_path, entry)
    assert (settings["recompute"], settings["recompute_above"]) == (recompute, tokens)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"recompute": False, "recompute_above": 9}, "recompute_above=9, and recompute: false"),
        ({"recompute_above": 0}, "actor_train.recompute_above"),
    ],
)
def test_a_threshold_that_cannot_be_meant_is_refused(tmp_path, entry, said):
    with pytest.raises(InputError, match=said):
        chosen(tmp_path, entry)


def small_model(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    tiny = json.loads((model / "config.json").read_text())
    sizes = SIZES | {"num_hidden_layers": 7, "max_position_embeddings": 4096}
    (model / "config.json").write_text(json.dumps(tiny | sizes))
    return model


def test_no_length_up_to_the_limit_needs_more_memory_than_priced(tmp_path, monkeypatch):
    keys = "algorithm=grpo runtime.kernels=torch workload.prompt_tokens=20 train.batch_size=4"
    keys += " generation.samples_per_prompt=2 generation.max_new_tokens=1500"
    problem, placement = on_h100(keys, small_model(tmp_path)), above(500, micro_batch_tokens=300)
    call, again = problem.graph.calls["actor_train"], []

    def trace(problem, probes):
        return [footprint(problem.config, TWINS, probe) for probe in probes]

    def noted(block, *arguments, recompute=Block.recompute_backward):
        again[-1].append(block.layer)
        recompute(block, *arguments)

    stages = StageCosts(problem, call, placement.layout)
    [bound], _ = working_bytes(stages, placement, trace)
    ranked = price(problem, Plan(calls=dict.fromkeys(problem.graph.placed, placement)))
    monkeypatch.setattr(Block, "recompute_backward", noted)
    peaks = []
    for tokens in stages.recomputation(500, 7).longest(np.arange(6)).astype(int).tolist():
        again.append([])
        batch = (RowTokens(20, (min(1500, tokens - 20),)),)
        peaks += trace(problem, [Probe(call, stages.spec, placement, 0, batch, 1, None)])
    assert again == [list(reversed(range(n))) for n in range(6)]
    assert max(each.peak for each in peaks) <= bound <= ranked.options[call.name][0].work.item()


@pytest.mark.soak
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}, {"pp": 3}])
def test_a_few_long_samples_give_the_same_gradient_in_less_memory(ranks, tmp_path, layout):
    lengths = [400, 150, 90, 400, 220, *range(5, 60, 5)]
    rows = [{"prompt": "ab", "completion": "cd" * (each // 2)} for each in lengths]
    keys = {"algorithm": "sft", "data.path": save_rows(tmp_path / "rows.jsonl", rows)}
    keys |= {"models.actor.path": small_model(tmp_path), "models.actor.random_weights": True}
    keys |= {"train.batch_size": 16, "train.steps": 1, "train.beta1": 0}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": 4}
    layout = layout | {"micro_batch_tokens": 100}
    kept = train(ranks, tmp_path / "kept", keys, {"rest": at(**layout)})
    run = train(ranks, tmp_path / "run", keys, {"rest": above(120, **layout)})
    assert difference(run.saved("actor", "exp_avg"), kept.saved("actor", "exp_avg")) < 1e-6

    [measured], [without] = run.column("memory_gb"), kept.column("memory_gb")
    predicted = priced(keys, load_plan(run.folder.plan)).plan.predicted.peak_memory_gb
    predicted = np.array(predicted[: len(measured)])
    assert max(measured) < 0.85 * max(without)
    assert (predicted >= measured).all()
    # The price allows for any length up to the longest, and for any order in the pipeline. The
    # real order, shortest first, keeps less in flight.
    assert predicted.max() <= 1.3 * max(measured)


@pytest.mark.soak
@pytest.mark.parametrize("spread", [1.5, pytest.param(0, marks=pytest.mark.soak)])
def test_generated_answers_of_any_lengths_fit_the_priced_memory(ranks, tmp_path, spread):
    rows = [{"prompt": "ab" * (n + 4)} for n in range(4)]
    keys = {"algorithm": "grpo", "data.path": save_rows(tmp_path / "rows.jsonl", rows)}
    keys |= {"models.actor.path": small_model(tmp_path), "models.actor.random_weights": True}
    keys |= {"train.batch_size": 4, "train.steps": 1, "train.kl_coef": 0, "reward.fn": "letters"}
    keys |= {"generation.samples_per_prompt": 4, "generation.max_new_tokens": 160}
    keys |= {"workload.response_tokens": 45, "workload.response_spread": spread}
    keys |= {"workload.force_lengths": True, "checkpoint.final": False}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": 5}
    plan = {"actor_train": above(60, dp=2, pp=2, micro_batch_tokens=90), "actor_gen": at(4)}
    run = train(ranks, tmp_path / "run", keys, plan)
    [measured] = run.column("memory_gb")
    predicted = priced(keys, load_plan(run.folder.plan)).plan.predicted.peak_memory_gb
    assert (np.array(predicted[:4]) >= measured[:4]).all()
