"""The cost of `search.plan.routes`, without listing them.

A model is cut along its depth wherever a stage of either layout ends, and across wherever a tp
part ends. Experts have strips of their own, as ep splits them too. In each cell of that grid, the
devices that hold it and those that need it are the same.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from search.costs import constants as const
from search.costs.shard_sizes import by_layer, layer_counts, routed, trained_by_layer
from search.estimate.problem import Problem
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout


@dataclass(frozen=True, slots=True, kw_only=True)
class ReallocationPrice:
    seconds: float
    # The devices that are busy with it, on average, if they are CPUs.
    busy: float
    # All that devices receive, and the part that enters nodes.
    moved_bytes: float
    entering_bytes: float


def reallocation(
    problem: Problem, spec: ModelSpec, home: Layout, copy: Layout
) -> ReallocationPrice:
    profile, per_node = problem.profile, problem.devices_per_node
    network = profile.network
    elements, parameters, held_stages, needed_stages = _depths(spec, home.pp, copy.pp)
    shares, held_parts, needed_parts = _widths(spec, (home.tp, home.ep), (copy.tp, copy.ep))
    size = (elements * profile.element_bytes @ shares).astype(np.float32)
    messages = parameters @ (shares > 0)

    # By node, device, depth and width.
    first = min(home.first_device, copy.first_device) // per_node * per_node
    stop = -(-max(home.devices.stop, copy.devices.stop) // per_node) * per_node
    grid = (-1, per_node, *size.shape)
    holds = _cells(home, held_stages, held_parts, range(first, stop)).reshape(grid)
    needs = _cells(copy, needed_stages, needed_parts, range(first, stop)).reshape(grid)
    lacks = needs & ~holds
    holders, lackers = (each.sum(axis=1, dtype=np.float32) for each in (holds, lacks))
    enters = (lackers > 0) & (holders == 0)

    # Seconds for each cell. Sends from one rank are serial. One rank in each node receives a cell,
    # and relays it to the others.
    near = size / network.within.bandwidth + messages * network.within.message_seconds
    far = size / network.across.bandwidth + messages * network.across.message_seconds
    near, far = near.astype(np.float32), far.astype(np.float32)
    exports = enters.sum(axis=0, dtype=np.float32) / holders.sum(axis=0)
    serves = lackers / np.maximum(holders, 1)
    sending = exports * far + serves * near
    receiving = np.where(
        enters, np.maximum(exports, 1) * far + (lackers - 1) * near, np.maximum(serves, 1) * near
    )
    sent = np.einsum("ndlw,nlw->ndl", holds, sending)
    received = np.einsum("ndlw,nlw->ndl", lacks, receiving)

    # Both directions are in use at once only for cells that share a bucket.
    bucket = problem.config.runtime.bucket_mb * 1e6
    buckets = float(size.sum()) / bucket
    in_turn = np.maximum(sent, received).sum(axis=2)
    at_once = np.maximum(sent.sum(axis=2), received.sum(axis=2))
    moving = at_once + (in_turn - at_once) * max(0.0, 1 - 1 / buckets)
    entering = (enters * size).sum(axis=(1, 2))
    leaving = (holders * exports * size).sum(axis=(1, 2))
    node = max(entering.max(), leaving.max()) / (network.across.bandwidth * network.adapters)

    copying = 0.0
    if not home.splits_like(copy):
        kept = np.einsum("ndlw,lw->nd", needs & holds, size)
        copying = 2 * float(kept.max()) / profile.rates.memory
    link = network.across if entering.any() else network.within
    moved = float((lackers * size).sum())
    waiting = link.latency * np.ceil(buckets / min(home.pp, copy.pp)) if moved else 0.0
    seconds = max(float(moving.max()), node) + copying + waiting + profile.overheads.action_seconds
    working = 2 * moved / network.within.bandwidth + copying * len(copy.devices)
    return ReallocationPrice(
        seconds=float(seconds),
        busy=float(working / seconds),
        moved_bytes=moved,
        entering_bytes=float(entering.sum()),
    )


def _cells(layout: Layout, stages: np.ndarray, parts: np.ndarray, devices: range) -> np.ndarray:
    """By device, depth and width: whether the layout has that cell there."""
    cells = np.zeros((len(devices), stages.shape[1], parts.shape[2]), bool)
    start = layout.first_device - devices.start
    own = cells[start : start + len(layout.devices)]
    own.reshape(layout.pp, -1, layout.ep, layout.tp, *own.shape[1:])[:] = (
        stages[:, None, None, None, :, None] & parts[:, :, None, :]
    )
    return cells


@lru_cache(maxsize=4096)
def _depths(spec: ModelSpec, home_pp: int, copy_pp: int) -> tuple[np.ndarray, ...]:
    """The embedding, runs of layers, the head: elements, parameters, and each side's stages.

    The first two are [depths, 2]: all but experts, and experts. Frozen parameters do not move.
    """
    ends = [np.cumsum(layer_counts(spec, pp)) for pp in (home_pp, copy_pp)]
    cuts = np.union1d(*ends)
    layers = np.diff(cuts, prepend=0)
    table = spec.vocab * spec.hidden * (not spec.has_lora)
    head = spec.hidden * (spec.scores or not spec.has_lora) + (
        0 if spec.tied or spec.scores else table
    )
    sides = []
    for each in ends:
        stages = np.array([0, *np.searchsorted(each, cuts), len(each) - 1])
        side = np.arange(len(each))[:, None] == stages
        side[-1, 0] |= spec.tied
        sides.append(side)
    sizes = trained_by_layer(spec)
    counts = np.where(sizes > 0, [const.LAYER_MESSAGES, const.EXPERT_MESSAGES], 0)
    elements = np.array([(table, 0), *np.add.reduceat(sizes, cuts - layers), (head, 0)])
    return elements, np.array([(1, 0), *np.add.reduceat(counts, cuts - layers), (2, 0)]), *sides


@lru_cache(maxsize=4096)
def _widths(spec: ModelSpec, *degrees: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Strips across every parameter, between two pairs of tp and ep.

    It gives each one's share of the two kinds of weight, [2, strips], and each side's parts, as
    [ep ranks, tp ranks, strips].
    """
    dense = [(by_layer(spec, "elements", tp) - routed(spec, tp)).sum(axis=0) for tp, _ in degrees]
    shares, *sides = _strips(dense)
    parts = [np.tile(side, (ep, 1, 1)) for side, (_, ep) in zip(sides, degrees, strict=True)]
    if not (experts := spec.experts):
        return np.outer([1, 0], shares), *parts
    held = [
        np.array([len(experts.own_experts(tp, t, ep, e)) for t in range(tp) for e in range(ep)])
        for tp, ep in degrees
    ]
    expert_shares, *sides = _strips(held)
    return np.hstack([np.outer([1, 0], shares), np.outer([0, 1], expert_shares)]), *(
        np.concatenate([own, side.reshape(tp, ep, -1).swapaxes(0, 1)], axis=2)
        for own, side, (tp, ep) in zip(parts, sides, degrees, strict=True)
    )


def _strips(sizes: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """From each side's parts in a row: the strips' shares, and each side's [parts, strips]."""
    ends = [np.round(np.cumsum(each) / each.sum(), 9) for each in sizes]
    cuts = np.union1d(*ends)
    sides = [np.arange(len(each))[:, None] == np.searchsorted(each, cuts) for each in ends]
    return np.diff(cuts, prepend=0), *sides
