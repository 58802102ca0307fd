"""The shard map: which slice of each parameter a rank holds.

A parameter is held with the dimension that is split first. Every slice is then one interval of
its flattened parameter, so reallocation, the optimizer and checkpoints deal in intervals alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from search.plan.model.param import Param, split
from search.plan.model.spec import Layer, ModelSpec, layer_param_name
from search.plan.placement import Layout, ShardId

_WHOLE = ShardId()
# Stored tensors, by their full names.
Shapes = dict[str, tuple[int, ...]]


class Partial(NamedTuple):
    """A slice whose gradient must be summed over the tp ranks that hold the same rows."""

    # The different slices of the parameter in a tp group, and which of them this is.
    slots: int
    slot: int


@dataclass(frozen=True, slots=True)
class Slice:
    """Some rows of a parameter, which goes by transformers' full name."""

    name: str
    rows: range
    param: Param = field(compare=False)
    partial: Partial | None = field(default=None, compare=False)
    layer: int | None = None

    @property
    def width(self) -> int:
        """The elements in a row; 1 for a vector."""
        return prod(self.param.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.param.shape[1:]

    @property
    def size(self) -> int:
        return len(self.rows) * self.width

    @property
    def start(self) -> int:
        return self.rows.start * self.width

    @property
    def stop(self) -> int:
        return self.rows.stop * self.width

    @property
    def transposed(self) -> bool:
        """Whether it is held transposed from transformers' files, so that tp splits its rows."""
        return self.param.stored_as.transposed

    @property
    def replicated(self) -> bool:
        """Whether every tp rank holds all of it."""
        return "tp" not in self.param.split


def stored_forms(piece: Slice) -> Iterator[Shapes]:
    """Each way in which transformers' files may hold the parameter, the usual one first."""
    param = piece.param
    prefix = piece.name.removesuffix(param.name)
    for form in param.stored_as.forms or [(param.name,)]:
        yield {prefix + name: shape for name, shape in param.stored_tensors(form).items()}


def stage_layers(spec: ModelSpec, pp: int, pp_rank: int) -> range:
    return split(len(spec.layers), pp, pp_rank)


@lru_cache(maxsize=4096)
def shard(spec: ModelSpec, shard_id: ShardId = _WHOLE) -> tuple[Slice, ...]:
    """All that one rank holds. A tied embedding is on the first stage and on the last."""
    pp, pp_rank = shard_id.along("pp")
    table, last = spec.embedding.table, pp_rank == pp - 1
    before = [table] if pp_rank == 0 or (last and spec.tied) else []
    after = [param for param in spec.head_params if last and param != table]
    layers = (layer_slices(spec, n, shard_id) for n in stage_layers(spec, pp, pp_rank))
    return (
        *(_slice(param, shard_id) for param in before),
        *(piece for slices in layers for piece in slices),
        *(_slice(param, shard_id) for param in after),
    )


def layer_slices(spec: ModelSpec, layer: int, shard_id: ShardId = _WHOLE) -> list[Slice]:
    return [
        Slice(layer_param_name(layer, each.param), each.rows, each.param, each.partial, layer)
        for each in _unnumbered_slices(spec.layers[layer], shard_id._replace(pp=1, pp_rank=0))
    ]


def shard_on(spec: ModelSpec, layout: Layout, device: int) -> tuple[Slice, ...]:
    return shard(spec, layout.shard_id(device)) if device in layout.devices else ()


def shares_memory(home: Layout, copy: Layout, device: int) -> bool:
    """Whether the device has the same shard in both layouts, and so needs no second one."""
    in_both = device in home.devices and device in copy.devices
    return in_both and home.shard_id(device) == copy.shard_id(device)


@lru_cache(maxsize=4096)
def _unnumbered_slices(layer: Layer, shard_id: ShardId) -> list[Slice]:
    return [_slice(param, shard_id) for param in layer.params]


def _slice(param: Param, shard_id: ShardId) -> Slice:
    tp, ep = shard_id.tp, shard_id.along("ep")
    rows = param.own_rows(tp=shard_id.along("tp"), ep=ep)
    if "tp" in param.partial_over:
        different = list(dict.fromkeys(param.own_rows(tp=(tp, n), ep=ep) for n in range(tp)))
        if len(different) < tp:
            return Slice(param.name, rows, param, Partial(len(different), different.index(rows)))
    return Slice(param.name, rows, param)
