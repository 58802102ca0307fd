"""The two borders of a tensor-parallel region, which are all of a sublayer's traffic over tp.

Inside the region, each tp rank sees all tokens and computes a term of a sum. Outside it lie the
residual stream and the norms. All tensors here are [tokens, hidden].
"""

import warnings
import weakref
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from runtime.distributed.group import Group

# Blocks until a collective that was started has ended, and returns its result.
Pending = Callable[[], Tensor]
Branch = Callable[[Tensor], Tensor]


class Region:
    """Plain tensor parallelism: outside the region too, every tp rank holds all tokens.

    Only `run` and `leave` have backward passes.
    """

    # The pieces into which tp cuts the tokens outside the region. It must divide their count.
    parts = 1

    def __init__(self, tp: Group) -> None:
        self.tp = tp

    def run(self, branch: Branch, x: Tensor, *, graph_only: bool = False) -> Tensor:
        """The sum over tp of `branch` on all tokens. `x` must get a gradient tensor of its own."""
        x = _Enter.apply(x, self, None) if self._differentiates(x) else self.gather(x)
        x = branch(x)
        return self.leave(x, graph_only=graph_only)

    def leave(self, term: Tensor, *, graph_only: bool = False) -> Tensor:
        """As `sum`. With `graph_only`, the result has a backward pass, no values and no cost."""
        if graph_only:
            return term
        if not self._differentiates(term):
            return self.sum(term)
        return _mappings().reduce_from_tensor_model_parallel_region(term, self.tp.handle)

    def own(self, whole: Tensor) -> Tensor:
        """What this rank holds outside the region, of a tensor that all ranks have."""
        return whole

    def gather(self, x: Tensor) -> Tensor:
        """All tokens, from what each rank holds outside the region."""
        return self.start_gather(x)()

    def start_gather(self, x: Tensor) -> Pending:
        return lambda: x

    def sum(self, term: Tensor) -> Tensor:
        """What this rank holds outside the region, of the ranks' sum. It overwrites `term`."""
        return self.tp.all_reduce(term)

    def start_sum(self, term: Tensor) -> Pending:
        return _then(self.tp.start_all_reduce(term), lambda: term)

    def _differentiates(self, x: Tensor) -> bool:
        return self.tp.size > 1 and x.requires_grad and torch.is_grad_enabled()


class SequenceParallelRegion(Region):
    """Megatron's sequence parallelism: outside the region, each tp rank holds 1/tp of the tokens.

    An all-gather and a reduce-scatter move the bytes that the all-reduce did. What was gathered is
    never saved for the backward pass, which gathers it again.
    """

    def __init__(self, tp: Group) -> None:
        super().__init__(tp)
        self.parts = tp.size

    def run(self, branch: Branch, x: Tensor, *, graph_only: bool = False) -> Tensor:
        if not self._differentiates(x):
            return super().run(branch, x)
        saved = _GatheredInput(self, x.detach())
        x = _Enter.apply(x, self, saved)
        with saved.standing_in_for(x):
            x = branch(x)
        return _Leave.apply(x, self, saved, graph_only)

    def leave(self, term: Tensor, *, graph_only: bool = False) -> Tensor:
        if not self._differentiates(term):
            return self.sum(term)
        return _Leave.apply(term, self, None, graph_only)

    def own(self, whole: Tensor) -> Tensor:
        # A view would keep the whole alive.
        return whole.unflatten(0, (self.parts, -1))[self.tp.index].clone()

    def start_gather(self, x: Tensor) -> Pending:
        whole = x.new_empty(self.parts * len(x), x.shape[1])
        self.tp.own(whole).view_as(x).copy_(x)
        return _then(self.tp.start_all_gather(whole), lambda: whole)

    def sum(self, term: Tensor) -> Tensor:
        return self.start_sum(term)()

    def start_sum(self, term: Tensor) -> Pending:
        return _then(self.tp.start_reduce_scatter(term), lambda: self.own(term))


class _GatheredInput:
    """A branch's input. Autograd saves this rank's part in its place, whichever node asks.

    Every rank gathers it again when the backward pass enters the branch: the nodes that read it
    differ from rank to rank, as their experts' load does.
    """

    def __init__(self, region: Region, part: Tensor) -> None:
        self._region, self._part = region, part
        self._whole: Pending | None = None

    def standing_in_for(self, whole: Tensor) -> saved_tensors_hooks:
        storage = weakref.ref(whole.untyped_storage())

        def pack(tensor: Tensor) -> Any:
            if tensor.untyped_storage() is storage():
                return tensor.shape, tensor.stride(), tensor.storage_offset()
            return tensor.detach()

        def unpack(saved: Any) -> Tensor:
            assert self._whole
            return saved if isinstance(saved, Tensor) else self._whole().as_strided(*saved)

        return saved_tensors_hooks(pack, unpack)

    def start_gather(self) -> None:
        self._whole = cache(self._region.start_gather(self._part))

    def release(self) -> None:
        assert self._whole
        self._whole()  # If no node has waited for it.
        del self._whole, self._part


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, region: Region, saved: _GatheredInput | None) -> Tensor:
        ctx.region, ctx.input = region, saved
        return region.gather(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        if ctx.input:
            ctx.input.release()
        return ctx.region.sum(gradients[0].contiguous()), None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, term: Tensor, region: Region, saved: _GatheredInput | None, graph_only: bool
    ) -> Tensor:
        ctx.region, ctx.input = region, saved
        if graph_only:
            return term.new_empty(()).expand(len(term) // region.parts, term.shape[1])
        return region.sum(term.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        grad = ctx.region.gather(gradients[0])
        if ctx.input:
            ctx.input.start_gather()
        return grad, None, None, None


def _then(wait: Callable[[], object], result: Pending) -> Pending:
    def finish() -> Tensor:
        wait()
        return result()

    return finish


@cache
def _mappings() -> ModuleType:
    """megatron-core's tensor-parallel autograd functions. Slow to import, so only tp > 1 does."""
    with warnings.catch_warnings(action="ignore"):  # About extras that these do not use.
        from megatron.core.tensor_parallel import mappings
    return mappings
