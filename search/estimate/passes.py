"""The time and memory of infer and train calls."""

from typing import NamedTuple

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.costs.shard_sizes import (
    expert_layers,
    layer_elements,
    replicated_adapters,
    shard_elements,
)
from search.estimate.batches import MicroBatches, SampleStats
from search.estimate.options import Options, Pinned, choices
from search.estimate.stages import StageCosts
from search.plan.placement import KEEP_ALL
from search.plan.sample_cost import SampleCost, key_cost

# The values of recompute_above that are tried, as shares of the longest sample.
_KEPT_SHARES = 2 ** (-np.arange(1, 43) / 6)
# Each is tried with micro-batches of its own size, and with so many of the usual sizes below it.
_SMALLER_LIMITS = 4


class PassCosts(NamedTuple):
    """Seconds by micro-batch: one block's, and what every stage, the first and the last add."""

    block: Numbers
    every: Numbers
    first: Numbers
    last: Numbers


def inference_pass(stages: StageCosts, batches: MicroBatches) -> PassCosts:
    prepare, embed = stages.costs.prepare(batches.tokens), stages.embed(batches.tokens)
    head = stages.tp.gather(batches.tokens) + _head(stages, batches, trains=False)
    return PassCosts(stages.forward(batches), prepare, embed, head)


def training_passes(
    stages: StageCosts, batches: MicroBatches, recomputed: Numbers
) -> tuple[PassCosts, PassCosts]:
    """The forward pass, and the backward pass with the head, the loss and a share of recomputed
    layers.
    """
    costs, tokens = stages.costs, batches.tokens
    forward = stages.layer(batches, costs.forward_kept)
    backward = stages.layer(batches, costs.backward, backward=True)
    backward = backward + recomputed * stages.recomputed(batches)
    # The head needs all tokens' hidden states, and the embedding all their gradients.
    gather = stages.tp.gather(tokens)
    head = gather + _head(stages, batches, trains=True)
    return (
        PassCosts(forward, costs.prepare(tokens), stages.embed(tokens), 0.0),
        PassCosts(backward, 0.0, gather + costs.embed_backward(tokens), head),
    )


def inference_options(stages: StageCosts, samples: SampleStats, pinned: Pinned) -> Options:
    own, costs, call = samples.replica(stages.layout.dp), stages.costs, stages.call
    limits = stages.limits(own, pinned)
    batches = stages.fed(own.micro_batches(limits))
    each = stages.times(*inference_pass(stages, batches))
    seconds = stages.pipelined(each, batches)

    held = batches.max_tokens * stages.token_bytes + stages.context_bytes(batches)
    held += own.count * own.responses.max * 4 * len(call.writes)
    block = batches.max_tokens * costs.forward_bytes + 2 * stages.attention_bytes(batches)
    entropy = call.fn or "entropy" in call.writes.values()
    head = _head_bytes(stages, batches, costs.head_train_bytes if entropy else costs.head_bytes)
    return Options(
        micro_batch_tokens=limits,
        recompute=np.zeros(len(limits), bool),
        cache_tokens=np.zeros(len(limits), int),
        seconds=seconds,
        busy=batches.count * each.total / (stages.layout.pp * seconds),
        work=stages.on_last(held + block, held + head),
    )


def training_options(stages: StageCosts, samples: SampleStats, pinned: Pinned) -> Options:
    train = stages.problem.config.train
    own = samples.part(train.minibatches).replica(stages.layout.dp)
    limits, keep_tokens = _training_settings(stages, own, pinned)
    batches = own.micro_batches(limits)
    recomputed, batches = _recomputed_share(stages, batches, keep_tokens), stages.fed(batches)

    forward, backward = training_passes(stages, batches, recomputed)
    each = stages.times(*map(np.add, forward, backward))
    last_backward = backward.block * batches.longest(key_cost(stages.spec))
    computing, waiting = update_seconds(stages, last_backward)
    seconds = stages.pipelined(each, batches, trips=2) + computing + waiting
    if not stages.traffic.crosses(len(stages.layout.devices)):
        computing += waiting
    return Options(
        micro_batch_tokens=limits,
        recompute=keep_tokens < KEEP_ALL,
        recompute_above=np.where(keep_tokens < KEEP_ALL, keep_tokens, 0),
        cache_tokens=np.zeros(len(limits), int),
        seconds=seconds * train.minibatches * train.epochs,
        busy=(batches.count * each.total / stages.layout.pp + computing) / seconds,
        work=_training_memory(stages, batches, keep_tokens),
    )


