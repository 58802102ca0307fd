"""One tp rank's part of a sublayer, and the two dense kinds: attention and SwiGLU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.kernels.attention import Attend
from runtime.kernels.rope import CacheWrite, QKNorm
from runtime.model.linear import Linear
from runtime.model.lora import LoraAdapter
from runtime.model.parameters import Parameters
from runtime.model.rope import Rotations
from search.plan.model.sublayers import Attention, Sublayer

Step = Callable[[Tensor], Tensor]
# Hears of a layer's routing: its number, fp32 logits [tokens, experts] and choices [tokens, top_k].
Observer = Callable[[int, Tensor, Tensor], None]


class Context(NamedTuple):
    """What all sublayers need to know about the tokens that pass through."""

    rotations: Rotations
    attend: Attend
    # In generation: where a layer's keys and values go.
    writes: Callable[[int], CacheWrite] | None = None
    # And from a layer and its new keys and values to those that `attend` gets, after that write.
    reads: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    # A decode step may be captured, so no shape may depend on a value.
    decoding: bool = False
    # Routing replay: by layer, the experts to take, [tokens, top_k].
    replayed: Mapping[int, Tensor] = {}
    observers: tuple[Observer, ...] = ()


class ParallelSublayer(ABC):
    """A norm, and then a branch from [tokens, hidden] to the same."""

    linears: Sequence[Linear] = ()

    def __init__(self, spec: Sublayer, layer: int, parameters: Parameters, mesh: Mesh) -> None:
        self.layer, self._eps, self._kernels = layer, spec.norm.eps, mesh.device.kernels
        self._tensors = parameters.by_role(spec.params, layer)

    def norm(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. All are [tokens, hidden]."""
        return self._kernels.norm(x, residual, self._tensors["norm"], self._eps)

    @abstractmethod
    def steps(self, context: Context, *, graph_only: bool = False) -> Sequence[Step]:
        """The branch. `Block` takes the steps in turn, so each frees the input of the one before.

        With `graph_only` nobody reads the result's values, and only its backward pass matters.
        """


class DenseSublayer(ParallelSublayer):
    """Its branch is `row(activate(column(x)))`, with Megatron's two kinds of linear layer."""

    # The roles of the column-parallel weight, and of the row-parallel one.
    ROLES: tuple[str, str]

    def __init__(self, spec: Sublayer, layer: int, parameters: Parameters, mesh: Mesh) -> None:
        super().__init__(spec, layer, parameters, mesh)
        tensors = self._tensors
        self.column, self.row = (
            Linear(
                tensors[role],
                tensors.get(f"{role}_bias"),
                mesh.region,
                mesh.device,
                row_parallel=row,
                adapter=self._adapter(spec, role, parameters),
            )
            for role, row in zip(self.ROLES, (False, True), strict=True)
        )
        self.linears = self.column, self.row

    def steps(self, context: Context, *, graph_only: bool = False) -> Sequence[Step]:
        row = self.row.graph_only if graph_only else self.row
        return self.column, partial(self.activate, context=context), row

    @abstractmethod
    def activate(self, x: Tensor, context: Context) -> Tensor:
        """From the output of `column` to the input of `row`."""

    def _adapter(self, spec: Sublayer, role: str, parameters: Parameters) -> LoraAdapter | None:
        if not (spec.lora and f"{role}_lora_a" in self._tensors):
            return None
        outputs, start = [], 0
        for module, weight in spec.projections.items():
            if weight.role == role:
                stop = start + len(parameters(weight, layer=self.layer))
                if module in spec.lora.modules:
                    outputs.append(range(start, stop))
                start = stop
        a, b = (self._tensors[f"{role}_lora_{each}"] for each in "ab")
        return LoraAdapter(a, b, outputs, spec.lora.scale, self._kernels.matmul)


class ParallelAttention(DenseSublayer):
    ROLES = "qkv", "out"

    def __init__(self, spec: Attention, layer: int, parameters: Parameters, mesh: Mesh) -> None:
        super().__init__(spec, layer, parameters, mesh)
        self._spec, self._qk_norm = spec, None
        self._kv_heads = len(spec.own_kv_heads(mesh.layout.tp, mesh.tp_rank))
        if spec.qk_norm:
            self._qk_norm = QKNorm(self._tensors["q_norm"], self._tensors["k_norm"], self._eps)

    def activate(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.heads(x, context)
        if context.reads:
            k, v = context.reads(self.layer, k, v)
        return context.attend(q, k, v, self._spec.window, self._spec.head_dim**-0.5).flatten(1)

    def heads(self, qkv: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, and values, as [tokens, heads, head_dim]. Fills the cache."""
        qkv = qkv.unflatten(1, (-1, self._spec.head_dim))
        cos, sin = context.rotations[self._spec.rope, self._spec.head_dim]
        write = context.writes(self.layer) if context.writes else None
        return self._kernels.rope(qkv, self._kv_heads, cos, sin, self._qk_norm, write)


class ParallelSwiGLU(DenseSublayer):
    ROLES = "gate_up", "down"

    def activate(self, x: Tensor, context: Context) -> Tensor:
        return self._kernels.swiglu(x)
