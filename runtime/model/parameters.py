"""Hands layers their parameters, as views of a flat buffer."""

import torch
from torch import Tensor

from runtime.model.weights import Weights
from search.plan.model.param import Param
from search.plan.model.spec import layer_param_name


class Parameters:
    """With `gradients`, a flat fp32 buffer of the same arrangement, autograd adds into it.

    Without `adapters`, `spec` is the base model's, whose parameters are in the same buffer.
    """

    def __init__(
        self, weights: Weights, gradients: Tensor | None = None, *, adapters: bool = True
    ) -> None:
        self.spec = weights.spec if adapters else weights.spec.base
        self._weights, self._gradients = weights, gradients

    def __call__(self, *params: Param, layer: int | None = None) -> Tensor:
        """Several parameters give one fused tensor."""
        names = [p.name if layer is None else layer_param_name(layer, p) for p in params]
        arrangement = self._weights.arrangement
        parameter = self._weights.view(*names)
        if self._gradients is not None and params[0].trainable:
            parameter = parameter.detach().requires_grad_()
            parameter.grad_dtype = torch.float32
            parameter.grad = arrangement.view(self._gradients, *names)
        return parameter

    def by_role(self, params: tuple[Param, ...], layer: int) -> dict[str, Tensor]:
        """A sublayer's tensors."""
        roles = dict.fromkeys(param.role for param in params)
        return {role: self(*(p for p in params if p.role == role), layer=layer) for role in roles}
