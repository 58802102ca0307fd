"""Rounds of generation by the runtime's own master and scheduler, on a made-up clock."""

from types import SimpleNamespace

import numpy as np

from runtime.control.rollouts import Rollouts
from runtime.generation.block_manager import BlockManager, cache_blocks
from runtime.generation.chunks import chunks
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from runtime.transport.requests import Advance
from search.estimate.decoding import cycle_seconds
from search.estimate.generation import chunk_times


def rounds(stages, count):
    """Each replica's sequences, in a run's first `count` rounds. Lengths are forced."""
    problem, call, random = stages.problem, stages.call, np.random.default_rng(1)
    samples, limit = problem.samples(call), problem.config.generation.max_new_tokens
    limits, rows = problem.graph.staleness.limits(limit), samples.count // samples.per_row
    steps = count + len(limits)
    prompts = random.choice(samples.prompts.quantiles, steps * rows).astype(int)
    lengths = random.choice(samples.responses.quantiles, (steps, samples.count)).astype(int)
    data, batches = SimpleNamespace(prompt_lengths=prompts), np.arange(len(prompts))
    rollouts = Rollouts(problem.graph, data, batches.reshape(steps, rows).__getitem__, limits)
    for step in range(count):
        replicas = []
        for rank, shares in enumerate(rollouts.begin_round(step, call, stages.layout.dp)):
            replicas.append([])
            for share in shares:
                s, [own] = share["step"], share["minibatches"]
                rollout = rollouts.of(s, call.name)
                replicas[-1] += [
                    Sequence(
                        sample=n,
                        row=(s, n // samples.per_row),
                        prompt=np.zeros(rollout.prompts[n]),
                        seed=0,
                        tokens=[1] * rollout.lengths[n],
                        max_tokens=share["max_tokens"],
                        forced_length=int(lengths[s, n]),
                    )
                    for n in own
                ]
                reached = np.minimum(lengths[s, own], share["max_tokens"])
                advance = Advance(s, call.name, own, reached, reached == lengths[s, own])
                rollouts.end_round(step, rank, [advance])
        yield replicas


def replica_seconds(stages, sequences, cache_tokens, chunk_tokens):
    """Each decode step and each chunk of prefill costs what the estimator's curves say."""
    sizes, limit = stages.problem.sizes, stages.problem.config.generation.max_new_tokens
    capacity = cache_blocks(sequences, sizes.block_size, cache_tokens)
    params = SamplingParams(
        max_new_tokens=limit,
        min_new_tokens=0,
        temperature=1.0,
        logprob_temperature=1.0,
        top_k=0,
        top_p=1.0,
        end_tokens=(),
    )
    scheduler = Scheduler(BlockManager(capacity, sizes.block_size), params, sizes, stages.layout.pp)
    for each in sequences:
        scheduler.add(each)
    padded, decodes, prefills = not stages.profile.is_fused("paged_attention"), [], []
    while scheduler.has_unfinished:
        work = scheduler.schedule()
        for number, chunk in enumerate(chunks(work.prefills, chunk_tokens)):
            tokens = sum(stop - start for _, start, stop in chunk)
            pairs = sum(stop**2 - start**2 for _, start, stop in chunk)
            prefills.append((number, tokens, len(chunk), pairs / tokens))
        contexts = [each.num_prefilled for each in work.sequences]
        context = max(contexts) if padded else sum(contexts) / len(contexts)
        decodes.append((work.steps, len(contexts), context + work.steps / 2))
        scheduler.postprocess(*[[[1] * work.steps] * len(contexts)] * 2)
    steps, batch, context = np.transpose(decodes)
    number, *chunk = np.transpose(prefills)
    times = chunk_times(stages, *chunk)
    prefill = np.where(number, times.slowest, times.total).sum()
    return prefill + steps @ cycle_seconds(stages, batch, context)[0]


def steady_seconds(stages, cache_tokens, chunk_tokens, count):
    """The mean over `count` rounds after the first, each as long as its slowest replica."""
    return np.mean(
        [
            max(replica_seconds(stages, own, cache_tokens, chunk_tokens) for own in each if own)
            for each in list(rounds(stages, count + 1))[1:]
        ]
    )
