"""A counting sort of token-expert pairs, and the copies and sums between tokens and rows.

Every element has one writer, so there are no atomics, and results repeat. Padding is not touched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.dispatch import TokenDispatch, row_count
from runtime.kernels.launch import dynamic_range, launch, tile

# The pairs that a program sorts at a time: of a decode step's few, and of many.
_FEW_PAIRS, _MANY_PAIRS = 1024, 4096
_SUM_COLUMNS = 1024


class TritonDispatch(TokenDispatch):
    def sum_rows(self, y: Tensor, weights: Tensor | None) -> Tensor:
        (tokens, top_k), width = self.places.shape, y.shape[1]
        if not len(y):
            return y.new_zeros(tokens, width)
        out, columns = y.new_empty(tokens, width), min(_SUM_COLUMNS, triton.next_power_of_2(width))
        rows, weights = tile(1, tokens, columns), None if weights is None else weights.contiguous()
        launch(
            _sum_rows,
            (triton.cdiv(tokens, rows), triton.cdiv(width, columns)),
            *(y.contiguous(), weights, self.places, out, tokens),
            TOP_K=top_k,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out

    def copy_rows(self, x: Tensor) -> Tensor:
        return self._copy(x, None, None, None)

    def combine_gradients(self, grad: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        grad_weights = weights.new_empty(weights.shape)
        return self._copy(grad, y.contiguous(), weights.contiguous(), grad_weights), grad_weights

    def _copy(self, x: Tensor, *weighted: Tensor | None) -> Tensor:
        pairs, width = self.places.numel(), x.shape[1]
        out, columns = x.new_empty(len(self.sources), width), triton.next_power_of_2(width)
        rows = tile(max(1, 2048 // columns), pairs, columns)
        launch(
            _copy_rows,
            (triton.cdiv(pairs, rows),),
            *(x.contiguous(), *weighted, self.places, out, pairs),
            TOP_K=self.places.shape[1],
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=min(max(columns // 512, 4), 16),
        )
        return out


def dispatch(experts: Tensor, own: range, *, static: bool = False) -> TokenDispatch:
    sizes = (len(own) + 1,), (row_count(experts, own),), experts.shape
    offsets, sources, places = (experts.new_empty(size, dtype=torch.int32) for size in sizes)
    few = experts.numel() <= 2 * _FEW_PAIRS
    launch(
        _sort,
        (len(offsets),),
        *(experts.contiguous(), offsets, sources, places),
        *(experts.numel(), len(sources), own.start, len(own)),
        TOP_K=experts.shape[1],
        PAIRS=_FEW_PAIRS if few else _MANY_PAIRS,
        num_warps=4 if few else 16,
    )
    return TritonDispatch(offsets=offsets, sources=sources, places=places, static=static)


@triton.jit
def _groups_of(
    experts_ptr: tl.tensor,
    pair: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    groups: tl.tensor,
) -> tl.tensor:
    """Pairs whose experts are elsewhere form one more group."""
    group = tl.load(experts_ptr + pair, pair < pairs, -1).to(tl.int32) - first
    return tl.where((group >= 0) & (group < groups), group, groups)


@triton.jit(do_not_specialize=["pairs", "rows", "first", "groups"])
def _sort(
    experts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    places_ptr: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    groups: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program for each group counts the pairs of the groups before it, and places its own."""
    group, earlier = tl.program_id(0), tl.zeros((PAIRS,), tl.int32)
    for start in dynamic_range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        earlier += (_groups_of(experts_ptr, pair, pairs, first, groups) < group).to(tl.int32)
    offset = tl.sum(earlier, 0)
    tl.store(offsets_ptr + group, offset)
    for start in dynamic_range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        own = (_groups_of(experts_ptr, pair, pairs, first, groups) == group) & (pair < pairs)
        row = offset + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places_ptr + pair, tl.where(group < groups, row, -1), own)
        tl.store(sources_ptr + row, pair // TOP_K, own & (row < rows))
        offset += tl.sum(own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["tokens"])
def _sum_rows(
    y_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOP_K):
        row = tl.load(places_ptr + token * TOP_K + slot, token < tokens, -1).to(tl.int64)
        y = tl.load(y_ptr + row * WIDTH + column, (row >= 0) & (column < WIDTH), 0.0).to(tl.float32)
        if weights_ptr is not None:
            y *= tl.load(weights_ptr + token * TOP_K + slot, token < tokens, 0.0)
        total += y
    tl.store(out_ptr + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))


@triton.jit(do_not_specialize=["pairs"])
def _copy_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pairs: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copies tokens to their rows. Given `y`, it is the backward pass of a weighted sum of that."""
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row = tl.load(places_ptr + pair, pair < pairs, -1).to(tl.int64)
    offs, mask = row * WIDTH + column, (row >= 0) & (column < WIDTH)
    x = tl.load(x_ptr + pair // TOP_K * WIDTH + column, mask, 0.0).to(tl.float32)
    if y_ptr is not None:
        y = tl.load(y_ptr + offs, mask, 0.0).to(tl.float32)
        tl.store(grad_weights_ptr + pair, tl.sum(x * y, 1)[:, None], pair < pairs)
        x *= tl.load(weights_ptr + pair, pair < pairs, 0.0)
    tl.store(out_ptr + offs, x, mask)
