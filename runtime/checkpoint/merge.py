"""Merges an adapter into its base's weights, in fp32 and a block at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod

from torch import Tensor

from runtime.model.loading import CHUNK_BYTES, Source, stored_rows
from runtime.model.peft_files import trained_slices
from runtime.model.pretrained import Pretrained
from search.plan.model.spec import ModelSpec, in_layer
from search.plan.shards import Slice


class Merger:
    """Adds `scale * B A` to the weights that have an adapter. `source` has the adapters."""

    def __init__(self, spec: ModelSpec, source: Source) -> None:
        self._source, self._scale = source, spec.adapters.scale
        # By the weight's name: A, and then B.
        self._adapters: dict[str, list[Slice]] = defaultdict(list)
        for piece in sorted(trained_slices(spec), key=lambda piece: piece.name):
            if piece.param.adapts and piece.layer is not None:
                self._adapters[in_layer(piece.layer, piece.param.adapts)].append(piece)

    def merged(self, piece: Slice, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """`blocks` are a weight's consecutive rows as stored, one expert's after another's."""
        if piece.name not in self._adapters:
            yield from blocks
            return
        a, b = (read_whole(self._source, each) for each in self._adapters[piece.name])
        a, rows_each, b = a.view(-1, *a.shape[-2:]), b.shape[-2], b.flatten(0, -2)
        first = 0
        for block in (each.float() for each in blocks):
            last = first + len(block)
            for n in range(first // rows_each, -(-last // rows_each)):
                low, high = max(first, n * rows_each), min(last, (n + 1) * rows_each)
                block[low - first : high - first].addmm_(b[low:high], a[n], alpha=self._scale)
            yield block
            first = last


def read_whole(source: Source, piece: Slice) -> Tensor:
    """A small parameter, in transformers' orientation."""
    whole = source.read(piece, 0, piece.size).view(piece.shape)
    return whole.t() if piece.transposed else whole


def file_blocks(files: Pretrained, piece: Slice) -> Iterator[Tensor]:
    """A parameter's consecutive rows, as and in the dtype that its files hold them."""
    for stored in files.find(piece).values():
        width = stored.shape[-1] if stored.shape[1:] else 1
        matrix = stored._replace(shape=(prod(stored.shape) // width, width))
        rows, step = range(matrix.shape[0]), max(1, CHUNK_BYTES // 4 // width)
        yield from (stored_rows(matrix, rows[at : at + step]) for at in rows[::step])
