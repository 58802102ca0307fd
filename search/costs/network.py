"""The links within and between nodes, and what a layout's traffic costs on them."""

from dataclasses import dataclass
from math import log2

import numpy as np

from search.costs.curve import Curve, Numbers
from search.plan.placement import Layout


@dataclass(frozen=True, kw_only=True)
class Link:
    """Seconds by the bytes of the whole tensor. The collectives are those of `ranks` ranks."""

    ranks: int
    send: Curve
    all_reduce: Curve
    reduce_scatter: Curve
    all_gather: Curve
    # What one more message adds to a batch of them.
    message_seconds: float
    measured: bool = False

    @staticmethod
    def rated(*, latency: float, bandwidth: float, message_seconds: float) -> "Link":
        """Two ranks, with a bus bandwidth as nccl-tests defines it."""

        def curve(passes: float) -> Curve:
            return Curve.of((0, 1e10), lambda size: latency + passes * size / bandwidth)

        return Link(
            ranks=2,
            send=curve(1),
            all_reduce=curve(1),
            reduce_scatter=curve(0.5),
            all_gather=curve(0.5),
            message_seconds=message_seconds,
        )

    @property
    def latency(self) -> float:
        return self.send.values[0]

    @property
    def bandwidth(self) -> float:
        return self.send.sizes[-1] / self.send.values[-1]

    def collective(self, name: str, size: Numbers, ranks: int) -> Numbers:
        """Latency grows as in a tree, and traffic as in a ring."""
        curve: Curve = getattr(self, name)
        latency = curve.values[0]
        traffic = (1 - 1 / ranks) / (1 - 1 / self.ranks)
        return latency * log2(ranks) / log2(self.ranks) + (curve(size) - latency) * traffic


@dataclass(frozen=True, kw_only=True)
class Interconnect:
    """The links of a cluster."""

    # Between the devices of one node.
    within: Link
    # Between one device and one in another node, while the rest are silent.
    across: Link
    # How many such pairs a node serves at full speed.
    adapters: float


@dataclass(frozen=True, slots=True)
class Traffic:
    """Seconds by bytes for one layout's communication, when all its groups communicate at once."""

    network: Interconnect
    layout: Layout
    devices_per_node: int

    def tp(self, name: str, size: Numbers) -> Numbers:
        return self._collective(name, size, self.layout.tp, stride=1)

    def dp(self, name: str, size: Numbers) -> Numbers:
        return self._collective(name, size, self.layout.dp, stride=self.layout.tp)

    def ep(self, name: str, size: Numbers) -> Numbers:
        return self._collective(name, size, self.layout.ep, stride=self.layout.tp)

    def edp(self, name: str, size: Numbers) -> Numbers:
        return self._collective(name, size, self.layout.degree("edp"), self.layout.stride("edp"))

    def all_to_all(self, size: Numbers) -> Numbers:
        """Over ep, of so many bytes from each rank. Within a node it moves what an all-gather does.

        Between nodes no rank can relay for another, as each piece has a single receiver.
        """
        ep, tp, network = self.layout.ep, self.layout.tp, self.network
        if ep == 1:
            return 0.0
        within = network.within.collective("all_gather", size, ep)
        if not self.crosses(ep * tp):
            return within
        members = min(max(1, self.devices_per_node // tp), ep - 1)
        contention = max(1, self.devices_per_node / network.adapters)
        across = network.across.send(size * (1 - members / ep) * contention)
        return np.maximum(within, across + (ep - members - 1) * network.across.message_seconds)

    def whole(self, name: str, size: Numbers) -> Numbers:
        return self._collective(name, size, len(self.layout.devices), stride=1)

    def hops(self, size: Numbers) -> tuple[Numbers, Numbers]:
        """Sending from stage to stage: the slowest hop, and all of them together."""
        layout, per_node = self.layout, self.devices_per_node
        if layout.pp == 1:
            return 0.0, 0.0
        width = layout.stride("pp")
        starts = range(layout.first_device, layout.devices.stop - width, width)
        far = sum(start // per_node != (start + 2 * width - 1) // per_node for start in starts)
        within = self.network.within.send(size)
        across = self._across(size) if far else within
        return across, far * across + (layout.pp - 1 - far) * within

    def between_ends(self, size: Numbers) -> Numbers:
        """An exchange between the first stage and the last."""
        far = self.crosses(len(self.layout.devices))
        return self._across(size) if far else self.network.within.send(size)

    def crosses(self, run: int) -> bool:
        """Whether a node ends inside one of the layout's runs of so many devices."""
        devices, per_node = self.layout.devices, self.devices_per_node
        borders = range((devices.start // per_node + 1) * per_node, devices.stop, per_node)
        return any((border - devices.start) % run for border in borders[:2])

    def _across(self, size: Numbers) -> Numbers:
        senders = min(self.layout.stride("pp"), self.devices_per_node)
        return self.network.across.send(size * max(1, senders / self.network.adapters))

    def _collective(self, name: str, size: Numbers, ranks: int, stride: int) -> Numbers:
        if ranks == 1:
            return 0.0
        if not self.crosses(ranks * stride):
            return self.network.within.collective(name, size, ranks)
        # A group's members in one node use their adapters side by side.
        members = min(max(1, self.devices_per_node // stride), ranks - 1)
        contention = max(1, self.devices_per_node / self.network.adapters)
        across = self.network.across.collective(name, size * contention / members, ranks)
        if members == 1:
            return across
        return np.maximum(across, self.network.within.collective(name, size, ranks))