def _training_settings(stages: StageCosts, samples: SampleStats, pinned: Pinned) -> np.ndarray:
    """The pairs of micro_batch_tokens and `Placement.keep_tokens` to try, as [2, options]."""
    limits = np.unique(stages.limits(samples, pinned)).tolist()
    if above := pinned.get("recompute_above"):
        return np.array([(limit, min(above, KEEP_ALL - 1)) for limit in limits]).T
    modes = choices(pinned, "recompute", np.array([False, True]))
    pairs = [(limit, 0 if mode else KEEP_ALL) for mode in modes for limit in limits]
    if pinned.keys() & {"recompute", "recompute_above"} or stages.profile.is_other_runtime:
        return np.array(pairs).T
    given = pinned.get("micro_batch_tokens")
    longest = max(samples.max_in_unit, given or 0)
    for above in np.unique(np.ceil(longest * _KEPT_SHARES)).astype(int).tolist():
        smaller = [limit for limit in limits if limit < above][-_SMALLER_LIMITS:]
        pairs += [(limit, above) for limit in ([given] if given else [above, *smaller])]
    return np.array(pairs).T


def _recomputed_share(
    stages: StageCosts, batches: MicroBatches, keep_tokens: np.ndarray
) -> np.ndarray:
    """The share of the layers' work that is done again. A short unit is in a usual micro-batch."""
    samples, layers = batches.of, stages.layers[0]
    units = samples.prompts.quantiles + samples.together * samples.responses.quantiles
    tokens = np.maximum(units, np.minimum(batches.tokens, batches.limit)[:, None])
    shares = stages.recomputation(keep_tokens[:, None], layers).recomputed(tokens) / layers
    costs = SampleCost(key=key_cost(stages.spec) / samples.together).prompt(units)
    return shares @ costs / costs.sum()


def _head(stages: StageCosts, batches: MicroBatches, *, trains: bool) -> Numbers:
    """Whole samples go through the head in runs. One that is over a chunk computes logits twice."""
    costs, chunk, tokens = stages.costs, stages.problem.sizes.logit_tokens, batches.response_tokens
    samples, curve = batches.of, costs.head_train if trains else costs.head
    if stages.spec.scores:
        return curve(tokens)
    tokens = tokens * samples.sampled
    unit = samples.together * samples.responses.mean * samples.sampled
    run = chunk // unit * unit if unit <= chunk else unit
    runs = np.ceil(tokens / run - 1e-9)
    chunks = runs * np.ceil(run / chunk)
    seconds = chunks * curve(tokens / chunks) + runs * stages.tp.head(tokens / runs, trains=trains)
    if trains:
        lengths = samples.responses.quantiles
        again = lengths[lengths * samples.sampled > chunk / samples.together].sum()
        again /= max(1, lengths.sum())
        seconds += again * chunks * costs.head(tokens / chunks)
    return seconds


def _head_bytes(stages: StageCosts, batches: MicroBatches, each: float) -> Numbers:
    tokens, chunk = batches.max_response_tokens, stages.problem.sizes.logit_tokens
    samples = batches.of
    if stages.spec.scores:
        tokens = np.minimum(2 * tokens, tokens + samples.count)
        return tokens * (each + stages.token_bytes + const.LOSS_BYTES)
    unit = samples.together * samples.responses.max
    whole = chunk if samples.responses.varies else chunk // unit * unit
    run = np.minimum(tokens, max(whole, unit))
    # Beyond a chunk, only the hidden states grow.
    beyond = np.maximum(0, run - chunk) * const.LONG_ANSWER_COPIES * stages.token_bytes
    loss = run * (stages.token_bytes + const.LOSS_BYTES)
    return np.minimum(run, chunk) * each + beyond + loss + stages.widened_head_bytes


