"""One linear layer of each of a rank's experts. As in `Linear`, gradients go straight into fp32."""

from typing import Any

import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.kernels.dispatch import TokenDispatch


class GroupedLinear:
    """`weight` is [experts, outputs, inputs]. It makes no traffic."""

    def __init__(self, weight: Tensor, device: Device) -> None:
        self.weight, self._kernels = weight, device.kernels

    def __call__(
        self, x: Tensor, groups: TokenDispatch, *, gathers: bool = False, gated: bool = False
    ) -> Tensor:
        """From [rows, inputs], or if it `gathers` from [tokens, inputs], to [rows, outputs].

        If `gated`, it gives the SwiGLU of that.
        """
        if not (torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad)):
            return self.multiply(x, groups, gathers=gathers, gated=gated)
        y = _GroupedAccumulating.apply(x, self.weight, self, groups, gathers)
        return self._kernels.swiglu(y) if gated else y

    @torch.no_grad()
    def multiply(self, x: Tensor, groups: TokenDispatch, **options: bool) -> Tensor:
        """The same, with no graph."""
        return self._kernels.grouped_matmul.multiply(x, self.weight, groups, **options)

    @torch.no_grad()
    def backward(
        self, x: Tensor | None, grad: Tensor, groups: TokenDispatch, gathers: bool
    ) -> Tensor:
        """Adds to the weight's gradient, and returns that of `x`, which frozen weights ignore."""
        matmul = self._kernels.grouped_matmul
        if x is not None:
            matmul.accumulate(self.weight.grad, grad, x, groups, gathers=gathers)
        grad_x = matmul.multiply(grad, self.weight.mT, groups)
        return groups.sum_rows(grad_x, None) if gathers else grad_x


class _GroupedAccumulating(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        linear: GroupedLinear,
        groups: TokenDispatch,
        gathers: bool,
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.linear, ctx.groups, ctx.gathers = linear, groups, gathers
        return linear.multiply(x, groups, gathers=gathers)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.linear.backward(*ctx.saved_tensors, *gradients, ctx.groups, ctx.gathers)
        return grad_x, None, None, None, None
