"""The time and memory of a generate call: the KV cache's size, prefill, and decoding.

Time is that of a steady round. Memory is that of the first, which catches up on all coming steps,
and so also covers evaluation.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.costs.shard_sizes import by_stage
from search.estimate import scheduling, turns
from search.estimate.batches import MicroBatches, SampleStats, ladder
from search.estimate.decoding import decode, lone_step_seconds
from search.estimate.lengths import Lengths
from search.estimate.options import Options, Pinned, choices
from search.estimate.scheduling import Phases, ReplicaRound
from search.estimate.stages import StageCosts, StageTimes
from search.estimate.turns import Turns
from search.plan.sizes import MAX_ATTENTION_PADDING, MAX_MASK_PAIRS, blocks_needed, headroom_tokens

_NO_RESPONSES = Lengths.fixed(0)
# The sizes of KV cache on offer, over the most that it is expected to hold.
_CACHE_SIZES = np.concatenate([[8, 4], 2 * 0.82 ** np.arange(14), 0.1 * 0.6 ** np.arange(5), [0]])


def generation_options(stages: StageCosts, samples: SampleStats, pinned: Pinned) -> Options:
    """Every size of KV cache, with every size of prefill batch."""
    own, layout, sizes = samples.part(stages.layout.dp), stages.layout, stages.problem.sizes
    round_, max_running = steady_round(stages, samples), sizes.max_num_seqs * layout.pp
    caches, blocks, room = _caches(stages, own, round_, pinned)
    max_running = min(max_running, own.count * (stages.problem.graph.staleness.max_age + 1))
    if tools := _turns(stages, round_, max_running):
        max_running = tools.max_running
    phases = scheduling.phases(round_, tuple(room.tolist()), max_running)
    # Each sequence that runs was admitted with its headroom.
    headroom = headroom_tokens(round_.slice_tokens, sizes.round_steps)
    least = (own.prompts.min - 1) / own.per_row + min(headroom, round_.slice_tokens)
    running = np.clip(blocks * sizes.block_size // least, 1, max_running)
    decoding = decode(stages, own, round_, phases, running)
    if tools:
        seconds, computing = tools.step_share * np.array([decoding.seconds, decoding.computing])
        decoding = replace(decoding, seconds=seconds, computing=computing)

    limits = _prefill_limits(stages, round_, tools, pinned)
    cache = np.repeat(np.arange(len(caches)), len(limits))
    limits = np.tile(limits, len(caches))
    # What has room is prefilled at the start. The rest, and what was preempted, as room is made.
    first, sums = round_.prefills, (phases.preempted, phases.admissions)
    preempted, admissions = (each.sum(axis=1)[cache] for each in sums)
    at_once = np.minimum(first.tokens * min(1, max_running / round_.sequences), room[cache])
    later = first.tokens - at_once + preempted
    resumed = own.prompts.mean + (phases.preempted * phases.generated).sum(axis=1)[cache] / (
        preempted + 1e-9
    )
    if tools:
        evicted = tools.evicted_tokens(phases, decoding.seconds)[cache]
        resumed = (later * resumed + evicted * tools.context + 1) / (later + evicted + 1)
        later = later + evicted
    prefill, computing = _prefill(stages, round_, later, resumed, limits, admissions)
    if layout.ep > 1:
        prefill = _in_lockstep(stages, phases, cache, prefill, admissions)
    starting = _prefill(stages, round_, at_once, first.length, limits, 1)
    if tools:
        arrivals = tools.arrivals(phases)[cache]
        results, computed = _prefill_results(stages, tools, limits, arrivals)
        prefill = prefill + _in_lockstep(stages, phases, cache, results, arrivals)
        working = prefill + decoding.seconds[cache]
        lone_step = lone_step_seconds(stages, own, tools.context)
        prefill += (
            tools.seconds(phases, decoding.seconds, lone_step, working=working, cache=cache)
            - working
        )
        computing = computing + computed
    prefill, computing = np.add(starting, (prefill, computing))

    # [options, stages]. The null block is one more.
    slots = (blocks[cache] + 1) * sizes.block_size
    cached = by_stage(stages.spec, "cache", layout.tp, layout.pp).max(axis=1)
    cache_bytes = np.outer(slots, cached * stages.element_bytes)
    fullest = cache_bytes.max(axis=1)
    clearing = fullest / stages.profile.rates.memory + stages.problem.mapping_seconds(fullest)
    seconds = prefill + clearing + decoding.seconds[cache]
    pool = None if decoding.pool is None else decoding.pool[cache]
    prefilling = _prefill_bytes(stages, own, limits, room[cache])
    prefilling = prefilling[:, None] + (0 if pool is None else pool)
    return Options(
        micro_batch_tokens=limits,
        recompute=np.zeros(len(limits), bool),
        cache_tokens=caches[cache],
        seconds=seconds,
        busy=(computing + decoding.computing[cache]) / (layout.pp * seconds),
        work=cache_bytes + np.maximum(prefilling, decoding.work[cache]),
        pool=pool,
    )


def steady_round(stages: StageCosts, samples: SampleStats) -> ReplicaRound:
    staleness, count = stages.problem.graph.staleness, samples.part(stages.layout.dp).count
    round_ = ReplicaRound(
        count=count,
        per_row=min(samples.per_row, count),
        replicas=min(stages.layout.dp, samples.count),
        prompts=samples.prompts,
        responses=samples.responses,
        slices=staleness.slices,
        slice_tokens=staleness.slice_tokens(samples.responses.max),
        sizes=stages.problem.sizes,
    )
    return scheduling.shared(round_)


def _turns(stages: StageCosts, round_: ReplicaRound, max_running: int) -> Turns | None:
    problem, generation = stages.problem, stages.problem.config.generation
    if not (use := problem.tool_use):
        return None
    # The call's whole time will be multiplied by this factor, and tools take their own.
    use = use.faster(problem.calibration.factors.get(stages.call.name, 1.0))
    workers = problem.tool_workers(stages.layout)
    holds = bool(generation.environment)
    running = min(max_running, workers) if holds else max_running
    stalls = problem.config.runtime.deterministic
    return turns.shared(
        Turns(
            round_=round_,
            use=use,
            workers=workers,
            holds_worker=holds,
            max_running=running,
            stalls=stalls,
        )
    )


def _in_lockstep(
    stages: StageCosts, phases: Phases, cache: np.ndarray, seconds: np.ndarray, occasions: Numbers
) -> np.ndarray:
    """An ep group stops decoding whenever any of its replicas prefills."""
    rounds = phases.steps.sum(axis=1)[cache] / stages.problem.sizes.round_steps
    chance = np.clip(np.maximum(1, occasions) / rounds, 1e-6, 1)
    return seconds * (1 - (1 - chance) ** stages.layout.ep) / chance


def _caches(
    stages: StageCosts, own: SampleStats, round_: ReplicaRound, pinned: Pinned
) -> tuple[np.ndarray, ...]:
    """The values of cache_tokens to try, their blocks, and their tokens: infinite if all fits."""
    sizes, staleness = stages.problem.sizes, stages.problem.graph.staleness
    limits, rows = staleness.limits(own.responses.max), np.ceil(own.rows(own.count))
    needs = [_blocks(own.prompts, each, own.count, rows, sizes.block_size) for each in limits]
    longest, whole = needs[0][0], sum(likely for _, likely in needs)
    largest = min(whole, sizes.max_num_seqs * stages.layout.pp * longest)
    expected = min(largest, round_.peak_tokens / sizes.block_size)
    blocks = np.unique(np.ceil(expected * _CACHE_SIZES).clip(longest, largest)).astype(int)
    caches = blocks * sizes.block_size
    # 0 takes all sequences at once. Where that varies, only a stated size bounds the memory.
    if blocks[-1] == whole and not own.prompts.varies and not staleness.max_age:
        caches[-1] = 0
    caches = choices(pinned, "cache_tokens", caches)
    blocks = np.where(caches, np.maximum(caches // sizes.block_size, longest), whole)
    return caches, blocks, np.where(blocks < whole, blocks * sizes.block_size, np.inf)


@lru_cache(maxsize=1024)
def _blocks(
    prompts: Lengths, new_tokens: int, count: int, rows: float, block_size: int
) -> tuple[int, int]:
    """For the longest sequence; and for `count`, also in a step with unusually long prompts."""
    lengths = [*prompts.quantiles.astype(int).tolist(), prompts.max]
    shared, own = np.array([blocks_needed(each, new_tokens, block_size) for each in lengths]).T
    all_alike, longest = rows * shared + count * own, int((shared + own).max())
    margin = const.CACHE_MARGIN_STDS * all_alike[:-1].std() / np.sqrt(rows)
    return longest, max(longest, int(min(np.ceil(all_alike[:-1].mean() + margin), all_alike.max())))


def _prefill_limits(
    stages: StageCosts, round_: ReplicaRound, tools: Turns | None, pinned: Pinned
) -> np.ndarray:
    """The values of micro_batch_tokens to try."""
    tokens = round_.prefills.tokens
    if each := stages.profile.techniques.micro_batches_per_stage.get(stages.call.kind):
        return np.array([int(np.ceil(tokens / (each * stages.layout.pp)))])
    # Answers that are preempted are prefilled too, however short the prompts are.
    longest = round_.prompts.max + round_.responses.max
    efficient = min(longest, const.EFFICIENT_PREFILL_TOKENS)
    largest, smallest = max(tokens, efficient), min(efficient, longest / const.PREFILL_CHUNKS)
    if tools:  # The limit also bounds the cached keys that a chunk of results gathers.
        largest = max(largest, min(round_.sequences * tools.context, const.MAX_GATHERED_TOKENS))
    limits = np.ceil(largest / ladder(int(largest / smallest)))
    return choices(pinned, "micro_batch_tokens", np.unique(limits).astype(int))


def _prefill(
    stages: StageCosts,
    round_: ReplicaRound,
    tokens: np.ndarray,
    length: Numbers,
    limits: np.ndarray,
    occasions: Numbers,
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds for so many tokens, and those that the stages compute in all.

    `length` is that of the sequence that an average token is in. At each of the `occasions` the
    pipeline is filled anew.
    """
    occasions, any_ = np.maximum(1, occasions), tokens >= 1
    count = np.maximum(1, np.ceil(tokens / occasions / limits - 1e-9))
    each = np.maximum(1, tokens / occasions / count)
    sequences = np.maximum(1, each * round_.prefills.sequences / round_.prefills.tokens)
    times = chunk_times(stages, each, sequences, length)
    seconds = (count - 1) * times.slowest + times.total
    return any_ * occasions * seconds, any_ * occasions * count * times.total


