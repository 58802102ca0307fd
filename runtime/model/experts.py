"""One rank's part of a layer of experts: whole experts, of which it may have none."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.model.grouped_linear import GroupedLinear
from runtime.model.parameters import Parameters
from runtime.model.router import Choices, Router
from runtime.model.sublayers import Context, ParallelSublayer, Step
from runtime.model.token_exchange import TokenExchange
from search.plan.model.experts import Experts


class ParallelExperts(ParallelSublayer):
    """Every tp rank sees all tokens, and sums the outputs of the experts that its ep group holds.

    No token is dropped, and yet memory has a bound: a pass that would crowd one rank beyond
    `expert_rows` runs in slices that cannot.
    """

    def __init__(self, spec: Experts, layer: int, parameters: Parameters, mesh: Mesh) -> None:
        super().__init__(spec, layer, parameters, mesh)
        self._spec, self._ep, self._device = spec, mesh.ep, mesh.device
        self._region, self._exchange = mesh.region, TokenExchange(spec, mesh)
        self._router = Router(spec, layer, self._tensors, mesh.device)
        self._gate_up, self._down = (
            GroupedLinear.of(self._tensors, role, spec.lora, self._kernels)
            for role in ("gate_up", "down")
        )

    def steps(self, context: Context, *, graph_only: bool = False) -> Sequence[Step]:
        """The gates' gradient needs the experts' outputs, so `graph_only` saves only tp's sum."""
        branch = partial(self._decode if context.decoding else self._branch, context=context)
        return (partial(self._region.run, branch, graph_only=graph_only),)

    def serve(self) -> Tensor:
        """Computes for the ep group's other replicas. The result is empty, but has a graph."""
        empty, top_k = partial(self._device.empty, 0), self._spec.top_k
        choices = Choices(empty(top_k, dtype=torch.float32), empty(top_k, dtype=torch.int32))
        return self._mix(empty(self._spec.hidden).requires_grad_(), choices)

    def _branch(self, x: Tensor, context: Context) -> Tensor:
        return self._mix(x, self._router(x, context))

    def _decode(self, x: Tensor, context: Context) -> Tensor:
        """With static shapes: each rank routes the whole ep group's tokens, and keeps its own sums.

        Routing them again costs less than a second collective for their choices would.
        """
        x = self._ep.all_gather(x).flatten(0, 1)
        terms = self._compute(x, self._router(x, context), static=True)
        self._ep.start_reduce_scatter(terms)()
        return terms.chunk(self._ep.size)[self._ep.index]

    def _mix(self, x: Tensor, choices: Choices) -> Tensor:
        traffic = self._exchange.count(choices.experts)
        if traffic.slices:
            return _InSlices.apply(x, *choices, self._mix_slice, traffic.slices)
        return self._exchange.run(self._compute, x, choices, traffic)

    def _mix_slice(self, x: Tensor, choices: Choices) -> Tensor:
        return self._exchange.run(self._compute, x, choices, self._exchange.count(choices.experts))

    def _compute(
        self, x: Tensor, choices: Choices, pairs: int | None = None, *, static: bool = False
    ) -> Tensor:
        """For each token, the weighted sum of this rank's experts, which get at most `pairs`."""
        groups = self._kernels.dispatch(choices.experts, self._exchange.own, static=static)
        groups = groups if pairs is None else groups.trimmed(pairs)
        x = self._gate_up(x, groups, gathers=True, gated=True)
        x = self._down(x, groups)
        return groups.combine(x, choices.gates)


class _InSlices(torch.autograd.Function):
    """`mix`, a slice of the tokens at a time. It keeps no activation, and recomputes each slice."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gates: Tensor,
        experts: Tensor,
        mix: Callable[[Tensor, Choices], Tensor],
        slices: Sequence[slice],
    ) -> Tensor:
        ctx.save_for_backward(x, gates, experts)
        ctx.mix, ctx.slices = mix, slices
        output = torch.empty_like(x)
        for part in slices:
            output[part] = mix(x[part], Choices(gates[part], experts[part]))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, experts = ctx.saved_tensors
        grad_x, grad_gates = torch.empty_like(x), torch.empty_like(gates)
        for part in ctx.slices:
            own_x, own_gates = (each[part].detach().requires_grad_() for each in (x, gates))
            with torch.enable_grad():
                ctx.mix(own_x, Choices(own_gates, experts[part])).backward(gradients[0][part])
            grad_x[part], grad_gates[part] = own_x.grad, own_gates.grad
        return grad_x, grad_gates, None, None, None
