"""Cuts a rank's experts into large sequential reads, however the files divide them.

Qwen3-30B-A3B has 18,432 tensors of 3 MB. Those that are neighbours in a file make one read.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.devices.device import host_empty
from runtime.model.pretrained import Pretrained
from runtime.model.tensor_reader import TORCH_DTYPES, StoredTensor
from search.plan.shards import Slice


class StoredSpan(NamedTuple):
    """An interval of a flattened parameter that lies within one stored tensor."""

    piece: Slice
    start: int
    size: int
    stored: StoredTensor
    # Of the interval within that tensor.
    first: int

    @property
    def offset(self) -> int:
        return self.stored.offset + self.first * self.stored.itemsize

    def after(self, size: int) -> "StoredSpan":
        """Without its first `size` elements."""
        return self._replace(
            start=self.start + size, size=self.size - size, first=self.first + size
        )

    def follows(self, other: "StoredSpan") -> bool:
        alike = (self.stored.path, self.stored.dtype) == (other.stored.path, other.stored.dtype)
        return alike and self.offset == other.offset + other.size * other.stored.itemsize


class ExpertChunk(NamedTuple):
    """Spans that lie end to end in one file."""

    spans: list[StoredSpan]

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, TORCH_DTYPES[self.spans[0].stored.dtype])
        return dtype

    @property
    def shape(self) -> tuple[int]:
        return (sum(span.size for span in self.spans),)

    def read(self) -> Tensor:
        values = host_empty(*self.shape, dtype=self.dtype)
        self.spans[0].stored.read_into(values.view(torch.uint8).numpy(), self.spans[0].first)
        return values

    def split(self, block: Tensor) -> Iterator[tuple[StoredSpan, Tensor]]:
        """Each span with its part of what `read` gave."""
        return zip(self.spans, block.split([span.size for span in self.spans]), strict=True)


def expert_chunks(source: Pretrained, pieces: Iterable[Slice], max_bytes: int) -> list[ExpertChunk]:
    """A chunk is full unless a gap follows it, so replicas that take turns read equally much."""
    spans = (span for piece in pieces for span in _spans(source, piece))
    chunks: list[ExpertChunk] = []
    room = 0
    for span in sorted(spans, key=lambda span: (span.stored.path, span.offset)):
        while span.size:
            if room < span.stored.itemsize or not span.follows(chunks[-1].spans[-1]):
                chunks.append(ExpertChunk([]))
                room = max_bytes
            size = min(span.size, room // span.stored.itemsize)
            chunks[-1].spans.append(span._replace(size=size))
            room -= size * span.stored.itemsize
            span = span.after(size)
    return chunks


def _spans(source: Pretrained, piece: Slice) -> Iterator[StoredSpan]:
    for begin, stored in source.find(piece).items():
        start, stop = max(piece.start, begin), min(piece.stop, begin + prod(stored.shape))
        yield StoredSpan(piece, start, max(0, stop - start), stored, start - begin)
