"""Where a call runs, and how it is split there. All arithmetic on parallel axes is in `Layout`."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

# ep and edp factor dp: ep neighbouring replicas share the experts, and edp such groups repeat them.
Axis = Literal["tp", "dp", "pp", "ep", "edp"]
# Innermost first, as in Megatron: neighbouring devices share a tp group.
AXES: tuple[Axis, ...] = ("tp", "dp", "pp")
# More tokens than any micro-batch has.
KEEP_ALL = 2**40


class Collective(StrEnum):
    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    BROADCAST = auto()
    ALL_TO_ALL = auto()


class Coordinate(NamedTuple):
    """A device's rank along each axis of a layout."""

    dp_rank: int
    pp_rank: int
    tp_rank: int


class ShardId(NamedTuple):
    """Which shard of a model: the degree and the rank of each axis that splits weights.

    The default is the whole model. Devices with equal ids hold the same weights, in any layouts.
    """

    tp: int = 1
    tp_rank: int = 0
    pp: int = 1
    pp_rank: int = 0
    ep: int = 1
    ep_rank: int = 0

    def along(self, axis: Axis) -> tuple[int, int]:
        """The degree of an axis, and the rank along it."""
        return getattr(self, axis), getattr(self, f"{axis}_rank")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """A run of devices, seen as a mesh over `AXES`."""

    first_device: int = 0
    dp: int = 1
    tp: int = 1
    pp: int = 1
    # Expert parallelism. It divides dp, and adds no devices.
    ep: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def devices(self) -> range:
        return range(self.first_device, self.first_device + self.size)

    def degree(self, axis: Axis) -> int:
        return self.dp // self.ep if axis == "edp" else getattr(self, axis)

    def stride(self, axis: Axis) -> int:
        """The distance between two devices that are neighbours along an axis."""
        if axis not in AXES:
            return self.tp * (self.ep if axis == "edp" else 1)
        stride = 1
        for inner in AXES[: AXES.index(axis)]:
            stride *= self.degree(inner)
        return stride

    def device(self, *, dp_rank: int = 0, pp_rank: int = 0, tp_rank: int = 0) -> int:
        return self.first_device + (pp_rank * self.dp + dp_rank) * self.tp + tp_rank

    def coordinate(self, device: int) -> Coordinate:
        rest, tp_rank = divmod(device - self.first_device, self.tp)
        pp_rank, dp_rank = divmod(rest, self.dp)
        return Coordinate(dp_rank, pp_rank, tp_rank)

    def shard_id(self, device: int) -> ShardId:
        dp_rank, pp_rank, tp_rank = self.coordinate(device)
        return ShardId(self.tp, tp_rank, self.pp, pp_rank, self.ep, dp_rank % self.ep)

    def splits_like(self, other: "Layout") -> bool:
        """Whether the two cut a model into the same shards."""
        return (self.tp, self.pp, self.ep) == (other.tp, other.pp, other.ep)

    def replica(self, dp_rank: int) -> list[int]:
        """The devices of one dp replica. They hold the model once, but 1/ep of its experts."""
        stages = self.group(self.device(dp_rank=dp_rank), "pp")
        return [device for first in stages for device in self.group(first, "tp")]

    def group(self, device: int, *axes: Axis) -> range:
        """The devices that differ from `device` only along `axes`, which must adjoin in `AXES`."""
        inner = outer = axes[0]
        if len(axes) > 1:
            inner, outer = min(axes, key=AXES.index), max(axes, key=AXES.index)
            if AXES.index(outer) - AXES.index(inner) >= len(axes):
                raise ValueError(f"The axes {axes} do not adjoin in {AXES}.")
        step, span = self.stride(inner), self.stride(outer) * self.degree(outer)
        start = device - (device - self.first_device) % span // step * step
        return range(start, start + span, step)

    def groups(self, *axes: Axis) -> set[range]:
        """All groups along `axes`. There are none if each would be a single device."""
        groups = (self.group(device, *axes) for device in self.devices)
        return {group for group in groups if len(group) > 1}

    def collective_groups(self, *, trains: bool) -> set[range]:
        """The groups in which a call runs collectives. Point-to-point traffic needs no group."""
        groups = self.groups("tp") | self.groups("ep")
        return groups | self.replica_groups() | self.groups(*AXES) if trains else groups

    def communicates(self, *, trains: bool) -> bool:
        """Whether a call's devices exchange any tensors. If not, it leaves the link lane free."""
        return self.tp * self.pp * (self.dp if trains else self.ep) > 1

    def replica_groups(self) -> set[range]:
        """The groups whose ranks hold the same weights, or the same experts."""
        return self.groups("dp") | self.groups("edp")


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """One call's layout, and the settings that trade its speed against its memory."""

    layout: Layout
    # A micro-batch, or a chunk of prefill. Outside prefill, a longer sample goes alone.
    micro_batch_tokens: int = 4096
    # Activation checkpointing: training keeps only each block's input, and recomputes the rest.
    recompute: bool = False
    # Only micro-batches of more tokens do so, and in only as many layers as they need.
    recompute_above: int | None = None
    # Between uses the host holds a frozen model's weights, or a train call's optimizer state.
    offload: bool = False
    # The call's reallocation or reload is issued this many calls early. With a lag, generation on
    # devices of its own gets its next weights in a second copy, during the round before.
    prefetch: int = 0
    # The capacity of one replica's KV cache; None takes all its sequences at once.
    cache_tokens: int | None = None
    # Between the tp regions, each tp rank has the activations of 1/tp of the tokens.
    sequence_parallel: bool = False
    # A train call's optimizer state lives on the host.
    host_optimizer: bool = False

    @property
    def sequence_parts(self) -> int:
        """The pieces into which tp cuts the tokens between its regions."""
        return self.layout.tp if self.sequence_parallel else 1

    @property
    def keep_tokens(self) -> int:
        """The largest micro-batch that recomputes nothing."""
        return self.recompute_above or (0 if self.recompute else KEEP_ALL)
