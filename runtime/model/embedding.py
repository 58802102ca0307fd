"""One tp rank's part of the embedding."""

import torch
from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.model.parameters import Parameters


class VocabParallelEmbedding:
    """A lookup outside autograd, which would make a dense gradient for each micro-batch."""

    def __init__(self, parameters: Parameters, mesh: Mesh) -> None:
        spec = parameters.spec.embedding
        self._table, self._region, self._pad = parameters(spec.table), mesh.region, spec.pad_token
        self._vocab = spec.own_tokens(mesh.layout.tp, mesh.tp_rank)

    def __call__(self, tokens: Tensor) -> Tensor:
        """From [tokens] to [tokens, hidden], or to this rank's part of that."""
        table = self._table.detach()
        if self._region.tp.size == 1:
            return table.index_select(0, tokens)
        if not self._vocab:
            return self._region.sum(table.new_zeros(len(tokens), table.shape[1]))
        rows, held = locate_tokens(tokens, self._vocab)
        return self._region.sum(table.index_select(0, rows) * held[:, None])

    def backward(self, tokens: Tensor, gradient: Tensor) -> None:
        if self._table.grad is None:
            return
        gradient = self._region.gather(gradient)
        if self._vocab:
            rows, held = locate_tokens(tokens, self._vocab)
            held = held if self._pad is None else held & (tokens != self._pad)
            self._table.grad.index_add_(0, rows, gradient.to(torch.float32) * held[:, None])


def locate_tokens(tokens: Tensor, vocab: range) -> tuple[Tensor, Tensor]:
    """Each token's row in a rank's vocabulary, and whether the rank holds it at all."""
    rows = tokens - vocab.start
    within = rows.clamp(0, len(vocab) - 1)
    return within, rows == within
