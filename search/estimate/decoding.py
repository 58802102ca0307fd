"""The time and memory of decoding, until the longest response has ended."""

from dataclasses import dataclass

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.costs.expert_load import ExpertLoad
from search.costs.expert_roofline import decode_bytes
from search.estimate.attention import windows
from search.estimate.batches import SampleStats
from search.estimate.scheduling import Phases, ReplicaRound
from search.estimate.stages import StageCosts, StageTimes
from search.plan import sizes


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoding:
    """Arrays with an entry for each size of KV cache."""

    seconds: np.ndarray
    # The seconds in which a stage computes, summed over the stages.
    computing: np.ndarray
    # A step's bytes, by stage.
    work: np.ndarray
    # With CUDA graphs, the part of it that their pool keeps after the call.
    pool: np.ndarray | None


def decode(
    stages: StageCosts, own: SampleStats, round_: ReplicaRound, phases: Phases, running: np.ndarray
) -> Decoding:
    """`own` is one dp replica's share of a step, and `running` the most sequences in a batch."""
    steps, sequences = phases.steps, phases.sequences
    step, computing = cycle_seconds(stages, sequences, _context(stages, own, phases))
    seconds = (steps * step).sum(axis=1)
    if round_.spread.size > 3:
        # The slowest replica sets the time. A replica's is a sum of three parts: for its steps,
        # its tokens, and what they read of the cache.
        bare = (steps * cycle_seconds(stages, sequences, 0)[0]).sum(axis=1)
        fixed = np.minimum(bare, cycle_seconds(stages, np.ones(1), 0)[0] * steps.sum(axis=1))
        waiting = fixed * np.maximum(0, 1 - round_.mean_depth / steps.sum(axis=1))
        parts = np.array([fixed - waiting, bare - fixed, seconds - bare])
        spread = _in_lockstep(round_.spread, stages.layout.ep)
        seconds = waiting + (spread @ parts).max(axis=1).mean(axis=0)
    captures = stages.profile.captures
    work = _step_bytes(stages, own, _padded(stages, np.ceil(running / stages.layout.pp)))
    return Decoding(
        seconds=seconds,
        computing=(steps * computing).sum(axis=1),
        work=work * (2 if captures else 1),
        pool=work if captures else None,
    )


def lone_step_seconds(stages: StageCosts, own: SampleStats, context: float) -> float:
    """A decode step of one sequence that has `context` cached tokens."""
    if stages.profile.captures and not stages.profile.is_fused("paged_attention"):
        context = _table_tokens(stages, own)
    return float(cycle_seconds(stages, np.ones(1), context)[0][0])


def _in_lockstep(spread: np.ndarray, ep: int) -> np.ndarray:
    """`ReplicaRound.spread` by ep group, which steps as long and as full as any of its replicas."""
    return np.maximum.reduceat(spread, np.arange(0, spread.shape[1], ep), axis=1)


def cycle_seconds(
    stages: StageCosts, sequences: np.ndarray, context: Numbers
) -> tuple[Numbers, Numbers]:
    """The seconds in which each sequence gains a token, and those that the stages compute in all.

    The sequences form a batch for each stage.
    """
    pp = stages.layout.pp
    batches = np.minimum(pp, sequences)
    batch = sequences / batches
    each = _step(stages, batch, context)
    # The stages move in lockstep, and the pipeline drains whenever the scheduler runs.
    slowest_hop, all_hops = stages.traffic.hops(batch * stages.token_bytes)
    around = each.total + all_hops + (stages.traffic.between_ends(0) if pp > 1 else 0)
    scheduling = (batches - 1) * each.slowest + slowest_hop
    scheduling += sequences * stages.profile.overheads.sample_seconds
    step = np.maximum(batches * (each.slowest + slowest_hop), around)
    return step + scheduling / stages.problem.sizes.round_steps, batches * each.total


def _context(stages: StageCosts, own: SampleStats, phases: Phases) -> np.ndarray:
    """The cached tokens that each sequence reads."""
    if not stages.profile.is_fused("paged_attention"):
        return _twin_context(stages, own, phases.longest)
    full, shares = own.prompts.mean + phases.generated, windows(stages.spec).items()
    return np.sum([share * np.minimum(full, window or np.inf) for window, share in shares], axis=0)


def _twin_context(stages: StageCosts, own: SampleStats, generated: np.ndarray) -> np.ndarray:
    """The paged attention twin reads as many KV blocks for each sequence as the longest has.

    In a CUDA graph that is the block table's whole width. Otherwise a bundle of sequences with one
    prompt may read it once, and then each attends to all their responses.
    """
    if stages.profile.captures:
        return np.full_like(generated, _table_tokens(stages, own))
    prompt = own.prompts.longest_of(int(np.ceil(own.rows(own.count))))
    response = generated + stages.problem.sizes.block_size / 2
    bundle, read = min(own.per_row, max(sizes.BUNDLE_SIZES)), sizes.BLOCK_READ_COST
    bundled = (prompt + bundle * response) * (read / bundle + 1) / (read + 1)
    return np.minimum(prompt + response, bundled)


