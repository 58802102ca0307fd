"""Takes tokens to the ranks of an ep group that hold their experts, and brings the results back.

A token goes once to each rank that holds any of its experts, with all its choices. That rank sums
its own experts' outputs, so one row comes back. At top_k = ep = 8, that is a third less traffic
than a row for each choice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.distributed.group import Group
from runtime.distributed.mesh import Mesh
from runtime.model.router import Choices
from search.plan.model.experts import Experts
from search.plan.sizes import expert_rows, expert_slice

# From tokens, their choices, and a bound on the pairs among them that are this rank's, to the
# weighted sum of this rank's experts for each token.
Compute = Callable[[Tensor, Choices, int], Tensor]


@dataclass(frozen=True, kw_only=True)
class TokenTraffic:
    """What one pass through one layer moves, as the host knows it."""

    # [tokens, ep]: whether each token goes to each rank. None at ep = 1.
    wanted: Tensor | None = None
    # The tokens that go to each rank, and that come from each.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    # This rank's experts get at most so many token-expert pairs.
    pairs: int
    # If a rank of the group would get over `expert_rows`: the slices of the tokens to run instead.
    slices: tuple[slice, ...] = ()


class TokenExchange:
    """One layer's all-to-all. Each tp rank has its own ep group, for its own experts."""

    def __init__(self, spec: Experts, mesh: Mesh) -> None:
        self._spec, self._ep, self._device = spec, mesh.ep, mesh.device
        tp, ep = mesh.tp, mesh.ep
        held = [spec.own_experts(tp.size, tp.index, ep.size, rank) for rank in range(ep.size)]
        self.own, self._most = held[ep.index], max(map(len, held))
        self._starts, self._stops = mesh.device.tensor([(e.start, e.stop) for e in held]).unbind(1)

    def count(self, experts: Tensor) -> TokenTraffic:
        """Counts the group's traffic. The host waits for it, unless no count could matter."""
        ep, tokens = self._ep, len(experts)
        if ep.size == 1 and self._slice(tokens) == tokens:
            return TokenTraffic(pairs=self._limit(tokens))
        # [tokens, ep]: how many of a token's experts each rank holds.
        pairs = ((experts[..., None] >= self._starts) & (experts[..., None] < self._stops)).sum(1)
        wanted = pairs > 0
        own = F.pad(torch.cat([wanted, pairs], 1).sum(0), (0, 1), value=tokens)
        if own.is_meta:
            return self._most_traffic(wanted)
        # All ranks see all counts, so they decide alike. Each table is [from, to].
        counts = ep.all_gather(own).cpu().numpy()
        (moved, loads), longest = np.split(counts[:, :-1], 2, axis=1), int(counts[:, -1].max())
        fits = max(loads.sum(0).max(), moved.sum(1).max()) <= self._limit(longest)
        step = max(1, self._slice(longest))
        return TokenTraffic(
            wanted=wanted if ep.size > 1 else None,
            sends=tuple(moved[ep.index].tolist()),
            receives=tuple(moved[:, ep.index].tolist()),
            pairs=int(loads[:, ep.index].sum()),
            slices=() if fits else tuple(slice(n, n + step) for n in range(0, longest, step)),
        )

    def run(self, compute: Compute, x: Tensor, choices: Choices, traffic: TokenTraffic) -> Tensor:
        """For each of this rank's tokens, the sum of what `compute` gives on the group's ranks."""
        if traffic.wanted is None:
            return compute(x, choices, traffic.pairs)
        ep, sends, receives = self._ep, traffic.sends, traffic.receives
        ranks = torch.arange(ep.size, dtype=torch.int32, device=x.device)
        by_rank = self._device.kernels.dispatch(ranks.where(traffic.wanted, -1), range(ep.size))
        by_rank = by_rank.trimmed(sum(sends))
        # Experts' numbers are exact in fp32, so the choices travel as one tensor.
        packed = torch.cat([choices.gates, choices.experts], 1)
        x, packed = _AllToAll.apply(ep, sends, receives, by_rank.gather(x), by_rank.gather(packed))
        gates, experts = packed.chunk(2, 1)
        x = compute(x, Choices(gates.contiguous(), experts.int()), traffic.pairs)
        [x] = _AllToAll.apply(ep, receives, sends, x)
        return by_rank.combine(x)

    def _most_traffic(self, wanted: Tensor) -> TokenTraffic:
        """The most that runs unsliced. Meta tensors have no values, so a trace assumes it."""
        ep, tokens = self._ep.size, len(wanted)
        pairs = self._limit(tokens)
        sent = -(-min(tokens * min(self._spec.top_k, ep), pairs) // ep)
        return TokenTraffic(
            wanted=wanted if ep > 1 else None,
            sends=(sent,) * ep,
            receives=(min(tokens, pairs // ep),) * ep,
            pairs=pairs,
        )

    def _slice(self, tokens: int) -> int:
        return expert_slice(tokens, self._spec.top_k, self._spec.count, self._most)

    def _limit(self, tokens: int) -> int:
        return expert_rows(tokens, self._spec.top_k, self._spec.count, self._most, self._ep.size)


class _AllToAll(torch.autograd.Function):
    """Exchanges the rows of several tensors. They share one node, to go back in one order."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, sends: tuple[int, ...], receives: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.back = group, (receives, sends)
        return tuple(group.all_to_all(each, sends, receives) for each in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(ctx.group.all_to_all(each, *ctx.back) for each in gradients)
