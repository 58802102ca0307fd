"""One tp rank's term `scale * B A x` of a linear layer. It is never merged: bf16 would round a
small update away, and the reference needs the clean base."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.matmul import Matmul


class _Projections(NamedTuple):
    """Neighbouring projections of one size, such as k and v, which one batched matmul serves."""

    # Their columns in the layer's output, and in `A x`.
    outputs: slice
    ranks: slice
    # [projections, outputs of each, rank].
    b: Tensor
    grad_b: Tensor | None

    def batched(self, columns: Tensor) -> Tensor:
        """A view of [tokens, projections * n] as [projections, tokens, n]."""
        return columns.unflatten(1, (len(self.b), -1)).transpose(0, 1)


class LoraAdapter:
    """The adapters of a layer whose projections may be fused, as q, k and v are.

    `a` is [adapters * rank, inputs] and `b` is [the adapted outputs, rank]. `outputs` has the
    columns of the layer's output that each adapter adds to.
    """

    def __init__(
        self, a: Tensor, b: Tensor, outputs: Sequence[range], scale: float, matmul: Matmul
    ) -> None:
        self.a, self._scale, self._matmul = a, scale, matmul
        self._projections = list(_projections(b, outputs))

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        """Adds the term to the layer's product, in place."""
        low = x @ self.a.t()
        for group in self._projections:
            term = group.batched(low[:, group.ranks]), group.b.mT
            group.batched(y[:, group.outputs]).baddbmm_(*term, alpha=self._scale)
        return y

    def backward(self, x: Tensor, grad: Tensor, grad_x: Tensor) -> None:
        """Adds to `grad_x`, and to the gradients of A and B. `A x` is cheap, so it is not kept."""
        low = (x @ self.a.t()).mul_(self._scale)
        grad_low = torch.empty_like(low)
        for group in self._projections:
            assert group.grad_b is not None
            grads, lows = group.batched(grad[:, group.outputs]), group.batched(low[:, group.ranks])
            group.batched(grad_low[:, group.ranks]).baddbmm_(
                grads, group.b, beta=0, alpha=self._scale
            )
            for total, each_grad, each_low in zip(group.grad_b, grads, lows, strict=True):
                self._matmul.accumulate(total, each_grad.t(), each_low)
        grad_x.addmm_(grad_low, self.a)
        add_weight_gradient(self._matmul, self.a, x, grad_low)


def add_weight_gradient(matmul: Matmul, weight: Tensor, x: Tensor, grad: Tensor) -> None:
    """`weight.grad += grad.T @ x`, in fp32, whichever way round the weight is held."""
    total = weight.grad
    assert total is not None
    if 1 in total.shape:
        # As A is at rank 1. On CUDA, torch 2.11's addmm fails to add into a single row.
        total += matmul.product(grad.t(), x)
    elif total.is_contiguous():
        matmul.accumulate(total, grad.t(), x)
    else:
        matmul.accumulate(total.t(), x.t(), grad)


def _projections(b: Tensor, outputs: Sequence[range]) -> Iterator[_Projections]:
    groups: list[list[range]] = []
    for each in outputs:
        if groups and (groups[-1][-1].stop, len(groups[-1][-1])) == (each.start, len(each)):
            groups[-1].append(each)
        else:
            groups.append([each])
    rank, row, column = b.shape[1], 0, 0
    for group in groups:
        own, shape = slice(group[0].start, group[-1].stop), (len(group), len(group[0]), rank)
        rows = slice(row, row + own.stop - own.start)
        ranks = slice(column, column + len(group) * rank)
        grad = None if b.grad is None else b.grad[rows].view(shape)
        yield _Projections(own, ranks, b.detach()[rows].view(shape), grad)
        row, column = rows.stop, ranks.stop
