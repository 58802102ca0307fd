"""Grouped matmuls in one launch each. The gather before, and SwiGLU after, are fused in.

The grid depends on shapes alone, and each program finds its tile from the groups' offsets. So a
graph can replay it, and the weights of an expert without rows are never read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.dispatch import TokenDispatch
from runtime.kernels.grouped_matmul import GroupedMatmul
from runtime.kernels.launch import MIN_DOT, dot, dynamic_range, launch, tile


class MatmulTile(NamedTuple):
    """A program's part of a result, the length that it sums at a time, and how it is run."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def constants(self, height: int | None, width: int, depth: int | None) -> dict[str, int]:
        """Fitted to a matmul's sizes. One that is None varies, and must not cause new builds."""
        lengths = {
            name: tile(own, 256, 1024)
            if size is None
            else max(MIN_DOT, min(tile(own, size, 1024), triton.next_power_of_2(size)))
            for name, own, size in zip(_AXES, self[:3], (height, width, depth), strict=True)
        }
        narrow = lengths["HEIGHT"] * lengths["WIDTH"] * 2 < self.height * self.width
        return {**lengths, "num_warps": 4 if narrow else self.warps, "num_stages": self.stages}


_AXES = "HEIGHT", "WIDTH", "DEPTH"
# By the most rows in an average group. Few are bound by reading the weights, and many by FLOPs.
_TILES = {16: MatmulTile(16, 64, 128, 4, 4), 96: MatmulTile(64, 128, 64, 4, 4)}
_LARGE_TILE = MatmulTile(128, 256, 64, 8, 3)
_GRADIENT_TILE = MatmulTile(128, 128, 64, 8, 3)
# fp32 does not use tensor cores.
_FP32_TILE = MatmulTile(32, 64, 16, 4, 2)
# Programs that run at once cover this many tiles of rows, so that both inputs stay in L2.
_BAND = tl.constexpr(8)
# One build serves up to so many groups, so the check at a job's start tries the builds that run.
_USUAL_GROUPS = 128


