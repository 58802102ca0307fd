"""The residual sum and RMS norm, in one kernel for each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.launch import dynamic_range, launch, tile

# Each program of the backward pass sums the weight's gradient over its own rows. With no atomics,
# the result repeats.
_BACKWARD_PROGRAMS = 512


def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _TritonNorm.apply(x, residual, weight, eps)


class _TritonNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x, adds, sizes = x.contiguous(), residual is not None, _sizes(x)
        normed, total = torch.empty_like(x), torch.empty_like(x) if adds else x
        residual = None if residual is None else residual.contiguous()
        grid = (triton.cdiv(len(x), sizes["ROWS"]),)
        written = total if adds else None
        launch(_forward, grid, x, residual, weight, normed, written, len(x), eps, **sizes)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.adds = eps, adds
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad_normed, grad_total = (g if g is None else g.contiguous() for g in gradients)
        if grad_normed is None:
            return grad_total, grad_total if ctx.adds else None, None, None
        sizes = _sizes(total)
        programs = min(triton.cdiv(len(total), sizes["ROWS"]), _BACKWARD_PROGRAMS)
        grad_x = torch.empty_like(total)
        grad_weight = total.new_empty(programs, len(weight), dtype=torch.float32)
        tensors = grad_normed, grad_total, total, weight, grad_x, grad_weight
        launch(_backward, (programs,), *tensors, len(total), ctx.eps, **sizes)
        summed = grad_weight.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_x if ctx.adds else None, summed, None


def _sizes(x: Tensor) -> dict[str, int]:
    columns = triton.next_power_of_2(x.shape[1])
    return {
        "WIDTH": x.shape[1],
        "COLUMNS": columns,
        "ROWS": tile(max(1, 2048 // columns), len(x), columns),
        "num_warps": min(max(columns // 512, 4), 16),
    }


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offs, mask = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    x = tl.load(x_ptr + offs, mask, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offs, mask, 0.0).to(tl.float32)
        # Rounded first, so that it makes no difference where a pipeline cuts the model.
        total = x.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offs, total, mask)
        x = total.to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    tl.store(normed_ptr + offs, x * scale * weight, mask)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    grad_normed_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    column = columns[None, :]
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in dynamic_range(program * ROWS, tokens, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offs, mask = row * WIDTH + column, (row < tokens) & (column < WIDTH)
        x = tl.load(total_ptr + offs, mask, 0.0).to(tl.float32)
        grad = tl.load(grad_normed_ptr + offs, mask, 0.0).to(tl.float32)
        scale = tl.where(row < tokens, tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None], 0.0)
        x *= scale
        grad_weight += grad * x
        grad *= weight
        grad = (grad - x * (tl.sum(grad * x, 1) / WIDTH)[:, None]) * scale
        if grad_total_ptr is not None:
            grad += tl.load(grad_total_ptr + offs, mask, 0.0).to(tl.float32)
        tl.store(grad_x_ptr + offs, grad, mask)
    tl.store(grad_weight_ptr + program * WIDTH + columns, tl.sum(grad_weight, 0), columns < WIDTH)
