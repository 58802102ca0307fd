"""Loads a shard onto the dp replicas that hold it. One reads each byte, and the others receive it.

A rank stages at most two chunks on its device and three on the host, whatever the model's size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from runtime.devices.device import host_empty
from runtime.distributed.group import Group
from runtime.model.arrangement import Arrangement, Bucket
from runtime.model.expert_chunks import ExpertChunk, expert_chunks
from runtime.model.pretrained import Pretrained
from runtime.model.tensor_reader import TORCH_DTYPES, StoredTensor
from search.plan.shards import Slice

CHUNK_BYTES = 32 << 20
_ALONE = Group(range(1))

# Where an interval starts in its flattened parameter, and the tensor that holds it.
Target = tuple[int, Tensor]


class Source(Protocol):
    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        """An interval of the flattened parameter that `piece` is a slice of, on the host."""


class Chunk(NamedTuple):
    """Consecutive rows of a stored tensor: one sequential read."""

    piece: Slice
    stored: StoredTensor
    rows: range

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, TORCH_DTYPES[self.stored.dtype])
        return dtype

    @property
    def shape(self) -> tuple[int, int]:
        """Of the part that belongs to the slice, as the file orients it."""
        return len(self.rows), len(self.piece.rows) if self.piece.transposed else self.piece.width

    def read(self) -> Tensor:
        """A contiguous host tensor of `shape`."""
        rows = stored_rows(self.stored, self.rows)
        if rows.shape == self.shape:
            return rows
        # tp splits this weight by columns. To read just those would take a read for each row.
        columns = rows[:, self.piece.rows.start : self.piece.rows.stop]
        return host_empty(*self.shape, dtype=self.dtype).copy_(columns)


def stored_rows(stored: StoredTensor, rows: range) -> Tensor:
    """[rows, the elements of one], in the file's dtype."""
    width = prod(stored.shape[1:])
    values = host_empty(len(rows), width, dtype=getattr(torch, TORCH_DTYPES[stored.dtype]))
    stored.read_into(values.view(torch.uint8).numpy(), rows.start * width)
    return values


def fill(
    flat: Tensor,
    arrangement: Arrangement,
    source: Source | Pretrained,
    dp: Group = _ALONE,
    *,
    edp: Group | None = None,
    base: Source | Pretrained | None = None,
    exact: Tensor | None = None,
    masters: Mapping[str, Target] | None = None,
) -> None:
    """Loads a shard into `flat`. All ranks of `dp` call this, and share the reading.

    With ep, the ranks of `edp` share that of the experts. `base` has the frozen parameters, if
    `source` does not.
    The same read fills `exact`, an fp32 twin of `flat`, and this replica's `masters`, by name.
    """
    flats = [flat] if exact is None else [flat, exact]
    for each in flats:
        for gap in arrangement.padding():
            each[gap] = 0
    groups = {"dp": dp, "edp": edp or dp}
    frozen = arrangement.buckets[len(arrangement.trained) :]
    for buckets, origin in ((arrangement.trained, source), (frozen, base or source)):
        if not isinstance(origin, Pretrained):
            _load_by_overlap(flats, masters or {}, arrangement, buckets, origin, groups)
            continue
        names = {piece.name for bucket in buckets for piece in bucket.members}
        held = [piece for piece in arrangement.slices.values() if piece.name in names]
        for axis, replicas in groups.items():
            pieces = [piece for piece in held if piece.param.replicas == axis]
            _load_by_chunk(flats, masters or {}, arrangement, pieces, origin, replicas)


def read_interval(source: Source, piece: Slice, start: int, targets: Sequence[Tensor]) -> None:
    """Fills each of `targets` with the same interval, a chunk at a time."""
    size, step = len(targets[0]), CHUNK_BYTES // 4
    for low in range(0, size, step):
        high = min(low + step, size)
        values = source.read(piece, start + low, start + high).to(targets[0].device)
        for target in targets:
            target[low:high].copy_(values)


def _load_by_overlap(
    flats: Sequence[Tensor],
    masters: Mapping[str, Target],
    arrangement: Arrangement,
    buckets: Sequence[Bucket],
    source: Source,
    groups: Mapping[str, Group],
) -> None:
    """Each replica reads its own part of every bucket, as ZeRO deals them, and all-gathers."""
    dp = groups["dp"]
    for replica in range(arrangement.dp) if dp.size == 1 else [dp.index]:
        for piece, start, whole, _ in arrangement.overlaps(replica, buckets):
            own = [masters[piece.name][1]] if piece.name in masters else []
            read_interval(source, piece, start, [*(flat[whole] for flat in flats), *own])
    for flat in flats:
        for bucket in buckets:
            groups[bucket.over].start_all_gather(flat[bucket.whole])()


