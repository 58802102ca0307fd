"""The norms of queries and keys, their rotation and the cache write, in one kernel.

A row is one head of one token. It is handled as the two halves that rotation pairs up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.launch import launch, tile
from runtime.kernels.rope import CacheWrite, QKNorm


def rope(
    qkv: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    qk_norm: QKNorm | None,
    write: CacheWrite | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return _TritonRope.apply(qkv, *(qk_norm or (None, None, 0.0)), kv_heads, cos, sin, write)


class _TritonRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        kv_heads: int,
        cos: Tensor,
        sin: Tensor,
        write: CacheWrite | None,
    ) -> tuple[Tensor, ...]:
        qkv, cos, sin = qkv.contiguous(), cos.contiguous(), sin.contiguous()
        rows, half = qkv.shape[0] * qkv.shape[1], qkv.shape[2] // 2
        heads, columns = qkv.shape[1] - 2 * kv_heads, triton.next_power_of_2(half)
        each = tile(max(1, 1024 // columns), rows, columns)
        sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": half, "COLUMNS": columns}
        ctx.grid, ctx.sizes = (triton.cdiv(rows, each),), {**sizes, "ROWS": each}
        ctx.shape, ctx.eps = qkv.shape, eps
        out, cache = torch.empty_like(qkv), write or (None, None, None)
        tensors = qkv, q_weight, k_weight, cos, sin, out, *cache
        launch(_forward, ctx.grid, *tensors, len(qkv), eps, **ctx.sizes)
        ctx.save_for_backward(None if q_weight is None else qkv, q_weight, k_weight, cos, sin)
        return out.split((heads, kv_heads, kv_heads), 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, grad_qkv = ctx.saved_tensors, gradients[0].new_empty(ctx.shape)
        partial = None
        if saved[0] is not None:
            partial = grad_qkv.new_empty(*ctx.grid, 2, ctx.shape[2], dtype=torch.float32)
        tensors = *(each.contiguous() for each in gradients), *saved, grad_qkv, partial
        launch(_backward, ctx.grid, *tensors, len(grad_qkv), ctx.eps, **ctx.sizes)
        frozen = not any(ctx.needs_input_grad[1:3])
        grad_weights = (None, None) if partial is None or frozen else partial.sum(0).unbind()
        return grad_qkv, *grad_weights, None, None, None, None, None


@triton.jit
def _halves(ptr: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple:
    first = tl.load(ptr, mask, 0.0).to(tl.float32)
    return first, tl.load(ptr + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    ptr: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(ptr, first, mask)
    tl.store(ptr + HALF, second, mask)


@triton.jit
def _norm_weights(
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    column: tl.tensor,
    is_query: tl.tensor,
    HALF: tl.constexpr,
) -> tuple:
    q1, q2 = _halves(q_weight_ptr + column, column < HALF, HALF)
    k1, k2 = _halves(k_weight_ptr + column, column < HALF, HALF)
    return tl.where(is_query, q1, k1), tl.where(is_query, q2, k2)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    qkv_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    offs, mask = row * 2 * HALF + column, (token < tokens) & (column < HALF)
    x1, x2 = _halves(qkv_ptr + offs, mask, HALF)
    y1, y2 = x1, x2
    if q_weight_ptr is not None:
        w1, w2 = _norm_weights(q_weight_ptr, k_weight_ptr, column, is_query, HALF)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + eps)[:, None]
        y1, y2 = x1 * scale * w1, x2 * scale * w2
    angle = token * 2 * HALF + HALF + column
    cos = tl.load(cos_ptr + angle, mask, 0.0).to(tl.float32)
    sin = tl.load(sin_ptr + angle, mask, 0.0).to(tl.float32)
    x1 = tl.where(is_value, x1, y1 * cos - y2 * sin)
    x2 = tl.where(is_value, x2, y2 * cos + y1 * sin)
    _store_halves(out_ptr + offs, x1, x2, mask, HALF)
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token, token < tokens, 0).to(tl.int64)
        offs = (slot * KV_HEADS + (head - HEADS) % KV_HEADS) * 2 * HALF + column
        is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
        _store_halves(keys_ptr + offs, x1, x2, mask & is_key, HALF)
        _store_halves(values_ptr + offs, x1, x2, mask & is_value, HALF)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    grad_qkv_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    row, column = program * ROWS + tl.arange(0, ROWS)[:, None], columns[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    offs, mask = row * 2 * HALF + column, (token < tokens) & (column < HALF)
    q_at = (token * HEADS + head) * 2 * HALF + column
    kv_at = (token * KV_HEADS + (head - HEADS) % KV_HEADS) * 2 * HALF + column
    q1, q2 = _halves(grad_q_ptr + q_at, mask & is_query, HALF)
    k1, k2 = _halves(grad_k_ptr + kv_at, mask & is_key, HALF)
    angle = token * 2 * HALF + HALF + column
    cos = tl.load(cos_ptr + angle, mask, 0.0).to(tl.float32)
    sin = tl.load(sin_ptr + angle, mask, 0.0).to(tl.float32)
    g1 = (q1 + k1) * cos + (q2 + k2) * sin
    g2 = (q2 + k2) * cos - (q1 + k1) * sin
    if qkv_ptr is not None:
        x1, x2 = _halves(qkv_ptr + offs, mask, HALF)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + eps)[:, None]
        scale = tl.where(token < tokens, scale, 0.0)
        x1, x2 = x1 * scale, x2 * scale
        for which in tl.static_range(2):
            own = is_query if which == 0 else is_key
            sum1 = tl.sum(tl.where(own, g1 * x1, 0.0), 0)
            sum2 = tl.sum(tl.where(own, g2 * x2, 0.0), 0)
            target = grad_weights_ptr + (program * 2 + which) * 2 * HALF + columns
            _store_halves(target, sum1, sum2, columns < HALF, HALF)
        w1, w2 = _norm_weights(q_weight_ptr, k_weight_ptr, column, is_query, HALF)
        g1, g2 = g1 * w1, g2 * w2
        along = (tl.sum(g1 * x1 + g2 * x2, 1) / (2 * HALF))[:, None]
        g1, g2 = (g1 - x1 * along) * scale, (g2 - x2 * along) * scale
    v1, v2 = _halves(grad_v_ptr + kv_at, mask & is_value, HALF)
    g1, g2 = tl.where(is_value, v1, g1), tl.where(is_value, v2, g2)
    _store_halves(grad_qkv_ptr + offs, g1, g2, mask, HALF)
