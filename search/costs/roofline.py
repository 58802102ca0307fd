"""Layer costs from arithmetic and memory traffic, where none were measured."""

from dataclasses import fields, replace
from math import hypot, log
from typing import Any

import numpy as np

from search.costs.curve import Curve
from search.costs.parts import widths
from search.costs.profile import LayerCosts, Profile, layer_key
from search.plan.shape import Shape
from search.plan.sizes import SIZES

_TOKENS = tuple(2**n for n in range(18))
_BLOCK_KERNELS = 16
_ATTENTION_KERNELS = 8
_HEAD_KERNELS = 12
_SAMPLER_KERNELS = 40


def layer_costs(profile: Profile, shape: Shape, tp: int) -> LayerCosts:
    """The measured costs, or those of the nearest measured tp carried over, or derived ones."""
    measured = profile.layers.get(layer_key(shape))
    if not measured:
        return derive(profile, shape, tp)
    nearest = min(measured, key=lambda each: abs(log(each.tp / tp)))
    if nearest.tp == tp:
        return nearest
    return _carry(nearest, derive(profile, shape, nearest.tp), derive(profile, shape, tp))


def derive(profile: Profile, shape: Shape, tp: int) -> LayerCosts:
    rates, size, own = profile.rates, profile.element_bytes, widths(shape, tp)
    # Norms and residuals are repeated on every tp part, unless the sequence is split too.
    hidden = shape.hidden / (tp if profile.techniques.sequence_parallel else 1)
    rotated = own.queries + own.keys
    touched = size * (14 * hidden + 5 * own.mlp + 8 * rotated)
    vocab = 1 if shape.scores else own.vocab
    chunk = SIZES[profile.device].logit_tokens

    def matmul(tokens: int, weights: int) -> float:
        return hypot(2 * tokens * weights / rates.matmul, size * weights / rates.memory)

    def moved(count: float, kernels: int = 0) -> float:
        return count / rates.memory + kernels * rates.kernel_seconds

    def forward(tokens: int) -> float:
        return matmul(tokens, own.block_elements) + moved(tokens * touched, _BLOCK_KERNELS)

    def accumulate(weights: int) -> float:
        return moved(weights * (8 + size))

    def head(tokens: int, passes: int = 1) -> float:
        each = min(tokens, chunk)
        logits = moved(each * vocab * 16, _HEAD_KERNELS)
        gradient = accumulate(vocab * shape.hidden) if passes > 1 else 0
        return (passes * (matmul(each, vocab * shape.hidden) + logits) + gradient) * tokens / each

    def attention(length: int) -> float:
        return 2 * own.queries * length / rates.attention + moved(2 * size * rotated)

    # A CPU's norm is not fused, and keeps one more tensor.
    norms = 4 if profile.device == "cuda" else 6
    kept = size * (norms * hidden + 4 * own.mlp + 3 * rotated)
    # Logits are fp32, beside the bf16 ones that they are made from.
    logit_bytes, normed = (4 + size % 4) * vocab, 16 * shape.hidden
    prepare = Curve((_TOKENS[-1],), (profile.overheads.stage_seconds,))
    block = Curve.of(_TOKENS, forward)
    return LayerCosts(
        tp=tp,
        prepare=prepare,
        prepare_decode=prepare,
        forward=block,
        forward_kept=block,
        backward=Curve.of(_TOKENS, lambda n: 2 * forward(n) + accumulate(own.block_elements)),
        attention=Curve.of(_TOKENS, attention),
        attention_backward=Curve.of(_TOKENS, lambda length: 2.5 * attention(length)),
        attention_call_seconds=moved(0, _ATTENTION_KERNELS),
        decode=block,
        cached_token_seconds=moved(2 * size * own.keys),
        embed=Curve.of(_TOKENS, lambda n: moved(2 * n * size * shape.hidden, 4)),
        embed_backward=Curve.of(_TOKENS, lambda n: moved(12 * n * shape.hidden, 4)),
        head=Curve.of(_TOKENS, head),
        head_train=Curve.of(_TOKENS, lambda n: head(n, passes=3)),
        sample=Curve.of(_TOKENS, lambda n: head(n) + moved(0, _SAMPLER_KERNELS)),
        top_k_seconds=moved(30 * vocab),
        top_p_seconds=moved(200 * vocab),
        setup_seconds=2e-4 if tp == 1 else 1e-3,
        clear_seconds=moved(4),
        update_seconds=moved(32 if size == 4 else 40),
        kept_bytes=kept,
        forward_bytes=size * (3 * shape.hidden + max(4 * own.mlp + own.queries, 5 * rotated)),
        backward_bytes=size * (2 * shape.hidden + max(3 * own.mlp, 3 * rotated)),
        head_bytes=logit_bytes + normed,
        head_train_bytes=logit_bytes + 4 * vocab + 2 * normed,
        sample_bytes=logit_bytes + 4 * vocab + normed,
    )


def _carry(measured: LayerCosts, there: LayerCosts, here: LayerCosts) -> LayerCosts:
    """Scale each measured cost as the derived ones change between two tp degrees."""
    changed: dict[str, Any] = {}
    for name in (item.name for item in fields(LayerCosts) if item.name != "tp"):
        value, old, new = (getattr(each, name) for each in (measured, there, here))
        if isinstance(value, Curve):
            sizes = np.array(value.sizes)
            changed[name] = value.scaled(new(sizes) / old(sizes))
        else:
            changed[name] = value * new / old
    return replace(measured, tp=here.tp, **changed)
