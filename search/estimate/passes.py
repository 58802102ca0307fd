"""Inference and training calls."""

import numpy as np

from search.costs.curve import Numbers
from search.costs.parts import elements
from search.estimate.batches import MicroBatches, Samples
from search.estimate.options import Options, Pinned, choices
from search.estimate.stages import Stages


def inference_options(stages: Stages, samples: Samples, pinned: Pinned) -> Options:
    own, costs = samples.replica(stages.layout.dp), stages.costs
    limits = choices(pinned, "micro_batch_tokens", own.limits())
    batches = own.micro_batches(limits, stages.window)
    scored = batches.response_tokens
    head = costs.head(scored) + stages.head_traffic(scored, trains=False)
    each = stages.through(stages.forward(batches), stages.embed(batches.tokens), head)
    seconds = stages.pipelined(each, batches)
    hidden = batches.most_tokens * stages.token_bytes
    return Options(
        micro_batch_tokens=limits,
        recompute=np.zeros(len(limits), bool),
        cache_tokens=np.zeros(len(limits), int),
        seconds=seconds,
        busy=batches.count * each.total / (stages.layout.pp * seconds),
        work=stages.on_last(
            batches.most_tokens * costs.forward_bytes + hidden,
            _chunk(stages, batches) * costs.head_bytes + 3 * hidden,
        ),
    )


def training_options(stages: Stages, samples: Samples, pinned: Pinned) -> Options:
    train, costs = stages.problem.config.train, stages.costs
    own = samples.part(train.minibatches).replica(stages.layout.dp)
    limits = choices(pinned, "micro_batch_tokens", own.limits())
    modes = choices(pinned, "recompute", np.array([False, True])).astype(bool)
    limits, recompute = np.tile(limits, len(modes)), np.repeat(modes, len(limits))
    batches = own.micro_batches(limits, stages.window)

    forward = stages.forward(batches)
    backward = stages.backward(batches) + recompute * forward
    scored = batches.response_tokens
    head = costs.head_train(scored) + stages.head_traffic(scored, trains=True)
    embed = stages.embed(batches.tokens) + costs.embed_backward(batches.tokens)
    each = stages.through(forward + backward, embed, head, visits=2)
    computing, waiting = _update(stages, backward)
    seconds = stages.pipelined(each, batches, trips=2) + computing + waiting
    return Options(
        micro_batch_tokens=limits,
        recompute=recompute,
        cache_tokens=np.zeros(len(limits), int),
        seconds=seconds * train.minibatches * train.epochs,
        busy=(batches.count * each.total / stages.layout.pp + computing) / seconds,
        work=_training_memory(stages, batches, recompute),
    )


def _update(stages: Stages, block_backward: Numbers) -> tuple[float, Numbers]:
    """An optimizer step: its computation, and the traffic that the backward pass does not hide."""
    layout, shape, traffic = stages.layout, stages.shape, stages.traffic
    overheads = stages.profile.overheads
    held = int(elements(shape, layout.tp, layout.pp).max())
    computing = held * (overheads.clear_seconds + overheads.update_seconds / layout.dp)
    layers, block = int(stages.layers[0]), stages.widths.block_elements
    rest = max(0, held - layers * block)

    scatter = traffic.dp("reduce_scatter", 4 * block)
    # CPU ranks move the bytes themselves, so only a slow link's wait can be hidden.
    overlaps = stages.profile.device == "cuda" or traffic.crosses(layout.dp * layout.tp)
    hidden = np.minimum(scatter, block_backward) if overlaps else 0
    waiting = layers * scatter - (layers - 1) * hidden + traffic.dp("reduce_scatter", 4 * rest)
    size = stages.profile.element_bytes
    waiting += layers * traffic.dp("all_gather", size * block)
    waiting += traffic.dp("all_gather", size * rest) + 2 * traffic.whole("all_reduce", 64)
    if shape.tied and layout.pp > 1:
        waiting += traffic.between_ends(4 * stages.widths.vocab * shape.hidden)
    return computing, waiting


def _training_memory(stages: Stages, batches: MicroBatches, recompute: np.ndarray) -> np.ndarray:
    layout, costs, tokens = stages.layout, stages.costs, batches.most_tokens
    hidden = tokens * stages.token_bytes
    # Without sequence parallelism, tp does not divide the saved inputs.
    saved = np.where(recompute, hidden / stages.sequence_parts, tokens * costs.kept_bytes)
    in_flight = np.minimum(batches.count[:, None], np.arange(layout.pp, 0, -1))
    size = stages.profile.element_bytes
    block = tokens * (costs.backward_bytes + recompute * costs.kept_bytes)
    block += size * stages.widths.block_elements
    head = _chunk(stages, batches) * costs.head_train_bytes + 4 * hidden
    if not stages.shape.scores:
        head += size * stages.widths.vocab * stages.shape.hidden
    gradients = 4 * elements(stages.shape, layout.tp, layout.pp).max(axis=1)
    return gradients + in_flight * stages.layers * saved[:, None] + stages.on_last(block, head)


def _chunk(stages: Stages, batches: MicroBatches) -> Numbers:
    return np.minimum(batches.most_response_tokens, stages.problem.sizes.logit_tokens)
