"""Linear layers over weights that live elsewhere. Their gradients go straight into fp32."""

import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.distributed.group import Group
from runtime.model.lora import LoraAdapter, add_weight_gradient


class Linear:
    """Megatron's column-parallel layer, or its `row_parallel` one, whose output is all-reduced."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        tp: Group,
        device: Device,
        *,
        row_parallel: bool = False,
        adapter: LoraAdapter | None = None,
    ) -> None:
        self.weight, self._bias, self._tp, self._row_parallel = weight, bias, tp, row_parallel
        self._matmul, self._adapter = device.kernels.matmul, adapter
        # If this takes no gradient, the layer is frozen, and its backward pass needs no input.
        self._trained = adapter.a if adapter else weight
        # A bias must be added once, so after the all-reduce.
        self._sums = row_parallel and tp.size > 1

    def __call__(self, x: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and (x.requires_grad or self._trained.requires_grad)):
            y = self.multiply(x)
            y = self._tp.all_reduce(y) if self._sums else y
        else:
            y = _Accumulating.apply(x, self._trained, self, True)
            if self._sums:
                y = _mappings().reduce_from_tensor_model_parallel_region(y, self._tp.handle)
        return y + self._bias.detach() if self._sums and self._bias is not None else y

    def graph_only(self, x: Tensor) -> Tensor:
        """A result that has a backward pass and no values, and costs nothing."""
        return _Accumulating.apply(x, self._trained, self, False)

    def multiply(self, x: Tensor) -> Tensor:
        """This rank's product, with no traffic and no graph."""
        y = self._matmul.linear(x, self.weight, None if self._sums else self._bias)
        return self._adapter.add_to(y, x) if self._adapter else y

    @torch.no_grad()
    def backward(self, x: Tensor | None, grad: Tensor) -> Tensor:
        """Adds to the parameters' gradients, and returns that of `x`, which only they need."""
        grad_x = grad @ self.weight
        if self._adapter and x is not None:
            self._adapter.backward(x, grad, grad_x)
        # Column-parallel ranks share `x`. The all-reduce of its gradient overlaps the next matmul.
        summed = None if self._row_parallel else self._tp.start_all_reduce(grad_x)
        if self.weight.requires_grad and x is not None:
            add_weight_gradient(self._matmul, self.weight, x, grad)
        if self._bias is not None and self._bias.grad is not None:
            self._bias.grad += grad.sum(0, dtype=torch.float32)
        if summed:
            summed()
        return grad_x


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trained: Tensor, linear: Linear, computes: bool) -> Tensor:
        ctx.save_for_backward(x if trained.requires_grad else None)
        ctx.linear, shape = linear, (len(x), len(linear.weight))
        return linear.multiply(x) if computes else x.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.linear.backward(*ctx.saved_tensors, *gradients), None, None, None


@cache
def _mappings() -> ModuleType:
    """megatron-core's tensor-parallel autograd functions. Slow to import, so only tp > 1 does."""
    with warnings.catch_warnings(action="ignore"):  # About extras that these do not use.
        from megatron.core.tensor_parallel import mappings
    return mappings
