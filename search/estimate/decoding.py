"""Decoding, down to the last long answer."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from search.estimate.batches import Samples
from search.estimate.lengths import Lengths
from search.estimate.stages import Pass, Stages

# The moments at which the shrinking batch is priced, as shares of the longest answer.
_MOMENTS = (np.arange(12) + 0.5) / 12
# Gathering a page, in units of one more sequence that attends to it.
_READ_COST, _MOST_BUNDLED = 8, 8
# What the sampler holds for each logit beyond plain sampling.
_COPY_BYTES, _TOP_K_BYTES, _TOP_P_BYTES = 4, 9, 46
# And for each sequence, top-p's histograms and their running sums.
_HISTOGRAM_BYTES = 3 * 8 * 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoding:
    """By the number of sequences that run at once."""

    seconds: np.ndarray
    # Summed over the stages.
    computing: np.ndarray
    # A step's bytes, by stage.
    work: np.ndarray


def decode(stages: Stages, everyone: Samples, own: Samples, running: np.ndarray) -> Decoding:
    sizes, pp = stages.problem.sizes, stages.layout.pp
    steps, sequences, context = _phases(stages, everyone, own, running)
    waves = np.minimum(pp, sequences)
    batch = sequences / waves
    each = _step(stages, batch, context)

    # The stages move in lockstep, and the pipeline drains after each round.
    slowest_hop, all_hops = stages.traffic.hops(batch * stages.token_bytes)
    around = each.total + all_hops + (stages.traffic.between_ends(0) if pp > 1 else 0)
    between_rounds = (waves - 1) * each.slowest + slowest_hop
    between_rounds += sequences * stages.profile.overheads.sample_seconds
    step = np.maximum(waves * (each.slowest + slowest_hop), around)
    step += between_rounds / sizes.round_tokens

    return Decoding(
        seconds=(steps * step).sum(axis=1),
        computing=(steps * waves * each.total).sum(axis=1),
        work=_step_bytes(stages, own, np.ceil(running / pp)),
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
    drawn = np.column_stack([while_full, moments])
    context = own.prompts.mean + drawn
    if stages.profile.device == "cpu":
        context = _gathered(stages, own, drawn)
    elif window := stages.shape.window:
        windowed = len(stages.shape.windowed_layers) / stages.shape.layers
        context -= windowed * np.maximum(0, context - window)
    return steps, sequences, context


def _gathered(stages: Stages, own: Samples, drawn: np.ndarray) -> np.ndarray:
    """Torch's own attention reads as many pages for each sequence as the longest has.

    Neighbours with one prompt may read it once, and then each attends to all their answers.
    """
    prompt = own.prompts.longest_of(int(np.ceil(own.rows(own.count))))
    answer, bundle = drawn + stages.problem.sizes.page_tokens / 2, min(own.per_row, _MOST_BUNDLED)
    bundled = (prompt + bundle * answer) * (_READ_COST / bundle + 1) / (_READ_COST + 1)
    return np.minimum(prompt + answer, bundled)


def _step(stages: Stages, batch: np.ndarray, context: np.ndarray) -> Pass:
    """One wave's step."""
    costs, profile, sampling = stages.costs, stages.profile, stages.problem.config.generation
    block = costs.decode(batch) + 2 * stages.tp.reduce(batch)
    block += batch * context * costs.cached_token_seconds
    if not profile.techniques.graph_capture:
        block = np.maximum(block, profile.rates.launch_seconds)
    sample = costs.sample(batch) + stages.tp.sampler(batch)
    if sampling.temperature and not stages.call.greedy:
        truncating = bool(sampling.top_k) * costs.top_k_seconds
        sample += batch * (truncating + (sampling.top_p < 1) * costs.top_p_seconds)
    return stages.through(block, costs.prepare_decode(batch), stages.embed(batch), sample)


def _step_bytes(stages: Stages, own: Samples, wave: np.ndarray) -> np.ndarray:
    costs, sampling = stages.costs, stages.problem.config.generation
    block = costs.forward_bytes + stages.layout.pp * stages.token_bytes
    if stages.profile.device == "cpu":
        answer = own.responses.most + stages.problem.sizes.page_tokens
        masked = own.prompts.most + min(own.per_row, _MOST_BUNDLED) * answer
        mask = 16 + stages.element_bytes * stages.widths.queries / stages.widths.keys
        block += (own.prompts.most + answer) * stages.cached_bytes + masked * mask
    logit = _COPY_BYTES * (bool(sampling.min_new_tokens) + (sampling.temperature != 1))
    sample = costs.sample_bytes + stages.layout.pp * stages.token_bytes
    if not stages.call.greedy:
        logit += _TOP_K_BYTES * bool(sampling.top_k) + _TOP_P_BYTES * (sampling.top_p < 1)
        sample += _HISTOGRAM_BYTES * (sampling.top_p < 1)
    sample += logit * stages.widths.vocab
    work = stages.on_last(wave * block, wave * sample)
    # Captured graphs keep their own pool beside what the first, uncaptured step takes.
    captures = stages.profile.device == "cuda" and stages.profile.techniques.graph_capture
    return work * (2 if captures else 1)


@lru_cache(maxsize=64)
def _in_rounds(lengths: Lengths, round_tokens: int) -> Lengths:
    rounded = np.minimum(np.ceil(lengths.quantiles / round_tokens) * round_tokens, lengths.most)
    return replace(lengths, quantiles=rounded)
