"""Decoding, down to the last long answer."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from search.costs.curve import Curve, Numbers
from search.costs.parts import repacked_elements
from search.estimate.batches import Samples
from search.estimate.lengths import Lengths
from search.estimate.stages import Pass, Stages

# The moments at which the shrinking batch is priced, as shares of the longest answer.
_MOMENTS = (np.arange(12) + 0.5) / 12
# What the sampler holds for each logit beyond plain sampling.
_COPY_BYTES, _TOP_K_BYTES, _TOP_P_BYTES = 4, 9, 48


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoding:
    """By the number of sequences that run at once."""

    seconds: np.ndarray
    # Summed over the stages.
    computing: np.ndarray
    # Bytes by stage: of a step, and of the weights' repacked copy.
    work: np.ndarray
    repacked: np.ndarray


def decode(stages: Stages, everyone: Samples, own: Samples, running: np.ndarray) -> Decoding:
    sizes, pp = stages.problem.sizes, stages.layout.pp
    steps, sequences, context = _phases(stages, everyone, own, running)
    waves = np.minimum(pp, sequences)
    batch = sequences / waves
    long_enough = own.responses.most >= sizes.repack_from_tokens and bool(sizes.repacked_batches)
    in_range = (batch >= sizes.repacked_batches.start) & (batch < sizes.repacked_batches.stop)
    each = _step(stages, batch, context, repacked=in_range & long_enough)

    # The stages move in lockstep, and the pipeline drains after each round.
    slowest_hop, all_hops = stages.traffic.hops(batch * stages.token_bytes)
    around = each.total + all_hops + (stages.traffic.between_ends(0) if pp > 1 else 0)
    between_rounds = (waves - 1) * each.slowest + slowest_hop
    between_rounds += sequences * stages.profile.overheads.sample_seconds
    step = np.maximum(waves * (each.slowest + slowest_hop), around)
    step += between_rounds / sizes.round_tokens

    block, head = repacked_elements(stages.shape, stages.layout.tp, sizes)
    repacked = stages.layers * block
    repacked[-1] += head
    repacks = (in_range & (steps > 0)).any(axis=1) & long_enough
    repacking = repacks * repacked.max() * stages.costs.repack_seconds
    wave = np.ceil(running / pp)
    may_repack = long_enough & (wave >= sizes.repacked_batches.start)
    if not own.responses.varies:
        last_wave = np.ceil(((own.count - 1) % running + 1) / pp)
        may_repack &= np.minimum(wave, last_wave) < sizes.repacked_batches.stop
    return Decoding(
        seconds=(steps * step).sum(axis=1) + repacking,
        computing=(steps * waves * each.total).sum(axis=1) + pp * repacking,
        work=_step_bytes(stages, own, wave),
        repacked=np.outer(may_repack, repacked) * stages.element_bytes,
    )


def _phases(
    stages: Stages, everyone: Samples, own: Samples, running: np.ndarray
) -> tuple[np.ndarray, ...]:
    """By option and phase: its steps, its sequences, and the tokens in each one's cache.

    The batch stays full while sequences wait. Then it shrinks, until the longest answer of any
    replica has ended. A sequence keeps its place to the end of a round.
    """
    lengths = own.responses
    rounded = _in_rounds(lengths, stages.problem.sizes.round_tokens)
    last = (own.count - 1) % running + 1
    replicas = min(stages.layout.dp, everyone.count)
    longest = np.array([rounded.longest_of(int(count) * replicas) for count in last])
    moments = np.outer(longest, _MOMENTS)
    shrinking = np.repeat(longest[:, None] / len(_MOMENTS), len(_MOMENTS), axis=1)
    steps = np.column_stack([(own.count - last) / running * rounded.mean, shrinking])
    sequences = np.column_stack([running, 1 + (last[:, None] - 1) * rounded.share_over(moments)])
    while_full = np.full(len(running), lengths.mean_square / (2 * lengths.mean))
    context = own.prompts.mean + np.column_stack([while_full, moments])
    if stages.profile.device == "cpu":
        # Torch's own attention gathers as many pages for each as the longest has.
        prompt = own.prompts.longest_of(int(np.ceil(own.rows(own.count))))
        context += prompt - own.prompts.mean + stages.problem.sizes.page_tokens / 2
    elif stages.window:
        context = np.minimum(context, stages.window)
    return steps, sequences, context


def _step(stages: Stages, batch: np.ndarray, context: np.ndarray, repacked: np.ndarray) -> Pass:
    """One wave's step."""
    costs, profile, sampling = stages.costs, stages.profile, stages.problem.config.generation

    def either(plain: Curve, faster: Curve) -> Numbers:
        return np.where(repacked, faster(batch), plain(batch)) if repacked.any() else plain(batch)

    block = either(costs.decode, costs.decode_repacked) + 2 * stages.tp.reduce(batch)
    block += batch * context * costs.cached_token_seconds
    if not profile.techniques.graph_capture:
        block = np.maximum(block, profile.rates.launch_seconds)
    sample = either(costs.sample, costs.sample_repacked) + stages.tp.sampler(batch)
    if sampling.temperature and not stages.call.greedy:
        truncating = bool(sampling.top_k) * costs.top_k_seconds
        sample += batch * (truncating + (sampling.top_p < 1) * costs.top_p_seconds)
    return stages.through(block, costs.prepare_decode(batch), stages.embed(batch), sample)


def _step_bytes(stages: Stages, own: Samples, wave: np.ndarray) -> np.ndarray:
    costs, sampling = stages.costs, stages.problem.config.generation
    block = costs.forward_bytes + stages.layout.pp * stages.token_bytes
    if stages.profile.device == "cpu":
        longest = own.prompts.most + own.responses.most + stages.problem.sizes.page_tokens
        block += longest * (stages.cached_bytes + 16)
    logit = _COPY_BYTES * (bool(sampling.min_new_tokens) + (sampling.temperature != 1))
    logit += _TOP_K_BYTES * bool(sampling.top_k) + _TOP_P_BYTES * (sampling.top_p < 1)
    sample = (
        costs.sample_bytes + logit * stages.widths.vocab + stages.layout.pp * stages.token_bytes
    )
    work = stages.on_last(wave * block, wave * sample)
    # Captured graphs keep their own pool beside what the first, uncaptured step takes.
    captures = stages.profile.device == "cuda" and stages.profile.techniques.graph_capture
    return work * (2 if captures else 1)


@lru_cache(maxsize=64)
def _in_rounds(lengths: Lengths, round_tokens: int) -> Lengths:
    rounded = np.minimum(np.ceil(lengths.quantiles / round_tokens) * round_tokens, lengths.most)
    return replace(lengths, quantiles=rounded)
