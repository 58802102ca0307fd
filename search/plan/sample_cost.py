"""The relative cost of samples in a call, by which its dp replicas are balanced."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from search.plan.graph import Call, Kind
from search.plan.model.spec import ModelSpec
from search.plan.placement import KEEP_ALL, Placement
from search.plan.recomputation import Recomputation

# Rough, as only the balance depends on them: the time for a FLOP of attention over that of a
# matmul, and that of recomputing a layer over that of its two passes.
_ATTENTION_SLOWDOWN, _RECOMPUTED_SHARE = 2, 0.25
# A micro-batch reads all weights and adds to all gradients, which costs about so many tokens.
_MICRO_BATCH_COST = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleCost:
    """Costs are in tokens that attend to nothing. Lengths may be arrays."""

    # What each key adds to the cost of a token that attends to it.
    key: float = 0.0
    recomputation: Recomputation | None = None
    micro_batch_tokens: int = KEEP_ALL

    @staticmethod
    def of(call: Call, spec: ModelSpec, placement: Placement) -> "SampleCost":
        rule = None
        if call.kind is Kind.TRAIN and placement.recompute_above:
            tp, layers = placement.layout.tp, len(spec.layers)
            rule = Recomputation.of(
                spec, tp, layers, placement.keep_tokens, placement.sequence_parts
            )
        limit = placement.micro_batch_tokens
        return SampleCost(key=key_cost(spec), recomputation=rule, micro_batch_tokens=limit)

    def prompt(self, tokens: Any) -> Any:
        return tokens * (1 + self.key * tokens / 2)

    def response(self, prompt: Any, tokens: Any) -> Any:
        cost, rule = self.prompt(prompt + tokens) - self.prompt(prompt), self.recomputation
        share = rule.recomputed(prompt + tokens) / rule.layers if rule else 0
        # Each further micro-batch that a row fills computes its prompt again.
        filled = np.minimum(1, tokens / self.micro_batch_tokens)
        return cost * (1 + _RECOMPUTED_SHARE * share) + filled * (prompt + _MICRO_BATCH_COST)


@lru_cache(maxsize=64)
def key_cost(spec: ModelSpec) -> float:
    """A layer with a sliding window costs about the same for each token, so it adds nothing."""
    pairs = sum(each.attention.pair_flops() for each in spec.layers if not each.attention.window)
    return _ATTENTION_SLOWDOWN * pairs / sum(each.flops() for own in spec.layers for each in own)
