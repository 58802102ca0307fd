"""Launches Triton kernels, on a GPU or in Triton's interpreter."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter runs one program at a time, in Python, so there tiles grow to this many elements.
WIDENED_TILE = 1 << 18 if INTERPRETED else 0
# The shortest axis that `dot` takes.
MIN_DOT = 16
# The interpreter's bf16 dot product is wrong.
_UPCASTS = tl.constexpr(INTERPRETED)


def _interpreted_range(*bounds: Any) -> range:
    """Triton 3.6's interpreter cannot make an int of a tensor under NumPy 2.4."""
    return range(*(n.handle.data.item() if isinstance(n, tl.tensor) else n for n in bounds))


# For a loop whose bounds are known only at run time.
dynamic_range = _interpreted_range if INTERPRETED else tl.range


def tile(on_gpu: int, total: int, across: int = 1) -> int:
    """A tile's length along an axis of `total` elements. `across` is its other axes' size."""
    return max(on_gpu, min(triton.next_power_of_2(total), WIDENED_TILE // across))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`a @ b + total`, in fp32. fp32 inputs are not rounded to tf32."""
    if _UPCASTS:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        # The interpreter computes in NumPy, which warns of what masked lanes do.
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, enable_fp_fusion=True, **constants)
