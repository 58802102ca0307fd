"""Which ranks of a layout save which intervals of a model, so that a reader opens few files."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from runtime.model.arrangement import Arrangement
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.shards import Slice, shard_on


class _Holder(NamedTuple):
    """The first group of replicas that holds a slice. Later ones do not save it."""

    replicas: range
    # Of the slice within its bucket.
    offset: int
    # The elements of that bucket that each replica saves.
    each: int


def writers(spec: ModelSpec, layout: Layout, name: str, start: int, stop: int) -> Iterator[int]:
    for piece, (replicas, offset, each) in _holders(spec, layout).get(name, {}).items():
        low, high = max(start, piece.start), min(stop, piece.stop)
        if low < high:
            shift = offset - piece.start
            yield from replicas[(low + shift) // each : (high - 1 + shift) // each + 1]


@lru_cache(maxsize=8)
def _holders(spec: ModelSpec, layout: Layout) -> dict[str, dict[Slice, _Holder]]:
    holders: dict[str, dict[Slice, _Holder]] = defaultdict(dict)
    for pp_rank, tp_rank, ep_rank in product(*map(range, (layout.pp, layout.tp, layout.ep))):
        device = layout.device(dp_rank=ep_rank, pp_rank=pp_rank, tp_rank=tp_rank)
        arrangement = Arrangement(shard_on(spec, layout, device), layout.dp, layout.ep)
        for bucket in arrangement.trained:
            replicas = layout.group(device, bucket.over)
            for piece in bucket.members:
                offset = arrangement.offsets[piece.name] - bucket.whole.start
                holders[piece.name].setdefault(piece, _Holder(replicas, offset, bucket.each))
    return holders
