"""The two borders of a tensor-parallel region, which are all of a sublayer's traffic over tp.

Inside the region, each tp rank sees all tokens and computes a term of a sum.
"""

import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from runtime.distributed.group import Group

# Blocks until a collective that was started has ended, and returns its result.
Pending = Callable[[], Tensor]


class Region:
    """Plain tensor parallelism: outside the region too, every tp rank holds all tokens.

    All tensors are [tokens, hidden]. `enter` and `leave` have backward passes; the rest do not.
    """

    def __init__(self, tp: Group) -> None:
        self.tp = tp

    def enter(self, x: Tensor) -> Tensor:
        """The region's input, of whose gradient each rank computes a term."""
        return _Enter.apply(x, self) if self._differentiates(x) else self.gather(x)

    def leave(self, term: Tensor) -> Tensor:
        """The sum of the ranks' terms. It may overwrite `term`."""
        if not self._differentiates(term):
            return self.sum(term)
        return _mappings().reduce_from_tensor_model_parallel_region(term, self.tp.handle)

    def gather(self, x: Tensor) -> Tensor:
        """All tokens, from what this rank holds outside the region."""
        return x

    def start_gather(self, x: Tensor) -> Pending:
        return lambda: x

    def sum(self, term: Tensor) -> Tensor:
        """What this rank holds outside the region of the terms' sum. It overwrites `term`."""
        return self.tp.all_reduce(term)

    def start_sum(self, term: Tensor) -> Pending:
        wait = self.tp.start_all_reduce(term)

        def summed() -> Tensor:
            wait()
            return term

        return summed

    def _differentiates(self, x: Tensor) -> bool:
        return self.tp.size > 1 and x.requires_grad and torch.is_grad_enabled()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, region: Region) -> Tensor:
        ctx.region = region
        return region.gather(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        # Autograd may have handed the same gradient to another node.
        return ctx.region.sum(gradients[0].clone(memory_format=torch.contiguous_format)), None


@cache
def _mappings() -> ModuleType:
    """megatron-core's tensor-parallel autograd functions. Slow to import, so only tp > 1 does."""
    with warnings.catch_warnings(action="ignore"):  # About extras that these do not use.
        from megatron.core.tensor_parallel import mappings
    return mappings
