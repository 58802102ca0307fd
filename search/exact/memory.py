"""A call's working memory, from its heaviest micro-batches run through the real layers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from search.costs import constants as const
from search.costs.expert_load import ExpertLoad
from search.costs.shard_sizes import by_layer
from search.estimate.batches import SampleStats
from search.estimate.problem import Problem
from search.estimate.stages import StageCosts
from search.exact.steps import (
    MicroBatch,
    RowTokens,
    Step,
    Totals,
    by_pass,
    longest_steps,
    tokens_in,
)
from search.plan.graph import Call, Kind
from search.plan.model.spec import ModelSpec
from search.plan.placement import Placement
from search.plan.sample_cost import SampleCost
from search.plan.shards import stage_layers
from search.plan.sizes import GRAPH_TABLE_BLOCKS, blocks_needed, graph_batch, headroom_tokens

_NO_LIMIT = 2**40


class DecodeSizes(NamedTuple):
    """The most KV blocks, running sequences and tokens of context that a replica has."""

    blocks: int
    sequences: int
    context: int
    # The most keys that a chunk of prefill gathers from the cache.
    cached: int


class Probe(NamedTuple):
    """One micro-batch of a call, on one device."""

    call: Call
    spec: ModelSpec
    placement: Placement
    device: int
    batch: MicroBatch
    together: int
    decoding: DecodeSizes | None


class Footprint(NamedTuple):
    """Bytes beside weights and optimizer state."""

    peak: int
    # In training, what the forward pass saves for the backward pass; in generation, a decode step.
    kept: int


class Untraceable(Exception):
    """The layers could not be run on this machine, as where Triton is missing."""


Tracer = Callable[[Problem, list[Probe]], list[Footprint]]


def working_bytes(
    stages: StageCosts, placement: Placement, trace: Tracer
) -> tuple[np.ndarray, np.ndarray | None]:
    """By stage: the working memory, and the part of it that CUDA graphs keep after the call."""
    problem, call, layout, spec = stages.problem, stages.call, stages.layout, stages.spec
    samples, decoding = problem.samples(call), None
    if call.kind is Kind.GENERATE:
        prefill, decoding = _generation(problem, call, placement)
        in_flight, batches = [[prefill]], [prefill]
    else:
        in_flight, batches = heaviest(stages, placement)
    # Stages with the same layers are alike. tp rank 0 has the most of all but, at times, heads.
    tp_ranks = {0, int(by_layer(spec, "elements", layout.tp).sum(axis=0).argmax())}
    layers = [stage_layers(spec, layout.pp, n) for n in range(layout.pp)]
    kinds = [
        (n == 0, n == layout.pp - 1, spec.layers[own.start : own.stop])
        for n, own in enumerate(layers)
    ]
    devices = {
        kind: [layout.device(pp_rank=kinds.index(kind), tp_rank=n) for n in tp_ranks]
        for kind in kinds
    }
    keys = [(device, batch) for own in devices.values() for device in own for batch in batches]
    probes = [Probe(call, spec, placement, *key, samples.together, decoding) for key in keys]
    found = dict(zip(keys, trace(problem, probes), strict=True))

    def largest(field: str, stage: int, among: Iterable[MicroBatch]) -> int:
        return max(getattr(found[n, b], field) for b in among for n in devices[kinds[stage]])

    work = np.array([largest("peak", stage, batches) for stage in range(layout.pp)], float)
    pool = None
    if call.kind is Kind.TRAIN and layout.pp > 1 and len(in_flight) > 1:
        # 1F1B: stage n has pp - n micro-batches in flight, and one more tensor from a neighbour.
        for stage in range(layout.pp):
            work[stage] += sum(
                largest("kept", stage, among) for among in in_flight[1 : layout.pp - stage]
            )
        work += max(Totals.of(batch).tokens for batch in in_flight[0]) * stages.stream_bytes
    elif call.kind is Kind.INFER:
        work += 4 * len(call.writes) * samples.part(layout.dp).count * samples.responses.max
    elif decoding and problem.profile.captures:
        pool = np.array([largest("kept", stage, batches) for stage in range(layout.pp)], float)
        work += pool
    if spec.experts and ExpertLoad(spec.experts, layout.tp, layout.ep).may_slice:
        # The trace has the most rows that run at once. Slices also hold their whole result.
        work += max(map(tokens_in, batches)) * stages.token_bytes
    work += const.LOSS_BYTES * max(Totals.of(batch).response_tokens for batch in batches)
    return work * const.TRACED_MARGIN + const.SMALL_BYTES, pool


def heaviest(
    stages: StageCosts, placement: Placement
) -> tuple[list[list[MicroBatch]], list[MicroBatch]]:
    """The candidates for the heaviest micro-batch of any replica and step, for the heaviest second
    one, and so on, for as many as a pipeline holds. And all that are worth tracing.
    """
    problem, call, layout = stages.problem, stages.call, stages.layout
    samples, limit = problem.samples(call), placement.micro_batch_tokens
    steps, certain = longest_steps(problem, call)
    division = problem.minibatches(call), layout.dp, limit
    if certain:
        cost = SampleCost.of(call, stages.spec, placement)
        batched = (step.batched(samples, *division, cost, ep=layout.ep) for step in steps)
        replicas = [own for each in chain(*batched) for own in each]
        lists = [list(filter(None, own)) for own in replicas if any(own)]
        if layout.ep > 1:  # A rank keeps rows for the longest micro-batch of each of its passes.
            groups = by_pass(replicas, layout.ep)
            lists += [[max(each, key=tokens_in) for each in passes] for passes in groups]
    else:
        lists = list(_possible(samples, steps[0], *division))
    found = [_extremes(stages, lists)]
    longest = max(Totals.of(batch).tokens for batch in found[0][1])
    for tokens in _corners(stages, placement, longest):
        shrunk = {batch: _shrunk(batch, tokens) for batch in set(chain(*lists))}
        # Where the lengths are not known, a replica may get more samples if they are shorter.
        times = 1 if certain or layout.dp == 1 else min(-(-longest // tokens), layout.pp)
        found.append(_extremes(stages, [[shrunk[each] for each in own] * times for own in lists]))
    in_flight, batches = zip(*found, strict=True)
    ranks = [list(filter(None, rank)) for rank in zip_longest(*in_flight)]
    return ranks, list(dict.fromkeys(chain(*batches)))


def _corners(stages: StageCosts, placement: Placement, longest: int) -> list[int]:
    """The tokens of the micro-batches that recompute less than the longest, and may so need more.

    The longest that recomputes a given number of layers needs memory that is linear in its tokens.
    So the worst recomputes none, or one layer fewer than the longest of all.
    """
    if stages.call.kind is not Kind.TRAIN or not 0 < placement.keep_tokens < longest:
        return []
    rule = stages.recomputation(placement.keep_tokens, stages.layers)
    last = rule.longest(rule.recomputed(longest) - 1)
    return sorted({placement.keep_tokens, *last.astype(int).tolist()})


def _shrunk(batch: MicroBatch, tokens: int) -> MicroBatch:
    """With all lengths scaled down alike, if it has more than so many tokens."""
    total, rows, before = Totals.of(batch).tokens, [], 0
    if total <= tokens:
        return batch
    for prompt, answers in batch:
        ends = np.cumsum([before, prompt, *answers])
        before = int(ends[-1])
        prompt, *own = np.diff(ends * tokens // total).tolist()
        if any(own):
            rows.append(RowTokens(prompt, tuple(filter(None, own))))
        elif prompt:
            rows.append(RowTokens(prompt - 1, (1,)))
    return tuple(rows)


def _extremes(
    stages: StageCosts, lists: list[list[MicroBatch]]
) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """The heaviest first, second… micro-batch of any list. And those with each total's extreme."""
    totals = {batch: Totals.of(batch) for own in lists for batch in own}

    def weight(batch: MicroBatch) -> float:
        own = totals[batch]
        return own.tokens * stages.costs.kept_bytes + own.gathered * stages.cached_bytes

    depth = stages.layout.pp if stages.call.kind is Kind.TRAIN else 1
    ranks = zip_longest(*(sorted(own, key=weight, reverse=True)[:depth] for own in lists))
    in_flight = [max(filter(None, rank), key=weight) for rank in ranks]
    extremes = [
        max(totals, key=lambda batch: (getattr(totals[batch], name), weight(batch)))
        for name in ("tokens", "response_tokens", "longest_answer", "pairs")
    ]
    return in_flight, list(dict.fromkeys(in_flight + extremes))


