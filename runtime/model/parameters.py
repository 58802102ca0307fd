"""Hands layers their parameters, as views of a flat buffer."""

import torch
from torch import Tensor

from runtime.model.weights import Weights


class Parameters:
    """With `gradients`, a flat fp32 buffer of the same arrangement, autograd adds into it."""

    def __init__(self, weights: Weights, gradients: Tensor | None = None) -> None:
        self.shape = weights.shape
        self._weights, self._gradients = weights, gradients

    def __call__(self, *names: str) -> Tensor:
        """Several names give one fused parameter."""
        arrangement = self._weights.arrangement
        parameter = arrangement.view(self._weights.flat, *names)
        if self._gradients is not None:
            parameter = parameter.detach().requires_grad_()
            parameter.grad_dtype = torch.float32
            parameter.grad = arrangement.view(self._gradients, *names)
        return parameter

    def optional(self, *names: str) -> Tensor | None:
        return self(*names) if names[0] in self._weights.arrangement.slices else None
