"""A rank's coordinates and groups in one layout."""

from runtime.distributed.group import Group
from runtime.distributed.network import Network
from runtime.distributed.region import Region, SequenceParallelRegion
from search.plan.placement import Axis, Layout


class Mesh:
    """Megatron's `parallel_state` as a value, because a rank takes part in several layouts."""

    def __init__(
        self, network: Network, layout: Layout, *, sequence_parallel: bool = False
    ) -> None:
        self.network, self.layout, self.device = network, layout, network.device
        self.dp_rank, self.pp_rank, self.tp_rank = layout.coordinate(network.rank)
        self.shard_id = layout.shard_id(network.rank)
        self.ep_rank = self.shard_id.ep_rank
        self.tp = self.group("tp")
        splits_tokens = sequence_parallel and layout.tp > 1
        self.region = SequenceParallelRegion(self.tp) if splits_tokens else Region(self.tp)
        self.pipeline = layout.group(network.rank, "pp")
        self.first, self.last = self.pp_rank == 0, self.pp_rank == layout.pp - 1
        # The pipeline is a ring: generation passes tokens from the last stage to the first.
        self.previous = self.pipeline[self.pp_rank - 1]
        self.next = self.pipeline[(self.pp_rank + 1) % layout.pp]
        # True on one rank of each replica.
        self.keeps_results = self.last and self.tp_rank == 0

    def group(self, axis: Axis) -> Group:
        return self.network.group(self.layout.group(self.network.rank, axis))

    @property
    def dp(self) -> Group:
        return self.group("dp")

    @property
    def ep(self) -> Group:
        return self.group("ep")

    @property
    def edp(self) -> Group:
        return self.group("edp")

    @property
    def everyone(self) -> Group:
        return self.network.group(self.layout.devices)
