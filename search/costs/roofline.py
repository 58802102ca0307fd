"""A layer's costs: from a profile's measurements, or by a roofline model of FLOPs and bytes."""

from collections.abc import Callable
from dataclasses import fields, replace
from math import hypot, log
from typing import Any, NamedTuple

import numpy as np

from search.costs import constants as const
from search.costs.curve import Curve
from search.costs.expert_load import ExpertLoad
from search.costs.expert_roofline import add_experts
from search.costs.lora_roofline import AdapterRoofline
from search.costs.profile import LayerCosts, Profile, layer_key, layer_kinds
from search.costs.shard_sizes import Widths, trained_by_layer, widths
from search.plan.kernels import CUBLAS
from search.plan.model.experts import Experts
from search.plan.model.spec import ModelSpec
from search.plan.model.sublayers import Attention, Sublayer, SwiGLU
from search.plan.sizes import SIZES

_TOKENS = tuple(2**n for n in range(18))
_FP32 = 4


def layer_costs(profile: Profile, spec: ModelSpec, tp: int, ep: int = 1) -> LayerCosts:
    """Where a model's layers differ: the mean layer's times, and the largest bytes of any."""
    kinds = layer_kinds(spec)
    costs = [_of_kind(profile, key, kind, tp, ep) for key, kind in kinds.items()]
    shares = [len(kind.layers) / len(spec.layers) for kind in kinds.values()]
    # What is timed for each trained weight counts by those.
    trained = np.array([trained_by_layer(kind).sum() for kind in kinds.values()])

    def mixed(name: str, *values: Any) -> Any:
        if name in ("clear_seconds", "update_seconds"):
            return np.dot(trained / trained.sum(), values)
        return max(values) if name.endswith("_bytes") else np.dot(shares, values)

    return costs[0] if len(costs) == 1 else _combine(mixed, *costs, tp=tp, ep=ep)


def _of_kind(profile: Profile, key: str, kind: ModelSpec, tp: int, ep: int) -> LayerCosts:
    """Degrees that were not measured are scaled from the nearest, as the roofline changes.

    So is the uneven load on experts, which the profiler's random routers lack. And so is LoRA,
    from the base's layer, where only that was measured.
    """
    ep = ep if kind.experts else 1

    def distance(costs: LayerCosts) -> tuple[float, ...]:
        return (costs.ep > 1) != (ep > 1), abs(log(costs.tp / tp)), abs(log(costs.ep / ep))

    known = kind if profile.layers.get(key) else kind.base
    if not (measured := profile.layers.get(layer_key(known, known.layers[0]))):
        return roofline(profile, kind, tp, ep)
    nearest = min(measured, key=distance)
    if nearest.tp == tp and known is kind and not kind.experts:
        return nearest
    old = roofline(profile, known, nearest.tp, nearest.ep, even=True)
    costs = nearest, old, (derived := roofline(profile, kind, tp, ep))
    scaled = _combine(lambda _, measured, old, new: measured * new / old, *costs, tp=tp, ep=ep)
    # Experts need room for the worst routing, which no measurement has met.
    bounds = ("kept_bytes", "forward_bytes", "backward_bytes") if kind.experts else ()
    return replace(scaled, **{name: getattr(derived, name) for name in bounds})


def _combine(function: Callable[..., Any], *costs: LayerCosts, **degrees: int) -> LayerCosts:
    """Each field as `function(name, *values)`. Curves are read at the sizes of the first."""
    found: dict[str, Any] = dict(degrees)
    for name in (item.name for item in fields(LayerCosts) if item.name not in degrees):
        values = [getattr(each, name) for each in costs]
        if isinstance(first := values[0], Curve):
            points = function(name, *(curve(first.sizes) for curve in values))
            found[name] = Curve(first.sizes, tuple(points.tolist()))
        else:
            found[name] = function(name, *values)
    return LayerCosts(**found)


class _Pointwise(NamedTuple):
    """What a sublayer does apart from its norm and its matmuls. Sizes are elements for a token."""

    kernels: float
    moved: float
    # Saved for the backward pass, and live at once in each direction.
    kept: float
    forward_peak: float
    backward_peak: float


