"""One tp rank's part of a decoder layer."""

from typing import Any

import torch
from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.model.experts import ParallelExperts
from runtime.model.parameters import Parameters
from runtime.model.sublayers import Context, ParallelAttention, ParallelSublayer, ParallelSwiGLU
from search.plan.model.experts import Experts
from search.plan.model.sublayers import Attention, Sublayer, SwiGLU

# The class that runs each kind of sublayer.
RUNS: dict[type[Sublayer], Any] = {
    Attention: ParallelAttention,
    SwiGLU: ParallelSwiGLU,
    Experts: ParallelExperts,
}


class Block:
    def __init__(self, parameters: Parameters, mesh: Mesh, layer: int) -> None:
        self.layer = layer
        self._sublayers: list[ParallelSublayer] = [
            RUNS[type(each)](each, layer, parameters, mesh)
            for each in parameters.spec.layers[layer]
        ]
        self.linears = [linear for each in self._sublayers for linear in each.linears]

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        """From [tokens, hidden] to the same."""
        branch, residual = self.unsummed(x, None, context)
        return residual + branch

    def unsummed(
        self, x: Tensor, residual: Tensor | None, context: Context, *, graph_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives the hidden state as two terms, which the next norm's kernel adds."""
        for sublayer in self._sublayers:
            x, residual = sublayer.norm(x, residual)
            last = sublayer is self._sublayers[-1]
            for step in sublayer.steps(context, graph_only=graph_only and last):
                x = step(x)
        assert residual is not None
        return x, residual

    def recompute_backward(self, x: Tensor, context: Context, gradient: Tensor) -> None:
        """A backward pass from the input alone. It needs no output, so skips the last matmul."""
        terms = self.unsummed(x, None, context, graph_only=True)
        torch.autograd.backward(terms, (gradient, gradient))

    def serve(self) -> list[Tensor]:
        """An idle pass: its experts compute for the ep group. Gives their results, all empty."""
        return [each.serve() for each in self._sublayers if isinstance(each, ParallelExperts)]

    def fill_cache(self, x: Tensor, context: Context) -> None:
        """Runs only as far as the write of keys and values to the KV cache."""
        attention = self._sublayers[0]
        assert isinstance(attention, ParallelAttention)
        attention.heads(attention.column(attention.norm(x, None)[0]), context)
