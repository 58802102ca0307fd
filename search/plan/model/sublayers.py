"""The kinds of sublayer, with their parameters, FLOPs, cache and collectives.

A sublayer norms the residual stream, computes a branch, and adds that to the stream. tp splits it
as in Megatron: a column-parallel projection, then a row-parallel one, then an all-reduce.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from search.plan.model.lora import Adapters, Lora, linear_adapter
from search.plan.model.param import EvenRows, Param, Split, Stored, split
from search.plan.placement import Axis, Collective


class Norm(NamedTuple):
    """An RMS norm."""

    name: str
    eps: float = 1e-6

    def param(self, size: int, role: str = "norm") -> Param:
        return Param(name=f"{self.name}.weight", role=role, shape=(size,), init="ones")


class Rope(NamedTuple):
    """Rotary position embeddings."""

    # The items of transformers' `rope_parameters`, sorted.
    parameters: tuple[tuple[str, Any], ...] = (("rope_theta", 10000.0), ("rope_type", "default"))
    max_positions: int = 131072


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """Sizes are the whole model's. Figures for one tp rank are per token, of the forward pass."""

    hidden: int
    norm: Norm
    lora: Adapters | None = None

    @cached_property
    def params(self) -> tuple[Param, ...]:
        own = (replace(self.norm.param(self.hidden), on_stream=True), *self._branch_params())
        if not self.lora:
            return own
        adapters = (p for module in self.lora.modules for p in self._adapter_params(module))
        return (*(replace(param, trainable=False) for param in own), *adapters)

    @cached_property
    def projections(self) -> dict[str, Param]:
        """The weights that can have an adapter, frozen, by the names of transformers' modules."""
        weights = (p for p in self._branch_params() if len(p.shape) == 2 and p.split)
        return {p.name.removesuffix(".weight"): replace(p, trainable=False) for p in weights}

    @property
    def targets(self) -> tuple[str, ...]:
        """All names by which an adapter can be asked for."""
        return tuple(self.projections)

    def adapters(self, lora: Lora, named: Collection[str]) -> Adapters:
        """Those that the `named` of its `targets` ask for."""
        modules = tuple(module for module in self.projections if module in named)
        return Adapters(lora.rank, lora.alpha, modules)

    @property
    @abstractmethod
    def max_tp(self) -> int:
        """The largest degree that leaves every rank some work."""

    @property
    def collectives(self) -> tuple[tuple[Axis, Collective, int], ...]:
        """Each one's axis, kind and elements. The backward pass runs as many."""
        return (("tp", Collective.ALL_REDUCE, self.hidden),)

    def elements(self, tp: int = 1, tp_rank: int = 0) -> int:
        return sum(len(p.own_rows(tp=(tp, tp_rank))) * prod(p.shape[1:]) for p in self.params)

    def flops(self, tp: int = 1, tp_rank: int = 0) -> int:
        """The usual 2N: a multiply-add for each parameter."""
        return 2 * self.elements(tp, tp_rank)

    def pair_flops(self, tp: int = 1, tp_rank: int = 0) -> int:
        """For each key that a token attends to."""
        return 0

    def cache(self, tp: int = 1, tp_rank: int = 0) -> int:
        """The elements that generation keeps."""
        return 0

    @abstractmethod
    def _branch_params(self) -> Iterator[Param]: ...

    def _adapter_params(self, module: str) -> Iterator[Param]:
        assert self.lora
        return linear_adapter(module, self.projections[module], self.lora.rank)

    def _column_parallel(
        self, name: str, role: str, rows: int, rule: Split, *, bias: bool, shared: bool = False
    ) -> Iterator[Param]:
        """A projection from the stream. Several ranks may use the same rows of a `shared` one."""
        weight = Param(
            name=f"{name}.weight",
            role=role,
            shape=(rows, self.hidden),
            split={"tp": rule},
            partial_over=("tp",) if shared else (),
            decay=True,
        )
        yield weight
        if bias:
            yield replace(
                _bias(name, role, rows), split=weight.split, partial_over=weight.partial_over
            )

    def _row_parallel(
        self, name: str, role: str, rows: int, rule: Split, *, bias: bool
    ) -> Iterator[Param]:
        """A projection into the stream. It is held transposed, so a slice of it is one interval."""
        yield Param(
            name=f"{name}.weight",
            role=role,
            shape=(rows, self.hidden),
            split={"tp": rule},
            decay=True,
            stored_as=Stored(transposed=True),
        )
        if bias:
            yield _bias(name, role, self.hidden)


