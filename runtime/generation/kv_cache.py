"""The paged KV cache of one rank, and the contexts in which layers write and read it."""

from collections.abc import Hashable
from math import prod

import numpy as np
import torch
from torch import Tensor

from runtime.generation.chunks import PrefillSpan
from runtime.kernels.rope import CacheWrite
from runtime.model.pack import Pack
from runtime.model.stage import Stage
from runtime.model.sublayers import Context


class KVCache:
    """For each layer, keys and values of [num_blocks, block_size, kv_heads, head_dim]."""

    def __init__(self, stage: Stage, num_blocks: int, arena: Hashable = None) -> None:
        self._stage, self.block_size = stage, stage.device.sizes.block_size
        attentions = [stage.spec.layers[n].attention for n in stage.layers]
        slots, tp = (num_blocks, self.block_size), stage.mesh.tp
        sizes = [prod(slots) * each.cache(tp.size, tp.index) for each in attentions]
        # Plain torch attention multiplies masked slots by zero, so they must not hold NaN.
        self.tensor = stage.device.empty_in(arena, sum(sizes)).zero_()
        parts = zip(self.tensor.split(sizes), attentions, strict=True)
        self._by_layer = [part.view(2, *slots, -1, each.head_dim) for part, each in parts]
        self.layers = {n: (k, v) for n, (k, v) in zip(stage.layers, self._by_layer, strict=True)}

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = self._stage.device.tensor(copies).unbind(1)
            for layer in self._by_layer:
                layer.index_copy_(1, targets, layer.index_select(1, sources))

    def prefill_context(self, spans: list[PrefillSpan], pack: Pack) -> Context:
        """For the spans' pack. Attention gets its keys, and behind them each span's cached ones."""
        device, size = self._stage.device, self.block_size
        new, cached = [], []
        for sequence, start, stop in spans:
            slots = np.add.outer(np.array(sequence.block_table) * size, np.arange(size)).ravel()
            new.append(slots[start:stop])
            cached.append(slots[:start])
        attend = device.kernels.prefill_attention(pack.segments, device)
        context = self._stage.context(device.tensor(pack.positions), attend)
        context = self._writing(context, device.tensor(np.concatenate(new)))
        if not any(each.start for each in spans):
            return context
        index = device.tensor(np.concatenate(cached))

        def read(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (each.flatten(0, 1) for each in self.layers[layer])
            k = torch.cat([k, keys.index_select(0, index)])
            return k, torch.cat([v, values.index_select(0, index)])

        return context._replace(reads=read)

    def decode_context(self, block_tables: Tensor, positions: Tensor) -> Context:
        """For one new token of each sequence. The shapes are [batch, width] and [batch]."""
        stage, size = self._stage, self.block_size
        attend = stage.device.kernels.paged_attention(block_tables, positions, size)
        slots = block_tables.gather(1, positions[:, None] // size)[:, 0] * size + positions % size
        context = self._writing(stage.context(positions, attend), slots)
        return context._replace(reads=lambda layer, k, v: self.layers[layer], decoding=True)

    def _writing(self, context: Context, slots: Tensor) -> Context:
        """Makes layers store each token at its slot, which is block * block_size + offset."""
        return context._replace(writes=lambda layer: CacheWrite(*self.layers[layer], slots))
