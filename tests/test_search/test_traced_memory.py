"""A printed plan's memory comes from the real layers, and covers what a run's tensors take."""

import json
import shutil
from random import Random

import numpy as np
import pytest

from conf.compose import compose
from profiler.footprint import footprint
from runtime.model.block import Block
from search.costs import constants as const
from search.costs.datasheet import datasheet
from search.exact.memory import Untraceable
from search.plan.kernels import TWINS
from search.plan.plan import Plan, load_plan
from tests.support.data import save_rows
from tests.support.models import TINY
from tests.support.planning import at, on_h100, predict, priced
from tests.support.runs import train
from toolkit.inputs.check import check_inputs, data_lengths
from toolkit.planning import selection, tracer

SFT = "algorithm=sft train.batch_size=8 cluster.devices_per_node=1"
SIZES = {"hidden_size": 96, "intermediate_size": 400, "num_hidden_layers": 4, "head_dim": 16}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 900}
SMOLLM3 = {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 12}
SMOLLM3 |= {"no_rope_layers": [1, 0, 1, 0], "tie_word_embeddings": True, "pad_token_id": 0}
SMOLLM3 |= {"architectures": ["SmolLM3ForCausalLM"]}


def printed(problem, placement=None):
    task = problem.config, problem.graph, problem.specs, problem.profile
    if placement is None:
        return selection.choose_plan(*task)
    return selection.price_plan(*task, Plan(calls=dict.fromkeys(problem.graph.placed, placement)))


def test_the_closed_forms_have_no_say_in_the_printed_memory(monkeypatch):
    problem = on_h100("algorithm=grpo train.batch_size=4 cluster.devices_per_node=2")
    placement = at(pp=2, micro_batch_tokens=1024)
    usual, ranked = printed(problem, placement), predict(problem, placement)
    monkeypatch.setattr(const, "CLOSED_FORM_MARGIN", 0.1)
    assert predict(problem, placement).memory_gb != ranked.memory_gb
    assert printed(problem, placement).plan.predicted.memory_gb == usual.plan.predicted.memory_gb
    assert usual.untraced is None


def test_a_tensor_that_a_layer_starts_to_keep_shows_in_the_printed_memory(monkeypatch):
    def in_this_process(problem, probes):
        return [footprint(problem.config, TWINS, probe) for probe in probes]

    def wasteful(block, x, context, forward=Block.__call__):
        output = forward(block, x, context)
        output.waste = x.new_empty(10**8 // x.element_size())
        return output

    monkeypatch.setattr(tracer, "trace", in_this_process)
    problem = on_h100(f"{SFT} runtime.kernels=torch")
    placement = at(micro_batch_tokens=4096, recompute=False)
    before = printed(problem, placement).peak.parts["gradients and activations"]
    monkeypatch.setattr(Block, "__call__", wasteful)
    after = printed(problem, placement).peak.parts["gradients and activations"]
    assert after - before == pytest.approx(0.1 * len(problem.specs["actor"].layers), rel=0.03)


def test_a_plan_that_only_the_closed_forms_find_room_for_is_replaced(monkeypatch):
    monkeypatch.setattr(const, "CLOSED_FORM_MARGIN", 0.5)
    chosen = printed(on_h100(f"{SFT} train.batch_size=64 cluster.device_memory_gb=30"))
    assert chosen.peak.total <= 30
    assert any("needed more memory than estimated" in note for note in chosen.notes)


def test_where_the_layers_cannot_be_traced_the_plan_says_so(monkeypatch):
    def fail(problem, probes):
        raise Untraceable("no Triton")

    monkeypatch.setattr(tracer, "trace", fail)
    problem = on_h100(SFT)
    chosen = printed(problem, at())
    assert chosen.plan.predicted.memory_gb == predict(problem).memory_gb
    assert any("(no Triton)" in note and "may be too low" in note for note in chosen.notes)


def test_a_child_that_has_ended_is_replaced_and_answers_are_cached(tmp_path, monkeypatch):
    problem = on_h100(f"{SFT} cache_dir={tmp_path}")
    tracer.child().kill()
    first = printed(problem, at())
    assert first.untraced is None
    monkeypatch.setattr(tracer, "child", None)
    assert printed(problem, at()).plan == first.plan


@pytest.mark.parametrize(
    ("keys", "config", "plan"),
    [
        ("algorithm=sft", {}, {"rest": at(pp=3, micro_batch_tokens=120)}),
        ("algorithm=rm", {}, {"rest": at(dp=2, micro_batch_tokens=300, recompute=True)}),
        ("algorithm=dpo", SMOLLM3, {"rest": at(pp=2, micro_batch_tokens=200), "ref_inf": at(2)}),
        (
            "algorithm=grpo generation.samples_per_prompt=4 generation.top_p=0.9",
            SMOLLM3,
            {"rest": at(micro_batch_tokens=250), "actor_gen": at(1), "ref_inf": at(2)},
        ),
        (
            "algorithm=ppo train.minibatches=2 generation.samples_per_prompt=2",
            {},
            {"rest": at(pp=2, micro_batch_tokens=90), "actor_gen": at(2, cache_tokens=400)},
        ),
    ],
)
def test_no_device_holds_more_than_printed_on_unequal_rows(ranks, tmp_path, keys, config, plan):
    model, random = shutil.copytree(TINY, tmp_path / "model"), Random(0)
    tiny = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(tiny | SIZES | config))
    columns = ("prompt", "completion") if "sft" in keys else ("prompt", "chosen", "rejected")
    ends = list(zip(columns, "cde", strict=False))
    rows = [{name: "ab" * random.randint(1, 25) + end for name, end in ends} for _ in range(24)]
    keys = dict(key.split("=") for key in keys.split())
    keys |= {"models.actor.path": model, "models.actor.random_weights": True}
    keys |= {"data.path": save_rows(tmp_path / "rows.jsonl", rows), "checkpoint.final": False}
    keys |= {"train.batch_size": 8, "train.steps": 2, "generation.max_new_tokens": 10}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": 3}
    if keys["algorithm"] in ("grpo", "ppo"):
        keys["reward.fn"] = "letters"
    run = train(ranks, tmp_path / "run", keys, plan)

    chosen = priced(keys, load_plan(run.folder.plan))
    measured = np.max(run.column("memory_gb"), axis=0)
    predicted = np.array(chosen.plan.predicted.peak_memory_gb[: len(measured)])
    assert chosen.untraced is None
    assert (predicted >= measured).all()
    assert predicted.max() <= 1.15 * measured.max()