@dataclass(frozen=True, slots=True)
class Heads:
    """A split by key-value heads, each of which has `group` query heads.

    With more ranks than key-value heads, several hold one, and divide its query heads. For the
    keys and values themselves `group` is None.
    """

    kv_heads: int
    group: int | None = None

    def own(self, rows: int, degree: int, rank: int) -> range:
        each = rows // self.kv_heads
        if degree <= self.kv_heads:
            return EvenRows(each).own(rows, degree, rank)
        head = next(n for n in range(self.kv_heads) if rank in split(degree, self.kv_heads, n))
        within = range(each)
        if self.group:
            holders = split(degree, self.kv_heads, head)
            within = EvenRows(each // self.group).own(each, len(holders), rank - holders.start)
        return range(head * each + within.start, head * each + within.stop)


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    """Causal grouped-query self-attention."""

    heads: int
    kv_heads: int
    head_dim: int
    # None for no position embeddings (NoPE).
    rope: Rope | None = Rope()
    # With a sliding window, a token sees this many, itself included.
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    # An RMS norm over each head of the queries and of the keys.
    qk_norm: bool = False

    @property
    def max_tp(self) -> int:
        return self.heads

    def own_heads(self, tp: int = 1, tp_rank: int = 0) -> range:
        return Heads(self.kv_heads, self.heads // self.kv_heads).own(self.heads, tp, tp_rank)

    def own_kv_heads(self, tp: int = 1, tp_rank: int = 0) -> range:
        return Heads(self.kv_heads).own(self.kv_heads, tp, tp_rank)

    def pair_flops(self, tp: int = 1, tp_rank: int = 0) -> int:
        return 4 * len(self.own_heads(tp, tp_rank)) * self.head_dim

    def cache(self, tp: int = 1, tp_rank: int = 0) -> int:
        return 2 * len(self.own_kv_heads(tp, tp_rank)) * self.head_dim

    def _branch_params(self) -> Iterator[Param]:
        queries = self.heads * self.head_dim, Heads(self.kv_heads, self.heads // self.kv_heads)
        keys = self.kv_heads * self.head_dim, Heads(self.kv_heads)
        yield from self._column_parallel("self_attn.q_proj", "qkv", *queries, bias=self.qkv_bias)
        for name in ("self_attn.k_proj", "self_attn.v_proj"):
            yield from self._column_parallel(name, "qkv", *keys, bias=self.qkv_bias, shared=True)
        for role in ("q_norm", "k_norm") if self.qk_norm else ():
            weight = Norm(f"self_attn.{role}").param(self.head_dim, role)
            yield replace(weight, partial_over=("tp",))  # Each rank norms its own heads.
        yield from self._row_parallel("self_attn.o_proj", "out", *queries, bias=self.out_bias)


@dataclass(frozen=True, kw_only=True)
class SwiGLU(Sublayer):
    """The gated MLP, down(silu(gate(x)) * up(x))."""

    width: int
    bias: bool = False

    @property
    def max_tp(self) -> int:
        return self.width

    def own_units(self, tp: int = 1, tp_rank: int = 0) -> range:
        return EvenRows().own(self.width, tp, tp_rank)

    def _branch_params(self) -> Iterator[Param]:
        for name in ("mlp.gate_proj", "mlp.up_proj"):
            yield from self._column_parallel(
                name, "gate_up", self.width, EvenRows(), bias=self.bias
            )
        yield from self._row_parallel(
            "mlp.down_proj", "down", self.width, EvenRows(), bias=self.bias
        )


def _bias(name: str, role: str, size: int) -> Param:
    return Param(name=f"{name}.bias", role=f"{role}_bias", shape=(size,), init="zeros")
