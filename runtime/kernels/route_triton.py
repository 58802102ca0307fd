"""A router's softmax and top-k, in one kernel for each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.launch import launch, tile


def route(
    logits: Tensor, top_k: int, renormalise: bool, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _TritonRoute.apply(logits, top_k, renormalise, given)


class _TritonRoute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top_k: int, renormalise: bool, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits, given = logits.contiguous(), None if given is None else given.contiguous()
        weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
        experts = torch.empty_like(weights, dtype=torch.int32)
        _launch(_forward, logits, weights, experts, given, renormalise)
        ctx.save_for_backward(logits, weights, experts)
        ctx.mark_non_differentiable(experts)
        ctx.renormalise = renormalise
        return weights, experts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        logits, weights, experts = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        scaled = (weights * gradients[0]).contiguous()
        _launch(_backward, logits, scaled, experts, grad_logits, ctx.renormalise)
        return grad_logits, None, None, None


def _launch(
    kernel: Any,
    logits: Tensor,
    weights: Tensor,
    experts: Tensor,
    other: Tensor | None,
    renormalise: bool,
) -> None:
    (tokens, count), top_k = logits.shape, weights.shape[1]
    columns = triton.next_power_of_2(count)
    # At most one warp for each token, so that its reductions need no shared memory.
    rows = tile(max(4, 128 // columns), tokens, columns)
    sizes = {"COUNT": count, "TOP_K": top_k, "ROWS": rows, "COLUMNS": columns}
    tensors = logits, weights, experts, other
    launch(kernel, (triton.cdiv(tokens, rows),), *tensors, tokens, renormalise, **sizes)


@triton.jit
def _softmax(logits: tl.tensor, among: tl.tensor) -> tl.tensor:
    logits = tl.where(among, logits, -float("inf"))
    mass = tl.exp(logits - tl.max(logits, 1)[:, None])
    return mass / tl.sum(mass, 1)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    logits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    given_ptr: tl.tensor,
    tokens: tl.tensor,
    RENORMALISE: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < tokens) & (column < COUNT)
    logits = tl.load(logits_ptr + row * COUNT + column, mask, 0.0).to(tl.float32)
    # NaN sorts first, as in torch. Even then a token's experts exist and differ.
    keys = tl.where(logits == logits, logits, float("inf"))
    # Each expert's place among the token's choices, or -1.
    slots = tl.full((ROWS, COLUMNS), -1, tl.int32)
    if given_ptr is not None:
        replays = tl.load(given_ptr + row * TOP_K, row < tokens, -1) >= 0
    for slot in tl.static_range(TOP_K):
        free = (slots < 0) & (column < COUNT)
        best = tl.max(tl.where(free, keys, -float("inf")), 1)[:, None]
        expert = tl.min(tl.where(free & (keys == best), column, COLUMNS), 1)[:, None]
        if given_ptr is not None:
            given = tl.load(given_ptr + row * TOP_K + slot, replays, 0).to(tl.int32)
            expert = tl.where(replays, given, expert)
        slots = tl.where(column == expert, slot, slots)
    weights = _softmax(logits, slots >= 0 if RENORMALISE else mask)
    tl.store(weights_ptr + row * TOP_K + slots, weights, mask & (slots >= 0))
    tl.store(experts_ptr + row * TOP_K + slots, column, mask & (slots >= 0))


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    logits_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    grad_logits_ptr: tl.tensor,
    tokens: tl.tensor,
    RENORMALISE: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`scaled` is the weights times their gradients."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offs, mask = row * COUNT + column, (row < tokens) & (column < COUNT)
    logits = tl.load(logits_ptr + offs, mask, 0.0).to(tl.float32)
    scaled, chosen = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int1)
    for slot in tl.static_range(TOP_K):
        hit = column == tl.load(experts_ptr + row * TOP_K + slot, row < tokens, 0)
        scaled = tl.where(hit, tl.load(scaled_ptr + row * TOP_K + slot, row < tokens, 0.0), scaled)
        chosen |= hit
    weights = _softmax(logits, chosen if RENORMALISE else mask)
    tl.store(grad_logits_ptr + offs, scaled - weights * tl.sum(scaled, 1)[:, None], mask)
