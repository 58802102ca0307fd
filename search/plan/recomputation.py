"""How many layers a micro-batch recomputes (activation checkpointing), from its tokens alone."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from search.plan.model.experts import Experts
from search.plan.model.spec import ModelSpec
from search.plan.model.sublayers import Sublayer
from search.plan.sizes import expert_rows


@dataclass(frozen=True, slots=True, kw_only=True)
class Recomputation:
    """The rule for one pipeline stage. Every tp rank has the same, so their collectives match.

    A micro-batch of up to `keep_tokens` keeps all activations. A longer one recomputes as many
    layers as it takes to stay within that one's memory. The fields may be arrays, which broadcast.
    """

    keep_tokens: Any
    layers: Any
    # A layer's activations, over its input, which is all that a recomputed layer keeps.
    ratio: int

    @staticmethod
    def of(
        spec: ModelSpec, tp: int, layers: Any, keep_tokens: Any, parts: int = 1
    ) -> "Recomputation":
        """Sequence parallelism cuts the hidden states into `parts`."""
        return Recomputation(keep_tokens=keep_tokens, layers=layers, ratio=_ratio(spec, tp, parts))

    def recomputed(self, tokens: Any) -> Any:
        """The layers that a micro-batch of so many tokens recomputes."""
        return self.layers - np.floor(self.affordable(tokens))

    def affordable(self, tokens: Any) -> Any:
        """The layers whose activations it has room for, before rounding down."""
        spare = self._budget / np.maximum(1, tokens) - self.ratio - self.layers
        return np.clip(spare / (self.ratio - 1), 0, self.layers)

    def longest(self, recomputed: Any) -> Any:
        """The most tokens for which it is enough to recompute so many layers."""
        return self._budget // ((self.layers - recomputed + 1) * self.ratio + recomputed)

    @property
    def _budget(self) -> Any:
        """In hidden states. The backward pass works in about as much as one more layer keeps."""
        return self.keep_tokens * ((self.layers + 1.0) * self.ratio)


@lru_cache(maxsize=1024)
def _ratio(spec: ModelSpec, tp: int, parts: int) -> int:
    """Roughly, a sublayer keeps its norm's input and output, and the far side of each matrix."""
    return max(
        2 * len(layer) - parts * sum(_far_sides(each, tp) for each in layer) // -(spec.hidden**2)
        for layer in spec.distinct_layers
    )


def _far_sides(sublayer: Sublayer, tp: int) -> int:
    """The elements that a token has there, times the hidden size. Experts keep their output too."""
    if not isinstance(sublayer, Experts):
        return sublayer.elements(tp)
    hidden, own = sublayer.hidden, len(sublayer.own_experts(tp))
    rows = expert_rows(hidden, sublayer.top_k, sublayer.count, own, ep=1)
    return rows * (3 * sublayer.width + hidden)
