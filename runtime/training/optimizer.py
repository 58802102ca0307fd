"""AdamW with its state sharded over dp: ZeRO-1, or Megatron's distributed optimizer."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from conf.sections import Train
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


class Optimizer:
    """Updates this dp rank's 1/dp of each bucket, and all-gathers the new weights.

    `state` is fp32, [2 or 3, elements / dp]: both moments, and master weights if weights are bf16.
    """

    def __init__(self, weights: Weights, mesh: Mesh, settings: Train) -> None:
        self._weights, self._mesh, self._settings = weights, mesh, settings
        self.has_masters = mesh.device.dtype != torch.float32
        size = weights.arrangement.optimizer_size
        self.state = Buffer(mesh.device, len(MOMENTS) + self.has_masters, size, dtype=torch.float32)
        self.state.tensor.zero_()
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
        flat, settings = self._weights.flat, self._settings
        step, divisor = (gradients.new_full((), value) for value in (self.updates, 1 / scale))
        waits = []
        for bucket in self._weights.arrangement.trained:
            replicas, state = self._mesh.group(bucket.over), self.state.tensor[:, bucket.own]
            weights = replicas.own(flat[bucket.whole])
            values = state[2] if self.has_masters else weights
            for part, decay in self._by_decay(bucket):
                # The kernel of torch.optim.AdamW(fused=True), which takes seconds to import.
                torch._fused_adamw_(
                    [values[part]],
                    [replicas.own(gradients[bucket.whole])[part]],
                    [state[0, part]],
                    [state[1, part]],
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
                weights.copy_(state[2])
            waits.append(replicas.start_all_gather(flat[bucket.whole]))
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


def learning_rate(settings: Train, peak: float, step: int) -> float:
    """A linear warm-up, and then the schedule's decay. Steps count from 1."""
    if step <= settings.warmup_steps:
        return peak * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * (1 - (1 - settings.final_lr_share) * (1 - left[settings.schedule]))
