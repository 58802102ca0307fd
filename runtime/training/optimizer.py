"""AdamW with its state sharded over dp: ZeRO-1, or Megatron's distributed optimizer."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from conf.sections import Train
from runtime.devices.device import Device
from runtime.distributed.mesh import Mesh
from runtime.model.arrangement import Bucket
from runtime.model.weights import Buffer, Weights
from search.plan.shards import Slice

WEIGHT, MOMENTS = "weight", ("exp_avg", "exp_avg_sq")


class Interval(NamedTuple):
    """A view of some elements of a flattened parameter, from `start` on, for a checkpoint."""

    # WEIGHT, or one of MOMENTS.
    kind: str
    piece: Slice
    start: int
    values: Tensor


class DeviceState(Buffer):
    """AdamW's state in the device's memory, fp32 [rows, weights]. It may be offloaded whole."""

    def __init__(self, device: Device, rows: int, weights: int) -> None:
        super().__init__(device, rows, weights, dtype=torch.float32)
        self.tensor.zero_()

    def chunks(self, columns: slice) -> Iterator[tuple[slice, Tensor]]:
        """As `Staging` has it. Here there is one chunk, and no copy."""
        yield columns, self.tensor[:, columns]

    def finish(self) -> None:
        """No copy is left to wait for."""


class Optimizer:
    """Updates this rank's part of each bucket, and all-gathers the new weights.

    `state` is fp32, [2 or 3, own weights]: both moments, and master weights if weights are bf16.
    `on_host`, it streams through the device in each update. The same kernel then works on the same
    numbers, and PCIe, in both directions at once, is faster than a GPU's share of the host's cores.
    """

    def __init__(
        self, weights: Weights, mesh: Mesh, settings: Train, *, on_host: bool = False
    ) -> None:
        self._weights, self._mesh, self._settings = weights, mesh, settings
        self.has_masters = mesh.device.dtype != torch.float32
        shape = len(MOMENTS) + self.has_masters, weights.arrangement.optimizer_size
        self.state = mesh.device.staging(*shape) if on_host else DeviceState(mesh.device, *shape)
        self.updates = 0

    def intervals(self) -> Iterator[Interval]:
        for piece, start, whole, own in self._weights.arrangement.overlaps(self._mesh.dp_rank):
            state = self.state.content[:, own]
            yield Interval(
                WEIGHT, piece, start, state[2] if self.has_masters else self._weights.flat[whole]
            )
            for kind, values in zip(MOMENTS, state, strict=False):
                yield Interval(kind, piece, start, values)

    def update(self, gradients: Tensor, scale: float, lr: float) -> None:
        """Applies `gradients * scale`, the reduced flat buffer. All-gathers overlap the updates."""
        self.updates += 1
        flat, arrangement, settings = self._weights.flat, self._weights.arrangement, self._settings
        step, divisor = (gradients.new_full((), value) for value in (self.updates, 1 / scale))

        def apply(whole: slice, state: Tensor, decay: float) -> None:
            # The kernel of torch.optim.AdamW(fused=True), which takes seconds to import.
            torch._fused_adamw_(
                [state[2] if self.has_masters else flat[whole]],
                [gradients[whole]],
                [state[0]],
                [state[1]],
                [],
                [step],
                lr=lr,
                beta1=settings.beta1,
                beta2=settings.beta2,
                weight_decay=decay,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
            )
            if self.has_masters:
                flat[whole].copy_(state[2])

        waits = []
        for bucket in arrangement.trained:
            shift = arrangement.part_start(bucket, self._mesh.dp_rank) - bucket.own.start
            for part, decay in self._by_decay(bucket):
                for own, state in self.state.chunks(_shifted(part, bucket.own.start)):
                    apply(_shifted(own, shift), state, decay)
            waits.append(self._mesh.group(bucket.over).start_all_gather(flat[bucket.whole]))
        self.state.finish()
        for wait in waits:
            wait()

    def _by_decay(self, bucket: Bucket) -> list[tuple[slice, float]]:
        """This rank's part of a bucket, cut wherever the weight decay changes."""
        decay, arrangement = self._settings.weight_decay, self._weights.arrangement
        first, size = arrangement.part_start(bucket, self._mesh.dp_rank), bucket.each
        starts, decays = [], []
        for each, run in groupby(bucket.members, lambda piece: decay * piece.param.decay):
            starts.append(min(max(arrangement.offsets[next(run).name] - first, 0), size))
            decays.append(each)
        parts = zip(pairwise([*starts, size]), decays, strict=True)
        return [(slice(start, stop), each) for (start, stop), each in parts if start < stop]


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def learning_rate(settings: Train, peak: float, step: int) -> float:
    """A linear warm-up, and then the schedule's decay. Steps count from 1."""
    if step <= settings.warmup_steps:
        return peak * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * (1 - (1 - settings.final_lr_share) * (1 - left[settings.schedule]))
