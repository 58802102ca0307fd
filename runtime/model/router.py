"""The router of a layer of experts. It is the one place where tokens choose their experts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.kernels.matmul import Matmul
from runtime.model.lora import LoraAdapter
from runtime.model.sublayers import Context
from search.plan.model.experts import Experts


class Choices(NamedTuple):
    """Each token's experts, in int32, and their fp32 weights. Both are [tokens, top_k]."""

    gates: Tensor
    experts: Tensor


class Router:
    """Every tp rank routes all tokens alike. Its gradient is one term of a sum over tp."""

    def __init__(
        self, spec: Experts, layer: int, tensors: Mapping[str, Tensor], device: Device
    ) -> None:
        self._spec, self._layer, self._kernels = spec, layer, device.kernels
        self._weight, self._adapter = tensors["router"], None
        if spec.lora and "router_lora_a" in tensors:
            a, b, matmul = tensors["router_lora_a"], tensors["router_lora_b"], self._kernels.matmul
            self._adapter = LoraAdapter(a, b, [range(spec.count)], spec.lora.scale, matmul)

    def __call__(self, x: Tensor, context: Context) -> Choices:
        """Routes [tokens, hidden]. A recomputed layer does so twice, and an idle pass never."""
        logits = _RouterLogits.apply(x, self._weight, self._adapter, self._kernels.matmul)
        spec, given = self._spec, context.replayed.get(self._layer)
        choices = Choices(*self._kernels.route(logits, spec.top_k, spec.renormalise, given))
        for observe in context.observers:
            observe(self._layer, logits, choices.experts)
        return choices


class _RouterLogits(torch.autograd.Function):
    """`x @ weight.T` in fp32. Rounded to bf16, many experts would tie."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, adapter: LoraAdapter | None, matmul: Matmul
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad or adapter else None)
        ctx.weight, ctx.adapter, ctx.matmul = weight, adapter, matmul
        logits = matmul.product(x, weight.t())
        return logits.add_(adapter.add_to(x.new_zeros(logits.shape), x)) if adapter else logits

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        [x], grad = ctx.saved_tensors, gradients[0].to(ctx.weight.dtype)
        grad_x = grad @ ctx.weight
        if ctx.adapter:
            ctx.adapter.backward(x, grad, grad_x)
        elif x is not None:
            ctx.matmul.accumulate(ctx.weight.grad, grad.t(), x)
        return grad_x, None, None, None
