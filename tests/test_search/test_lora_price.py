"""What LoRA means to the graph, the schedule and the estimator."""

from dataclasses import replace

import pytest

from benchmarks.planner_problems import optimum
from profiler import cache
from search.bounds import CandidateBound
from search.costs.profile import layer_kinds
from search.costs.roofline import layer_costs, roofline
from search.costs.shard_sizes import parameters, trained_parameters
from search.estimate.prediction import fullest
from search.estimate.reallocation import reallocation
from search.plan.placement import Layout
from search.plan.plan import Plan
from search.plan.routes import routes
from search.plan.schedule import Hazards, compile_schedule
from search.planner import Planner, price
from tests.support.planning import at, on_h100, predict, random_candidates

LORA = "algorithm=grpo models.actor.lora_rank=16"


@pytest.mark.parametrize(
    ("keys", "is_base"),
    [
        ("", True),
        ("models.ref.path=llama-3.2-1b", True),
        ("models.ref.path=llama-3.2-3b", False),
        ("models.ref.random_weights=true", False),
        ("models.actor.lora_rank=0", False),
        ("algorithm=ppo models.actor.lora_rank=0 models.critic.lora_rank=16", False),
    ],
)
def test_the_reference_is_the_base_only_if_it_has_the_same_weights(keys, is_base):
    graph = on_h100(f"{LORA} {keys}" if "ppo" not in keys else keys).graph
    call = graph.calls["ref_inf"]
    assert (call.model, call.base_only) == (("actor", True) if is_base else ("ref", False))
    assert ("ref" in graph.models) is not is_base


def test_the_reference_waits_for_no_update_and_gets_no_reallocation():
    graph = on_h100("algorithm=dpo models.actor.lora_rank=16").graph
    for place in (at(), at(1), at(dp=2)):
        actions = compile_schedule(graph, Plan(calls={"ref_inf": place, "actor_train": at()}))
        assert [action.name for action in actions] == ["ref_inf", "actor_train"]
        hazards = Hazards()
        assert [hazards.add(n, action) for n, action in enumerate(actions * 2)][2] == {0}


def test_frozen_weights_are_held_once_and_have_no_gradient_or_state():
    problem = on_h100(f"{LORA} train.batch_size=1", "llama-3.1-8b")
    spec, small = problem.specs["actor"], at(micro_batch_tokens=1, recompute=True)
    priced = price(problem, Plan(calls=dict.fromkeys(problem.graph.placed, small)))
    parts, adapters = fullest(priced.estimator, priced.estimate).parts, trained_parameters(spec)
    assert adapters == 41_943_040  # As PEFT counts them.
    assert parts["weights"] == pytest.approx(2 * parameters(spec) / 1e9, rel=1e-3)
    assert parts["optimizer state"] == pytest.approx(12 * adapters / 1e9, rel=1e-3)
    assert sum(parts.values()) < 22 and "copies of weights" not in parts


def test_a_base_in_another_layout_is_held_throughout_or_waits_on_the_host():
    problem = on_h100(f"{LORA} cluster.devices_per_node=2", "llama-3.1-8b")
    base_gb = 2 * parameters(problem.specs["actor"].base) / 1e9
    same = predict(problem, at(tp=2))
    kept, away = (
        predict(problem, at(tp=2), actor_gen=at(dp=2, offload=each)) for each in (False, True)
    )
    more = [each.memory_gb["actor_train"] - same.memory_gb["actor_train"] for each in (kept, away)]
    assert more == pytest.approx([base_gb / 0.95, 0], abs=0.3)
    hosted = away.host_memory_gb_per_node - kept.host_memory_gb_per_node
    assert hosted == pytest.approx(2 * base_gb, rel=0.01)
    assert away.seconds["reload base of actor_gen"] > base_gb / 50
    assert kept.seconds["reallocate actor_gen"] < 0.01
    # The reference finds its shard in generation's base.
    beside = predict(problem, at(tp=2), actor_gen=at(dp=2), ref_inf=at(1))
    assert beside.memory_gb["actor_train"] == pytest.approx(kept.memory_gb["actor_train"])


def test_training_is_cheaper_and_decoding_dearer_and_the_reference_the_same():
    full, lora = (
        predict(on_h100(f"algorithm=grpo models.actor.lora_rank={n}", "qwen3-8b"), at(tp=4))
        for n in (0, 16)
    )
    ratios = {name: lora.seconds[name] / seconds for name, seconds in full.seconds.items()}
    assert 0.66 < ratios["actor_train"] < 0.95 and 1.02 < ratios["actor_gen"] < 1.7
    assert ratios["ref_inf"] == pytest.approx(1)
    assert lora.save_seconds < full.save_seconds / 50 < lora.export_seconds


@pytest.mark.parametrize("copy", [Layout(first_device=4, dp=4), Layout(first_device=4, pp=4)])
def test_the_closed_form_moves_the_adapters_bytes(copy):
    problem, home = on_h100(LORA), Layout(tp=2, pp=2)
    spec = problem.specs["actor"]
    moved = sum(r.stop - r.start for bucket in routes(spec, home, copy, 8, 10**8) for r in bucket)
    assert moved == copy.dp * trained_parameters(spec)
    assert reallocation(problem, spec, home, copy).moved_bytes == pytest.approx(2 * moved)


def test_a_profile_that_measured_only_the_base_prices_lora_from_that():
    problem = on_h100(LORA)
    spec, sheet = problem.specs["actor"], problem.profile
    [(key, kind)] = layer_kinds(spec.base).items()
    slow = replace(costs := roofline(sheet, kind, 1), backward=costs.backward.scaled(3))
    profile = replace(sheet, layers={key: (slow,)})
    assert cache.missing(profile, [spec]) == [spec]
    assert cache.missing(None, [spec]) == [spec.base, spec]
    ours, theirs = (layer_costs(each, spec, 1).backward(1024) for each in (profile, sheet))
    assert ours == pytest.approx(3 * theirs)


@pytest.mark.parametrize("keys", ["algorithm=dpo", "algorithm=ppo models.critic.lora_rank=8"])
def test_no_plan_beats_the_bounds(keys):
    planner = Planner(on_h100(f"{keys} models.actor.lora_rank=16 cluster.devices_per_node=4"))
    own_bound, candidates = CandidateBound(planner.estimator), random_candidates(planner.space, 200)
    assert any(base.offload for each in candidates for base in planner.estimator.bases(each))
    for candidate in candidates:
        seconds = planner.estimator.estimate(candidate).step_seconds * (1 + 1e-9)
        assert max(planner.lower_bound, own_bound(candidate)) <= seconds


def test_the_search_finds_the_optimum_of_enumeration():
    problem = on_h100(f"{LORA} cluster.devices_per_node=2 cluster.device_memory_gb=9")
    best = optimum(problem).step_seconds
    assert best * 0.9999 <= Planner(problem).search().best.step_seconds <= best * 1.01


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        ("algorithm=grpo cluster.devices_per_node=1", "qwen3-8b"),
        ("algorithm=dpo cluster.nodes=2 cluster.devices_per_node=4", "llama-3.1-70b"),
    ],
)
def test_large_models_fit_on_few_gpus_with_nothing_on_the_host(keys, model):
    planner = Planner(on_h100(f"{keys} models.actor.lora_rank=32 search.proposals=500", model))
    best = planner.search().best
    assert best.fits and best.step_seconds < 1.15 * planner.lower_bound
    assert not any(best.candidate.offload) and not best.candidate.host_optimizer