def _possible(
    samples: SampleStats, longest: Step, minibatches: int, dp: int, limit: int
) -> Iterator[list[MicroBatch]]:
    """A replica's micro-batches at worst, where a step's lengths are at most those of `longest`.

    Shorter answers fill a micro-batch better, and more of them then gather their prompt's keys.
    Shorter prompts leave room for more response tokens, which have logits.
    """
    minibatch = samples.part(minibatches)
    share = longest.first(samples, minibatch.part(dp).count)
    [[own]] = share.batched(samples, 1, 1, limit)
    yield own
    tokens = min(limit, int(share.prompts.sum() + share.responses.sum()))
    prompts, responses = longest.first(samples, minibatch.count)
    # Unequal, as attention's twin pads those and gives each a mask of its own.
    ragged = 1 - np.arange(len(responses)) % 4 / 10 * samples.responses.varies
    for halvings in range(samples.responses.max.bit_length()):
        shorter = (responses * ragged / 2**halvings).clip(samples.responses.min).astype(int)
        rows = zip(
            prompts.tolist(),
            np.split(shorter, range(0, len(shorter), samples.per_row))[1:],
            strict=True,
        )
        yield [tuple(_filled(rows, tokens))] * len(own)
    shortest_prompt = samples.prompts.min, np.full(samples.per_row, samples.responses.max)
    yield [tuple(_filled([shortest_prompt] * len(prompts), tokens))] * len(own)


