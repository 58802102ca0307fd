"""Replays real micro-batches through a pipeline, and real routes over the links."""

from collections import defaultdict
from itertools import islice

import numpy as np

from search.estimate.batches import MicroBatches, SampleStats
from search.estimate.passes import PassCosts, inference_pass, training_passes, update_seconds
from search.estimate.problem import Problem
from search.estimate.stages import StageCosts
from search.exact.steps import MicroBatch, Totals, by_pass, tokens_in, typical_steps
from search.plan.graph import Kind
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout, Placement
from search.plan.routes import exchanges, routes
from search.plan.sample_cost import SampleCost

# The slowest dp replica is taken to be among so many with the highest cost, or the most tokens.
_REPLICAS_REPLAYED = 4


def call_seconds(stages: StageCosts, placement: Placement) -> float:
    """An infer or train call, as the mean over some steps. A minibatch waits for all replicas.

    The replicas of an ep group count as one, whose passes take as long as their longest.
    """
    problem, call, layout = stages.problem, stages.call, stages.layout
    samples, steps = problem.samples(call), typical_steps(problem, call)
    division = problem.minibatches(call), layout.dp, placement.micro_batch_tokens
    cost = SampleCost.of(call, stages.spec, placement)
    minibatches = [
        by_pass(replicas, layout.ep)
        for step in steps
        for replicas in step.batched(samples, *division, cost, _REPLICAS_REPLAYED, layout.ep)
        if replicas
    ]
    flat = [together for replicas in minibatches for own in replicas for together in own]
    batches = stages.fed(unfed := _as_arrays(samples, flat))
    if trains := call.kind is Kind.TRAIN:
        layers = stages.layers[:, None]
        recomputed = stages.recomputation(placement.keep_tokens, layers).recomputed(unfed.tokens)
        passes = training_passes(stages, batches, recomputed / layers)
        # The gradients are reduced during each replica's last backward pass.
        ends = np.cumsum([len(own) for replicas in minibatches for own in replicas]) - 1
        update = sum(update_seconds(stages, np.mean(np.asarray(passes[1].block)[0, ends])))
    else:
        passes, update = (inference_pass(stages, batches),) * 2, 0
    slowest_hop, all_hops = stages.traffic.hops(batches.tokens * stages.stream_bytes)
    hops = np.broadcast_arrays(slowest_hop, (1 + trains) * all_hops - slowest_hop, batches.tokens)
    by_batch = zip(*(_by_stage(stages, each) for each in passes), *hops[:2], strict=True)

    def replica(count: int) -> float:
        forward, backward, sending, filling = zip(*islice(by_batch, count), strict=True)
        computing = one_forward_one_backward(forward, backward) if trains else pipelined(forward)
        return computing + sum(sending) + max(filling)

    total = sum(max(replica(len(own)) for own in replicas) + update for replicas in minibatches)
    return float(total) / len(steps) * (problem.config.train.epochs if trains else 1)


def pipelined(seconds: tuple[list[float], ...]) -> float:
    """`seconds` is [micro-batches, stages]. A stage keeps a result until the next one takes it."""
    free = [0.0] * (len(seconds[0]) + 1)
    for by_stage in seconds:
        now = free[0]
        for stage, own in enumerate(by_stage):
            now = free[stage] = max(now + own, free[stage + 1])
    return now


def one_forward_one_backward(
    forward: tuple[list[float], ...], backward: tuple[list[float], ...]
) -> float:
    """The 1F1B schedule's makespan, from seconds as [micro-batches, stages]."""
    count, stages = len(forward), len(forward[0])
    free, ready = [0.0] * stages, [0.0] * count
    for oldest in range(1 - stages, count):
        for stage in reversed(range(stages)):
            for seconds, n in ((forward, oldest + stages - 1 - stage), (backward, oldest)):
                if 0 <= n < count:
                    free[stage] = ready[n] = max(free[stage], ready[n]) + seconds[n][stage]
    return free[0]


def reallocation_seconds(problem: Problem, spec: ModelSpec, home: Layout, copy: Layout) -> float:
    """Each rank works through its batches of routes in order, and a transfer needs both ends."""
    profile, per_node = problem.profile, problem.devices_per_node
    network, size = profile.network, profile.element_bytes
    bucket = max(1, int(problem.config.runtime.bucket_mb * 1e6 / size))
    buckets = routes(spec, home, copy, per_node, bucket)
    clock, local = np.zeros(problem.devices), defaultdict[int, int](int)
    for batch in exchanges(buckets):
        for route in (r for r in batch if r.source == r.target):
            local[route.source] += (route.stop - route.start) * size
        moving = [(r.source, r.target, r.stop - r.start) for r in batch if r.source != r.target]
        if moving:
            *ends, elements = np.array(moving).T
            far = ends[0] // per_node != ends[1] // per_node
            seconds = np.zeros(len(far))
            for link, on in ((network.within, ~far), (network.across, far)):
                each = on * (elements * size / link.bandwidth + link.message_seconds)
                loads = [np.bincount(end, each)[end] for end in ends]
                if link is network.across:  # A node's devices share its adapters.
                    nodes = [end // per_node for end in ends]
                    loads += [np.bincount(n, each)[n] / network.adapters for n in nodes]
                seconds += on * (link.latency + np.max(loads, axis=0))
            done = np.maximum(clock[ends[0]], clock[ends[1]]) + seconds
            np.maximum.at(clock, np.concatenate(ends), np.tile(done, 2))
    for device, copied in local.items():
        clock[device] += 2 * copied / profile.rates.memory
    return float(clock.max()) + profile.overheads.action_seconds


def _by_stage(stages: StageCosts, costs: PassCosts) -> list[list[float]]:
    seconds = stages.depths[:, None] * costs.block + costs.every
    seconds[0] += costs.first
    seconds[-1] += costs.last
    return seconds.T.tolist()


def _as_arrays(samples: SampleStats, passes: list[tuple[MicroBatch, ...]]) -> MicroBatches:
    """Each pass's longest micro-batch as an alternative, so that one look at a curve prices all."""
    totals = Totals(*np.array([Totals.of(max(each, key=tokens_in)) for each in passes], float).T)
    means = np.array([sum(map(tokens_in, each)) / len(each) for each in passes])
    return MicroBatches(
        of=samples,
        rows=totals.rows,
        samples=totals.samples,
        tokens=totals.tokens,
        response_tokens=totals.response_tokens,
        length=totals.pairs / totals.tokens,
        group_fill=means / totals.tokens,
    )
