"""One device's shard of a model, in one flat buffer."""

from collections.abc import Hashable

import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.model.arrangement import arrange
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.shards import shard


class Buffer:
    """Device memory that can wait on the host."""

    def __init__(
        self, device: Device, *size: int, dtype: torch.dtype | None = None, arena: Hashable = None
    ) -> None:
        self._device, self._arena = device, arena
        self._host: Tensor | None = None
        # On the device or on the host, for a checkpoint.
        self.content = device.empty_in(arena, *size, dtype=dtype)

    @property
    def tensor(self) -> Tensor:
        """On the device. A CPU could compute on the host's copy, and would hide the mistake."""
        if self.content is self._host:
            raise RuntimeError("A buffer was used while it was offloaded.")
        return self.content

    def offload(self, *, changed: bool = True) -> None:
        if self.content is self._host:
            return
        if changed or self._host is None:
            if self._host is None:
                self._host = self._device.offload_room(self.content)
            self._host.copy_(self.content, non_blocking=True)
        self.release()
        self.content = self._host

    def reload(self) -> None:
        if (host := self.content) is self._host:
            fresh = self._device.empty_in(self._arena, *host.shape, dtype=host.dtype)
            self.content = fresh.copy_(host, non_blocking=True)

    def release(self) -> None:
        self._device.release(self.tensor)


class Weights:
    """One rank's shard of a model in one layout: a flat buffer, and where each slice lies.

    With a `base` of the same shard, the frozen slices are that one's, and the buffer has the rest.
    """

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        rank: int,
        device: Device,
        arena: Hashable = None,
        base: "Weights | None" = None,
    ) -> None:
        self.spec, self._shard_id, self._base = spec, layout.shard_id(rank), base
        self.arrangement = arrange(spec, self._shard_id, layout.dp)
        size = self.arrangement.trained_size if base else self.arrangement.size
        self.buffer = Buffer(device, size, arena=arena if size else None)

    @property
    def flat(self) -> Tensor:
        return self.buffer.tensor

    @property
    def flats(self) -> tuple[Tensor, ...]:
        """All the memory that `view` reads."""
        return (self.flat, self._base.flat) if self._base else (self.flat,)

    def view(self, *names: str) -> Tensor:
        """As `Arrangement.view`."""
        if self._base and not self.arrangement.slices[names[0]].param.trainable:
            return self._base.view(*names)
        return self.arrangement.view(self.flat, *names)

    def interval(self, name: str, start: int, stop: int) -> Tensor:
        return self.arrangement.interval(self.flat, name, start, stop)

    def primary(self) -> set[str]:
        """The slices that no earlier tp rank or stage holds, to count and to save each once."""
        own = self._shard_id
        earlier = {own._replace(tp_rank=max(own.tp_rank - 1, 0)), own._replace(pp_rank=0)} - {own}
        held = {piece for each in earlier for piece in shard(self.spec, each)}
        return {piece.name for piece in shard(self.spec, own) if piece not in held}
