"""One linear layer of each of a rank's experts. As in `Linear`, gradients go straight into fp32."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.kernels.dispatch import TokenDispatch
from runtime.kernels.table import Kernels
from search.plan.model.lora import Adapters


class GroupedAdapter(NamedTuple):
    """LoRA's term `scale * B A x` for each expert."""

    # [experts, rank, inputs] and [experts, outputs, rank].
    a: Tensor
    b: Tensor
    scale: float


class GroupedLinear:
    """`weight` is [experts, outputs, inputs]. It makes no traffic."""

    def __init__(
        self, weight: Tensor, kernels: Kernels, adapter: GroupedAdapter | None = None
    ) -> None:
        self.weight, self._adapter, self._kernels = weight, adapter, kernels
        self._matmul = kernels.grouped_matmul
        # It makes autograd call `backward`, if anything here trains.
        self.trained = adapter.a if adapter else weight

    @staticmethod
    def of(
        tensors: Mapping[str, Tensor], role: str, lora: Adapters | None, kernels: Kernels
    ) -> "GroupedLinear":
        """From a sublayer's tensors by role, with its adapter if it has one."""
        adapter = None
        if lora and f"{role}_lora_a" in tensors:
            a, b = tensors[f"{role}_lora_a"], tensors[f"{role}_lora_b"]
            adapter = GroupedAdapter(a, b, lora.scale)
        return GroupedLinear(tensors[role], kernels, adapter)

    def __call__(
        self, x: Tensor, groups: TokenDispatch, *, gathers: bool = False, gated: bool = False
    ) -> Tensor:
        """From [rows, inputs], or if it `gathers` from [tokens, inputs], to [rows, outputs].

        If `gated`, it gives the SwiGLU of that.
        """
        if not (torch.is_grad_enabled() and (x.requires_grad or self.trained.requires_grad)):
            return self.multiply(x, groups, gathers=gathers, gated=gated)
        y = _GroupedAccumulating.apply(x, self.trained, self, groups, gathers)
        return self._kernels.swiglu(y) if gated else y

    @torch.no_grad()
    def multiply(
        self, x: Tensor, groups: TokenDispatch, *, gathers: bool = False, gated: bool = False
    ) -> Tensor:
        """The same, with no graph."""
        plus = None
        if adapter := self._adapter:
            plus = self._low_rank(x, adapter.a, groups, gathers), adapter.b
        return self._matmul.multiply(
            x, self.weight, groups, gathers=gathers, gated=gated, plus=plus
        )

    @torch.no_grad()
    def backward(
        self, x: Tensor | None, grad: Tensor, groups: TokenDispatch, gathers: bool
    ) -> Tensor:
        """Adds to the parameters' gradients, and returns that of `x`, which only they need."""
        plus, grad_product = None, grad
        if adapter := self._adapter:
            grad_product = self._low_rank(grad, adapter.b.mT, groups, False)
            plus = grad_product, adapter.a.mT
        if x is not None:
            self._matmul.accumulate(self.trained.grad, grad_product, x, groups, gathers=gathers)
        if x is not None and adapter:
            low = self._low_rank(x, adapter.a, groups, gathers)  # Cheap, so it was not kept.
            self._matmul.accumulate(adapter.b.grad, grad, low, groups)
        grad_x = self._matmul.multiply(grad, self.weight.mT, groups, plus=plus)
        return groups.sum_rows(grad_x, None) if gathers else grad_x

    def _low_rank(self, x: Tensor, weight: Tensor, groups: TokenDispatch, gathers: bool) -> Tensor:
        """A product of [rows, rank], times the adapter's scale."""
        assert self._adapter
        return self._matmul.multiply(x, weight, groups, gathers=gathers).mul_(self._adapter.scale)


class _GroupedAccumulating(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        trained: Tensor,
        linear: GroupedLinear,
        groups: TokenDispatch,
        gathers: bool,
    ) -> Tensor:
        ctx.save_for_backward(x if trained.requires_grad else None)
        ctx.linear, ctx.groups, ctx.gathers = linear, groups, gathers
        return linear.multiply(x, groups, gathers=gathers)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.linear.backward(*ctx.saved_tensors, *gradients, ctx.groups, ctx.gathers)
        return grad_x, None, None, None, None