def _table_tokens(stages: StageCosts, own: SampleStats) -> int:
    """The tokens that a row of a CUDA graph's block table spans."""
    tokens = own.prompts.max + own.responses.max
    return tokens + -tokens % (sizes.GRAPH_TABLE_BLOCKS * stages.problem.sizes.block_size)


def _padded(stages: StageCosts, batch: np.ndarray) -> np.ndarray:
    """`sizes.graph_batch` of an array, where CUDA graphs are used."""
    if not stages.profile.captures:
        return batch
    batch = batch.round(3)
    small = np.take(sizes.GRAPH_BATCHES, np.searchsorted(sizes.GRAPH_BATCHES, batch), mode="clip")
    return np.where(batch <= small, small, np.ceil(batch / small) * small)


def _step(stages: StageCosts, sequences: np.ndarray, context: Numbers) -> StageTimes:
    """One decode step of one batch."""
    costs, profile, sampling = stages.costs, stages.profile, stages.problem.config.generation
    batch = _padded(stages, sequences)
    reading = sequences if profile.is_fused("paged_attention") else batch
    # The rows that pad a batch are all alike, so they touch the experts of one.
    distinct = np.minimum(batch, sequences + 1) if stages.spec.experts else batch
    layer = costs.decode(distinct) + stages.tp.layer(batch) + stages.ep.decode(batch)
    layer += reading * context * costs.cached_token_seconds
    if not profile.techniques.graph_capture:
        layer = np.maximum(layer, stages.launch_seconds)
    sample = costs.sample(batch) + stages.tp.sampler(batch)
    if sampling.temperature and not stages.call.greedy:
        top_k = bool(sampling.top_k) * costs.top_k_seconds
        sample += batch * (top_k + (sampling.top_p < 1) * costs.top_p_seconds)
    return stages.times(layer, costs.prepare_decode(batch), stages.embed(batch), sample)


def _step_bytes(stages: StageCosts, own: SampleStats, batch: np.ndarray) -> np.ndarray:
    costs, hidden = stages.costs, stages.layout.pp * stages.token_bytes
    working = costs.forward_bytes
    if experts := stages.spec.experts:
        load = ExpertLoad(experts, stages.layout.tp, stages.layout.ep)
        working = max(working, decode_bytes(stages.profile, load))
    layer = batch * (working + hidden + _attention_bytes(stages, own, batch))
    sample = batch * (costs.sample_bytes + hidden + _sampling_bytes(stages))
    return stages.on_last(layer, sample + stages.widened_head_bytes)


def _attention_bytes(stages: StageCosts, own: SampleStats, batch: np.ndarray) -> Numbers:
    """For each sequence."""
    widths, block_size = stages.widths, stages.problem.sizes.block_size
    table_tokens = _table_tokens(stages, own)
    if stages.profile.is_fused("paged_attention"):
        kv_heads = widths.keys // widths.head_dim
        splits = np.array([sizes.context_splits(int(n) * kv_heads, table_tokens)[1] for n in batch])
        table = const.BLOCK_TABLE_BYTES * table_tokens / block_size
        return const.SPLIT_BYTES * widths.queries * splits + table
    prompt, response = own.prompts.max, own.responses.max + block_size
    gathered = table_tokens if stages.profile.captures else prompt + response
    masked = max(gathered, prompt + min(own.per_row, max(sizes.BUNDLE_SIZES)) * response)
    mask = const.MASK_BUILDING_BYTES + stages.element_bytes * widths.queries / widths.keys
    return gathered * stages.cached_bytes + masked * mask


def _sampling_bytes(stages: StageCosts) -> float:
    """For each sequence, beyond plain sampling."""
    sampling, samples = stages.problem.config.largest_sampler, not stages.call.greedy
    top_k, top_p = samples and bool(sampling.top_k), samples and sampling.top_p < 1
    logit = const.LOGIT_COPY_BYTES * bool(sampling.min_new_tokens)
    if not stages.profile.is_fused("sample"):
        logit += const.LOGIT_COPY_BYTES * (sampling.temperature != 1)
        logit += const.TOP_K_BYTES * top_k + const.TOP_P_BYTES * top_p
    return logit * stages.widths.vocab + top_p * const.TOP_P_BIN_BYTES * 2**sizes.DIGIT_BITS
