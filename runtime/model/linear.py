"""Linear layers over weights that live elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.device import THIN_ROWS, Device
from runtime.network import Group


class Linear:
    """Split over tp by its outputs, or `by_input`, in which case the parts are summed."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        tp: Group,
        device: Device,
        *,
        by_input: bool = False,
    ) -> None:
        self.weight, self._bias, self._tp, self._by_input = weight, bias, tp, by_input
        self._thin = None if weight.requires_grad else device.thin_matmul(weight)
        self._parallel: Callable[[Tensor], Tensor] | None = None
        if tp.size > 1:
            from runtime.model.megatron import parallel_linear

            self._parallel = parallel_linear(weight, tp, by_input=by_input)

    def __call__(self, x: Tensor) -> Tensor:
        if self._thin and len(x) in THIN_ROWS and not x.requires_grad:
            y = self._thin(x, self.weight)
            y = self._tp.all_reduce(y) if self._by_input else y
        elif self._parallel:
            y = self._parallel(x)
        elif self.weight.requires_grad and torch.is_grad_enabled():
            y = _Accumulating.apply(x, self.weight)
        else:
            y = F.linear(x, self.weight)
        return y if self._bias is None else y + self._bias


def accumulate_weight_gradient(weight: Tensor, x: Tensor, output_gradient: Tensor) -> None:
    """Into the fp32 buffer, with no temporary as large as the weight where the types allow."""
    assert weight.grad is not None
    if x.dtype == weight.grad.dtype:
        weight.grad.addmm_(output_gradient.t(), x)
    elif weight.is_contiguous():
        weight.grad.add_(output_gradient.t() @ x)
    else:
        weight.grad.t().add_(x.t() @ output_gradient)


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, weight = ctx.saved_tensors
        accumulate_weight_gradient(weight, x, gradients[0])
        return gradients[0] @ weight, None
