"""Causal attention over packed sequences, in which several responses may share one prompt."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.devices.device import Device
from search.plan.sizes import MAX_ATTENTION_PADDING, MAX_MASK_PAIRS

# Query-key pairs of padding that cost less than one more call of the kernel.
_FREE_PADDING = 2048


class Segment(NamedTuple):
    """A pack's tokens that attend to a shared prefix, and causally to themselves."""

    own: range
    prefix: range = range(0)

    @property
    def keys(self) -> int:
        return len(self.prefix) + len(self.own)


class Attend(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float, /
    ) -> Tensor:
        """`q` and the result are [tokens, heads, head_dim]; `k` and `v` have kv_heads.

        `k` and `v` may go on beyond the tokens of `q`, with keys that only prefixes name.
        A query sees the last `window` keys, its own included. `scale` multiplies the scores.
        """


def attention(segments: Sequence[Segment], device: Device, *, tiled: bool = False) -> Attend:
    """Prepares a pack for all layers. Segments of like length go to SDPA as one padded batch.

    Layers share the masks. If `tiled`, each layer makes its own instead, a few queries at a time.
    """
    batches = [_PaddedBatch(members, device, tiled) for members in _group_by_length(segments)]
    padded = np.concatenate([batch.queries.ravel() for batch in batches])
    query_index = device.tensor(padded)
    key_index = device.tensor(np.concatenate([batch.keys.ravel() for batch in batches]))
    # Padding repeats a segment's last token, so a token's first appearance is the real one.
    unpad_index = device.tensor(np.unique(padded, return_index=True)[1])

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
        queries = q.index_select(0, query_index).split([batch.queries.size for batch in batches])
        sizes = [batch.keys.size for batch in batches]
        keys, values = (gather_keys(each, key_index).split(sizes) for each in (k, v))
        outputs = [
            batch.attend(qkv, window, scale)
            for batch, *qkv in zip(batches, queries, keys, values, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, unpad_index)

    return attend


def additive_mask(key: Tensor, query: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 where a query sees a key, else -inf. `key` and `query` are positions, which broadcast."""
    hidden = key > query
    if window:
        hidden |= key <= query - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def keys_of(segment: Segment) -> np.ndarray:
    """The indices of the tokens that a segment attends to: its prefix, and then its own."""
    return np.concatenate([np.arange(part.start, part.stop) for part in segment[::-1]])


class _GatherKeys(torch.autograd.Function):
    """`x[index]`. The gradients of a shared prompt's copies are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        [grad], [index] = gradients, ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, index, grad.float())
        return total.to(grad.dtype), None


gather_keys = _GatherKeys.apply


class _PaddedBatch:
    """Segments of one SDPA call. `queries` and `keys` index the pack, [segments, longest]."""

    def __init__(self, segments: list[Segment], device: Device, tiled: bool) -> None:
        self.queries = _pad([np.arange(each.own.start, each.own.stop) for each in segments])
        self.keys = _pad([keys_of(each) for each in segments])
        positions = _pad([np.arange(len(each.prefix), each.keys) for each in segments])
        self._positions = positions[:1] if (positions == positions[0]).all() else positions
        self._has_prefix = any(each.prefix for each in segments)
        self._device, self._tiled = device, tiled
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, qkv: list[Tensor], window: int | None, scale: float) -> Tensor:
        q, k, v = (each.unflatten(0, (len(self.queries), -1)).transpose(1, 2) for each in qkv)
        if q.is_cuda:  # There the kernel that takes a mask knows no grouped queries.
            k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        sdpa = partial(
            F.scaled_dot_product_attention, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        queries, keys = q.shape[2], k.shape[2]
        if not self._has_prefix and (window is None or window >= keys):
            output = sdpa(q, k, v, None, is_causal=True)
        elif self._tiled:
            output, step = torch.empty_like(q), -(-MAX_MASK_PAIRS // (len(self._positions) * keys))
            for tile in (slice(start, start + step) for start in range(0, queries, step)):
                at = self._positions[:, tile]
                seen = slice(max(0, at.min() + 1 - window) if window else 0, at.max() + 1)
                parts = q[:, :, tile], k[:, :, seen], v[:, :, seen]
                output[:, :, tile] = sdpa(*parts, self._mask(at, seen, window))
        else:
            if window not in self._masks:
                self._masks[window] = self._mask(self._positions, slice(0, keys), window)
            output = sdpa(q, k, v, self._masks[window])
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, positions: np.ndarray, keys: slice, window: int | None) -> Tensor:
        query, key = map(self._device.tensor, (positions, np.arange(keys.start, keys.stop)))
        return additive_mask(key, query[:, None, :, None], window, self._device.dtype)


def _group_by_length(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Batches of segments. Longest first, each grows while padding adds at most a fifth."""
    batches: list[list[Segment]] = []
    queries = keys = useful = 0
    for each in sorted(segments, key=lambda s: (bool(s.prefix), len(s.own), s.keys), reverse=True):
        queries, keys = max(queries, len(each.own)), max(keys, each.keys)
        useful += len(each.own) * each.keys
        allowed = useful * MAX_ATTENTION_PADDING + _FREE_PADDING
        if batches and queries * keys * (len(batches[-1]) + 1) <= allowed:
            batches[-1].append(each)
        else:
            batches.append([each])
            queries, keys, useful = len(each.own), each.keys, len(each.own) * each.keys
    return batches


def _pad(rows: list[np.ndarray]) -> np.ndarray:
    steps = np.arange(max(map(len, rows)))
    return np.stack([row.take(steps, mode="clip") for row in rows])
