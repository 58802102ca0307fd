"""The code between the linear layers: what `runtime.compile` compiles."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class Pointwise(NamedTuple):
    norm: Callable[[Tensor, Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    swiglu: Callable[[Tensor], Tensor]


@cache
def pointwise(*, compiled: bool) -> Pointwise:
    if not compiled:
        return Pointwise(norm, rotate, swiglu)
    return Pointwise(
        torch.compile(norm, dynamic=True),
        torch.compile(rotate, dynamic=True),
        torch.compile(swiglu, dynamic=True),
    )
