"""Matmuls in which each group of rows has its own expert's weight.

With `gathers`, `x` is [tokens, inputs], and each row is read from its token. Else it has the rows.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.dispatch import TokenDispatch
from runtime.kernels.swiglu import swiglu


class GroupedMatmul(NamedTuple):
    multiply: Callable[..., Tensor]
    accumulate: Callable[..., None]


def multiply(
    x: Tensor,
    weight: Tensor,
    groups: TokenDispatch,
    *,
    gathers: bool = False,
    gated: bool = False,
    plus: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`x @ weight[g].T` for each group, as [rows, outputs]; if `gated`, the SwiGLU of that.

    `weight` is [groups, outputs, inputs], with any strides: its transpose gives x's gradient.
    `plus` is the rows and the weight of a second product, LoRA's, which is added before SwiGLU.
    """
    if not len(groups.sources):
        y = x.new_empty(0, weight.shape[1])
    elif groups.static:
        y = _padded(groups.copy_rows(x) if gathers else x, weight, groups)
        y = y + _padded(*plus, groups) if plus else y
    else:
        y = x.new_zeros(len(groups.sources), weight.shape[1])
        for group, rows, inputs in _each_group(x, groups, gathers):
            torch.mm(inputs, weight[group].t(), out=y[rows])
            if plus:
                y[rows].addmm_(plus[0][rows], plus[1][group].t())
    return swiglu(y) if gated else y


def accumulate(
    total: Tensor, grad: Tensor, x: Tensor, groups: TokenDispatch, *, gathers: bool = False
) -> None:
    """`total[g] += grad.T @ x` for each group. `total` is the weight's fp32 gradient."""
    for group, rows, inputs in _each_group(x, groups, gathers):
        total[group].addmm_(grad[rows].t().float(), inputs.float())


def _each_group(
    x: Tensor, groups: TokenDispatch, gathers: bool
) -> Iterator[tuple[int, slice, Tensor]]:
    """The groups that have rows, with their inputs. It waits for the device."""
    # Meta tensors have no values. They get the longest group there can be, which takes most memory.
    longest = min(len(groups.places), len(groups.sources))
    for group, bounds in enumerate(
        pairwise([0, longest] if x.is_meta else groups.offsets.tolist())
    ):
        rows = slice(*bounds)
        if rows.start < rows.stop:
            yield group, rows, x.index_select(0, groups.sources[rows]) if gathers else x[rows]


def _padded(x: Tensor, weight: Tensor, groups: TokenDispatch) -> Tensor:
    """One batched matmul, with every group padded to a row for each token. It reads no value."""
    tokens, starts = len(groups.places), groups.offsets[:-1]
    rows = torch.arange(len(x), dtype=starts.dtype, device=x.device)
    padded = x[(starts[:, None] + rows[:tokens]).clamp(max=len(x) - 1)]
    group = torch.searchsorted(starts, rows, right=True) - 1
    return torch.bmm(padded, weight.mT)[group, (rows - starts[group]).clamp(max=tokens - 1)]


grouped_matmul = GroupedMatmul(multiply, accumulate)
