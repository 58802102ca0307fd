"""Reallocation as the intersection of two shard maps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.shards import shard, shares_memory

# By parameter: each slice's start and stop, and the devices that hold it.
Holders = dict[str, list[tuple[int, int, range]]]


class Route(NamedTuple):
    """An interval of a flattened parameter, on its way from one device to another."""

    name: str
    start: int
    stop: int
    source: int
    target: int
    # The source has just received it, and passes it on inside its node.
    relayed: bool = False


def routes(
    spec: ModelSpec, home: Layout, copy: Layout, devices_per_node: int, bucket_elements: int
) -> list[list[Route]]:
    """What fills `copy` from `home`, in buckets that carry at most `bucket_elements` of the model.

    A slice comes from the same device, else from the same node, else from the least loaded
    holder. It enters a node once, through the least loaded of the devices that need it.
    Frozen parameters stay where they are (`bases.py`).
    A bucket here limits one exchange, and is unrelated to the gradients' buckets.
    """
    sent: Counter[int] = Counter()
    relayed: Counter[int] = Counter()
    buckets: list[list[Route]] = [[]]
    room = bucket_elements
    for name, start, stop, holders, needers in _segments(spec, home, copy, bucket_elements):
        size = stop - start
        if size > room:
            buckets.append([])
            room = bucket_elements
        room -= size
        bucket = buckets[-1]
        for node, members in groupby(needers, lambda device: device // devices_per_node):
            targets = list(members)
            near = [device for device in holders if device // devices_per_node == node]
            if not near:
                source = min(holders, key=sent.__getitem__)
                relay = min(targets, key=relayed.__getitem__)
                sent[source] += size
                relayed[relay] += size
                bucket.append(Route(name, start, stop, source, relay))
                bucket += [Route(name, start, stop, relay, t, True) for t in targets if t != relay]
                continue
            for target in targets:
                if target not in near:
                    source = min(near, key=sent.__getitem__)
                    sent[source] += size
                    bucket.append(Route(name, start, stop, source, target))
                elif not shares_memory(home, copy, target):
                    bucket.append(Route(name, start, stop, target, target))
    return [bucket for bucket in buckets if bucket]


def exchanges(buckets: Sequence[Sequence[Route]]) -> list[list[Route]]:
    """The routes that run together: bucket n's direct ones, and bucket n - 1's relays."""
    direct = [[route for route in each if not route.relayed] for each in buckets]
    relayed = [[route for route in each if route.relayed] for each in buckets]
    pairs = zip([*direct, []], [[], *relayed], strict=True)
    return [entering + relaying for entering, relaying in pairs]


def _segments(
    spec: ModelSpec, home: Layout, copy: Layout, max_elements: int
) -> Iterator[tuple[str, int, int, list[int], list[int]]]:
    """Intervals over which the holders and the needers stay the same."""
    held, needed = _holders(spec, home), _holders(spec, copy)
    for name, wanted in needed.items():
        cuts = sorted({edge for start, stop, _ in held[name] + wanted for edge in (start, stop)})
        for low, high in pairwise(cuts):
            holders, needers = (
                sorted(d for start, stop, devices in side if start <= low < stop for d in devices)
                for side in (held[name], wanted)
            )
            for start in range(low, high, max_elements):
                yield name, start, min(start + max_elements, high), holders, needers


def _holders(spec: ModelSpec, layout: Layout) -> Holders:
    holders: Holders = defaultdict(list)
    for device in (each for dp_rank in range(layout.ep) for each in layout.replica(dp_rank)):
        groups = {axis: layout.group(device, axis) for axis in ("dp", "edp")}
        for piece in shard(spec, layout.shard_id(device)):
            if piece.param.trainable and (replicas := groups[piece.param.replicas])[0] == device:
                holders[piece.name].append((piece.start, piece.stop, replicas))
    return holders
