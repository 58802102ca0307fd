"""Creates, warms and destroys a rank's process groups, and sends tensors point to point.

One thread at a time may use it: the schedule gives every action that communicates the link lane.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.devices.device import Device
from runtime.distributed.group import Group, Transfer, start_transfers
from search.plan.groups import disjoint_sets
from search.plan.placement import Collective

# The watchdog finds hangs, and knows better than torch how long a call may take.
PATIENCE = timedelta(days=1)
# NCCL picks an algorithm by a message's size, and connects each, with its buffers, at first use.
_WARM_UP_BYTES = (4, 1 << 20, 32 << 20)

# Which group runs which collective on large tensors.
Uses = Collection[tuple[range, Collective]]


class Network:
    """One rank's communicators: the world's, its node's, and one for each of its other groups."""

    def __init__(
        self, device: Device, rank: int = 0, size: int = 1, devices_per_node: int | None = None
    ) -> None:
        self.device, self.rank, self.size = device, rank, size
        each = self.devices_per_node = devices_per_node or size
        self._nodes = [range(first, first + each) for first in range(0, size, each)]
        self._node = self._nodes[rank // each]
        # In order of creation, with the groups that this rank is not in.
        self._groups: dict[range, Group] = {}

    def connect(
        self, groups: Iterable[range], peers: Iterable[int] = (), collectives: Uses | None = None
    ) -> None:
        """Create and warm what a plan needs. All ranks name the same groups, and each its peers.

        Without `collectives`, every group is warmed for all of them.
        """
        if self.size > 1:
            groups = set(groups)
            if collectives is None:
                collectives = {(ranks, each) for ranks in groups for each in Collective}
            if range(self.size) not in self._groups:
                self._add(range(self.size), dist.group.WORLD, collectives)
            self._create([*groups, *self._nodes], collectives)
            self._warm_peers(sorted(set(peers) - {self.rank}))
        self.device.limit_memory()

    @contextmanager
    def temporary_groups(self, groups: Iterable[range], collectives: Uses = ()) -> Iterator[None]:
        """Groups that free their memory after the block. All ranks enter it, after `connect`."""
        created = self._create(groups, collectives)
        yield
        if created:
            # No rank may close a connection that another still reads from.
            self.group(range(self.size)).all_reduce(self._zeros(1))
            self.device.synchronize()
            self._destroy(created)

    def close(self) -> None:
        """Destroy all process groups, the world's last. All ranks call this once they are idle."""
        if dist.is_initialized():
            self._destroy([ranks for ranks in self._groups if ranks != range(self.size)])
            self._groups.clear()
            dist.destroy_process_group()

    def group(self, ranks: range) -> Group:
        return Group(ranks) if len(ranks) == 1 else self._groups[ranks]

    def exchange(self, sends: Sequence[Transfer] = (), receives: Sequence[Transfer] = ()) -> None:
        """Sends and receives. Both ends must list the transfers between them in the same order.

        NCCL gives all peers of a communicator the channel count of its slowest link, so traffic
        within a node goes over the node's. The two batches usually overlap, but CUDA may run them
        in turn: a far transfer must never wait, through other ranks, for a near one of this call.
        """
        if len(self._node) in (1, self.size):
            start_transfers(sends, receives, None)()
            return
        waits = []
        for near, handle in ((False, None), (True, self._groups[self._node].handle)):
            out, into = (
                [(tensor, peer) for tensor, peer in side if (peer in self._node) == near]
                for side in (sends, receives)
            )
            waits.append(start_transfers(out, into, handle))
        for wait in waits:
            wait()

    def _create(self, groups: Iterable[range], collectives: Uses) -> list[range]:
        """Creates the groups that are new, and returns them. Equal ranks share a communicator."""
        packed = disjoint_sets(
            each for each in groups if len(each) > 1 and each not in self._groups
        )
        for disjoint in packed:
            handle = self._new_process_group(disjoint)
            for ranks in disjoint:
                self._add(ranks, handle if self.rank in ranks else None, collectives)
        return [ranks for disjoint in packed for ranks in disjoint]

    def _new_process_group(self, disjoint: Sequence[range]) -> Any:
        """Creates disjoint groups on all ranks. Returns this rank's, or None if it is in none."""
        members = [list(ranks) for ranks in disjoint]
        if self.device.backend == "nccl":
            # One ncclCommSplit of the world. new_group would make one for each group.
            return dist.split_group(split_ranks=members, timeout=PATIENCE)
        # split_group needs an accelerator. On gloo, only a group's own ranks wait for it.
        handles = {ranks: dist.new_group(list(ranks), PATIENCE) for ranks in disjoint}
        return next((handles[ranks] for ranks in disjoint if self.rank in ranks), None)

    def _destroy(self, groups: Sequence[range]) -> None:
        # Destroying is collective. torch would go by the groups' names, on which ranks disagree.
        for ranks in reversed(groups):
            if (handle := self._groups.pop(ranks).handle) is not None:
                dist.destroy_process_group(handle)

    def _add(self, ranks: range, handle: Any, collectives: Uses) -> None:
        index = ranks.index(self.rank) if self.rank in ranks else -1
        group = self._groups[ranks] = Group(ranks, index, handle, self.device.backend == "gloo")
        if self.rank in ranks:
            self._warm_group(group, [each for each in Collective if (ranks, each) in collectives])

    def _warm_group(self, group: Group, collectives: Sequence[Collective]) -> None:
        group.all_reduce(self._zeros(1))
        for size in _WARM_UP_BYTES if collectives and self.device.backend == "nccl" else ():
            bucket = self._zeros(group.size * -(-size // (4 * group.size)))
            for collective in collectives:
                _run(group, collective, bucket)
        self.device.synchronize()

    def _warm_peers(self, peers: Sequence[int]) -> None:
        for size in _WARM_UP_BYTES if self.device.backend == "nccl" else _WARM_UP_BYTES[:1]:
            # All peers share two buffers, whose content nobody reads.
            out, into = self._zeros(size // 4), self._zeros(size // 4)
            self.exchange([(out, peer) for peer in peers], [(into, peer) for peer in peers])
        self.device.synchronize()

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float32, device=self.device.place)


def join_world(device: Device, rank: int, size: int, host: str, port: int, fd: int | None) -> None:
    """Creates the world's process group. Rank 0 serves the store on its listening socket, `fd`."""
    store = dist.TCPStore(host, port, size, rank == 0, PATIENCE, master_listen_fd=fd)
    place = device.place if device.backend == "nccl" else None
    dist.init_process_group(
        device.backend, store=store, rank=rank, world_size=size, timeout=PATIENCE, device_id=place
    )


def _run(group: Group, collective: Collective, bucket: Tensor) -> None:
    match collective:
        case Collective.ALL_REDUCE:
            group.all_reduce(bucket)
        case Collective.ALL_GATHER:
            group.start_all_gather(bucket)()
        case Collective.REDUCE_SCATTER:
            group.start_reduce_scatter(bucket)()
        case Collective.BROADCAST:
            group.broadcast(bucket, 0)
        case Collective.ALL_TO_ALL:
            even = [len(bucket) // group.size] * group.size
            group.all_to_all(bucket, even, even)
