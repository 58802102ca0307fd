"""All traffic between devices, apart from the all-reduces inside megatron-core's layers.

One thread at a time may use it: the schedule gives every action that communicates the link lane.
Point-to-point traffic is batched and untagged, as NCCL needs it.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.device import Device
from search.plan.placement import Layout

# torch 2.13 renames two collectives; the old names serve every version that we support.
warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor. is deprecated")

# A tensor, and the rank at the other end.
Transfer = tuple[Tensor, int]
Wait = Callable[[], object]
# The watchdog finds hangs, and knows better than torch how long a call may take.
PATIENCE = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Group:
    """Ranks that run collectives together. A group of one never communicates."""

    ranks: range
    index: int = 0
    handle: Any = None
    # Gloo's reduce-scatter and all-gather copy the whole bucket, and the first sends it twice.
    direct: bool = False

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather_into_tensor(gathered.view(-1), tensor.reshape(-1), group=self.handle)
        return gathered

    def own(self, bucket: Tensor) -> Tensor:
        """This rank's equal part of a bucket."""
        return bucket.view(self.size, -1)[self.index]

    def start_reduce_scatter(self, bucket: Tensor) -> Wait:
        """After the wait, this rank's part of the bucket holds the sum over all ranks."""
        own = self.own(bucket)
        if self.size == 1:
            return lambda: None
        if not self.direct:
            return dist.reduce_scatter_tensor(own, bucket, group=self.handle, async_op=True).wait
        sends = self._parts_of_others(bucket)
        receives = [(torch.empty_like(own), rank) for _, rank in sends]
        arrive = _start(sends, receives, self.handle)

        def wait() -> None:
            arrive()
            for part, _ in receives:
                own.add_(part)

        return wait

    def start_spread(self, bucket: Tensor) -> Wait:
        """After the wait, each part of the bucket holds what its owner had there."""
        own = self.own(bucket)
        if self.size == 1:
            return lambda: None
        if not self.direct:
            return dist.all_gather_into_tensor(bucket, own, group=self.handle, async_op=True).wait
        receives = self._parts_of_others(bucket)
        return _start([(own, rank) for _, rank in receives], receives, self.handle)

    def _parts_of_others(self, bucket: Tensor) -> list[Transfer]:
        parts = list(zip(bucket.view(self.size, -1), self.ranks, strict=True))
        return parts[: self.index] + parts[self.index + 1 :]


class Network:
    def __init__(self, device: Device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self._groups: dict[range, Group] = {}

    def connect(self, groups: Iterable[range], peers: Iterable[int] = ()) -> None:
        """Create and warm what a plan needs. All ranks name the same groups, and each its peers."""
        if self.size == 1:
            return
        everyone = range(self.size)
        for ranks in [everyone, *sorted(set(groups), key=tuple)]:
            if ranks in self._groups or len(ranks) == 1:
                continue
            handle = (
                dist.group.WORLD if ranks == everyone else dist.new_group(list(ranks), PATIENCE)
            )
            index = ranks.index(self.rank) if self.rank in ranks else -1
            self._groups[ranks] = Group(ranks, index, handle, self.device.backend == "gloo")
            if self.rank in ranks:
                self._groups[ranks].all_reduce(self._token())
                self.device.synchronize()
        others = sorted(set(peers) - {self.rank})
        self.exchange(*([(self._token(), peer) for peer in others] for _ in range(2)))
        self.device.synchronize()

    def group(self, ranks: range) -> Group:
        return Group(ranks) if len(ranks) == 1 else self._groups[ranks]

    def exchange(self, sends: Sequence[Transfer] = (), receives: Sequence[Transfer] = ()) -> None:
        """Both ends must list the transfers between them in the same order."""
        _start(sends, receives, None)()

    def _token(self) -> Tensor:
        return torch.zeros(1, device=self.device.place)


class Mesh:
    """One rank's place in a layout."""

    def __init__(self, network: Network, layout: Layout) -> None:
        self.network, self.layout, self.device = network, layout, network.device
        self.replica, self.stage, self.part = layout.locate(network.rank)
        self.tp = network.group(layout.tp_group(network.rank))
        self.pipeline = layout.pipeline(network.rank)
        self.first, self.last = self.stage == 0, self.stage == layout.pp - 1
        # The pipeline is a ring: generation passes tokens from the last stage to the first.
        self.previous = self.pipeline[self.stage - 1]
        self.next = self.pipeline[(self.stage + 1) % layout.pp]
        # This rank keeps its replica's results.
        self.reports = self.last and self.part == 0

    @property
    def dp(self) -> Group:
        return self.network.group(self.layout.dp_group(self.network.rank))

    @property
    def everyone(self) -> Group:
        return self.network.group(self.layout.devices)


def _start(sends: Sequence[Transfer], receives: Sequence[Transfer], group: Any) -> Wait:
    operations = [
        dist.P2POp(operation, tensor, peer, group)
        for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
        for tensor, peer in transfers
        if tensor.numel()
    ]
    works = dist.batch_isend_irecv(operations) if operations else []

    def wait() -> None:
        for work in works:
            work.wait()

    return wait