def with_one_long_prompt(tmp_path, keys):
    """Held-out data hides which rows meet in a step, so the longest prompt may be in any."""
    model = shutil.copytree(TINY, tmp_path / "model")
    tiny = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(tiny | SIZES | {"vocab_size": 20_000}))
    rows = [{"prompt": "ab" * (1 if n else 100), "completion": "cd" * 10} for n in range(32)]
    data = save_rows(tmp_path / "rows.jsonl", rows)
    keys |= {"models.actor.path": model, "models.actor.random_weights": True}
    return keys | {"data.path": data, "eval.path": data, "checkpoint.final": False}


def test_a_micro_batch_of_short_prompts_has_room_for_its_logits(ranks, tmp_path):
    keys = {"algorithm": "sft", "train.steps": 2, "train.batch_size": 16}
    keys = with_one_long_prompt(tmp_path, keys | {"runtime.count_tensors": True})
    run = train(ranks, tmp_path / "run", keys, {"rest": at(micro_batch_tokens=250)})
    predicted = priced(keys, load_plan(run.folder.plan)).plan.predicted
    assert max(predicted.peak_memory_gb) >= max(run.column("peak_memory_gb"))


def test_held_out_data_never_lowers_the_memory_of_decoding(tmp_path):
    keys = {"algorithm": "remax", "reward.fn": "letters", "generation.max_new_tokens": 8}
    keys = with_one_long_prompt(tmp_path, keys | {"train.batch_size": 32, "train.steps": 1})
    calls = dict.fromkeys(("actor_gen", "actor_greedy_gen"), at(cache_tokens=800))
    plan = Plan(calls=calls | {"actor_train": at()})
    known, hidden = (
        priced(each, plan).plan.predicted.memory_gb["actor_gen"]
        for each in (keys | {"eval.path": "null"}, keys)
    )
    assert hidden >= known


def test_held_out_prompts_that_are_longer_than_any_in_training_count_in_memory(tmp_path):
    keys = with_one_long_prompt(tmp_path, {"algorithm": "sft", "train.batch_size": 2})
    short = [{"prompt": "ab", "completion": "cd" * 10}] * 8
    keys["data.path"] = save_rows(tmp_path / "short.jsonl", short)
    checked = check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))
    task = checked.config, checked.graph, checked.specs, datasheet(checked.config)
    both = data_lengths(checked.inputs)
    short, held_out, long = (
        predict(selection.build_problem(*task, rows)) for rows in (both.data, both, both.held_out)
    )
    assert held_out.memory_gb == long.memory_gb
    assert held_out.memory_gb["actor_train"] > short.memory_gb["actor_train"]
    assert held_out.step_seconds == pytest.approx(short.step_seconds, rel=0.01)