def update_seconds(stages: StageCosts, block_backward: Numbers) -> tuple[Numbers, Numbers]:
    """An optimizer step: its computation, and the traffic that the backward pass does not hide."""
    layout, spec, traffic, costs = stages.layout, stages.spec, stages.traffic, stages.costs
    own = shard_elements(spec, layout)
    computing = (own.trained * costs.clear_seconds + own.owned * costs.update_seconds).max()
    layers, bucket = int(stages.layers[0]), layer_elements(spec, layout)
    block, size = min(bucket.dense, own.dense.max() / layers), stages.element_bytes
    rest = int(own.dense.max()) - layers * block

    def of_a_layer(name: str, element_bytes: int) -> float:
        """A collective over its replicas. Experts have theirs over edp."""
        seconds = traffic.dp(name, element_bytes * block)
        if bucket.experts:
            seconds += expert_layers(spec) * traffic.edp(name, element_bytes * bucket.experts)
        return seconds

    scatter = of_a_layer("reduce_scatter", 4)
    # CPU ranks move the bytes themselves, so only the wait for a link between nodes can be hidden.
    overlaps = stages.profile.device == "cuda" or traffic.crosses(layout.stride("pp"))
    hidden = np.minimum(scatter, block_backward) if overlaps else 0
    waiting = layers * scatter - (layers - 1) * hidden + traffic.dp("reduce_scatter", 4 * rest)
    waiting += layers * of_a_layer("all_gather", size)
    waiting += traffic.dp("all_gather", size * rest) + traffic.whole("all_reduce", 24)
    if shared := _shared_key_bytes(stages):
        waiting += layers * traffic.tp("all_reduce", shared)
    if spec.has_lora:
        waiting += traffic.tp("all_reduce", _replicated_adapter_bytes(stages))
    if _sums_tied_table(stages):
        waiting += traffic.between_ends(4 * stages.widths.vocab * spec.hidden / layout.dp)
    return computing, waiting


def _training_memory(
    stages: StageCosts, batches: MicroBatches, keep_tokens: np.ndarray
) -> np.ndarray:
    """[options, stages]. Memory is linear in the tokens between three micro-batches, so one of
    them is the worst: the longest that keeps all, the shortest that keeps nothing, and the longest.
    """
    layout, deepest = stages.layout, stages.layers[0]
    corners = [keep_tokens, stages.recomputation(keep_tokens, deepest).longest(deepest), KEEP_ALL]
    saved, working = np.array(
        [_micro_batch_memory(stages, batches.at_most(each), keep_tokens) for each in corners]
    ).swapaxes(0, 1)
    in_flight = batches.max_in_flight(layout.pp)
    # Where long micro-batches recompute, shorter ones save as much as they do.
    partly = (keep_tokens > 0) & (keep_tokens < batches.max_tokens)
    slots = np.minimum(batches.max_count[:, None], np.arange(layout.pp, 0, -1))
    others = (np.where(partly[:, None], slots, in_flight) - 1) * saved.max(axis=0)
    passes = (saved + working).max(axis=0) + others
    exchanged = batches.max_tokens[:, None] * stages.stream_bytes * (1 if layout.pp == 1 else 3)
    gradients = 4 * shard_elements(stages.spec, layout, padded=True).trained.max(axis=(1, 2))
    return gradients + exchanged + np.maximum(passes, _temporaries(stages)[-1])


