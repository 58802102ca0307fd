"""Collectives over a process group, and batches of point-to-point transfers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renames two collectives; the old names serve every version that we support.
warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor. is deprecated")

# A tensor, and the rank at the other end.
Transfer = tuple[Tensor, int]
# Blocks until an operation that was started has ended.
Wait = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Group:
    """A process group, and this rank's `index` in it. A group of one never communicates."""

    ranks: range
    index: int = 0
    handle: Any = None
    # Reduce-scatter and all-gather go point to point. Gloo's own copy the whole bucket, and its
    # reduce-scatter sends it twice.
    direct: bool = False

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        """An asynchronous all-reduce. After the wait, `tensor` holds the sum."""
        if self.size == 1:
            return lambda: None
        return dist.all_reduce(tensor, group=self.handle, async_op=True).wait

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked: [size, *tensor.shape]."""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather_into_tensor(gathered.view(-1), tensor.reshape(-1), group=self.handle)
        return gathered

    def all_to_all(self, rows: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        """Sends each member its run of the rows, and returns theirs. Both lists count rows."""
        if self.size == 1:
            return rows
        received = rows.new_empty((sum(receives), *rows.shape[1:]))
        dist.all_to_all_single(
            received, rows.contiguous(), list(receives), list(sends), group=self.handle
        )
        return received

    def broadcast(self, tensor: Tensor, index: int) -> Tensor:
        """Copies the tensor of the member at `index`, in place."""
        if self.size > 1:
            dist.broadcast(tensor, src=self.ranks[index], group=self.handle)
        return tensor

    def own(self, bucket: Tensor) -> Tensor:
        """This rank's equal part of a bucket."""
        return bucket.view(self.size, -1)[self.index]

    def start_reduce_scatter(self, bucket: Tensor) -> Wait:
        """In-place reduce-scatter. After the wait, this rank's part of the bucket holds the sum."""
        own = self.own(bucket)
        if self.size == 1:
            return lambda: None
        if not self.direct:
            flat = bucket.view(-1)
            return dist.reduce_scatter_tensor(own, flat, group=self.handle, async_op=True).wait
        sends = self._parts_of_others(bucket)
        receives = [(torch.empty_like(own), rank) for _, rank in sends]
        arrive = start_transfers(sends, receives, self.handle)

        def wait() -> None:
            arrive()
            for part, _ in receives:
                own.add_(part)

        return wait

    def start_all_gather(self, bucket: Tensor) -> Wait:
        """In-place all-gather. After the wait, each part of the bucket holds its owner's values."""
        own = self.own(bucket)
        if self.size == 1:
            return lambda: None
        if not self.direct:
            flat = bucket.view(-1)
            return dist.all_gather_into_tensor(flat, own, group=self.handle, async_op=True).wait
        receives = self._parts_of_others(bucket)
        return start_transfers([(own, rank) for _, rank in receives], receives, self.handle)

    def _parts_of_others(self, bucket: Tensor) -> list[Transfer]:
        parts = list(zip(bucket.view(self.size, -1), self.ranks, strict=True))
        return parts[: self.index] + parts[self.index + 1 :]


def start_transfers(sends: Sequence[Transfer], receives: Sequence[Transfer], group: Any) -> Wait:
    """Starts point-to-point transfers, in one batch and with no tags, as NCCL needs it."""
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
