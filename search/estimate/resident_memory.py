"""What devices hold between calls: weights, optimizer state, copies and communicators."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from search.costs.shard_sizes import ShardElements, by_device, shard_elements
from search.estimate.problem import GB, Problem
from search.plan.bases import Base, holder
from search.plan.graph import Call, Kind
from search.plan.placement import Axis, Layout
from search.plan.shards import shares_memory
from search.plan.sizes import STAGING_SLOTS, staged_weights


class ResidentMemory:
    """Its arrays give bytes for every device of the cluster, and must not be changed."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._trains = [problem.graph.calls[n].kind is Kind.TRAIN for n in problem.graph.placed]
        overheads = problem.profile.overheads
        self.usable = problem.memory_bytes * (1 - overheads.reserve_share)
        self.usable -= overheads.reserve_gb * GB
        remember = lru_cache(maxsize=2048)
        self.weights, self.state = remember(self._weights), remember(self._state)
        self.copy, self.movable = remember(self._copy), remember(self._movable)
        self.base, self.staging = remember(self._base), remember(self._staging)
        self.communicators = remember(self._communicators)
        self._groups = remember(self._group_numbers)

    def with_reserve(self, held: np.ndarray) -> np.ndarray:
        overheads = self._problem.profile.overheads
        return (held + overheads.reserve_gb * GB) / (1 - overheads.reserve_share)

    def on_device(self, model: str, home: Layout, *, host_optimizer: bool) -> np.ndarray:
        """The part of a model's `state` that is on the devices when it trains."""
        return (self.staging if host_optimizer else self.state)(model, home)

    def room_alone(self, call: Call, layout: Layout, *, host_optimizer: bool = False) -> np.ndarray:
        """By stage: the working memory of a call that shares its devices with nothing."""
        assert call.model
        own = shard_elements(self._problem.spec(call), layout)
        held = own.total * self._problem.profile.element_bytes
        if call.kind is Kind.TRAIN:
            held = held + self._state_bytes(
                call.model, self._staged(own) if host_optimizer else own
            )
        return self.usable - held.max(axis=(1, 2))

    def _movable(self, model: str, home: Layout) -> np.ndarray:
        """What offload moves to the host."""
        trained = model in self._problem.graph.trained
        return self.state(model, home) + (0 if trained else self.weights(model, home))

    def _communicators(self, layouts: tuple[Layout, ...]) -> np.ndarray:
        """The world's, the node's, and one for each other set of ranks that runs collectives."""
        problem = self._problem
        size = problem.profile.overheads.communicator_gb * GB
        if not size or problem.devices == 1:
            return np.zeros(problem.devices)
        world = np.zeros((1, problem.devices), np.int64)
        # The nodes are this layout's tp groups. A call's group of the same ranks shares theirs.
        nodes = Layout(dp=problem.config.cluster.nodes, tp=problem.devices_per_node)
        groups = map(self._groups, layouts, self._trains)
        numbers = np.concatenate([world, self._groups(nodes, False), *groups])
        numbers.sort(axis=0)
        return size * (1 + (numbers[1:] != numbers[:-1]).sum(axis=0))

    def _weights(self, model: str, layout: Layout) -> np.ndarray:
        own = shard_elements(self._problem.specs[model], layout, padded=True)
        return self._spread(own.total * self._problem.profile.element_bytes, layout)

    def _state(self, model: str, home: Layout) -> np.ndarray:
        own = shard_elements(self._problem.specs[model], home, padded=True)
        return self._spread(self._state_bytes(model, own), home)

    def _staging(self, model: str, home: Layout) -> np.ndarray:
        own = shard_elements(self._problem.specs[model], home, padded=True)
        return self._spread(self._state_bytes(model, self._staged(own)), home)

    def _staged(self, own: ShardElements) -> ShardElements:
        """With only the chunks that a host optimizer has on the device."""
        return replace(own, owned=STAGING_SLOTS * staged_weights(own.owned, self._problem.sizes))

    def _state_bytes(self, model: str, own: ShardElements) -> np.ndarray:
        """AdamW's moments, and fp32 masters or a moving average."""
        if model in self._problem.graph.trained:
            return own.owned * self._problem.profile.state_bytes
        exact = 4 if self._problem.profile.element_bytes < 4 else 0
        return own.total * exact * (model in self._problem.graph.updated)

    def _copy(self, model: str, home: Layout, copy: Layout) -> np.ndarray:
        """What a reallocation fills. With LoRA that is the adapters."""
        own = shard_elements(self._problem.specs[model], copy, padded=True)
        held = self._spread(own.trained * self._problem.profile.element_bytes, copy)
        if home.splits_like(copy):
            held[[device for device in copy.devices if shares_memory(home, copy, device)]] = 0
        return held

    def _base(self, base: Base, home: Layout, bases: tuple[Base, ...]) -> np.ndarray:
        """One of a plan's `bases`, on the devices where no other layout's serves as it."""
        layout = base.layout
        own = shard_elements(self._problem.specs[base.model].base, layout, padded=True)
        held = self._spread(own.total * self._problem.profile.element_bytes, layout)
        others = (home, *(each.layout for each in bases if each != base))
        if any(each.splits_like(layout) for each in others):
            held[[n for n in layout.devices if holder(base, home, bases, n) != layout]] = 0
        return held

    def _spread(self, held: np.ndarray, layout: Layout) -> np.ndarray:
        everywhere = np.zeros(self._problem.devices)
        everywhere[span(layout)] = by_device(held, layout)
        return everywhere

    def _group_numbers(self, layout: Layout, trains: bool) -> np.ndarray:
        """For each kind of group, a number that names the device's set of ranks; 0 is the world."""
        devices = self._problem.devices
        own = np.arange(len(layout.devices))
        axes: list[Axis] = ["tp", "dp"] if trains else ["tp"]
        if layout.ep > 1:
            axes += ["ep", "edp"] if trains else ["ep"]
        kinds = [(0 * own, len(own), 1)] if trains else []
        for size, stride in ((layout.degree(axis), layout.stride(axis)) for axis in axes):
            kinds.append((own - own % (size * stride) // stride * stride, size, stride))
        numbers = np.zeros((len(kinds), devices), np.int64)
        for row, (first, size, stride) in zip(numbers, kinds, strict=True):
            if 1 < size < devices:
                row[span(layout)] = (
                    (layout.first_device + first) * devices + size
                ) * devices + stride
        return numbers


def span(layout: Layout) -> slice:
    return slice(layout.first_device, layout.first_device + layout.size)
