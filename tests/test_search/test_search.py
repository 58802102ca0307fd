from dataclasses import replace
from math import inf
from random import Random

import pytest

from benchmarks.planner_problems import optimum, problem_of
from benchmarks.planner_search import LARGE
from search.advice import changed
from search.bounds import CandidateBound
from search.estimate.estimator import Estimator
from search.estimate.prediction import complete_plan
from search.plan.plan import check_plan
from search.planner import Planner, price
from search.seeding import seeds
from search.space import is_mesh
from tests.support.planning import on_h100, random_candidates

ALGORITHMS = ["ppo", "grpo", "remax", "dpo", "sft"]


def quickly(keys, model="llama-3.1-8b"):
    return Planner(on_h100(f"search.proposals=600 train.batch_size=64 {keys}", model))


@pytest.mark.parametrize(
    "keys",
    [
        "algorithm=ppo cluster.devices_per_node=2",
        "algorithm=grpo cluster.nodes=3 cluster.devices_per_node=1",
        "algorithm=remax cluster.devices_per_node=3",
        "algorithm=dpo cluster.devices_per_node=4 cluster.device_memory_gb=15",
    ],
)
def test_the_search_finds_the_optimum_of_enumeration(keys):
    problem = on_h100(keys)
    best = optimum(problem).step_seconds
    assert best * 0.9999 <= Planner(problem).search().best.step_seconds <= best * 1.01


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_search_lies_between_the_lower_bound_and_every_baseline(algorithm):
    planner = quickly(f"algorithm={algorithm} cluster.nodes=2")
    found = planner.search().best
    assert found.fits
    assert all(each.fits for each in planner.baselines.values())
    assert planner.lower_bound <= found.step_seconds * (1 + 1e-9)
    assert found.step_seconds <= min(each.step_seconds for each in planner.baselines.values())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_plan_beats_the_bounds(algorithm):
    planner = Planner(on_h100(f"algorithm={algorithm} cluster.nodes=2 cluster.devices_per_node=3"))
    own_bound = CandidateBound(planner.estimator)
    for candidate in random_candidates(planner.space, 300):
        seconds = planner.estimator.estimate(candidate).step_seconds * (1 + 1e-9)
        assert max(planner.lower_bound, own_bound(candidate)) <= seconds


def test_the_lower_bound_is_tighter_than_the_critical_path_and_the_total_work():
    planner = quickly("cluster.nodes=2")
    floors = dict(zip(planner.problem.graph.placed, planner.space.floors, strict=True))
    path = sum(min(floors[name].values()) for name in ("actor_gen", "ref_inf", "actor_train"))
    work = sum(min(size * seconds for size, seconds in each.items()) for each in floors.values())
    assert planner.lower_bound > max(path, work / 16)


@pytest.mark.parametrize("keys", ["cluster.nodes=3", "algorithm=remax", "algorithm=dpo"])
def test_seeding_ranks_by_the_bound_of_each_candidate(keys):
    planner = quickly(keys)
    space, bound = planner.space, CandidateBound(planner.estimator)
    found = seeds(space, Random(0), 40)
    assert len({candidate.layouts for _, candidate in found}) == len(found) > 20
    assert [least for least, _ in found] == sorted(least for least, _ in found)
    for least, candidate in found:
        assert all(is_mesh(planner.problem, layout.devices) for layout in candidate.layouts)
        # Its layouts may be a little slower than the fastest, to save memory.
        assert least * (1 - 1e-9) <= bound(candidate) <= least * 1.021


@pytest.mark.soak
def test_a_short_search_finds_as_good_a_plan_as_a_long_one():
    keys = f"{LARGE} cluster.nodes=16 train.batch_size=4096 search.early_stop=false"
    short, long = (
        Planner(problem_of(f"{keys} search.proposals={count} search.seconds=600")).search(seed)
        for seed, count in enumerate((3000, 15000))
    )
    assert short.best.step_seconds < 1.005 * long.best.step_seconds


def test_the_same_seed_gives_the_same_plan():
    # Too few proposals for seeding, so that chance alone decides.
    keys = "cluster.nodes=2 search.proposals=500"
    first, again, other = (quickly(f"{keys} seed={n}").search() for n in (1, 1, 2))
    assert first.best.candidate == again.best.candidate != other.best.candidate
    assert not first.timed_out


def test_the_clock_ends_a_search_with_a_plan_that_fits_and_a_true_bound():
    hurried, whole = quickly("cluster.nodes=4 search.seconds=1e-9"), quickly("cluster.nodes=4")
    found = hurried.search()
    assert found.timed_out
    assert found.best.fits
    assert hurried.lower_bound <= whole.lower_bound


@pytest.mark.parametrize(("nodes", "each"), [(3, 8), (5, 4), (3, 6)])
def test_any_cluster_gets_a_valid_plan_that_prices_the_same_again(nodes, each):
    planner = quickly(f"cluster.nodes={nodes} cluster.devices_per_node={each}")
    problem = planner.problem
    plan = complete_plan(planner.estimator, planner.search().best)
    check_plan(plan, problem.graph, problem.specs, problem.devices)
    assert all(is_mesh(problem, placement.layout.devices) for placement in plan.calls.values())
    again = price(problem, plan)
    assert complete_plan(again.estimator, again.estimate).predicted == plan.predicted


def test_a_limit_that_the_fastest_plan_breaks_gives_a_slower_plan_inside_it():
    free = quickly("cluster.device_memory_gb=200")
    fastest = complete_plan(free.estimator, free.search().best).predicted
    limit = 0.5 * max(fastest.peak_memory_gb)
    tight = Planner(changed(free.problem, "cluster", device_memory_gb=limit))
    inside = complete_plan(tight.estimator, tight.search().best).predicted
    assert max(inside.peak_memory_gb) <= limit
    assert inside.step_seconds > fastest.step_seconds


def test_the_heuristic_takes_the_largest_tp_and_the_least_pp_that_fits():
    planner = quickly("algorithm=sft cluster.nodes=8 cluster.device_memory_gb=38", "llama-3.1-70b")
    [layout] = planner.baselines["heuristic"].candidate.layouts
    assert (layout.dp, layout.tp, layout.pp) == (2, 8, 4)
    # Fewer stages would take a host optimizer.
    on_device = Estimator(planner.problem, {"actor_train": {"host_optimizer": False}})
    assert on_device.prices.call("actor_train", replace(layout, dp=4, pp=2)).floor == inf


@pytest.mark.soak
def test_split_does_not_stall_on_a_large_cluster():
    def seconds(nodes):
        problem = problem_of(f"{LARGE} cluster.nodes={nodes} train.batch_size={256 * nodes}")
        return Planner(problem, seconds=600).baselines["split"].step_seconds

    assert seconds(128) < 1.1 * seconds(16)


def test_split_gives_each_model_one_layout_on_devices_of_its_own():
    planner = quickly("cluster.nodes=3")
    placed = set(
        zip(planner.estimator.models, planner.baselines["split"].candidate.layouts, strict=True)
    )
    devices = [device for _, layout in placed for device in layout.devices]
    assert len(placed) == 3
    assert len(devices) == len(set(devices)) > 16
