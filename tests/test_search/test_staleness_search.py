from collections import defaultdict
from functools import cache
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planner_problems import optimum
from search.bounds import CandidateBound
from search.cycles import Cycles
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimator
from search.estimate.timeline import Timeline
from search.plan.graph import Call, Graph, HeadKind, Kind
from search.plan.placement import Layout
from search.plan.schedule import STEPS_IN_FLIGHT, Hazards, compile_schedule, step_actions
from search.plan.staleness import Staleness
from search.planner import Planner
from search.seeding import seeds
from tests.support.planning import at, on_h100, predict, random_candidates

LONG = "workload.response_tokens=2000 workload.response_spread=1 generation.max_new_tokens=8000"


@st.composite
def graphs(draw):
    """Any calls on up to three models, each reading some of the keys before it."""
    models, calls = "abc"[: draw(st.integers(1, 3))], []

    def add(kind, model=None):
        name = f"call{len(calls)}"
        keys = [key for call in calls for key in call.writes]
        reads = draw(st.sets(st.sampled_from(keys))) if kind is not Kind.GENERATE else ()
        writes = {} if kind is Kind.TRAIN else {name: "tokens"}
        fields = {"reads": tuple(sorted(reads)), "writes": writes, "response": "call0"}
        calls.append(Call(name=name, kind=kind, model=model, **fields))

    add(Kind.GENERATE, "a")
    kinds = st.sampled_from([Kind.GENERATE, Kind.INFER, Kind.FUNCTION])
    for kind in draw(st.lists(kinds, max_size=4)):
        add(kind, None if kind is Kind.FUNCTION else draw(st.sampled_from(models)))
    trained = models[: draw(st.integers(1, len(models)))]
    for model in trained:
        add(Kind.TRAIN, model)
    if frozen := sorted({call.model for call in calls if call.model} - set(trained)):
        calls += [Call(name="ema", kind=Kind.EMA, model=frozen[0], source="a")] * draw(
            st.booleans()
        )
    return Graph(
        name="any",
        data="prompts",
        calls={call.name: call for call in calls},
        heads=dict.fromkeys(models, HeadKind.LM),
        main_model="a",
        staleness=Staleness(slices=draw(st.integers(1, 3)), lag=draw(st.integers(0, 3))),
    )


@st.composite
def schedules(draw):
    """A graph, a candidate on six devices, its actions, and the seconds of each."""
    graph, order = draw(graphs()), []
    while waiting := [name for name in graph.placed if name not in order]:
        ready = [name for name in waiting if not graph.ancestors[name].intersection(waiting)]
        order.append(draw(st.sampled_from(ready)))
    axis = draw(st.sampled_from(["dp", "tp"]))
    layouts = st.builds(Layout, first_device=st.integers(0, 4), **{axis: st.integers(1, 2)})
    each = (layouts, st.booleans(), st.integers(0, 2))
    candidate = Candidate(*(draw(st.tuples(*[one] * len(order))) for one in each), tuple(order))
    actions = compile_schedule(graph, candidate.plan(graph))
    seconds = [draw(st.floats(0.1, 10)) * (1 if a.verb == "call" else 0.1) for a in actions]
    return graph, candidate, actions, seconds


def dispatch(actions, seconds, steps):
    """Each (action, step)'s start and end, by the master's rules and from a run's first step."""
    hazards, took = Hazards(), {a.name: s for a, s in zip(actions, seconds, strict=True)}
    ends, free, started, done, times = [], defaultdict(int), defaultdict(int), defaultdict(int), {}
    for step in range(steps):
        for action, served in step_actions(actions, step, first=step == 0, last=False):
            places = action.devices or action.lanes
            lanes = [(place, lane) for place in places for lane in action.lanes]
            start = max(
                done[served - STEPS_IN_FLIGHT],
                *(ends[other] for other in hazards.add(len(ends), action)),
                *(free[lane] for lane in lanes),
                *(started[place] for place in places),
            )
            ends.append(end := start + took[action.name])
            free.update(dict.fromkeys(lanes, end))
            started.update(dict.fromkeys(places, start))
            done[served] = max(done[served], end)
            times[action.name, served] = start, end
    return times


