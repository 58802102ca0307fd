"""The estimator's shortcuts, held against the code that the runtime runs."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.control.dispatch import Dispatcher, Task
from runtime.transport.mpi import Message
from search.costs.shard_sizes import elements
from search.estimate.batches import SampleStats, ladder
from search.estimate.estimator import Estimator
from search.estimate.lengths import Lengths
from search.estimate.reallocation import reallocation
from search.estimate.resident_memory import ResidentMemory
from search.exact.replay import reallocation_seconds
from search.plan import batching
from search.plan.graph import Kind
from search.plan.placement import Layout
from search.plan.routes import routes
from search.plan.schedule import Hazards, compile_schedule, step_actions
from search.plan.shards import shard_on
from search.space import Space
from tests.support.planning import layouts, on_h100, random_candidates, specs

CLUSTER = on_h100("cluster.nodes=3 cluster.devices_per_node=4")


@given(specs(), layouts())
def test_each_ranks_parameters_are_those_of_the_shard_map(spec, layout):
    for device in layout.devices:
        _, stage, part = layout.coordinate(device)
        held = sum(piece.size for piece in shard_on(spec, layout, device))
        assert elements(spec, layout.tp, layout.pp)[stage, part] == held


@given(st.lists(layouts(), min_size=5, max_size=5))
def test_each_group_of_a_plan_counts_as_one_communicator(chosen):
    groups = {range(12), range(4), range(4, 8), range(8, 12)}
    for name, layout in zip(CLUSTER.graph.placed, chosen, strict=True):
        groups |= layout.collective_groups(trains=CLUSTER.graph.calls[name].kind is Kind.TRAIN)
    counts = [sum(device in group for group in groups) for device in range(12)]
    assert ResidentMemory(CLUSTER).communicators(tuple(chosen)) == pytest.approx(
        np.array(counts) * 0.6e9
    )


@settings(max_examples=60)
@given(specs(), layouts(), layouts())
def test_a_reallocation_is_priced_with_the_bytes_of_its_routes(spec, home, copy):
    found = [route for bucket in routes(spec, home, copy, 4, 10**9) for route in bucket]
    moved = sum(2 * (r.stop - r.start) for r in found if r.source != r.target)
    entering = sum(2 * (r.stop - r.start) for r in found if r.source // 4 != r.target // 4)
    priced = reallocation(CLUSTER, spec, home, copy)
    # Uneven parts cut each parameter at a slightly different share.
    even = all(spec.layers[0].attention.kv_heads % layout.tp == 0 for layout in (home, copy))
    slack = (0.03 if even else 0.12) * 2 * elements(spec, copy.tp, copy.pp).sum() * copy.dp
    assert priced.moved_bytes == pytest.approx(moved, abs=slack)
    assert priced.entering_bytes == pytest.approx(entering, abs=slack)


def replayed_seconds(problem, spec, home, copy):
    """Each rank works through its batches in order, and a transfer needs both its ends."""
    network, per_node = problem.profile.network, problem.devices_per_node
    buckets = routes(spec, home, copy, per_node, int(problem.config.runtime.bucket_mb * 1e6 / 2))
    clock = defaultdict(float)
    for bucket, before in zip([*buckets, []], [[], *buckets], strict=True):
        batch = [r for r in bucket if not r.relayed] + [r for r in before if r.relayed]
        batch = [route for route in batch if route.source != route.target]
        load = Counter()
        for r in batch:
            far = r.source // per_node != r.target // per_node
            seconds = 2 * (r.stop - r.start) / (network.across if far else network.within).bandwidth
            load["out", far, r.source] += seconds
            load["in", far, r.target] += seconds
        ends = defaultdict(float)
        for r in batch:
            far = r.source // per_node != r.target // per_node
            end = max(clock[r.source], clock[r.target])
            end += max(load["out", far, r.source], load["in", far, r.target])
            ends.update({device: max(ends[device], end) for device in (r.source, r.target)})
        clock.update(ends)
    return max(clock.values())


@pytest.mark.parametrize(
    ("home", "copy"),
    [
        (Layout(tp=4, pp=3), Layout(dp=3, tp=4)),
        (Layout(tp=2, pp=6), Layout(dp=12)),
        (Layout(dp=3, tp=4), Layout(dp=6, tp=2)),
        (Layout(dp=2, tp=2), Layout(first_device=4, dp=2, tp=4)),
        (Layout(pp=4), Layout(first_device=8, pp=4)),
    ],
)
def test_a_reallocation_takes_about_as_long_as_a_replay_of_its_routes(home, copy):
    problem = on_h100("cluster.nodes=3 cluster.devices_per_node=4", "llama-2-13b")
    spec = problem.specs["actor"]
    ratio = reallocation(problem, spec, home, copy).seconds / replayed_seconds(
        problem, spec, home, copy
    )
    assert 0.75 < ratio < 1.5
    # The exact price is that replay, with the links' latencies and the local copies.
    exact = reallocation_seconds(problem, spec, home, copy)
    assert 1 < exact / replayed_seconds(problem, spec, home, copy) < 1.25


def real_micro_batches(prompts, responses, per_row, together, dp, limit):
    units = batching.make_units(
        range(len(responses)),
        np.repeat(prompts, per_row),
        responses,
        per_row,
        whole_rows=together > 1,
    )
    return [batching.micro_batches(own, limit) for own in batching.balance(units, dp)]


@given(st.integers(1, 40), st.sampled_from([(1, 1), (2, 2), (4, 1)]), st.integers(1, 4), st.data())
def test_micro_batches_of_equal_samples_are_those_of_the_runtime(rows, grouping, dp, data):
    (per_row, together), limit = grouping, data.draw(st.integers(10, 900))
    real = real_micro_batches([30] * rows, [20] * rows * per_row, per_row, together, dp, limit)
    samples = SampleStats(
        count=rows * per_row,
        per_row=per_row,
        together=together,
        prompts=Lengths.fixed(30),
        responses=Lengths.fixed(20),
    )
    priced = samples.replica(dp).micro_batches(np.array([limit]))
    assert priced.max_tokens >= max(batching.tokens_of(each) for own in real for each in own)
    max_work = max(sum(map(batching.tokens_of, own)) for own in real)
    exact = per_row == together
    assert priced.count * priced.tokens == pytest.approx(max_work, rel=1e-9 if exact else 0.25)
    assert priced.count == pytest.approx(max(map(len, real)), rel=0 if exact else 0.5)


@given(st.integers(1, 30), st.sampled_from([1, 4]), st.integers(1, 4), st.data())
def test_no_micro_batch_of_unequal_samples_is_larger_than_priced(rows, per_row, dp, data):
    prompts = data.draw(st.lists(st.integers(1, 60), min_size=rows, max_size=rows))
    count, limit = rows * per_row, data.draw(st.integers(10, 2000))
    responses = data.draw(st.lists(st.integers(1, 40), min_size=count, max_size=count))
    real = real_micro_batches(prompts, responses, per_row, 1, dp, limit)
    samples = SampleStats(
        count=count,
        per_row=per_row,
        together=1,
        prompts=Lengths.of(np.array(prompts)),
        responses=Lengths.fixed(40).within(1, 40),
    )
    priced = samples.replica(dp).micro_batches(np.array([limit]))
    assert priced.max_tokens >= max(batching.tokens_of(each) for own in real for each in own)


@given(
    st.sampled_from([(1, 1), (2, 2), (4, 1)]),
    st.tuples(*[st.integers(1, most) for most in (12, 3, 4, 4, 600)]),
    st.integers(0, 1000),
)
def test_no_step_of_known_lengths_holds_more_than_priced(grouping, sizes, seed):
    (per_row, together), (rows, parts, dp, stages, limit) = grouping, sizes
    random = np.random.default_rng(seed)
    prompts, responses = (
        random.integers(1, 60, (3, rows)),
        random.integers(1, 90, (3, rows, per_row)),
    )
    samples = SampleStats(
        count=rows * per_row,
        per_row=per_row,
        together=together,
        prompts=Lengths.of(prompts),
        responses=Lengths.of(responses),
        longest_rows=tuple(np.sort(prompts + responses.sum(axis=2)).max(axis=0)[::-1]),
    )
    priced = samples.part(parts).replica(dp).micro_batches(np.array([limit]))
    in_flight = priced.max_in_flight(stages)[0, 0] * priced.max_tokens
    for asked, answered in zip(prompts, responses, strict=True):
        lengths = np.repeat(asked, per_row), answered.ravel()
        units = batching.make_units(
            range(samples.count), *lengths, per_row, whole_rows=together > 1
        )
        for minibatch in batching.minibatches(units, parts):
            for own in batching.balance(minibatch, dp):
                batches = batching.micro_batches(own, limit)
                for batch in batches if per_row > 1 else ():
                    gathered = sum(unit.prompt_tokens * len(unit.samples) for unit in batch)
                    assert gathered <= priced.max_gathered_tokens * (1 + 1e-9)
                real = sorted(map(batching.tokens_of, batches))
                assert max(real, default=0) <= priced.max_tokens
                assert sum(real[-stages:]) <= in_flight * (1 + 1e-9)


def through_a_pipeline(seconds, stages):
    """A stage keeps a micro-batch until the next stage takes it."""
    free = [0.0] * (stages + 1)
    for each in seconds:
        now = free[0]
        for stage in range(stages):
            now = free[stage] = max(now + each, free[stage + 1])
    return now


@pytest.mark.parametrize(("rows", "per_row", "together"), [(8, 2, 2), (64, 1, 1), (16, 8, 1)])
@pytest.mark.parametrize("stages", [2, 8])
def test_a_pipeline_of_unequal_samples_takes_as_long_as_a_replay(rows, per_row, together, stages):
    prompts, responses = Lengths.lognormal(200, 0.7), Lengths.lognormal(400, 0.7)
    samples = SampleStats(
        count=rows * per_row,
        per_row=per_row,
        together=together,
        prompts=prompts,
        responses=responses,
    )
    limits, draw = samples.limits(ladder(samples.units)), np.random.default_rng(0).choice

    def replay(limit):
        lengths = draw(prompts.quantiles, rows), draw(responses.quantiles, rows * per_row)
        [real] = real_micro_batches(*lengths, per_row, together, 1, limit)
        return through_a_pipeline(map(batching.tokens_of, real), stages)

    priced = samples.micro_batches(limits)
    slots = priced.count + (stages - 1) * priced.longest(0)
    replayed = [np.mean([replay(limit) for _ in range(20)]) for limit in limits]
    assert slots * priced.tokens == pytest.approx(replayed, rel=0.2)


class NoTransport:
    size = 0

    def send(self, *message):
        pass

    def flush(self):
        pass


def dispatched_step_seconds(schedule, seconds, host_rank, steps=24):
    """The runtime's dispatcher on a made-up clock, with two steps in flight."""
    dispatcher, hazards = Dispatcher(NoTransport()), Hazards()
    tasks, ends, now, finished, added = defaultdict(list), {}, 0.0, [], 0
    while len(finished) < steps:
        while added < min(steps, len(finished) + 2):
            for action, step in step_actions(
                schedule, added, first=not added, last=added == steps - 1
            ):
                ranks = action.devices or (host_rank,)
                task = Task(
                    name=action.name, ranks=ranks, lanes=action.lanes, job="", requests=list
                )
                task.waits_for = hazards.add(task.number, action)
                tasks[step].append(dispatcher.add(task))
            added += 1
        dispatcher.issue()
        for task in dispatcher.running.values():
            ends.setdefault(task.number, now + seconds[task.name])
        task = min(dispatcher.running.values(), key=lambda each: ends[each.number])
        now = ends[task.number]
        for rank in task.ranks:
            body = {"task": task.number, "reply": {}, "seconds": 0}
            dispatcher.complete(Message(rank, "done", body, memoryview(b"")))
        while len(finished) < added and all(task.done for task in tasks[len(finished)]):
            finished.append(now)
    return (finished[-3] - finished[-13]) / 10