def _pointwise(profile: Profile, sublayer: Sublayer, own: Widths) -> _Pointwise:
    match sublayer:
        case SwiGLU():
            return _Pointwise(
                kernels=const.SWIGLU_KERNELS(profile),
                moved=const.SWIGLU_MOVED(profile) * own.mlp,
                kept=const.SWIGLU_KEPT(profile) * own.mlp,
                forward_peak=const.SWIGLU_PEAKS[0] * own.mlp + own.queries,
                backward_peak=const.SWIGLU_PEAKS[1] * own.mlp,
            )
        case Experts():  # See `add_experts`.
            return _Pointwise(kernels=0, moved=0, kept=0, forward_peak=0, backward_peak=0)
        case Attention(qk_norm=qk_norm):
            # The fused rope kernel takes the values too.
            rotated, qkv = own.queries + own.keys, own.queries + own.cache
            kept = qkv * (1 + qk_norm) + const.ATTENTION_OUTPUT_KEPT * own.queries
            fused = profile.is_fused("rope")
            return _Pointwise(
                kernels=const.ROPE_KERNELS(profile) + const.ATTENTION_KERNELS,
                moved=const.ROPE_MOVED(profile) * (qkv if fused else rotated),
                kept=kept if fused else const.ROPE_TWIN_KEPT * rotated,
                forward_peak=const.ROPE_PEAKS[0] * rotated,
                backward_peak=const.ROPE_PEAKS[1] * rotated,
            )
    raise TypeError(f"_pointwise needs a case for {type(sublayer).__name__}.")


def roofline(
    profile: Profile, spec: ModelSpec, tp: int, ep: int = 1, *, even: bool = False
) -> LayerCosts:
    """From the profile's rates alone, for a model whose layers are all of one kind."""
    costs = _without_experts(profile, spec, tp)
    if not spec.experts:
        return costs
    return add_experts(costs, profile, ExpertLoad(spec.experts, tp, ep, even))