def _prefill_results(
    stages: StageCosts, tools: Turns, limits: np.ndarray, arrivals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `_prefill`, for tools' results. Each gathers the keys before it."""
    arrivals, any_ = np.maximum(1e-9, arrivals), tools.results > 0
    results, each = np.maximum(1, tools.results / arrivals), tools.result_tokens
    count = np.ceil(np.maximum(results * each / limits, results / (1 + limits // tools.context)))
    tokens, sequences = results * each / count, np.maximum(1, results / count)
    times = chunk_times(stages, tokens, sequences, 2 * tools.context, sequences * tools.context)
    seconds = (count - 1) * times.slowest + times.total
    return any_ * arrivals * seconds, any_ * arrivals * count * times.total


def chunk_times(
    stages: StageCosts,
    tokens: np.ndarray,
    sequences: np.ndarray,
    length: Numbers,
    gathered: Numbers = None,
) -> StageTimes:
    """One chunk of prefill, with its hops between stages. It reads `gathered` cached keys."""
    of = SampleStats(
        count=1, per_row=1, together=1, prompts=stages.problem.prompts, responses=_NO_RESPONSES
    )
    chunk = MicroBatches(
        of=of, rows=sequences, samples=sequences, tokens=tokens, response_tokens=0, length=length
    )
    if gathered is None:  # A part of a longer sequence gathers the keys before it.
        gathered = np.maximum(0, length - tokens) / 2
    layer = stages.forward(chunk)
    layer += gathered * const.GATHER_READS * stages.costs.cached_token_seconds
    # Of the model's last layer, only the projection to queries, keys and values runs.
    skipped = layer * (1 - stages.weight_share(stages.widths.queries + stages.widths.cache))
    times = stages.times(layer, stages.costs.prepare(tokens), stages.embed(tokens), -skipped)
    slowest_hop, hops = stages.traffic.hops(tokens / stages.sequence_parts * stages.token_bytes)
    return StageTimes(times.slowest + slowest_hop, times.total + hops)


def _prefill_bytes(
    stages: StageCosts, own: SampleStats, limits: np.ndarray, room: np.ndarray
) -> np.ndarray:
    """For the largest chunk. Answers are prefilled with slices or tools, or if `room` runs out."""
    prompts = np.ceil(own.rows(own.count)) * own.prompts.max
    prompts *= stages.problem.graph.staleness.max_age + 1
    resumes = np.isfinite(room) | (stages.problem.graph.staleness.slices > 1)
    resumes |= stages.problem.tool_use is not None
    longest = own.prompts.max + resumes * own.responses.max
    tokens = np.minimum(limits, np.where(resumes, room, prompts))
    cached = np.where(resumes, longest + limits, (prompts > limits) * longest)
    size = tokens * (stages.costs.forward_bytes + stages.token_bytes + const.INDEX_BYTES)
    size += tokens * 2 * stages.widths.head_dim * stages.element_bytes  # Rotary tables.
    size += cached * (const.CACHED_KEY_COPIES * stages.cached_bytes + const.INDEX_BYTES)
    if stages.profile.is_fused("attention"):
        return size
    if stages.profile.device == "cuda":  # Keys are repeated for each query head.
        size += (cached + tokens) * stages.cached_bytes * stages.widths.queries / stages.widths.keys
    pairs = np.minimum(tokens * longest * MAX_ATTENTION_PADDING, MAX_MASK_PAIRS)
    return size + (cached > 0) * pairs * 2 * (stages.element_bytes + 1)
