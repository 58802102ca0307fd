"""A rank's fp32 gradient buffer, and its reduction over the ranks that hold the same weights."""

from collections import deque

import torch
from torch import Tensor

from runtime.distributed.group import Wait
from runtime.distributed.mesh import Mesh
from runtime.model.arrangement import REPLICATED, Bucket
from runtime.model.weights import Weights
from search.plan.shards import Partial

_BUCKETS_IN_FLIGHT = 2
# Longer fp32 sums lose their small terms.
_NORM_CHUNK = 4096


class Gradients:
    """A flat fp32 buffer, [elements], laid out as the weights are, like Megatron's `main_grad`.

    Each bucket is reduce-scattered over dp, in fp32, while the backward pass goes on. A dp rank
    then has the summed gradient for its own 1/dp of every bucket, which is what it updates.
    Experts are reduced over edp: each has already seen the tokens of its whole ep group.
    """

    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        self._weights, self._arrangement, self._mesh = weights, weights.arrangement, mesh
        self.flat = mesh.device.empty(self._arrangement.trained_size, dtype=torch.float32)
        self._unreduced: deque[Bucket] = deque()
        self._waits: deque[Wait] = deque()

    def reset(self) -> None:
        self.flat.zero_()
        # In the order in which the backward pass completes them. All layers write to REPLICATED.
        backwards = reversed(self._arrangement.trained)
        self._unreduced = deque(sorted(backwards, key=lambda bucket: bucket.key == REPLICATED))

    def start_reduce(self, layer: int) -> None:
        """Starts to reduce the buckets of this layer and of all above it."""
        while any(bucket.key == layer for bucket in self._unreduced):
            self._reduce(self._unreduced.popleft())

    def finish_reduce(self) -> None:
        while self._unreduced:
            self._reduce(self._unreduced.popleft())
        while self._waits:
            self._waits.popleft()()
        self._sum_tied_embedding()

    def sum_of_squares(self) -> Tensor:
        """This rank's term of the squared global norm, in fp64. Each weight counts on one rank."""
        primary = self._weights.primary()
        spans: list[slice] = []
        for overlap in self._arrangement.overlaps(self._mesh.dp_rank):
            if overlap.piece.name in primary:
                joins = spans and spans[-1].stop == overlap.whole.start
                spans.append(
                    slice((spans.pop() if joins else overlap.whole).start, overlap.whole.stop)
                )
        norms = [self.flat.new_zeros(1)]
        for span in spans:
            values = self.flat[span]
            even = len(values) - len(values) % _NORM_CHUNK
            norms += [values[:even].view(-1, _NORM_CHUNK).norm(dim=1), values[even:]]
        return torch.cat(norms).double().square().sum()

    def _reduce(self, bucket: Bucket) -> None:
        self._sum_over_tp(bucket)
        replicas = self._mesh.group(bucket.over)
        self._waits.append(replicas.start_reduce_scatter(self.flat[bucket.whole]))
        if len(self._waits) >= _BUCKETS_IN_FLIGHT:
            self._waits.popleft()()

    def _sum_over_tp(self, bucket: Bucket) -> None:
        """Sums the gradients that are partial over tp, such as a shared KV head's, in one call.

        Ranks that hold the same slice use the same row of the buffer, so no subgroup is needed.
        """
        partial = {p: p.partial for p in bucket.members if p.partial}
        if self._mesh.region.parts > 1:
            partial |= {p: Partial(slots=1, slot=0) for p in bucket.members if p.param.on_stream}
        if not partial:
            return
        views = [self._arrangement.interval(self.flat, p.name, p.start, p.stop) for p in partial]
        sizes = [piece.size for piece in partial]
        sums = self.flat.new_zeros(max(each.slots for each in partial.values()), sum(sizes))
        columns = zip(sums.split(sizes, 1), partial.values(), strict=True)
        own = [column[each.slot] for column, each in columns]
        torch._foreach_copy_(own, views)
        self._mesh.tp.all_reduce(sums)
        torch._foreach_copy_(views, own)

    def _sum_tied_embedding(self) -> None:
        """The first and the last stage each hold a copy of a tied embedding."""
        mesh, spec = self._mesh, self._weights.spec
        name = spec.embedding.table.name
        bucket = next((each for each in self._arrangement.trained if each.key == name), None)
        if bucket and spec.tied and mesh.layout.pp > 1:
            own = mesh.dp.own(self.flat[bucket.whole])
            theirs, peer = torch.empty_like(own), mesh.previous if mesh.first else mesh.next
            mesh.network.exchange([(own, peer)], [(theirs, peer)])
            own += theirs