def _without_experts(profile: Profile, spec: ModelSpec, tp: int) -> LayerCosts:
    rates, size, layer = profile.rates, profile.element_bytes, spec.layers[0]
    own, adapters = widths(spec.base, tp), AdapterRoofline(profile, layer, tp)
    hidden, cuda = spec.hidden, profile.device == "cuda"
    parts = [_pointwise(profile, sublayer, own) for sublayer in layer]
    # Each sublayer has a norm and a residual. tp repeats them, unless it splits the sequence too.
    normed = len(layer) * hidden / (tp if profile.techniques.sequence_parallel else 1)
    traffic = size * (const.NORM_MOVED(profile) * normed + sum(part.moved for part in parts))
    kernels = len(layer) * (const.NORM_KERNELS(profile) + const.MATMUL_KERNELS)
    kernels += sum(part.kernels for part in parts)
    vocab = 1 if spec.scores else own.vocab

    def matmul(flops: float, weights: int) -> float:
        return hypot(flops / rates.matmul, size * weights / rates.memory)

    def moved(count: float, kernels: float = 0) -> float:
        return count / rates.memory + kernels * rates.kernel_seconds

    def matmuls(tokens: int) -> float:
        flops = 2 * own.layer_elements if spec.experts else own.flops
        return matmul(tokens * flops, own.layer_elements)

    def forward(tokens: int) -> float:
        return matmuls(tokens) + moved(tokens * traffic, kernels) + adapters.forward(tokens)

    def backward(tokens: int) -> float:
        """The weights' gradient is as many matmuls again, which a frozen layer saves."""
        to_inputs = matmuls(tokens) + 2 * moved(tokens * traffic, kernels)
        if spec.has_lora:
            return to_inputs + adapters.backward(tokens) + accumulate(adapters.elements)
        return to_inputs + matmuls(tokens) + accumulate(own.layer_elements)

    def accumulate(weights: int) -> float:
        """Adding to the fp32 gradient. Only cuBLAS does it within the matmul."""
        return moved(weights * (2 * _FP32 + size * (profile.kernels.get("matmul") != CUBLAS)))

    def attention(length: int) -> float:
        flops = own.pair_flops * length / 2
        return flops / rates.attention + moved(2 * size * (own.queries + own.keys))

    def logits(tokens: int, logit_bytes: float, kernels: float) -> float:
        projection = matmul(2 * tokens * vocab * hidden, vocab * hidden)
        return projection + moved(tokens * vocab * logit_bytes, kernels)

    def head(tokens: int, *, trains: bool = False) -> float:
        chunk = min(tokens, SIZES[profile.device].logit_tokens)
        once = logits(chunk, const.LOGPROBS_MOVED(profile), const.HEAD_KERNELS)
        both = 3 * once + accumulate(vocab * hidden)
        if not spec.head_params[1].trainable:
            both = 3 * once - logits(chunk, 0, 0)
        return (both if trains else once) * tokens / chunk

    def sample(sequences: int) -> float:
        if profile.is_fused("sample"):
            return logits(sequences, const.SAMPLE_MOVED, const.SAMPLE_KERNELS.fused)
        return head(sequences) + moved(0, const.SAMPLE_KERNELS.twin)

    def embedding(element_bytes: int) -> Curve:
        return Curve.of(_TOKENS, lambda n: moved(n * hidden * element_bytes, const.EMBED_KERNELS))

    # On CUDA, torch's own norm is fused too.
    kept = (const.NORM_KEPT.fused if cuda else const.NORM_KEPT(profile)) * normed
    forward_peak = const.STREAM_PEAKS[0] * hidden + max(part.forward_peak for part in parts)
    backward_peak = const.STREAM_PEAKS[1] * hidden + max(part.backward_peak for part in parts)
    forward_peak, backward_peak = forward_peak + adapters.ranks, backward_peak + 2 * adapters.ranks
    # Logits are fp32, and their gradient is rounded for the matmuls.
    logit_bytes, rounded = _FP32 * vocab, size * vocab * (size < _FP32)
    final_norm = const.FINAL_NORM_BYTES * hidden
    prepare = Curve((_TOKENS[-1],), (profile.overheads.stage_seconds,))
    setup = const.SETUP_SECONDS if tp == 1 else const.TP_SETUP_SECONDS
    one_pass = Curve.of(_TOKENS, forward)
    return LayerCosts(
        tp=tp,
        prepare=prepare,
        prepare_decode=prepare,
        forward=one_pass,
        forward_kept=one_pass,
        backward=Curve.of(_TOKENS, backward),
        attention=Curve.of(_TOKENS, attention),
        attention_backward=Curve.of(_TOKENS, attention).scaled(const.ATTENTION_BACKWARD),
        attention_call_seconds=moved(0, const.PADDED_ATTENTION_KERNELS),
        decode=one_pass,
        cached_token_seconds=moved(size * own.cache * (const.CACHE_READS(profile) if cuda else 1)),
        embed=embedding(2 * size),
        embed_backward=embedding(const.EMBED_BACKWARD_MOVED * spec.embedding.trainable),
        head=Curve.of(_TOKENS, head),
        head_train=Curve.of(_TOKENS, lambda n: head(n, trains=True)),
        sample=Curve.of(_TOKENS, sample),
        top_k_seconds=moved(const.TOP_K_MOVED(profile) * vocab),
        top_p_seconds=moved(const.TOP_P_MOVED(profile) * vocab),
        setup_seconds=setup * (const.LORA_SETUP if adapters.elements else 1),
        clear_seconds=moved(_FP32),
        update_seconds=moved(const.ADAMW_MOVED[profile.dtype]),
        kept_bytes=size * (kept + sum(part.kept for part in parts)),
        forward_bytes=size * forward_peak,
        backward_bytes=size * backward_peak + profile.widened_bytes * (2 * own.mlp + hidden),
        head_bytes=logit_bytes + final_norm,
        head_train_bytes=const.LOGPROBS_COPIES(profile) * logit_bytes + rounded + 2 * final_norm,
        sample_bytes=const.SAMPLE_COPIES(profile) * logit_bytes + final_norm,
    )