@pytest.mark.parametrize("keys", ["", "algorithm=dpo", "algorithm=grpo train.ref_ema=0.1"])
def test_the_simulated_step_is_that_of_the_runtimes_dispatcher(keys):
    problem = on_h100(f"cluster.devices_per_node=4 {keys}")
    estimator, errors = Estimator(problem), []
    for candidate in random_candidates(Space(estimator), 200)[::5]:
        estimate = estimator.estimate(candidate)
        times = zip(
            estimate.timeline.actions, estimate.timing.starts, estimate.timing.ends, strict=True
        )
        seconds = {action.name: end - start for action, start, end in times}
        schedule = compile_schedule(problem.graph, candidate.plan(problem.graph))
        errors.append(estimate.step_seconds / dispatched_step_seconds(schedule, seconds, 3) - 1)
    assert np.abs(errors).max() < 0.01


@pytest.mark.parametrize("keys", ["", "algorithm=remax", "algorithm=grpo train.ref_ema=0.1"])
def test_a_remembered_timeline_gives_what_a_new_one_does(keys):
    problem = on_h100(f"cluster.devices_per_node=3 {keys}")
    estimator = Estimator(problem)
    candidates = random_candidates(Space(estimator), 400)
    # The same schedules in other layouts, so that timelines are in fact shared.
    candidates += [
        s._replace(layouts=tuple(flipped(each) for each in s.layouts)) for s in candidates
    ]
    remembered = [estimator.estimate(candidate) for candidate in candidates]
    assert len({id(each.timeline) for each in remembered}) < len(set(candidates)) * 0.7
    for candidate, old in zip(candidates, remembered, strict=True):
        estimator._timelines.clear()
        new = estimator.estimate(candidate)
        assert new.step_seconds == old.step_seconds
        assert (new.used == old.used).all()


def flipped(layout):
    return replace(layout, tp=layout.pp, pp=layout.tp)
