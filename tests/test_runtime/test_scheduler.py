"""The engine's bookkeeping, with no model: a cache of token ids stands in for keys and values."""

from dataclasses import replace
from random import Random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runtime.generation.block_manager import NULL_BLOCK, BlockManager, cache_blocks
from runtime.generation.chunks import PrefillSpan, chunks
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from search.plan.sizes import SIZES

SMALL = replace(SIZES["cpu"], block_size=4, round_steps=3, max_num_seqs=6)


def scheduler_of(sequences, limit, cache_tokens, sizes=SMALL, parks=False):
    capacity = cache_blocks(sequences, sizes.block_size, cache_tokens)
    blocks = BlockManager(capacity, sizes.block_size)
    scheduler = Scheduler(blocks, SamplingParams(max_new_tokens=limit), sizes, parks=parks)
    for each in sequences:
        scheduler.add(each)
    return scheduler, blocks


def slots(sequence, start, stop):
    return [sequence.block_table[n // 4] * 4 + n % 4 for n in range(start, stop)]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=4),
    st.none() | st.integers(1, 120),
    st.integers(1, 30),
    st.randoms(),
)
def test_every_sequence_reads_its_own_tokens_from_the_cache(prompts, cache_tokens, chunk, random):
    sequences = []
    for n in range(3 * len(prompts)):
        limit, prompt = random.randint(1, 25), np.arange(prompts[n // 3]) + 100 * (n // 3)
        each = Sequence(sample=n, row=n // 3, prompt=prompt, seed=0, max_tokens=limit)
        each.tokens = [-100 * n - p for p in range(random.choice([0, random.randrange(limit)]))]
        each.forced_length = random.randint(len(each.tokens) + 1, 30)
        sequences.append(each)
    scheduler, blocks = scheduler_of(sequences, 25, cache_tokens)
    cache = np.full(blocks.num_blocks * 4, np.nan)

    def write(sequence, ids, start, stop):
        cache[slots(sequence, start, stop)] = ids[start:stop]

    while scheduler.has_unfinished:
        work = scheduler.schedule()
        order = [each.sample for each in (*work.sequences, *scheduler.waiting)]
        assert order == sorted(order) and len(work.sequences) <= SMALL.max_num_seqs
        assert work.steps == min(3, max(each.remaining for each in work.sequences))
        for spans in chunks(work.prefills, chunk):
            assert sum(stop - start for _, start, stop in spans) <= chunk
            assert sum(start for _, start, _ in spans[1:]) <= chunk
            for each, start, stop in spans:
                write(each, each.token_ids(0, stop), start, stop)
            for each, start, _ in spans:
                assert (cache[slots(each, 0, start)] == each.token_ids(0, start)).all()
        for source, target in work.copies:
            cache[target * 4 :][:4] = cache[source * 4 :][:4]
        new = [
            [-100 * each.sample - len(each.tokens) - n for n in range(work.steps)]
            for each in work.sequences
        ]
        texts = [[*s.prompt, *s.tokens, *own] for s, own in zip(work.sequences, new, strict=True)]
        stops = [each.num_prefilled + min(work.steps, each.remaining) for each in work.sequences]
        for each, ids, stop in zip(work.sequences, texts, stops, strict=True):
            write(each, ids, each.num_prefilled, stop)
        first = {each.row: each for each in work.sequences}
        for each, ids, stop in zip(work.sequences, texts, stops, strict=True):
            assert cache[slots(each, 0, stop)].tolist() == ids[:stop]
            assert NULL_BLOCK not in each.block_table and len(each.block_table) * 4 < stop + 4
            shared = (len(each.prompt) - 1) // 4
            assert each.block_table[:shared] == first[each.row].block_table[:shared]
        scheduler.postprocess(new, [[]] * len(new))
    assert blocks.num_free == blocks.num_blocks - 1
    assert cache_tokens or not scheduler.preemptions
    for each in sequences:
        assert len(each.tokens) == min(each.max_tokens, each.forced_length)
        assert each.ended == (each.forced_length <= each.max_tokens)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(1, 150), st.integers())
def test_parked_sequences_go_on_from_their_cache_or_are_prefilled_again(prompts, tokens, seed):
    random, away = Random(seed), {}
    sequences = [
        Sequence(sample=n, row=n // 3, prompt=np.arange(prompts[n // 3]) + 100 * (n // 3), seed=0)
        for n in range(3 * len(prompts))
    ]
    for each in sequences:
        each.max_tokens, each.forced_length = 30, random.randint(1, 8)
    scheduler, blocks = scheduler_of(sequences, 30, tokens, parks=True)
    cache, writes = np.full(blocks.num_blocks * 4, np.nan), 0

    def more(each, count):
        return [-100 * each.sample - len(each.tokens) - n for n in range(count)]

    for now in range(5000):
        for each in [each for each, due in away.items() if due == now]:
            each.add_results(more(each, random.randint(1, 6)))
            each.forced_length = len(each.tokens) + random.randint(1, 8)
            (scheduler.resume if each.remaining > 0 else scheduler.release)(each)
            del away[each]
        if not (away or scheduler.has_unfinished):
            break
        work = scheduler.schedule()
        for each, start, stop in work.prefills:
            cache[slots(each, start, stop)] = each.token_ids(start, stop)
            writes += stop - start
        for source, target in work.copies:
            cache[target * 4 :][:4] = cache[source * 4 :][:4]
        new = [more(each, work.steps) for each in work.sequences]
        for each, own in zip(work.sequences, new, strict=True):
            ids, start = [*each.prompt, *each.tokens, *own], each.num_prefilled
            assert cache[slots(each, 0, start)].tolist() == ids[:start]
            stop = start + min(work.steps, each.remaining)
            cache[slots(each, start, stop)] = ids[start:stop]
        left = scheduler.postprocess(new, [[]] * len(new))
        away |= {each: now + random.choice([1, 2, 40]) for each in left if each.ended}
    assert all(each.remaining <= 0 for each in sequences)
    assert blocks.num_free == blocks.num_blocks - 1
    assert scheduler.preemptions or writes <= sum(len(s.prompt) + 30 for s in sequences)


def test_answers_that_all_reach_the_limit_are_not_preempted_again_and_again():
    sequences = [
        Sequence(sample=n, row=n // 8, prompt=np.zeros(50), seed=0, max_tokens=2000)
        for n in range(128)
    ]
    scheduler, _ = scheduler_of(sequences, 2000, 40_000, SIZES["cuda"])
    again, batches = 0, []
    while scheduler.has_unfinished:
        work = scheduler.schedule()
        again += sum(stop - start for each, start, stop in work.prefills if each.tokens)
        batches.append(len(work.sequences))
        scheduler.postprocess([[0] * work.steps] * batches[-1], [[]] * batches[-1])
    assert batches[0] == 128  # With room for the limit, 19 would fit.
    assert 0 < again < 0.4 * 128 * 2000


def test_chunks_are_even():
    sequence = Sequence(sample=0, row=0, prompt=np.zeros(1), seed=0)
    found = chunks([PrefillSpan(sequence, 0, 101)], 50)
    assert [span[1:] for [span] in found] == [(0, 34), (34, 68), (68, 101)]