@settings(max_examples=150)
@given(schedules())
def test_no_cycle_of_any_graph_outlasts_its_step(drawn):
    graph, candidate, actions, seconds = drawn
    step = Timeline(actions).run(seconds, seconds, None).step_seconds * (1 + 1e-9)
    took = {action.name: each for action, each in zip(actions, seconds, strict=True)}
    order = [graph.placed.index(name) for name in candidate.order]
    masks = [sum(1 << device for device in layout.devices) for layout in candidate.layouts]
    own, cycles = [took[name] for name in graph.placed], Cycles(graph, graph.placed)
    assert max(own) <= (bound := cycles.bound(order, own, masks)) <= step
    assert cycles.bound(order, [*np.array(own)[:, None]], [*np.array(masks)[:, None]]) == [bound]
    every = [took[name] for name in graph.order]
    assert Cycles(graph, graph.order).bound(range(len(every)), every, [0] * len(every)) <= step


@settings(max_examples=100)
@given(schedules())
def test_the_timeline_has_the_pace_and_the_copies_of_a_long_run(drawn):
    _, _, actions, seconds = drawn
    timeline, times = Timeline(actions), dispatch(actions, seconds, 91)
    pace = max(times[a.name, 90][1] - times[a.name, 30][1] for a in actions) / 60
    assert timeline.run(seconds, seconds, None).step_seconds == pytest.approx(pace, rel=5e-3)
    for column, filler in enumerate(actions[n] for n in timeline.fillers):
        later, reloads = actions[actions.index(filler) :] + actions, filler.verb == "reload"
        freers = (a for a in later if (a.verb == "offload" if reloads else a.frees_copy))
        freer = next(a for a in freers if (a.model, a.layout) == (filler.model, filler.layout))
        lives = [(times[filler.name, s][0], times[freer.name, s][1]) for s in range(12)]
        for row, action in enumerate(actions):
            for step in range(9) if set(action.devices) & set(filler.layout.devices) else ():
                start, end = times[action.name, step]
                during = [(first, last) for first, last in lives if first < end and start < last]
                at_once = (sum(a <= moment < b for a, b in during) for moment, _ in during)
                alive = max(at_once, default=0) if reloads else len(during)
                assert alive <= timeline.held[row, column]


def test_a_model_that_leaves_and_comes_back_during_one_call_is_counted_once():
    problem = on_h100("algorithm=grpo cluster.devices_per_node=1")
    staying = predict(problem).peak_memory_gb
    for prefetch in range(4):
        moving = predict(problem, ref_inf=at(offload=True, prefetch=prefetch)).peak_memory_gb
        assert moving <= staying


@cache
def planner_of(keys):
    return Planner(on_h100(f"cluster.nodes=2 cluster.devices_per_node=3 {keys}"))


STALE = [
    "algorithm=ppo generation.lag=1 train.minibatches=2",
    "algorithm=grpo generation.lag=2 generation.slices=3 train.ref_ema=0.1",
    f"algorithm=grpo generation.slices=4 train.minibatches=2 {LONG}",
    "algorithm=remax generation.lag=1 generation.slices=2 workload.reward_seconds=0.01",
]


@pytest.mark.parametrize("keys", STALE)
def test_no_stale_plan_beats_the_bounds(keys):
    planner = planner_of(keys)
    bound, seeded = CandidateBound(planner.estimator), seeds(planner.space, Random(0), 30)
    for least, candidate in [*seeded, *((0, c) for c in random_candidates(planner.space, 200))]:
        seconds = planner.estimator.estimate(candidate).step_seconds * (1 + 1e-9)
        assert max(planner.lower_bound, bound(candidate), least) <= seconds


@pytest.mark.soak
@settings(max_examples=12)
@given(
    st.sampled_from(["grpo", "ppo", "remax"]),
    *(st.integers(*limits) for limits in ((1, 4), (0, 2), (1, 2), (4, 64))),
)
def test_the_best_plan_for_long_tails_is_not_below_the_lower_bound(
    algorithm, slices, lag, minibatches, rows
):
    planner = planner_of(
        f"algorithm={algorithm} generation.slices={slices} generation.lag={lag} {LONG} "
        f"train.minibatches={minibatches} train.batch_size={rows} search.proposals=600"
    )
    assert planner.lower_bound <= planner.search().best.step_seconds


