"""Tells when stale samples are too far from the weights that train on them."""

from collections.abc import Sequence
from typing import Any

DRIFT_STEPS = 5
# At twice this, the demo's task ends a fifth lower (docs/performance.md).
_MAX_SAMPLER_KL = 0.1


def drift_warning(metrics: Sequence[dict[str, Any]]) -> str:
    """A sentence if the sampler was far from the trainer in most of these steps; else empty."""
    stale = [line.get("sampler_kl") or 0 for line in metrics if line.get("staleness")]
    far = sum(kl > _MAX_SAMPLER_KL for kl in stale)
    if len(stale) < DRIFT_STEPS or 2 * far <= len(stale):
        return ""
    return (
        f"In {far} of {len(stale)} stale steps sampler_kl was over {_MAX_SAMPLER_KL}, which slows "
        "or upsets learning. Lower train.lr, generation.slices or generation.lag."
    )