def _load_by_chunk(
    flats: Sequence[Tensor],
    masters: Mapping[str, Target],
    arrangement: Arrangement,
    pieces: list[Slice],
    source: Pretrained,
    dp: Group,
) -> None:
    """The replicas read a chunk each, broadcast them in turn, and go on to the next ones.

    A replica's overlap of a transposed weight is some columns of the file, too thin to read.
    Chunks travel in the file's dtype, which keeps fp32 masters exact.
    """

    def targets(piece: Slice) -> list[Target]:
        name, start, stop = piece.name, piece.start, piece.stop
        whole = [(start, arrangement.interval(flat, name, start, stop)) for flat in flats]
        return [*whole, masters[name]] if name in masters else whole

    experts = [piece for piece in pieces if piece.param.replicas == "edp"]
    chunks: list[Chunk | ExpertChunk] = [*expert_chunks(source, experts, CHUNK_BYTES)]
    place = flats[0].device
    # What all tp ranks read comes first, so that they deal it to the same replica, and share it
    # through their node's page cache.
    pieces.sort(key=lambda p: (not p.transposed, not p.replicated, p.layer is None))
    for piece in (piece for piece in pieces if piece.param.replicas == "dp"):
        if found := source.find(piece):
            chunks += _chunks(piece, found[0])
        else:
            for _, values in targets(piece):
                values.zero_()
    for first in range(0, len(chunks), dp.size):
        turn = chunks[first : first + dp.size]
        own = turn[dp.index].read().to(place) if dp.index < len(turn) else None
        for reader, chunk in enumerate(turn):
            block = own if own is not None and reader == dp.index else _staging(chunk, place)
            if isinstance(chunk, Chunk):
                _store(chunk, dp.broadcast(block, reader), targets(chunk.piece))
            else:
                _store_experts(chunk, dp.broadcast(block, reader), targets)
            del block


def _chunks(piece: Slice, stored: StoredTensor) -> Iterator[Chunk]:
    rows = range(piece.width) if piece.transposed else piece.rows
    step = max(1, CHUNK_BYTES // (prod(stored.shape[1:]) * stored.itemsize))
    return (Chunk(piece, stored, rows[at : at + step]) for at in range(0, len(rows), step))


def _staging(chunk: Chunk | ExpertChunk, place: torch.device) -> Tensor:
    if place.type == "cpu":
        return host_empty(*chunk.shape, dtype=chunk.dtype)
    return torch.empty(chunk.shape, dtype=chunk.dtype, device=place)


def _store(chunk: Chunk, block: Tensor, targets: Iterable[Target]) -> None:
    """Copies what the targets hold of a chunk. The device transposes and casts as it copies."""
    piece = chunk.piece
    if piece.transposed:
        block, rows, columns = block.t(), piece.rows, chunk.rows
    else:
        rows, columns = chunk.rows, range(piece.width)
    for start, values in targets:
        for own_rows, own_columns, view in _rectangles(start, values, piece.width):
            into_rows, from_rows = _intersection(own_rows, rows)
            into_columns, from_columns = _intersection(own_columns, columns)
            view[into_rows, into_columns].copy_(block[from_rows, from_columns])


def _store_experts(
    chunk: ExpertChunk, block: Tensor, targets: Callable[[Slice], list[Target]]
) -> None:
    for span, part in chunk.split(block):
        for start, values in targets(span.piece):
            held = range(start, start + len(values))
            into, taken = _intersection(held, range(span.start, span.start + span.size))
            values[into].copy_(part[taken])


def _rectangles(start: int, values: Tensor, width: int) -> Iterator[tuple[range, range, Tensor]]:
    """An interval of a flattened matrix as rows, columns and a 2-D view, in up to three parts."""
    while len(values):
        row, column = divmod(start, width)
        across = min(width - column, len(values))
        down = len(values) // width if across == width else 1
        view = values[: down * across].view(down, across)
        yield range(row, row + down), range(column, column + across), view
        start, values = start + view.numel(), values[view.numel() :]


def _intersection(a: range, b: range) -> tuple[slice, slice]:
    """As positions in `a`, and in `b`."""
    low = max(a.start, b.start)
    high = max(low, min(a.stop, b.stop))
    return slice(low - a.start, high - a.start), slice(low - b.start, high - b.start)