def test_the_lower_bound_holds_where_more_devices_barely_speed_up_generation():
    keys = "algorithm=grpo train.kl_coef=0 cluster.nodes=4 train.batch_size=128 generation.lag=1"
    keys += f" {LONG} workload.response_tokens=4000 generation.max_new_tokens=30000"
    planner = Planner(on_h100(f"{keys} generation.slices=4 train.minibatches=2", "qwen2.5-7b"))
    best = planner.search().best.step_seconds
    assert 0.8 * best < planner.lower_bound <= best


@pytest.mark.parametrize("keys", STALE[:2])
def test_candidates_that_share_a_timeline_would_each_make_the_same(keys):
    planner = planner_of(keys)
    estimator, graph, timelines = planner.estimator, planner.problem.graph, set()
    for candidate in (candidates := set(random_candidates(planner.space, 400))):
        shared = estimator.estimate(candidate).timeline
        own = Timeline(compile_schedule(graph, candidate.plan(graph)))
        assert (own._waits, own.held.tolist()) == (shared._waits, shared.held.tolist())
        timelines.add(shared)
    assert len(timelines) < len(candidates)


@pytest.mark.soak
@pytest.mark.parametrize(
    "keys",
    [
        "algorithm=grpo cluster.nodes=3 cluster.devices_per_node=1 generation.lag=1",
        "algorithm=grpo cluster.devices_per_node=3 generation.lag=2 train.minibatches=2",
        "algorithm=remax cluster.devices_per_node=3 generation.lag=1 generation.slices=2",
    ],
)
def test_the_search_finds_the_optimum_of_enumeration_with_a_lag(keys):
    problem = on_h100(f"{keys} train.batch_size=8")
    best = optimum(problem).step_seconds
    assert best * 0.9999 <= Planner(problem).search().best.step_seconds <= best * 1.01


def test_a_second_copy_hides_the_reallocation_and_takes_memory():
    problem = on_h100("algorithm=grpo generation.lag=1 train.batch_size=2")
    single, double = (predict(problem, actor_gen=at(1, prefetch=n)) for n in (0, 1))
    generating, moving = single.seconds["actor_gen"], single.seconds["reallocate actor_gen"]
    assert single.step_seconds == pytest.approx(generating + moving)
    weights = Estimator(problem).resident.weights("actor", Layout())[0] / 1e9
    # Only the transfer is hidden. The round itself maps its graphs' address, and copies to it.
    mapping = problem.mapping_seconds(weights * 1e9)
    assert generating + mapping < double.step_seconds < generating + 1.2 * mapping
    assert double.step_seconds == pytest.approx(double.seconds["actor_gen"])
    assert double.step_seconds < single.step_seconds
    assert weights <= double.peak_memory_gb[1] - single.peak_memory_gb[1] < 1.1 * weights


def test_with_a_lag_the_search_finds_the_best_split_of_the_nodes():
    keys = f"algorithm=grpo cluster.nodes=5 generation.lag=1 train.minibatches=2 {LONG}"
    planner = Planner(on_h100(f"{keys} train.batch_size=64 search.proposals=2400", "qwen2.5-7b"))
    graph, found = planner.problem.graph, planner.search().best
    for estimate in (found, planner.baselines["split"]):
        meshes = dict(
            zip(graph.placed, (a.devices for a in estimate.candidate.layouts), strict=True)
        )
        assert not set(meshes["actor_gen"]) & set(meshes["actor_train"])
    assert planner.lower_bound <= found.step_seconds
    for nodes in range(1, 5):
        rest, own = at(dp=4 * nodes, tp=2), at(8 * nodes, dp=10 - 2 * nodes, tp=4)
        by_hand = predict(planner.problem, rest, actor_gen=own)
        assert found.step_seconds <= 1.01 * by_hand.step_seconds
