"""How much of a model each rank holds: sums over the spec's sublayers. Do not change the arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Literal

import numpy as np

from search.costs.curve import Numbers
from search.plan.model.param import Param
from search.plan.model.spec import Layer, ModelSpec
from search.plan.model.sublayers import SwiGLU
from search.plan.placement import Layout
from search.plan.shards import stage_layers
from search.plan.sizes import BUCKET_ALIGNMENT

# The methods of `Sublayer` that give a number for a tp rank.
Figure = Literal["elements", "flops", "pair_flops", "cache"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Widths:
    """The most that any tp rank has of the vocabulary, and of each thing in any one layer."""

    # Without experts, which ep splits too.
    layer_elements: int
    # For a token: the matmuls' FLOPs, those for each key that it sees, and elements of KV cache.
    flops: int
    pair_flops: int
    cache: int
    # For a token: the elements of its queries, its keys, one head, and a dense MLP's activation.
    queries: int
    keys: int
    head_dim: int
    mlp: int
    vocab: int


@lru_cache(maxsize=1024)
def widths(spec: ModelSpec, tp: int) -> Widths:
    pairs = [(layer, rank) for layer in set(spec.layers) for rank in range(tp)]
    heads = [(layer.attention, layer.attention.head_dim, rank) for layer, rank in pairs]
    dense = [(layer.mlp, rank) for layer, rank in pairs if isinstance(layer.mlp, SwiGLU)]
    return Widths(
        layer_elements=int((by_layer(spec, "elements", tp) - routed(spec, tp)).max()),
        flops=int(by_layer(spec, "flops", tp).max()),
        pair_flops=int(by_layer(spec, "pair_flops", tp).max()),
        cache=int(by_layer(spec, "cache", tp).max()),
        queries=max(len(each.own_heads(tp, rank)) * size for each, size, rank in heads),
        keys=max(len(each.own_kv_heads(tp, rank)) * size for each, size, rank in heads),
        head_dim=max(size for _, size, _ in heads),
        mlp=max((len(mlp.own_units(tp, rank)) for mlp, rank in dense), default=0),
        vocab=max(len(spec.embedding.own_tokens(tp, rank)) for rank in range(tp)),
    )


@lru_cache(maxsize=4096)
def by_layer(spec: ModelSpec, figure: Figure, tp: int) -> np.ndarray:
    """[layers, tp ranks]: the figure, summed over each layer's sublayers."""
    sums = {
        layer: [sum(getattr(each, figure)(tp, rank) for each in layer) for rank in range(tp)]
        for layer in set(spec.layers)
    }
    return np.array([sums[layer] for layer in spec.layers])


@lru_cache(maxsize=4096)
def routed(spec: ModelSpec, tp: int) -> np.ndarray:
    """[layers, tp ranks]: those of `by_layer`'s elements that are experts', which ep splits."""
    sums = {
        layer: _held([p for p in layer.params if "ep" in p.split], tp, 1).sum(axis=(0, 1))
        for layer in spec.distinct_layers
    }
    return np.array([sums[layer] for layer in spec.layers])


@lru_cache(maxsize=4096)
def layer_counts(spec: ModelSpec, pp: int) -> np.ndarray:
    """By stage."""
    return np.array([len(stage_layers(spec, pp, pp_rank)) for pp_rank in range(pp)])


@lru_cache(maxsize=4096)
def stage_depths(spec: ModelSpec, pp: int) -> np.ndarray:
    """By stage: its layers, each weighted by its FLOPs over those of the mean layer."""
    flops = by_stage(spec, "flops", 1, pp)[:, 0]
    return flops * len(spec.layers) / flops.sum()


@lru_cache(maxsize=64)
def expert_layers(spec: ModelSpec) -> float:
    """The share of the layers that have experts."""
    return float(np.mean(routed(spec, 1) > 0))


@lru_cache(maxsize=4096)
def by_stage(spec: ModelSpec, figure: Figure, tp: int, pp: int) -> np.ndarray:
    """[stages, tp ranks]: `by_layer`, summed over each stage's layers."""
    stages = np.split(by_layer(spec, figure, tp), np.cumsum(layer_counts(spec, pp))[:-1])
    return np.array([layers.sum(axis=0) for layers in stages])


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardElements:
    """What ranks hold, by kind. Each is [stages, ep ranks, tp ranks], or one layer's number."""

    # Trained. Gradients are reduced, and the optimizer's state is sharded, over dp and over edp.
    dense: Numbers
    experts: Numbers
    frozen: Numbers
    # The trained elements whose optimizer state a rank keeps.
    owned: Numbers

    @property
    def trained(self) -> Numbers:
        return self.dense + self.experts

    @property
    def total(self) -> Numbers:
        return self.dense + self.experts + self.frozen


