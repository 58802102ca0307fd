"""The paged KV cache of one stage, and attention that reads it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.attention import Attend, additive_mask, flash_window, uses_flash
from runtime.model.stage import Stage
from search.plan.shards import share


class Cache:
    def __init__(self, stage: Stage, pages: int) -> None:
        self._shape, self._device, self._layers = stage.shape, stage.device, stage.layers
        self.page_tokens = stage.device.sizes.page_tokens
        heads = len(share(stage.shape, stage.mesh.layout.tp, stage.mesh.part).kv_heads)
        size = (len(stage.layers), 2, pages, self.page_tokens, heads, stage.shape.head_dim)
        # Masked slots are still multiplied, by zero: they must not hold NaN.
        self.tensor = stage.device.empty(*size).zero_()
        self._by_layer = dict(zip(stage.layers, map(tuple, self.tensor), strict=True))

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """A slot counts tokens from the start of the first page."""
        for pages, values in zip(self._by_layer[layer], (k, v), strict=True):
            pages.flatten(0, 1).index_copy_(0, slots, values)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = self._device.tensor(copies).unbind(1)
            for layer in self.tensor:
                layer.index_copy_(1, targets, layer.index_select(1, sources))

    def attention(self, table: Tensor, positions: Tensor) -> Attend:
        """For one new token of each sequence, whose pages are a row of `table`."""
        build = self._flash if uses_flash(self._shape, self._device) else self._gathering
        return build(table, positions)

    def _flash(self, table: Tensor, positions: Tensor) -> Attend:
        lengths = positions.int()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self._device.flash.flash_attn_with_kvcache(
                q[:, None],
                *self._by_layer[layer],
                k=k[:, None],
                v=v[:, None],
                cache_seqlens=lengths,
                block_table=table,
                causal=True,
                window_size=flash_window(self._shape.window_of(layer)),
            )[:, 0]

        return attend

    def _gathering(self, table: Tensor, positions: Tensor) -> Attend:
        page, rows = self.page_tokens, len(table)
        slots = table.gather(1, positions[:, None] // page)[:, 0] * page + positions % page
        held = torch.arange(table.shape[1] * page, device=table.device)
        masks = {
            window: additive_mask(held, positions[:, None, None, None], window, self._device.dtype)
            for window in map(self._shape.window_of, self._layers)
        }
        wanted = table.flatten()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer, slots, k, v)
            keys, values = (
                pages.index_select(0, wanted).view(rows, -1, *k.shape[1:]).transpose(1, 2)
                for pages in self._by_layer[layer]
            )
            # The queries that share a key-value head take the place of a sequence.
            grouped = q.unflatten(1, (k.shape[1], -1))
            mask = masks[self._shape.window_of(layer)]
            return F.scaled_dot_product_attention(grouped, keys, values, mask).flatten(1, 2)

        return attend
