"""What sequence parallelism changes in a layer's costs, apart from its collectives."""

from dataclasses import replace

import numpy as np

from search.costs import constants as const
from search.costs.curve import Curve
from search.costs.profile import LayerCosts, Profile
from search.plan.model.spec import ModelSpec


def split_by_tokens(costs: LayerCosts, profile: Profile, spec: ModelSpec) -> LayerCosts:
    """Each tp rank norms, and saves, 1/tp of the tokens. It copies them at each border."""
    rates, cuda, sublayers = profile.rates, profile.device == "cuda", len(spec.layers[0])
    stream, spared = spec.hidden * profile.element_bytes, 1 - 1 / costs.tp

    def changed(curve: Curve, *, passes: int, borders: int) -> Curve:
        moved = borders * 2 / costs.tp - passes * const.NORM_MOVED(profile) * spared
        change = np.array(curve.sizes) * stream * moved / rates.memory
        change += borders * const.BORDER_KERNELS * rates.kernel_seconds
        # The rates may overstate a measured layer's norms.
        values = np.maximum(curve.values + sublayers * change, np.array(curve.values) / 2)
        return Curve(curve.sizes, tuple(values.tolist()))

    normed = const.NORM_KEPT.fused if cuda else const.NORM_KEPT(profile)
    # The input that was gathered again. Gloo also receives the others' terms before it adds them.
    gathered = stream * (1 + spared * (not cuda))
    return replace(
        costs,
        forward=changed(costs.forward, passes=1, borders=2),
        forward_kept=changed(costs.forward_kept, passes=1, borders=2),
        backward=changed(costs.backward, passes=2, borders=3),
        kept_bytes=costs.kept_bytes - sublayers * normed * stream * spared,
        backward_bytes=costs.backward_bytes + gathered,
    )
