"""Linear layers over weights that live elsewhere. Their gradients go straight into fp32."""

from typing import Any

import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.distributed.region import Region
from runtime.model.lora import LoraAdapter, add_weight_gradient


class Linear:
    """Megatron's column-parallel layer, or its `row_parallel` one.

    The first enters the tensor-parallel region, and the second leaves it with the ranks' sum.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        region: Region,
        device: Device,
        *,
        row_parallel: bool = False,
        adapter: LoraAdapter | None = None,
    ) -> None:
        self.weight, self._bias = weight, bias
        self._region, self._row_parallel = region, row_parallel
        self._matmul, self._adapter = device.kernels.matmul, adapter
        # If this takes no gradient, the layer is frozen, and its backward pass needs no input.
        self._trained = adapter.a if adapter else weight
        # A bias must be added once, so after the sum.
        self._sums = row_parallel and region.tp.size > 1

    def __call__(self, x: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and (x.requires_grad or self._trained.requires_grad)):
            y = self.multiply(self.whole(x))
        else:
            y = _Accumulating.apply(x, self._trained, self, True)
        y = self._region.leave(y) if self._sums else y
        return y + self._bias.detach() if self._sums and self._bias is not None else y

    def graph_only(self, x: Tensor) -> Tensor:
        """A row-parallel result that has a backward pass and no values, and costs nothing."""
        y = _Accumulating.apply(x, self._trained, self, False)
        return self._region.leave(y, graph_only=True)

    def whole(self, x: Tensor) -> Tensor:
        """The input for all tokens, of which a column-parallel layer may be given only a part."""
        return x if self._row_parallel else self._region.gather(x)

    def multiply(self, x: Tensor) -> Tensor:
        """This rank's product, with no traffic and no graph."""
        y = self._matmul.linear(x, self.weight, None if self._sums else self._bias)
        return self._adapter.add_to(y, x) if self._adapter else y

    @torch.no_grad()
    def backward(self, x: Tensor | None, grad: Tensor) -> Tensor:
        """Adds to the parameters' gradients, and returns that of `x`, which only they need."""
        # Column-parallel ranks share `x`. Its traffic, and its gradient's, each overlap a matmul.
        shared = not self._row_parallel
        gathered = self._region.start_gather(x) if shared and x is not None else None
        grad_x = grad @ self.weight
        x = gathered() if gathered else x
        if self._adapter and x is not None:
            self._adapter.backward(x, grad, grad_x)
        summed = self._region.start_sum(grad_x) if shared else None
        if self.weight.requires_grad and x is not None:
            add_weight_gradient(self._matmul, self.weight, x, grad)
        if self._bias is not None and self._bias.grad is not None:
            self._bias.grad += grad.sum(0, dtype=torch.float32)
        return summed() if summed else grad_x


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trained: Tensor, linear: Linear, computes: bool) -> Tensor:
        ctx.save_for_backward(x if trained.requires_grad else None)
        ctx.linear, shape = linear, (len(x), len(linear.weight))
        return linear.multiply(linear.whole(x)) if computes else x.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.linear.backward(*ctx.saved_tensors, *gradients), None, None, None
