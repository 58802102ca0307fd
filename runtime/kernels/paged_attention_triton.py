"""PagedAttention by Flash-Decoding: programs split a context, and are merged by log-sum-exp.

A program serves all the query heads of one key-value head, so the cache is read once. The grid
depends on shapes alone and the splits on lengths that the kernel reads, so a graph can replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.attention import Attend
from runtime.kernels.launch import MIN_DOT, dot, dynamic_range, launch, tile
from search.plan.sizes import LONGEST_SPLIT, SHORTEST_SPLIT, context_splits

_SHORTEST, _LONGEST = tl.constexpr(SHORTEST_SPLIT), tl.constexpr(LONGEST_SPLIT)
# Of the keys in one iteration of the loop.
_TILE_BYTES = 16384


def paged_attention(block_tables: Tensor, positions: Tensor, block_size: int) -> Attend:
    table, positions = block_tables.contiguous(), positions.contiguous()
    sequences, width = table.shape

    def attend(q: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float) -> Tensor:
        (_, heads, size), kv_heads, out = q.shape, keys.shape[2], q.new_empty(q.shape)
        q = q if q.stride()[1:] == (size, 1) else q.contiguous()
        reach = min(window or width * block_size, width * block_size)
        # `reach` bounds the keys that a query sees; `filling` splits would occupy the whole GPU.
        filling, splits = context_splits(sequences * kv_heads, reach)
        columns = max(MIN_DOT, triton.next_power_of_2(size))
        tokens = min(max(_TILE_BYTES // (columns * q.element_size()), MIN_DOT), 64)
        sizes = {"HEADS": heads, "SIZE": size, "COLUMNS": columns}
        sizes["TOKENS"] = tile(tokens, SHORTEST_SPLIT, columns)
        sums = lse = None
        if splits > 1:
            sums = q.new_empty(sequences, heads, splits, size, dtype=torch.float32)
            lse = q.new_empty(sequences, heads, splits, dtype=torch.float32)
        launch(
            _attend,
            (kv_heads * sequences, splits),
            *(q, keys, values, table, positions, out if sums is None else sums, lse),
            *(q.stride(0), width, reach, filling, splits, scale),
            KV_HEADS=kv_heads,
            BLOCK_SIZE=block_size,
            ROWS=max(MIN_DOT, triton.next_power_of_2(heads // kv_heads)),
            num_stages=3,
            **sizes,
        )
        if splits > 1:
            padded = triton.next_power_of_2(splits)
            rows = tile(1, sequences * heads, padded * columns)
            launch(
                _merge,
                (triton.cdiv(sequences * heads, rows),),
                *(sums, lse, positions, out, sequences, reach, filling, splits),
                ROWS=rows,
                SPLITS=padded,
                **sizes,
            )
        return out

    return attend


@triton.jit
def _split_length(
    length: tl.tensor, filling: tl.tensor, splits: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    each = tl.maximum(tl.minimum((length + filling - 1) // filling, _LONGEST), _SHORTEST)
    each = tl.maximum(each, (length + splits - 1) // splits)
    return (each + TOKENS - 1) // TOKENS * TOKENS


@triton.jit(do_not_specialize=["positions_ptr", "width", "reach", "filling", "splits"])
def _attend(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_stride: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    filling: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    sequence, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    end = tl.load(positions_ptr + sequence).to(tl.int32) + 1
    length = tl.minimum(end, reach)
    each = _split_length(length, filling, splits, TOKENS)
    start = end - length + split * each
    if start < end:
        stop = tl.minimum(start + each, end)
        column = tl.arange(0, COLUMNS)[None, :]
        head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS)
        valid = tl.arange(0, ROWS) < HEADS // KV_HEADS
        mask = valid[:, None] & (column < SIZE)
        q = tl.load(q_ptr + sequence * q_stride + head[:, None] * SIZE + column, mask, 0.0)
        row_max = tl.full((ROWS,), -float("inf"), tl.float32)
        sum_exp, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in dynamic_range(start, stop, TOKENS):
            position = first + tl.arange(0, TOKENS)
            seen = position < stop
            block = tl.load(table_ptr + sequence * width + position // BLOCK_SIZE, seen, 0)
            slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
            offs = (slot[:, None] * KV_HEADS + kv_head) * SIZE + column
            held = seen[:, None] & (column < SIZE)
            k, v = tl.load(keys_ptr + offs, held, 0.0), tl.load(values_ptr + offs, held, 0.0)
            score = tl.where(seen[None, :], dot(q, tl.trans(k)) * scale, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(score, 1))
            weight, decay = tl.exp(score - new_max[:, None]), tl.exp(row_max - new_max)
            sum_exp = sum_exp * decay + tl.sum(weight, 1)
            acc = acc * decay[:, None] + dot(weight.to(v.dtype), v)
            row_max = new_max
        row = (sequence * HEADS + head) * splits + split
        tl.store(out_ptr + row[:, None] * SIZE + column, acc / sum_exp[:, None], mask)
        if lse_ptr is not None:
            tl.store(lse_ptr + row, row_max + tl.log(sum_exp), valid)


@triton.jit(do_not_specialize=["positions_ptr", "sequences", "reach", "filling", "splits"])
def _merge(
    sums_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sequences: tl.tensor,
    reach: tl.tensor,
    filling: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, split = row < sequences * HEADS, tl.arange(0, SPLITS)[None, :]
    length = tl.minimum(tl.load(positions_ptr + row // HEADS, valid, 0).to(tl.int32) + 1, reach)
    used = valid & (split * _split_length(length, filling, splits, TOKENS) < length)
    lse = tl.load(lse_ptr + row * splits + split, used, -float("inf"))
    weight = tl.exp(lse - tl.max(lse, 1)[:, None])
    weight /= tl.sum(weight, 1)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offs = (row * splits + split)[:, :, None] * SIZE + column[:, None, :]
    sums = tl.load(sums_ptr + offs, used[:, :, None] & (column[:, None, :] < SIZE), 0.0)
    merged = tl.sum(sums * weight[:, :, None], 1)
    tl.store(out_ptr + row * SIZE + column, merged, valid & (column < SIZE))
