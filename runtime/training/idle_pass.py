"""What a replica runs in place of a micro-batch, while the rest of its ep group runs one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from runtime.model.pack import pack
from runtime.model.stage import Stage


class IdlePass:
    """A `MicroBatch` of no tokens. Its experts work for the others, and get gradients from them."""

    def __init__(self, stage: Stage, *, recompute: int) -> None:
        self._stage, self._recomputed = stage, stage.layers[:recompute]
        self.pack = pack([(np.empty(0, np.int64), [])])
        self._outputs: list[list[Tensor]] = []
        self.loss = torch.zeros(2, dtype=torch.float64, device=stage.device.place)

    def forward(self, hidden: Tensor | None) -> Tensor:
        for block in self._stage.blocks:
            with torch.set_grad_enabled(block.layer not in self._recomputed):
                self._outputs.append(block.serve())
        return self._stage.activations(0)

    def backward(self, grad: Tensor | None, on_layer_done: Callable[[int], None] | None) -> Tensor:
        grad = self._stage.activations(0)
        for block in reversed(self._stage.blocks):
            kept = self._outputs.pop()
            for output in reversed(block.serve() if block.layer in self._recomputed else kept):
                output.backward(grad)
            if on_layer_done:
                on_layer_done(block.layer)
        return grad
