"""One device's shard of a model, in one flat buffer."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.device import Device
from search.plan.placement import Layout
from search.plan.shape import Shape
from search.plan.shards import EMBEDDING, Slice, shard

# A bucket is a layer's number, the embedding's or the head's name, or this.
REPLICATED = "replicated"
BucketKey = int | str
_ALIGNMENT = 64


class Overlap(NamedTuple):
    """The part of a slice that one dp replica looks after."""

    piece: Slice
    # Within the flattened parameter.
    start: int
    # Within the flat buffer, and within a buffer of just this replica's parts of the buckets.
    whole: slice
    own: slice


class Arrangement:
    """Where each slice lies. The buffer is a row of buckets, which dp divides evenly."""

    def __init__(self, slices: tuple[Slice, ...], dp: int) -> None:
        self.dp = dp
        self.slices = {piece.name: piece for piece in slices}
        self.members: dict[BucketKey, list[Slice]] = defaultdict(list)
        for piece in slices:
            key = piece.name if piece.layer is None else piece.layer
            if piece.size:
                self.members[REPLICATED if piece.replicated else key].append(piece)
        self.offsets = dict.fromkeys(self.slices, 0)
        self.buckets: dict[BucketKey, slice] = {}
        self.size = 0
        for key, members in self.members.items():
            start = self.size
            for piece in members:
                self.offsets[piece.name] = self.size
                self.size += piece.size
            self.size += -self.size % (dp * _ALIGNMENT)
            self.buckets[key] = slice(start, self.size)

    def view(self, flat: Tensor, *names: str) -> Tensor:
        """A parameter as transformers shapes it. Several neighbours come as one, fused."""
        first, rows = self.slices[names[0]], sum(len(self.slices[name].rows) for name in names)
        tensor = flat.narrow(0, self.offsets[first.name], rows * first.width)
        tensor = tensor.view(rows, first.width) if first.matrix else tensor
        return tensor.t() if first.transposed else tensor

    def interval(self, flat: Tensor, name: str, start: int, stop: int) -> Tensor:
        return flat.narrow(0, self.offsets[name] + start - self.slices[name].start, stop - start)

    def padding(self) -> Iterator[slice]:
        for key, bucket in self.buckets.items():
            last = self.members[key][-1]
            yield slice(self.offsets[last.name] + last.size, bucket.stop)

    def overlaps(self, replica: int) -> Iterator[Overlap]:
        for key, bucket in self.buckets.items():
            each = (bucket.stop - bucket.start) // self.dp
            begin = bucket.start + replica * each
            shift = bucket.start // self.dp - begin
            for piece in self.members[key]:
                offset = self.offsets[piece.name]
                low, high = max(begin, offset), min(begin + each, offset + piece.size)
                if low < high:
                    start = piece.start + low - offset
                    yield Overlap(piece, start, slice(low, high), slice(low + shift, high + shift))


class Buffer:
    """Device memory that can wait on the host."""

    def __init__(self, device: Device, *size: int, dtype: torch.dtype | None = None) -> None:
        self._device = device
        self._host: Tensor | None = None
        # Where the content is now.
        self.tensor = device.empty(*size, dtype=dtype)

    def offload(self, *, changed: bool = True) -> None:
        if self.tensor is self._host:
            return
        if changed or self._host is None:
            if self._host is None:
                self._host = self._device.offload_room(self.tensor)
            self._host.copy_(self.tensor, non_blocking=True)
        self.release()
        self.tensor = self._host

    def reload(self) -> None:
        if self.tensor is self._host:
            fresh = self._device.empty(*self.tensor.shape, dtype=self.tensor.dtype)
            self.tensor = fresh.copy_(self.tensor, non_blocking=True)

    def release(self) -> None:
        """Call before the last reference goes: another stream may get the memory next."""
        self._device.poison(self.tensor)
        self._device.synchronize()


class Weights:
    def __init__(self, shape: Shape, layout: Layout, rank: int, device: Device) -> None:
        _, stage, part = layout.locate(rank)
        self.shape = shape
        self._position = (shape, layout.tp, layout.pp, part, stage)
        self.arrangement = _arrange(*self._position, layout.dp)
        self.buffer = Buffer(device, self.arrangement.size)

    @property
    def flat(self) -> Tensor:
        return self.buffer.tensor

    def interval(self, name: str, start: int, stop: int) -> Tensor:
        return self.arrangement.interval(self.flat, name, start, stop)

    def primary(self) -> set[str]:
        """The slices that no earlier part or stage holds, to count and to save each once."""
        shape, tp, pp, part, stage = self._position
        before = set(shard(shape, tp, pp, part - 1, stage) if part else ())
        mine = {piece.name for piece in shard(*self._position) if piece not in before}
        return mine - {EMBEDDING} if stage else mine


@lru_cache(maxsize=64)
def _arrange(shape: Shape, tp: int, pp: int, part: int, stage: int, dp: int) -> Arrangement:
    return Arrangement(shard(shape, tp, pp, part, stage), dp)
