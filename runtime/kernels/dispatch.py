"""Sorts token-expert pairs into a group of rows for each expert, and sums the rows by token."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TokenDispatch:
    """Where each pair is among the rows. Shapes depend on no value, so it can be captured.

    There are rows for the most pairs that the groups could get. Those past the last group are
    padding: operations may leave anything there, and no result depends on them.
    """

    # Group g is the rows from offsets[g] up to offsets[g + 1]. All three tensors are int32.
    offsets: Tensor
    # [rows]: the token of each row. Those of a group ascend.
    sources: Tensor
    # [tokens, top_k]: the row of each pair, or -1 if its expert is elsewhere.
    places: Tensor
    # Whether the host must not read the offsets, as in decoding.
    static: bool

    def trimmed(self, rows: int) -> "TokenDispatch":
        """Without its padding, once the host has read that the groups have so many `rows`."""
        return replace(self, sources=self.sources[:rows])

    def gather(self, x: Tensor) -> Tensor:
        """From [tokens, width] to [rows, width]."""
        return _Gather.apply(x, self)

    def combine(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """From [rows, width] to [tokens, width], with fp32 `weights` of [tokens, top_k].

        A token's rows are summed in fp32 and in the order of its experts, so results repeat.
        """
        return _Combine.apply(y, weights, self)

    def sum_rows(self, y: Tensor, weights: Tensor | None) -> Tensor:
        """`combine`, with no graph."""
        total = y.new_zeros(len(self.places), y.shape[1], dtype=torch.float32)
        for slot in range(self.places.shape[1] if len(y) else 0):
            term = self._rows_of(y, slot)
            total.add_(term) if weights is None else total.addcmul_(term, weights[:, slot, None])
        return total.to(y.dtype)

    def copy_rows(self, x: Tensor) -> Tensor:
        """`gather`, with no graph."""
        return x.index_select(0, self.sources)

    def combine_gradients(self, grad: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `y` and `weights`."""
        grad_weights = torch.zeros_like(weights)
        for slot in range(weights.shape[1] if len(y) else 0):
            grad_weights[:, slot] = self._rows_of(y, slot).float().mul_(grad).sum(1)
        # Pairs that are elsewhere go to one more row.
        by_row = weights.new_zeros(len(y) + 1)
        by_row[self.places.flatten()] = weights.flatten()
        return self.copy_rows(grad).mul_(by_row[:-1, None]), grad_weights

    def _rows_of(self, y: Tensor, slot: int) -> Tensor:
        """Each token's row in one of its top_k places, or zeros."""
        places = self.places[:, slot]
        return y.index_select(0, places.clamp(min=0)).masked_fill_(places[:, None] < 0, 0)


def dispatch(experts: Tensor, own: range, *, static: bool = False) -> TokenDispatch:
    """Groups the pairs of `experts`, [tokens, top_k], for a rank that holds the `own` experts."""
    groups = experts.flatten() - own.start
    held = (groups >= 0) & (groups < len(own))
    groups, pairs = groups.where(held, len(own)).sort(stable=True)
    firsts = torch.arange(len(own) + 1, dtype=groups.dtype, device=groups.device)
    return TokenDispatch(
        offsets=torch.searchsorted(groups, firsts, out_int32=True),
        sources=(pairs[: row_count(experts, own)] // experts.shape[1]).int(),
        places=pairs.argsort().where(held, -1).int().view(experts.shape),
        static=static,
    )


def row_count(experts: Tensor, own: range) -> int:
    """The most pairs that the `own` experts can get."""
    return len(experts) * min(experts.shape[1], len(own))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: TokenDispatch) -> Tensor:
        ctx.groups = groups
        return groups.copy_rows(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.groups.sum_rows(gradients[0], None), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, groups: TokenDispatch) -> Tensor:
        ctx.groups = groups
        if weights is not None:
            ctx.save_for_backward(y, weights)
        return groups.sum_rows(y, weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if saved := ctx.saved_tensors:
            return *ctx.groups.combine_gradients(*gradients, *saved), None
        return ctx.groups.copy_rows(*gradients), None, None