def shard_elements(spec: ModelSpec, layout: Layout, *, padded: bool = False) -> ShardElements:
    """With the embedding and the head. `padded` bounds the buffers, whose buckets dp divides."""
    kinds = list(_stage_elements(spec, layout.tp, layout.pp, layout.ep))
    if padded:
        # Each kind has a bucket for each layer, and at most three more.
        each = (len(spec.layers) // layout.pp + 4) * BUCKET_ALIGNMENT
        replicas = layout.dp, layout.degree("edp"), layout.dp * (2 if spec.experts else 1)
        kinds = [own + each * n * own.any() for own, n in zip(kinds, replicas, strict=True)]
    return _by_kind(kinds, layout)


def layer_elements(spec: ModelSpec, layout: Layout) -> ShardElements:
    """Of each kind, the most that a rank has in one layer."""
    return _by_kind(_most_in_a_layer(spec, layout.tp, layout.ep), layout)


def trained_by_layer(spec: ModelSpec) -> np.ndarray:
    """[layers, 2]: a whole layer's trained elements, as `ShardElements.dense` and `.experts`."""
    return np.array([_layer_elements(layer, 1, 1)[:2, 0, 0] for layer in spec.layers])


@lru_cache(maxsize=64)
def replicated_adapters(spec: ModelSpec) -> int:
    """The most elements of adapters that any layer has whole on each tp rank."""
    layers = (layer.params for layer in spec.distinct_layers)
    return max(sum(prod(p.shape) for p in own if p.adapts and not p.split) for own in layers)


def by_device(held: np.ndarray, layout: Layout) -> np.ndarray:
    """[stages, ep ranks, tp ranks], as a value for each of the layout's devices."""
    return np.repeat(held[:, None], layout.degree("edp"), axis=1).ravel()


def elements(spec: ModelSpec, tp: int, pp: int) -> np.ndarray:
    """[stages, tp ranks]: all parameters' elements, without expert parallelism."""
    return _stage_elements(spec, tp, pp, 1).sum(axis=(0, 2))


def parameters(spec: ModelSpec) -> int:
    return int(elements(spec, 1, 1).item())


def trained_parameters(spec: ModelSpec) -> int:
    return int(shard_elements(spec, Layout()).trained.item())


@lru_cache(maxsize=4096)
def _most_in_a_layer(spec: ModelSpec, tp: int, ep: int) -> tuple[int, ...]:
    layers = [_layer_elements(layer, tp, ep) for layer in spec.distinct_layers]
    return tuple(np.max(layers, axis=(0, 2, 3)).tolist())


def _by_kind(kinds: Sequence[Numbers], layout: Layout) -> ShardElements:
    dense, experts, frozen = kinds
    owned = dense / layout.dp + experts / layout.degree("edp")
    return ShardElements(dense=dense, experts=experts, frozen=frozen, owned=owned)


@lru_cache(maxsize=4096)
def _stage_elements(spec: ModelSpec, tp: int, pp: int, ep: int) -> np.ndarray:
    """[kinds, stages, ep ranks, tp ranks]"""
    distinct = {layer: _layer_elements(layer, tp, ep) for layer in spec.distinct_layers}
    layers, table = [distinct[layer] for layer in spec.layers], spec.embedding.table
    held = np.zeros((3, pp, ep, tp), np.int64)
    for stage in range(pp):
        held[:, stage] = sum(layers[n] for n in stage_layers(spec, pp, stage))
    held[:, 0] += _held([table], tp, ep)
    held[:, -1] += _held([each for each in spec.head_params if pp > 1 or each != table], tp, ep)
    return held


@lru_cache(maxsize=4096)
def _layer_elements(layer: Layer, tp: int, ep: int) -> np.ndarray:
    return _held(layer.params, tp, ep)


def _held(params: list[Param], tp: int, ep: int) -> np.ndarray:
    """[kinds, ep ranks, tp ranks], with the kinds in the order of `ShardElements`."""
    held = np.zeros((3, ep, tp), np.int64)
    for param in params:
        rows = [
            [len(param.own_rows(tp=(tp, tp_rank), ep=(ep, ep_rank))) for tp_rank in range(tp)]
            for ep_rank in range(ep if "ep" in param.split else 1)
        ]
        kind = int(param.replicas == "edp") if param.trainable else 2
        held[kind] += np.array(rows) * prod(param.shape[1:])
    return held
