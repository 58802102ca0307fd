"""Generation: prefill, the paged cache, and decoding down to the last long answer."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from search.costs.curve import Numbers
from search.costs.parts import elements
from search.estimate.batches import LADDER, Samples
from search.estimate.lengths import Lengths
from search.estimate.options import Options, Pinned, choices
from search.estimate.stages import Pass, Stages
from search.plan.sizes import pages_needed

_NO_RESPONSES = Lengths.fixed(0)
# The moments at which the shrinking batch is priced, as shares of the longest answer.
_MOMENTS = (np.arange(12) + 0.5) / 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Pages:
    """What one prompt shares, and what one answer reserves."""

    shared: float
    own: float
    # Of a row with all its answers.
    row_deviation: float
    # What the longest prompt needs with one answer, and with all.
    one: int
    row: int


def generation_options(stages: Stages, samples: Samples, pinned: Pinned) -> Options:
    sizes, layout, costs = stages.problem.sizes, stages.layout, stages.costs
    own = samples.part(layout.dp)
    pages = _pages(own.prompts, own.responses.most, own.per_row, sizes.page_tokens)
    most = min(own.count, sizes.most_sequences * layout.pp)
    counts = np.unique(-(-own.count // LADDER[: np.searchsorted(LADDER, own.count) + 1]))
    counts = np.unique(np.minimum(counts, most))
    caches = _cache_pages(own, pages, counts) * sizes.page_tokens
    if most == own.count and not own.prompts.varies:
        caches[-1] = 0
    caches = choices(pinned, "cache_tokens", caches)
    everything = _cache_pages(own, pages, own.count)
    held = np.clip(np.where(caches, caches // sizes.page_tokens, everything), pages.one, everything)
    running = np.minimum(_sequences_in(own, pages, held), most)
    decoding, decode_work = _decode(stages, samples, own, running)

    prompts = replace(
        own, count=int(np.ceil(own.rows(own.count))), per_row=1, responses=_NO_RESPONSES
    )
    limits = choices(pinned, "micro_batch_tokens", prompts.limits())
    cache = np.repeat(np.arange(len(caches)), len(limits))
    limits = np.tile(limits, len(caches))
    # Prompts are prefilled when they join, so a small cache makes small batches.
    joining = np.ceil(own.rows(running))[cache] * own.prompts.mean
    batches = prompts.micro_batches(
        np.where(running[cache] < own.count, np.minimum(limits, joining), limits), stages.window
    )
    each = stages.through(stages.forward(batches), stages.embed(batches.tokens), 0.0)
    refills = np.ceil(own.count / running[cache]) - 1
    prefill = stages.pipelined(each, batches) + refills * (each.total - each.slowest)
    seconds = prefill + decoding[cache]

    size = stages.profile.element_bytes
    cache_bytes = held[cache] * sizes.page_tokens * 2 * stages.widths.keys * size
    prefilling = batches.most_tokens * (costs.forward_bytes + stages.token_bytes)
    wave = np.ceil(running / layout.pp)[cache]
    work = np.outer(cache_bytes, stages.layers) + stages.on_last(
        np.maximum(prefilling, wave * costs.forward_bytes), wave * costs.sample_bytes
    )
    if sizes.repacked_batches and own.responses.most >= sizes.repack_from_tokens:
        weights = size * elements(stages.shape, layout.tp, layout.pp).max(axis=1)
        repacks = wave >= sizes.repacked_batches.start
        work += np.outer(repacks, weights)
        seconds += repacks * 4 * weights.max() / stages.profile.rates.memory
    return Options(
        micro_batch_tokens=limits,
        recompute=np.zeros(len(limits), bool),
        cache_tokens=caches[cache],
        seconds=seconds,
        busy=(batches.count * each.total + decode_work[cache]) / (layout.pp * seconds),
        work=work,
    )


@lru_cache(maxsize=64)
def _pages(prompts: Lengths, new_tokens: int, per_row: int, page_tokens: int) -> Pages:
    lengths = [*prompts.quantiles.astype(int).tolist(), prompts.most]
    shared, own = np.array([pages_needed(each, new_tokens, page_tokens) for each in lengths]).T
    rows = shared + per_row * own
    return Pages(
        shared=float(shared[:-1].mean()),
        own=float(own[:-1].mean()),
        row_deviation=float(rows[:-1].std()),
        one=int((shared + own).max()),
        row=int(rows.max()),
    )


def _cache_pages(samples: Samples, pages: Pages, count: Numbers) -> Numbers:
    """Room for so many sequences, also in a step whose prompts are unusually long."""
    rows = np.ceil(samples.rows(count))
    likely = rows * pages.shared + count * pages.own + 3 * np.sqrt(rows) * pages.row_deviation
    return np.maximum(pages.one, np.minimum(np.ceil(likely), rows * pages.row)).astype(int)


def _sequences_in(samples: Samples, pages: Pages, held: np.ndarray) -> np.ndarray:
    rows, rest = np.divmod(held, pages.shared + samples.per_row * pages.own)
    count = rows * samples.per_row + np.maximum(0, (rest - pages.shared) // pages.own)
    return np.maximum(1, count).astype(int)


def _decode(
    stages: Stages, everyone: Samples, own: Samples, running: np.ndarray
) -> tuple[Numbers, Numbers]:
    """The time, and the stages' summed work, with at most `running` sequences at once.

    The batch stays full while sequences wait. Then it shrinks, until the longest answer of any
    replica has ended. A sequence keeps its place to the end of a round.
    """
    lengths, prompt = own.responses, own.prompts.mean
    round_tokens = stages.problem.sizes.round_tokens
    rounded = _in_rounds(lengths, round_tokens)
    last = own.count - (np.ceil(own.count / running) - 1) * running
    replicas = min(stages.layout.dp, everyone.count)
    longest = np.array([rounded.longest_of(int(count) * replicas) for count in last])
    moments = np.outer(longest, _MOMENTS)
    alive = 1 + (last[:, None] - 1) * rounded.share_over(moments)
    sequences = np.column_stack([running, alive])
    full_context = np.full(len(running), lengths.mean_square / (2 * lengths.mean))
    context = prompt + np.column_stack([full_context, moments])
    steps = np.column_stack(
        [(own.count - last) / running * rounded.mean, np.outer(longest, np.ones_like(_MOMENTS))]
    )
    steps[:, 1:] /= len(_MOMENTS)

    waves = np.minimum(stages.layout.pp, sequences)
    each = _decode_step(stages, sequences / waves, context)
    slowest_hop, all_hops = stages.traffic.hops(sequences / waves * stages.token_bytes)
    around = each.total + all_hops
    if stages.layout.pp > 1:
        around = around + stages.traffic.between_ends(0)
    seconds = np.maximum(waves * np.maximum(each.slowest, slowest_hop), around)
    return (steps * seconds).sum(axis=1), (steps * waves * each.total).sum(axis=1)


def _decode_step(stages: Stages, sequences: np.ndarray, context: np.ndarray) -> Pass:
    costs, profile = stages.costs, stages.profile
    if stages.window:
        context = np.minimum(context, stages.window)
    block = costs.decode(sequences) + sequences * context * costs.cached_token_seconds
    block += 2 * stages.reduce(sequences)
    if not profile.techniques.graph_capture:
        block = np.maximum(block, profile.rates.launch_seconds)
    agree = stages.traffic.tp("all_gather", 16 * stages.layout.tp * sequences)
    return stages.through(block, stages.embed(sequences), costs.sample(sequences) + agree)


@lru_cache(maxsize=64)
def _in_rounds(lengths: Lengths, round_tokens: int) -> Lengths:
    rounded = np.minimum(np.ceil(lengths.quantiles / round_tokens) * round_tokens, lengths.most)
    return replace(lengths, quantiles=rounded)