def _micro_batch_memory(
    stages: StageCosts, batches: MicroBatches, keep_tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[options, stages]: what the largest saves, and what its backward pass needs beyond that."""
    costs, tokens = stages.costs, batches.max_tokens
    hidden, attention = tokens * stages.token_bytes, stages.attention_bytes(batches)
    kept = tokens * costs.kept_bytes + attention
    keeping = stages.recomputation(keep_tokens[:, None], stages.layers).affordable(tokens[:, None])
    inputs = (stages.layers - keeping) * (hidden / stages.sequence_parts)[:, None]
    by_layers = keeping * kept[:, None] + inputs
    saved = by_layers + (tokens * stages.stream_bytes + stages.context_bytes(batches))[:, None]

    by_block, reducing, _ = _temporaries(stages)
    block = tokens * costs.backward_bytes + attention + by_block
    block += _gathered_gradient_bytes(stages, batches)
    # Reducing starts once the top block has let go of what it kept.
    all_kept = (tokens <= keep_tokens) & (not batches.of.varies)
    block += np.maximum(0, reducing - all_kept * kept)
    # A recomputed layer takes the room of a kept one, if there was any.
    working = block[:, None] + np.maximum(0, 1 - keeping) * kept[:, None]
    head = _head_bytes(stages, batches, costs.head_train_bytes)
    if stages.sequence_parallel:  # The model's two ends work on all tokens.
        head = head + 2 * hidden
        if stages.spec.embedding.table.trainable:
            embedding = hidden + tokens * stages.spec.hidden * const.EMBED_BACKWARD_BYTES
            working[:, 0] = np.maximum(working[:, 0], embedding - by_layers[:, 0])
    working[:, -1] = np.maximum(working[:, -1], head)
    return saved, working


def _gathered_gradient_bytes(stages: StageCosts, batches: MicroBatches) -> Numbers:
    """Flash attention has a key's gradient for each query head. Then they are summed in fp32."""
    keys, own = batches.max_gathered_tokens, stages.widths
    expanded = stages.profile.is_fused("attention") * keys * own.queries / own.keys
    summed = (stages.element_bytes < 4) * (keys > 0) * (keys + batches.max_tokens)
    return np.maximum(expanded, summed) * stages.cached_bytes


def _temporaries(stages: StageCosts) -> tuple[float, float, float]:
    """Bytes that do not grow with tokens: in the backward pass of a block, for reducing gradients
    meanwhile, and after the pass.
    """
    layout, spec = stages.layout, stages.spec
    table = stages.widths.vocab * spec.hidden * spec.embedding.table.trainable
    layer = layer_elements(spec, layout)
    by_block = _shared_key_bytes(stages)
    afterwards = 4.0 * table / layout.dp if _sums_tied_table(stages) else 0.0
    reducing = 0.0
    if stages.profile.device == "cpu":
        # Gloo receives the others' parts of two buckets before it adds them.
        share = 4 * (layout.dp - 1) / layout.dp
        head = 0 if spec.scores or spec.tied else table
        block = 4 * (layer.trained - layer.owned)
        reducing = block + max(block, share * head)
        afterwards = max(afterwards, share * table + block)
    if spec.has_lora and (layout.tp > 1 or reducing):  # Half of all adapters share one bucket.
        afterwards = max(afterwards, _replicated_adapter_bytes(stages) + reducing)
    afterwards += (by_block + reducing) * (by_block > 0)
    return by_block, reducing, afterwards


def _sums_tied_table(stages: StageCosts) -> bool:
    """Whether the first stage and the last add up their gradients of one embedding."""
    return stages.spec.tied and stages.layout.pp > 1 and stages.spec.embedding.table.trainable


def _shared_key_bytes(stages: StageCosts) -> int:
    """The fp32 gradients of a layer's keys and values, where several tp ranks hold the same."""
    attentions = (layer.attention for layer in stages.spec.distinct_layers)
    shared = [each.cache() for each in attentions if stages.layout.tp > each.kv_heads]
    lora = stages.spec.layers[0].attention.lora
    return 4 * max(shared, default=0) * (lora.rank if lora else stages.spec.hidden)


def _replicated_adapter_bytes(stages: StageCosts) -> int:
    """The fp32 gradients of a stage's adapter matrices that tp does not split, and so must sum."""
    return 4 * int(stages.layers[0]) * replicated_adapters(stages.spec)
