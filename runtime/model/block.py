"""One tp part of a decoder layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.model.attention import Attend
from runtime.model.linear import Linear
from runtime.model.parameters import Parameters
from runtime.model.pointwise import pointwise
from runtime.network import Mesh
from search.plan.shards import share


class Context(NamedTuple):
    """What all blocks need to know about the tokens that pass through."""

    cos: Tensor
    sin: Tensor
    attend: Attend


class Block:
    def __init__(self, parameters: Parameters, mesh: Mesh, layer: int) -> None:
        self.layer, self._shape = layer, parameters.shape
        self._ops = pointwise(compiled=mesh.device.compiles)
        own = share(self._shape, mesh.layout.tp, mesh.part)
        self._heads, self._kv_heads = len(own.heads), len(own.kv_heads)
        prefix = f"model.layers.{layer}."

        def linear(*names: str, by_input: bool = False) -> Linear:
            weight = parameters(*(f"{prefix}{name}.weight" for name in names))
            bias = parameters.optional(*(f"{prefix}{name}.bias" for name in names))
            return Linear(weight, bias, mesh.tp, mesh.device, by_input=by_input)

        self._attention_norm = parameters(prefix + "input_layernorm.weight")
        self._qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._q_norm = parameters.optional(prefix + "self_attn.q_norm.weight")
        self._k_norm = parameters.optional(prefix + "self_attn.k_norm.weight")
        self._out = linear("self_attn.o_proj", by_input=True)
        self._mlp_norm = parameters(prefix + "post_attention_layernorm.weight")
        self._gate_up = linear("mlp.gate_proj", "mlp.up_proj")
        self._down = linear("mlp.down_proj", by_input=True)
        self.linears = (self._qkv, self._out, self._gate_up, self._down)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        ops, eps = self._ops, self._shape.norm_eps
        attended = context.attend(self.layer, *self.project(x, context))
        x = x + self._out(attended.flatten(1))
        return x + self._down(ops.swiglu(self._gate_up(ops.norm(x, self._mlp_norm, eps))))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, and values."""
        ops, eps, counts = self._ops, self._shape.norm_eps, (self._heads, self._kv_heads)
        heads = self._qkv(ops.norm(x, self._attention_norm, eps))
        qk, v = heads.unflatten(1, (-1, self._shape.head_dim)).split((sum(counts), counts[1]), 1)
        if self._q_norm is not None and self._k_norm is not None:
            q, k = qk.split(counts, 1)
            qk = torch.cat([ops.norm(q, self._q_norm, eps), ops.norm(k, self._k_norm, eps)], 1)
        q, k = ops.rotate(qk, context.cos, context.sin).split(counts, 1)
        return q, k, v
