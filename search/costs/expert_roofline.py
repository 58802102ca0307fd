"""What routing and the experts' grouped matmuls add to a layer's roofline."""

from dataclasses import replace
from math import prod

import numpy as np

from search.costs import constants as const
from search.costs.curve import Curve
from search.costs.expert_load import ExpertLoad
from search.costs.profile import LayerCosts, Profile

_FP32 = 4


def add_experts(rest: LayerCosts, profile: Profile, load: ExpertLoad) -> LayerCosts:
    """`rest` has the layer's attention, its norms and the router's matmul."""
    rates, size, experts = profile.rates, profile.element_bytes, load.experts
    hidden, width, fused = experts.hidden, experts.width, profile.is_fused("grouped_matmul")
    # One expert's weights, and those of them that train.
    params = [param for param in experts.params if "ep" in param.split]
    weights = sum(prod(param.shape[1:]) for param in params)
    trained = sum(prod(param.shape[1:]) for param in params if param.trainable)

    tokens = np.array(rest.forward.sizes, float)
    rows, touched, group = load.rows(tokens), load.touched(tokens), load.ep * tokens

    def matmuls(rows: np.ndarray, touched: np.ndarray, weights: int = weights) -> np.ndarray:
        """Few rows an expert are bound by reading it, and fill their last tile by half."""
        tile = np.minimum(const.GROUPED_TILE, rows / touched) * fused
        efficiency = const.GROUPED_EFFICIENCY(profile)
        computing = 2 * weights * (rows + touched * tile / 2) / (rates.matmul * efficiency)
        return np.hypot(computing, size * weights * touched / rates.memory)

    def moved(elements: np.ndarray, kernels: np.ndarray | float) -> np.ndarray:
        return size * elements / rates.memory + kernels * rates.kernel_seconds

    def routing(routed: np.ndarray, summed: np.ndarray) -> np.ndarray:
        """For the tokens whose experts are chosen, and those whose rows are summed."""
        elements = const.ROUTE_MOVED(profile) * experts.count * routed
        elements += const.SWIGLU_MOVED(profile) * width * rows + hidden * (rows + summed)
        if fused:
            return moved(elements, const.EXPERT_KERNELS.fused)
        # The twin passes over all tokens for each of their choices.
        elements += const.COMBINE_TWIN_MOVED * experts.top_k * hidden * summed
        by_choice = const.CHOICE_TWIN_KERNELS * experts.top_k
        return moved(elements, const.EXPERT_KERNELS.twin + by_choice)

    loop = moved(0 * tokens, touched * const.EXPERT_TWIN_KERNELS * (not fused))
    passing = matmuls(rows, touched) + loop + routing(tokens, tokens * (load.received or 1))
    if load.ep > 1:
        passing += moved(const.EXCHANGE_MOVED * hidden * load.received * tokens, 0)
    counting = load.is_counted * const.COUNT_KERNELS + (load.ep > 1) * const.EXCHANGE_KERNELS
    forward = passing + counting * rates.kernel_seconds
    forward += load.is_counted * const.HOST_READ_SECONDS * (profile.device == "cuda")
    # The weights' gradient is a third matmul, which adds to the fp32 gradient of each expert used.
    accumulating = 2 * _FP32 * trained * touched / rates.memory
    backward = 2 * passing - matmuls(rows, touched)
    backward += np.hypot(matmuls(rows, touched, trained), accumulating)
    # The twin has static shapes by giving each expert a row for every token.
    static = (rows, touched) if fused else (load.own * group, np.full_like(group, load.own))
    decode = matmuls(*static) + routing(group, group)

    def plus(curve: Curve, seconds: np.ndarray) -> Curve:
        return Curve(curve.sizes, tuple((curve.values + seconds).tolist()))

    kept, forward_peak, backward_peak = _activations(profile, load)
    stream = size * hidden
    return replace(
        rest,
        ep=load.ep,
        forward=plus(rest.forward, forward),
        forward_kept=plus(rest.forward_kept, forward),
        backward=plus(rest.backward, backward),
        decode=plus(rest.decode, decode),
        kept_bytes=rest.kept_bytes + kept,
        forward_bytes=max(rest.forward_bytes, const.STREAM_PEAKS[0] * stream + forward_peak),
        backward_bytes=max(rest.backward_bytes, const.STREAM_PEAKS[1] * stream + backward_peak),
    )


def decode_bytes(profile: Profile, load: ExpertLoad) -> float:
    """For each sequence of a decode step. Its shapes are static, so they allow for any routing."""
    experts, size = load.experts, profile.element_bytes
    hidden, width, rows = experts.hidden, experts.width, min(experts.top_k, load.own)
    elements = 2 * hidden + rows * (width + hidden)
    if not profile.is_fused("grouped_matmul"):
        elements += (load.own + rows) * (hidden + 2 * width)
    return load.ep * (size * elements + const.ROUTE_BYTES(profile) * experts.count)


def _activations(profile: Profile, load: ExpertLoad) -> tuple[float, float, float]:
    """Bytes for a token: kept for the backward pass, and live beyond that in each direction."""
    experts, size, fused = load.experts, profile.element_bytes, profile.is_fused("grouped_matmul")
    hidden, width, rows = experts.hidden, experts.width, load.max_rows
    received = size * hidden * load.max_received
    routing = const.ROUTE_BYTES(profile) * experts.count
    routing += const.CHOICE_BYTES * experts.top_k * (1 + load.max_received)
    kept = size * rows * (const.SWIGLU_KEPT(profile) * width + hidden) + received + routing
    # The twin sums a token's rows in fp32.
    summing = 0 if fused else (_FP32 + 2 * size) * hidden * max(1, load.max_received)
    gating = 0 if fused else const.SWIGLU_PEAKS[0] * width
    forward = max(size * rows * gating, size * rows * (width + hidden) + max(summing, received))
    backward = size * rows * max(hidden, const.SWIGLU_PEAKS[1] * width - hidden)
    return kept, forward + received + routing, backward + max(summing, received)
