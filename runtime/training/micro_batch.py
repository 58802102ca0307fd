"""One micro-batch's forward and backward pass through one pipeline stage."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runtime.errors import algorithm_backward
from runtime.loss_head import LossHead
from runtime.model.stage import Stage
from runtime.training.balancing import BalancingLoss
from runtime.training.load_counter import LoadCounter
from search.plan.batching import Unit


class MicroBatch:
    """Packed samples, and their activations between the two passes.

    Each layer has its own autograd graph, so that its gradients can be reduced as soon as they are
    done. The lowest `recompute` layers keep only their inputs (activation checkpointing), so they
    are computed again when the layers above have freed their activations.
    Under sequence parallelism, hidden states and their gradients have this rank's tokens only.
    """

    def __init__(
        self,
        stage: Stage,
        loss_head: LossHead,
        units: Sequence[Unit],
        *,
        recompute: int,
        load: LoadCounter | None = None,
        balancing: BalancingLoss | None = None,
    ) -> None:
        self._stage, self._loss_head, self._units = stage, loss_head, units
        self._recomputed, self._load, self._balancing = stage.layers[:recompute], load, balancing
        self.pack = loss_head.pack(stage, units)
        # Each layer's input and output.
        self._activations: list[tuple[Tensor, Tensor]] = []
        # The sum of the loss's terms, and their count.
        self.loss = torch.zeros(2, dtype=torch.float64, device=stage.device.place)

    def forward(self, hidden: Tensor | None) -> Tensor:
        """From [tokens, hidden] to the same. The first stage gets None, and embeds the tokens."""
        balancing = self._balancing.observers(self.pack) if self._balancing else ()
        self._context = self._stage.context_of(self.pack)._replace(observers=balancing)
        # The load is counted here, and not again when a layer is recomputed.
        counting = self._load.observers(self.pack) if self._load else ()
        context = self._context._replace(observers=balancing + counting)
        hidden = self._stage.receive(self.pack) if hidden is None else hidden
        for block in self._stage.blocks:
            with torch.set_grad_enabled(block.layer not in self._recomputed):
                x = hidden.detach().requires_grad_()
                hidden = block(x, context)
                self._activations.append((x, hidden))
        return hidden.detach()

    def backward(self, grad: Tensor | None, on_layer_done: Callable[[int], None] | None) -> Tensor:
        """From the output's gradient to the input's, both [tokens, hidden].

        The last stage gets None, and runs the loss. Weights' gradients go into `Gradients`' buffer.
        """
        stage = self._stage
        grad = self._loss_backward(self._activations[-1][1].detach()) if grad is None else grad
        for block in reversed(stage.blocks):
            x, output = self._activations.pop()
            if block.layer in self._recomputed:
                block.recompute_backward(x, self._context, grad)
            else:
                output.backward(grad)
            assert x.grad is not None
            grad, x.grad = x.grad, None
            if on_layer_done:
                on_layer_done(block.layer)
        if stage.mesh.first:
            stage.embedding.backward(stage.device.tensor(self.pack.tokens), grad)
        del self._context
        return grad

    def _loss_backward(self, hidden: Tensor) -> Tensor:
        """Runs the head and the algorithm's loss both ways, and returns the gradient of `hidden`.

        It is the gradient of the loss's sum. The update divides by the whole minibatch's count.
        """
        region = self._stage.mesh.region
        hidden = region.gather(hidden)  # The head splits the vocabulary, and not the tokens.
        grad = torch.zeros_like(hidden)
        for samples, indices in self._loss_head.chunks(self._stage, self._units, self.pack):
            x = hidden.index_select(0, indices).requires_grad_()
            loss = self._loss_head.loss_in(self._loss_head.apply(self._stage, samples, x))
            with algorithm_backward():
                loss.total.backward()
            assert x.grad is not None
            grad.index_add_(0, indices, x.grad)
            self.loss += torch.stack([loss.total.detach().double(), loss.count.double()])
        return region.own(grad)
