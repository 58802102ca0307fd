"""The costs of mixtures of experts follow real routing and routes, and the search chooses ep."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from benchmarks.planner_problems import optimum
from profiler.grid import grid_for
from profiler.request import ProfileRequest
from search.costs import constants as const
from search.costs.expert_load import ExpertLoad
from search.costs.network import Traffic
from search.costs.profile import layer_key, layer_kinds
from search.costs.roofline import layer_costs, roofline
from search.costs.shard_sizes import layer_elements
from search.estimate.passes import update_seconds
from search.estimate.prediction import complete_plan
from search.estimate.reallocation import reallocation
from search.estimate.resident_memory import ResidentMemory
from search.estimate.stages import StageCosts
from search.exact.pricing import exactly
from search.plan.graph import Kind
from search.plan.model.lora import Lora
from search.plan.model.sublayers import SwiGLU
from search.plan.placement import Layout
from search.plan.plan import Plan, check_plan, load_user_plan
from search.plan.routes import routes
from search.planner import Planner, price
from tests.support.planning import at, on_h100, predict
from toolkit.api.results import CallEstimate
from toolkit.planning import display, selection

QWEN = on_h100("algorithm=grpo cluster.nodes=2", "qwen3-30b-a3b")
SPEC = QWEN.specs["actor"]


def with_layers(problem, *layers):
    spec = replace(problem.specs["actor"], layers=layers)
    return replace(problem, specs=dict.fromkeys(problem.specs, spec))


def shallow(keys, depth=2):
    return with_layers(on_h100(keys, "qwen3-30b-a3b"), *SPEC.layers[:depth])


def dense(layer, width):
    return layer._replace(mlp=SwiGLU(hidden=SPEC.hidden, norm=layer.mlp.norm, width=width))


@pytest.mark.parametrize(("tp", "ep", "tokens"), [(1, 1, 3), (8, 1, 1), (2, 4, 4), (1, 8, 128)])
@pytest.mark.parametrize("even", [True, False])
def test_the_busiest_ranks_load_is_that_of_drawn_routing(tp, ep, tokens, even):
    experts, random = SPEC.experts, np.random.default_rng(0)
    spread = 0 if even else const.EXPERT_LOAD_STD
    logits = random.normal(0, spread, (60, 1, 128)) + random.gumbel(size=(60, ep * tokens, 128))
    # [draws, tokens, ranks, own experts]
    chosen = (logits >= np.sort(logits)[..., -8, None]).reshape(60, ep * tokens, tp * ep, -1)
    load = ExpertLoad(experts, tp, ep, even)
    assert load.rows(tokens) == pytest.approx(chosen.sum((1, 3)).max(1).mean(), rel=0.1)
    assert load.touched(tokens) == pytest.approx(chosen.any(1).sum(2).max(1).mean(), rel=0.15)
    if tokens > 100:
        received = chosen.any(3).sum(1).max(1).mean()
        assert load.received * tokens == pytest.approx(received, rel=0.05)


def test_a_decode_step_reads_only_the_experts_that_its_batch_touches():
    profile, costs = QWEN.profile, roofline(QWEN.profile, SPEC, 1)
    all_of_them = 2 * layer_elements(SPEC, Layout()).experts / profile.rates.memory
    assert all_of_them / 16 < costs.decode(1) < all_of_them / 4
    assert all_of_them < costs.decode(256) < 1.5 * all_of_them


def test_a_long_pass_costs_its_active_flops_and_a_short_one_far_more():
    active = replace(SPEC, layers=(dense(SPEC.layers[0], 8 * 768),))
    ratio = [
        roofline(QWEN.profile, SPEC, 1).forward(n) / roofline(QWEN.profile, active, 1).forward(n)
        for n in (32768, 256)
    ]
    assert 1 < ratio[0] < 1.6
    assert ratio[1] > 3


def test_an_all_to_all_is_slower_across_nodes_and_gains_nothing_from_their_devices():
    def traffic(ep, tp=1):
        return Traffic(QWEN.profile.network, Layout(dp=ep, tp=tp, ep=ep), 8)

    assert traffic(1).all_to_all(1e9) == 0
    assert traffic(8).all_to_all(1e9) == pytest.approx(7 / 8 * 1e9 / 370e9, rel=0.02)
    for split in (traffic(16), traffic(2, tp=8)):
        assert split.all_to_all(1e9) == pytest.approx(0.5e9 / 47e9, rel=0.02)


def test_experts_gradients_are_reduced_only_between_replicas_that_hold_the_same():
    def waiting(ep):
        stages = StageCosts(QWEN, QWEN.graph.calls["actor_train"], Layout(dp=8, ep=ep))
        return update_seconds(stages, 0.0)[1]

    assert waiting(8) < 0.1 * waiting(1) < waiting(4) < waiting(2) < 0.5 * waiting(1)


@pytest.mark.parametrize(
    ("home", "copy"),
    [
        (Layout(dp=8, ep=8), Layout(tp=4, dp=2)),
        (Layout(dp=4, ep=4, pp=2), Layout(first_device=4, dp=6, ep=3, tp=2)),
        (Layout(dp=6, ep=6, tp=2), Layout(first_device=8, dp=4, ep=2, pp=2)),
        (Layout(dp=8, ep=4), Layout(first_device=2, dp=8, ep=4)),
    ],
)
def test_moving_experts_is_priced_with_the_bytes_of_the_routes(home, copy):
    spec = replace(SPEC, layers=(SPEC.layers[0], dense(SPEC.layers[0], 6144), SPEC.layers[0]))
    found = [route for bucket in routes(spec, home, copy, 8, 10**12) for route in bucket]
    moved = sum(2 * (r.stop - r.start) for r in found if r.source != r.target)
    entering = sum(2 * (r.stop - r.start) for r in found if r.source // 8 != r.target // 8)
    priced = reallocation(QWEN, spec, home, copy)
    assert priced.moved_bytes == pytest.approx(moved, rel=0.01)
    assert priced.entering_bytes == pytest.approx(entering, rel=0.01)


def test_the_groups_of_ep_and_edp_count_as_communicators():
    layouts = Layout(dp=4, tp=2, ep=2), Layout(dp=16, ep=8), Layout(dp=8, tp=2, ep=4)
    groups = {range(16), range(8), range(8, 16)}
    for name, layout in zip(QWEN.graph.placed, layouts, strict=True):
        groups |= layout.collective_groups(trains=QWEN.graph.calls[name].kind is Kind.TRAIN)
    counts = np.array([sum(device in group for group in groups) for device in range(16)])
    assert ResidentMemory(QWEN).communicators(layouts) == pytest.approx(counts * 0.6e9)


def test_replicas_in_lockstep_wait_for_each_others_long_samples():
    def over_no_ep(spread):
        lengths = f"workload.response_tokens=3000 workload.response_spread={spread}"
        problem = shallow(f"algorithm=sft train.batch_size=64 {lengths}", depth=8)
        found = []
        for ep in (1, 8):
            placement = at(dp=8, ep=ep, micro_batch_tokens=4096, recompute=False)
            ranked = price(problem, Plan(calls={"actor_train": placement}))
            found.append([each.estimate.step_seconds for each in (ranked, exactly(ranked))])
        return np.divide(*found[::-1])

    assert (over_no_ep(1) > 1.1 * over_no_ep(0)).all()


def test_a_stage_of_heavier_layers_sets_the_pipelines_pace():
    light, heavy = dense(SPEC.layers[0], 256), SPEC.layers[0]
    problem = on_h100("algorithm=rm train.batch_size=512", "qwen3-30b-a3b")
    [model] = problem.specs

    def seconds(*layers):
        specs = {model: replace(problem.specs[model], layers=layers)}
        placement = at(pp=3, micro_batch_tokens=8192, recompute=False)
        return predict(replace(problem, specs=specs), placement).step_seconds

    assert seconds(*[light] * 2, *[heavy] * 2, *[light] * 2) > 1.1 * seconds(
        heavy, light, heavy, light, light, light
    )


def test_the_search_finds_the_optimum_which_has_ep():
    problem = shallow("algorithm=dpo cluster.devices_per_node=4 train.batch_size=32", depth=6)
    planner = Planner(problem)
    found, best = planner.search().best, optimum(problem)
    assert planner.lower_bound <= best.step_seconds * 1.0001
    assert found.step_seconds <= best.step_seconds * 1.01
    assert any(layout.ep > 1 for layout in found.candidate.layouts)


def test_a_dense_model_beside_one_with_experts_gets_no_ep():
    keys = "algorithm=grpo cluster.nodes=2 models.reward.path=qwen3-0.6b search.proposals=600"
    problem = on_h100(keys, "qwen3-30b-a3b")
    planner = Planner(problem)
    for estimate in [planner.search().best, *planner.baselines.values()]:
        check_plan(estimate.candidate.plan(problem.graph), problem.graph, problem.specs, 16)
    for name in ("heuristic", "uniform"):
        assert planner.baselines[name].fits
    assert planner.baselines["uniform"].candidate.layouts[-1].ep > 1


@pytest.mark.parametrize(
    ("entry", "memory_gb", "splits", "fits"),
    [({}, 80, False, True), ({}, 20, True, True), ({"ep": 1}, 20, False, False)],
)
def test_a_plan_file_without_ep_gets_one_only_if_it_needs_it(
    tmp_path, entry, memory_gb, splits, fits
):
    problem = shallow(f"algorithm=sft cluster.device_memory_gb={memory_gb}", depth=4)
    calls = {"actor_train": {"dp": 8, **entry}}
    (path := tmp_path / "plan.json").write_text(json.dumps({"format": 1, "calls": calls}))
    priced = price(problem, *load_user_plan(path, problem.graph))
    layout = complete_plan(priced.estimator, priced.estimate).calls["actor_train"].layout
    assert (layout.dp, layout.ep > 1, priced.estimate.fits) == (8, splits, fits)


def test_a_plans_table_and_json_show_ep(monkeypatch, capsys):
    monkeypatch.setattr(selection, "traced", lambda ranked: (ranked, None))
    problem = shallow("algorithm=sft")
    task = problem.config, problem.graph, problem.specs, problem.profile
    chosen = selection.price_plan(*task, Plan(calls={"actor_train": at(dp=8, ep=4)}))
    display.show(chosen)
    printed = " ".join(capsys.readouterr().out.split())
    assert "dp tp pp ep tokens" in printed
    assert "actor_train 0-7 8 1 1 4 4,096" in printed
    assert msgspec.convert(chosen.summary()["calls"]["actor_train"], CallEstimate).ep == 4


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "mixtral-8x7b"])
def test_profiling_experts_is_short_and_fits_the_device(tmp_path, model):
    problem = on_h100("algorithm=grpo cluster.nodes=2", model)
    spec, profile = problem.specs["actor"], problem.profile
    request = ProfileRequest(config=problem.config, specs=[spec], target=Path("profile"))
    request.save(tmp_path / "request.json")
    assert ProfileRequest.load(tmp_path / "request.json") == request
    assert [(each.tp, each.ep) for each in request.ep_layouts(spec)] == [(1, 8), (2, 4), (4, 2)]
    assert request.seconds < 150
    grid = grid_for(profile, spec, request.traffic(profile, spec, 1))
    weights = layer_elements(spec, Layout()).total
    # Weights, two sets of gradients, and the optimizer's state.
    assert max(22 * grid.layers, 2 * grid.decode_layers) * weights < profile.memory_gb * 1e9 / 2


def test_a_split_that_was_not_measured_is_scaled_from_one_with_an_all_to_all():
    [key] = layer_kinds(SPEC)

    def slowed(tp, ep, factor):
        costs = roofline(QWEN.profile, SPEC, tp, ep, even=True)
        return replace(costs, forward=costs.forward.scaled(factor), kept_bytes=1.0)

    profile = replace(QWEN.profile, layers={key: (slowed(2, 1, 2), slowed(1, 8, 3))})
    for ep, factor in ((1, 2), (2, 3)):
        found, derived = layer_costs(profile, SPEC, 2, ep), roofline(QWEN.profile, SPEC, 2, ep)
        assert found.forward(4096) == pytest.approx(factor * derived.forward(4096))
        assert found.kept_bytes == derived.kept_bytes


def test_a_profile_tells_a_fused_adapter_from_one_of_twice_the_rank():
    targets = ("gate_up_proj",), ("gate_proj", "up_proj")
    single, double = (SPEC.with_lora(Lora(rank=4, targets=each)) for each in targets)
    assert single.layers[0].mlp.lora.modules == double.layers[0].mlp.lora.modules
    assert layer_key(single, single.layers[0]) != layer_key(double, double.layers[0])