def _filled(rows: Iterable[tuple[int, np.ndarray]], tokens: int) -> Iterator[RowTokens]:
    """The first rows, with the last one cut so that they have so many tokens."""
    for prompt, answers in rows:
        if tokens < 2:
            return
        prompt = min(prompt, max(tokens - int(answers.sum()), tokens // 2))
        own = np.diff(np.minimum(answers.cumsum(), tokens - prompt), prepend=0)
        tokens -= prompt + int(own.sum())
        yield RowTokens(prompt, tuple(own[own > 0].tolist()))


def _generation(
    problem: Problem, call: Call, placement: Placement
) -> tuple[MicroBatch, DecodeSizes]:
    """The largest chunk of prefill, and the largest decode step."""
    samples, sizes, pp = problem.samples(call), problem.sizes, placement.layout.pp
    block, chunk = sizes.block_size, placement.micro_batch_tokens
    staleness = problem.graph.staleness
    limits = staleness.limits(max(problem.config.generation.max_new_tokens, samples.responses.max))
    load = (_stale_load if staleness.max_age else _load)(problem, call, placement.layout.dp, limits)
    blocks, longest = load.blocks, load.prompts[0]
    if placement.cache_tokens is not None:
        blocks = max(placement.cache_tokens // block, sum(blocks_needed(longest, limits[0], block)))
    # Each running sequence had its headroom when the last of them was admitted.
    headroom = min(limits[-1], headroom_tokens(limits[-1], sizes.round_steps))
    # Within a block's length of the shortest prompt lies the one that takes the least.
    demands = [blocks_needed(samples.prompts.min + n, headroom, block) for n in range(block)]
    fitting = max(blocks / (shared / samples.per_row + own) for shared, own in demands)
    count = min(load.sequences, max(1, int(fitting)), sizes.max_num_seqs * pp)
    if blocks < load.blocks or staleness.slices > 1 or problem.tool_use:
        # Begun answers are prefilled too, each onto its prompt's cached keys.
        tokens = min(blocks * block, count * (longest + limits[0]))
        # A tool's result also finds its answer's keys there.
        before = longest + (limits[0] if problem.tool_use else 0)
        cached = longest + limits[0] + min(chunk, (count - 1) * before)
        # Unequal, as attention's twin pads those.
        lengths = [longest + limits[0] * (10 - n % 2) // 10 for n in range(count)]
    else:
        tokens, lengths = sum(load.prompts), load.prompts
        cached = longest if tokens > chunk else 0
    ends = np.minimum(np.cumsum(lengths), min(chunk, tokens))
    prefill = tuple(RowTokens(n, ()) for n in np.diff(ends, prepend=0).tolist() if n)
    # Block tables have room for the data's longest prompt.
    context = max(longest, samples.prompts.max) + limits[0]
    if problem.profile.captures:
        count = graph_batch(-(-count // pp)) * pp
        context += -context % (GRAPH_TABLE_BLOCKS * block)
    return prefill, DecodeSizes(blocks + 1, count, context, cached)


class _Load(NamedTuple):
    """The most that a generate call gives one replica."""

    # For all its sequences up to their limits.
    blocks: int
    sequences: int
    # The longest first.
    prompts: list[int]


def _load(problem: Problem, call: Call, dp: int, limits: list[int]) -> _Load:
    """In a synchronous run, from each step's own division."""
    samples, block = problem.samples(call), problem.sizes.block_size
    steps, _ = longest_steps(problem, call)
    batched = (each for step in steps for each in step.batched(samples, 1, dp, _NO_LIMIT))
    shares = {own for each in batched for [own] in each}
    needs = {p: blocks_needed(p, limits[0], block) for own in shares for p, _ in own}
    # Prompts join as others end, so any of them may be prefilled together.
    prompts = max((sorted(row.prompt for row in own)[::-1] for own in shares), key=sum)
    return _Load(
        max(sum(needs[p][0] + len(a) * needs[p][1] for p, a in own) for own in shares),
        max(Totals.of(own).samples for own in shares),
        [max(needs), *prompts[1:]],
    )


def _stale_load(problem: Problem, call: Call, dp: int, limits: list[int]) -> _Load:
    """A bound for a round over several steps, as no one knows which answers will go on.

    Rows are balanced by their tokens at the limit. So a replica has at most its share of each
    step's rows, and where begun answers are balanced together, one row more.
    """
    samples, block = problem.samples(call), problem.sizes.block_size
    prompt, per_row = samples.prompts.max, samples.per_row
    rows = limits * -(-samples.count // (per_row * dp))
    if dp > 1 and problem.graph.staleness.slices > 1:
        rows.append(limits[0])
    tokens = sum(prompt + per_row * limit for limit in rows)
    # With several replicas, one may get more of the rows that have fewer tokens.
    lightest = limits[-1] + samples.prompts.min / per_row
    count = min(samples.count * len(limits), int(tokens / lightest) + 1)
    # An answer's first block repeats the prompt's end, and its last is not full.
    blocks = tokens // block + 2 * count
    return _Load(blocks, count, [prompt] * -(-count // per_row))