def multiply(
    x: Tensor,
    weight: Tensor,
    groups: TokenDispatch,
    *,
    gathers: bool = False,
    gated: bool = False,
    plus: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    (count, outputs, inputs), rows = weight.shape, len(groups.sources)
    out = x.new_empty(rows, outputs // 2 if gated else outputs)
    if not rows:
        return out
    chosen = next((each for most, each in _TILES.items() if rows <= most * count), _LARGE_TILE)
    sizes = (_FP32_TILE if x.element_size() == 4 else chosen).constants(None, outputs, inputs)
    # Each group may end in a tile that is not full.
    row_tiles = min(rows, rows // sizes["HEIGHT"] + count)
    low, second = (plus[0].contiguous(), plus[1]) if plus else (None, None)
    rank = 0 if low is None else low.shape[1]
    launch(
        _multiply,
        (row_tiles * triton.cdiv(outputs, sizes["WIDTH"]),),
        *(x.contiguous(), weight, groups.offsets, groups.sources if gathers else None, out),
        *(low, second, count, outputs, inputs),
        STRIDES=weight.stride(),
        RANK=rank,
        SECOND_STRIDES=None if second is None else second.stride(),
        RANK_DEPTH=min(max(triton.next_power_of_2(rank), MIN_DOT), sizes["DEPTH"]),
        PADDED_GROUPS=max(_USUAL_GROUPS, triton.next_power_of_2(count)),
        GATED=gated,
        # Shared memory limits the programs at once. Left alone, ptxas spills to fit more.
        maxnreg=255,
        **sizes,
    )
    return out


def accumulate(
    total: Tensor, grad: Tensor, x: Tensor, groups: TokenDispatch, *, gathers: bool = False
) -> None:
    if not len(groups.sources):
        return
    count, outputs, inputs = total.shape
    chosen = _FP32_TILE if x.element_size() == 4 else _GRADIENT_TILE
    sizes = chosen.constants(outputs, inputs, None)
    if gathers:  # The loads of a row's token and of that token take a stage each.
        sizes["num_stages"] = 2 * chosen.stages - 1
    tiles = triton.cdiv(outputs, sizes["HEIGHT"]) * triton.cdiv(inputs, sizes["WIDTH"])
    launch(
        _accumulate,
        (count * tiles,),
        *(total, grad.contiguous(), x.contiguous(), groups.offsets),
        *(groups.sources if gathers else None, outputs, inputs, *total.stride()),
        **sizes,
    )


@triton.jit
def _in_bands(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile among `down` x `across`, which are numbered band by band."""
    top, within = index // (_BAND * across) * _BAND, index % (_BAND * across)
    height = tl.minimum(down - top, _BAND)
    return top + within % height, within // height


@triton.jit
def _add_product(
    total: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    STRIDES: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Adds one tile of `x @ weight[group].T`. `rows` and `outputs` are its masks."""
    inner = tl.arange(0, DEPTH)
    x_ptrs = x_ptr + row.to(tl.int64)[:, None] * INPUTS + inner[None, :]
    weight_ptrs = weight_ptr + group.to(tl.int64) * STRIDES[0]
    weight_ptrs += output.to(tl.int64)[None, :] * STRIDES[1] + inner[:, None] * STRIDES[2]
    for first in range(0, INPUTS, DEPTH):
        inside = (inner < INPUTS - first) | (INPUTS % DEPTH == 0)
        x = tl.load(x_ptrs, rows & inside[None, :], 0.0)
        total = dot(x, tl.load(weight_ptrs, outputs & inside[:, None], 0.0), total)
        x_ptrs += DEPTH
        weight_ptrs += DEPTH * STRIDES[2]
    return total


@triton.jit(do_not_specialize=["offsets_ptr", "groups"])
def _multiply(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    out_ptr: tl.tensor,
    low_ptr: tl.tensor,
    second_ptr: tl.tensor,
    groups: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDES: tl.constexpr,
    RANK: tl.constexpr,
    SECOND_STRIDES: tl.constexpr,
    RANK_DEPTH: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    each = tl.arange(0, PADDED_GROUPS)
    starts = tl.load(offsets_ptr + each, each < groups, 0)
    tiles = (tl.load(offsets_ptr + each + 1, each < groups, 0) - starts + HEIGHT - 1) // HEIGHT
    before = tl.cumsum(tiles, 0) <= tl.program_id(0) // ACROSS
    group = tl.sum(before.to(tl.int32), 0)
    if group < groups:
        start, stop = tl.load(offsets_ptr + group), tl.load(offsets_ptr + group + 1)
        index = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0), 0) * ACROSS
        down, across = _in_bands(index, (stop - start + HEIGHT - 1) // HEIGHT, ACROSS)
        row = start + down * HEIGHT + tl.arange(0, HEIGHT)
        source = row if sources_ptr is None else tl.load(sources_ptr + row, row < stop, 0)
        column = across * WIDTH + tl.arange(0, WIDTH)
        # Gates and their values take turns, so that each pair ends up in one thread's registers.
        output = column // 2 + column % 2 * (OUTPUTS // 2) if GATED else column
        rows = (row < stop)[:, None]
        columns = ((column < OUTPUTS) | (OUTPUTS % WIDTH == 0))[None, :]
        total, place = tl.zeros((HEIGHT, WIDTH), tl.float32), (rows, group, output, columns)
        total = _add_product(total, x_ptr, weight_ptr, source, *place, STRIDES, INPUTS, DEPTH)
        if low_ptr is not None:
            total = _add_product(
                total, low_ptr, second_ptr, row, *place, SECOND_STRIDES, RANK, RANK_DEPTH
            )
        y = total.to(out_ptr.dtype.element_ty)
        if GATED:
            # From rounded values, as in training, where the activation is a kernel of its own.
            gate, up = tl.split(tl.reshape(y.to(tl.float32), (HEIGHT, WIDTH // 2, 2)))
            unit = across * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            out_ptrs = out_ptr + row.to(tl.int64)[:, None] * (OUTPUTS // 2) + unit
            tl.store(out_ptrs, gate / (1 + tl.exp(-gate)) * up, rows & (unit < OUTPUTS // 2))
        else:
            out_ptrs = out_ptr + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
            tl.store(out_ptrs, y, rows & columns)


@triton.jit(do_not_specialize=["offsets_ptr"])
def _accumulate(
    total_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program sums all of a group's rows for one tile of its gradient, so results repeat."""
    DOWN: tl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    ACROSS: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    group = tl.program_id(0) // (DOWN * ACROSS)
    start, stop = tl.load(offsets_ptr + group), tl.load(offsets_ptr + group + 1)
    if start < stop:
        down, across = _in_bands(tl.program_id(0) % (DOWN * ACROSS), DOWN, ACROSS)
        output, column = down * HEIGHT + tl.arange(0, HEIGHT), across * WIDTH + tl.arange(0, WIDTH)
        outputs = (output < OUTPUTS) | (OUTPUTS % HEIGHT == 0)
        columns = ((column < INPUTS) | (INPUTS % WIDTH == 0))[None, :]
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in dynamic_range(start, stop, DEPTH):
            row = first + tl.arange(0, DEPTH)
            source = row if sources_ptr is None else tl.load(sources_ptr + row, row < stop, 0)
            rows = (row < stop)[:, None]
            grad_ptrs = grad_ptr + row.to(tl.int64)[:, None] * OUTPUTS + output[None, :]
            x_ptrs = x_ptr + source.to(tl.int64)[:, None] * INPUTS + column[None, :]
            grad = tl.load(grad_ptrs, rows & outputs[None, :], 0.0)
            total = dot(tl.trans(grad), tl.load(x_ptrs, rows & columns, 0.0), total)
        total_ptrs = total_ptr + group.to(tl.int64) * GROUP_STRIDE
        total_ptrs += output.to(tl.int64)[:, None] * OUTPUT_STRIDE + column[None, :] * INPUT_STRIDE
        # No other program adds here. A load and a store would take twice the registers, and leave
        # no room for a second program to multiply meanwhile.
        tl.atomic_add(total_ptrs, total, outputs[:, None] & columns, sem="relaxed")


grouped_matmul = GroupedMatmul(multiply, accumulate)
