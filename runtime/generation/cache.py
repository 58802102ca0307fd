"""The paged KV cache of one stage, and attention that reads it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.generation.pages import SCRATCH_PAGE
from runtime.model.attention import Attend, additive_mask, flash_window, uses_flash
from runtime.model.stage import Stage
from search.plan.shards import share

# Gathering a page and reading it, in units of one more sequence that attends to it.
_READ_COST = 8


class Cache:
    def __init__(self, stage: Stage, pages: int) -> None:
        self._shape, self._device, self._layers = stage.shape, stage.device, stage.layers
        self.page_tokens = stage.device.sizes.page_tokens
        own = share(stage.shape, stage.mesh.layout.tp, stage.mesh.part)
        heads, self._queries_per_key = len(own.kv_heads), len(own.heads) // len(own.kv_heads)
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

    def attention(self, table: Tensor, positions: Tensor, bundles: Tensor | None = None) -> Attend:
        """For one new token of each sequence, whose pages are a row of `table`."""
        if uses_flash(self._shape, self._device):
            return self._flash(table, positions)
        return self._gathering(table, positions, table if bundles is None else bundles)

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

    def _gathering(self, table: Tensor, positions: Tensor, bundles: Tensor) -> Attend:
        """Each bundle of sequences gathers its pages once, and a mask gives each its own."""
        page, count = self.page_tokens, len(bundles)
        slots = table.gather(1, positions[:, None] // page)[:, 0] * page + positions % page
        matches = table.view(count, -1, 1, table.shape[1]) == bundles[:, None, :, None]
        held, index = matches.max(3)
        first = torch.where(held, index, table.shape[1])[..., None] * page
        keys = (first + torch.arange(page, device=table.device)).flatten(2)
        masks = {
            window: additive_mask(keys, positions.view(count, -1, 1), window, self._device.dtype)
            .repeat_interleave(self._queries_per_key, 1)
            .unsqueeze(1)
            for window in set(map(self._shape.window_of, self._layers))
        }
        wanted = bundles.flatten()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer, slots, k, v)
            _, heads, size = k.shape
            k, v = (
                pages.index_select(0, wanted).view(count, -1, heads, size).transpose(1, 2)
                for pages in self._by_layer[layer]
            )
            # A bundle's queries to one key-value head take the place of a sequence.
            bundled = q.view(count, -1, heads, self._queries_per_key, size).transpose(1, 2)
            mask = masks[self._shape.window_of(layer)]
            output = F.scaled_dot_product_attention(bundled.flatten(2, 3), k, v, mask)
            return output.view(bundled.shape).transpose(1, 2).reshape(q.shape)

        return attend


def bundle(table: np.ndarray) -> np.ndarray:
    """The pages of each run of equally many sequences, for the run length that costs least.

    Answers to one prompt are neighbours, so a longer run reads that prompt fewer times.
    """

    def pages_of_runs(length: int) -> np.ndarray:
        runs = [np.unique(run) for run in table.reshape(len(table) // length, -1)]
        pages = np.full((len(runs), max(map(len, runs))), SCRATCH_PAGE, table.dtype)
        for row, run in zip(pages, runs, strict=True):
            row[: len(run)] = run
        return pages

    options = [table, *(pages_of_runs(n) for n in (2, 3, 4, 5, 8) if len(table) % n == 0)]
    return min(options, key=lambda pages: pages.shape[1] * (len(pages) * _READ_COST + len(table)))
