"""Where each slice of a shard lies in its flat buffer, and which replica updates which part."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from search.plan.model.spec import ModelSpec
from search.plan.placement import Axis, ShardId
from search.plan.shards import Slice, shard
from search.plan.sizes import BUCKET_ALIGNMENT

# A bucket's key is a layer's number, the embedding's or the head's name, or this.
REPLICATED = "replicated"


class Bucket(NamedTuple):
    """Slices that are reduced and gathered together, padded so that their replicas divide them."""

    key: int | str
    # The axis along which ranks hold the same slices.
    over: Axis
    members: list[Slice]
    # Within the flat buffer, and within a buffer of just one replica's parts of the buckets.
    whole: slice
    own: slice

    @property
    def each(self) -> int:
        """The elements of one replica's part."""
        return self.own.stop - self.own.start


class Overlap(NamedTuple):
    """The part of a slice that one replica updates and saves, as in ZeRO-1."""

    piece: Slice
    # Within the flattened parameter.
    start: int
    # As a bucket's.
    whole: slice
    own: slice


class Arrangement:
    """The buffer is a row of buckets. The trained come first, so gradients need only that much."""

    def __init__(self, slices: tuple[Slice, ...], dp: int, ep: int = 1) -> None:
        self.dp, self._ep = dp, ep
        self.slices = {piece.name: piece for piece in slices}
        self.offsets = dict.fromkeys(self.slices, 0)
        self.size = self._own_size = 0
        self.trained = self._add_buckets(piece for piece in slices if piece.param.trainable)
        # The elements of the gradients, and of one replica's share of the optimizer's state.
        self.trained_size, self.optimizer_size = self.size, self._own_size
        frozen = self._add_buckets(piece for piece in slices if not piece.param.trainable)
        self.buckets = self.trained + frozen

    def view(self, flat: Tensor, *names: str) -> Tensor:
        """This rank's slice, in transformers' orientation. Neighbours give one fused tensor."""
        first, rows = self.slices[names[0]], sum(len(self.slices[name].rows) for name in names)
        tensor = flat.narrow(0, self.offsets[first.name], rows * first.width)
        tensor = tensor.view(rows, *first.shape[1:])
        return tensor.t() if first.transposed else tensor

    def interval(self, flat: Tensor, name: str, start: int, stop: int) -> Tensor:
        """A 1-D view. `start` and `stop` count elements of the whole parameter, not of a shard."""
        return flat.narrow(0, self.offsets[name] + start - self.slices[name].start, stop - start)

    def padding(self) -> Iterator[slice]:
        for bucket in self.buckets:
            last = bucket.members[-1]
            yield slice(self.offsets[last.name] + last.size, bucket.whole.stop)

    def part_start(self, bucket: Bucket, dp_rank: int) -> int:
        """Where a dp rank's part of the bucket begins in the flat buffer."""
        index = dp_rank // self._ep if bucket.over == "edp" else dp_rank
        return bucket.whole.start + index * bucket.each

    def overlaps(self, dp_rank: int, buckets: Iterable[Bucket] | None = None) -> Iterator[Overlap]:
        """A dp rank's parts of `buckets`, which are by default the trained ones."""
        for bucket in self.trained if buckets is None else buckets:
            begin = self.part_start(bucket, dp_rank)
            shift = bucket.own.start - begin
            for piece in bucket.members:
                offset = self.offsets[piece.name]
                low, high = max(begin, offset), min(begin + bucket.each, offset + piece.size)
                if low < high:
                    start = piece.start + low - offset
                    yield Overlap(piece, start, slice(low, high), slice(low + shift, high + shift))

    def _add_buckets(self, slices: Iterable[Slice]) -> list[Bucket]:
        groups: dict[tuple[int | str, Axis], list[Slice]] = defaultdict(list)
        for piece in slices:
            key = piece.name if piece.layer is None else piece.layer
            if piece.size:
                groups[REPLICATED if piece.replicated else key, piece.param.replicas].append(piece)
        buckets = []
        for (key, over), members in groups.items():
            start, replicas = self.size, self.dp // self._ep if over == "edp" else self.dp
            for piece in members:
                self.offsets[piece.name] = self.size
                self.size += piece.size
            self.size += (start - self.size) % (replicas * BUCKET_ALIGNMENT)
            own = slice(self._own_size, self._own_size + (self.size - start) // replicas)
            buckets.append(Bucket(key, over, members, slice(start, self.size), own))
            self._own_size = own.stop
        return buckets


@lru_cache(maxsize=64)
def arrange(spec: ModelSpec, shard_id: ShardId, dp: int) -> Arrangement:
    return Arrangement(shard(spec, shard_id), dp, shard_id.ep)
