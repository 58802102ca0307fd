"""A train call: one optimizer update for each minibatch, accumulated over its micro-batches."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch

from conf.errors import InputError
from conf.sections import Train
from runtime.distributed.lockstep import agree_on_passes
from runtime.distributed.mesh import Mesh
from runtime.loss_head import LossHead
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from runtime.training.balancing import BalancingLoss
from runtime.training.gradients import Gradients
from runtime.training.idle_pass import IdlePass
from runtime.training.load_counter import LoadCounter
from runtime.training.micro_batch import MicroBatch
from runtime.training.optimizer import Optimizer
from runtime.training.pipeline import one_forward_one_backward
from runtime.training.skipped import skipped_loss
from search.plan.batching import Unit, samples_of
from search.plan.placement import KEEP_ALL
from search.plan.recomputation import Recomputation

# Non-finite gradients in a row, after which skipping them only burns the allocation.
_MAX_SKIPS = 10

# A dp replica's part of a minibatch: the samples of each of its micro-batches.
Minibatch = Sequence[Sequence[Unit]]


class Trainer:
    """Trains one rank's shard of a model. Gradients exist only during a call."""

    def __init__(
        self,
        weights: Weights,
        mesh: Mesh,
        settings: Train,
        *,
        keep_tokens: int = KEEP_ALL,
        host_optimizer: bool = False,
    ) -> None:
        self._weights, self._mesh, self._settings = weights, mesh, settings
        self._keep_tokens = keep_tokens
        self.optimizer = Optimizer(weights, mesh, settings, on_host=host_optimizer)
        self._skips = 0

    def train(
        self,
        loss_head: LossHead,
        minibatches: Sequence[Minibatch],
        lr: float,
        skipped: Sequence[Minibatch] = (),
    ) -> dict[str, float]:
        """All epochs over a step's minibatches. Every rank returns the same metrics.

        `skipped` has each minibatch's samples that have no gradient, on the rank that counts them.
        """
        gradients = Gradients(self._weights, self._mesh)
        stage = Stage(self._weights, self._mesh, gradients.flat)
        load = LoadCounter(stage) if stage.spec.experts else None
        updates = [
            self._update(stage, gradients, loss_head, minibatch, lr, counted, load)
            for _ in range(self._settings.epochs)
            for minibatch, counted in zip_longest(minibatches, skipped, fillvalue=())
        ]
        if self._skips >= _MAX_SKIPS:
            raise InputError(
                f"the last {self._skips} gradients were not finite. "
                "None was applied. Lower train.lr, and check the scale of the rewards and the loss."
            )
        applied = [each for each in updates if each] or [{"loss": math.nan, "grad_norm": math.nan}]
        metrics = {name: sum(each[name] for each in applied) / len(applied) for name in applied[0]}
        metrics |= load.metrics() if load else {}
        return metrics | {"lr": lr, "skipped_updates": updates.count(None)}

    def _update(
        self,
        stage: Stage,
        gradients: Gradients,
        loss_head: LossHead,
        minibatch: Minibatch,
        lr: float,
        skipped: Minibatch,
        load: LoadCounter | None,
    ) -> dict[str, float] | None:
        """One update. Returns its losses and the gradient's norm, or None if it was skipped."""
        coef = self._settings.router_aux_loss_coef
        balancing = BalancingLoss(stage, loss_head, minibatch, coef) if load and coef else None
        gradients.reset()
        tp, parts = self._mesh.layout.tp, self._mesh.region.parts
        rule = Recomputation.of(stage.spec, tp, len(stage.layers), self._keep_tokens, parts)
        batches: list[MicroBatch | IdlePass] = []
        for units, longest in agree_on_passes(self._mesh, minibatch):
            recompute = int(rule.recomputed(longest))
            batches.append(
                MicroBatch(
                    stage, loss_head, units, recompute=recompute, load=load, balancing=balancing
                )
                if units
                else IdlePass(stage, recompute=recompute)
            )
        one_forward_one_backward(stage, batches, on_layer_done=gradients.start_reduce)
        gradients.finish_reduce()

        # One all-reduce gives every rank the global norm, and the loss's sum and count.
        sums = torch.zeros(3, dtype=torch.float64, device=stage.device.place)
        sums[0] = gradients.sum_of_squares()
        for batch in batches if self._mesh.keeps_results else ():
            sums[1:] += batch.loss
        if skipped:
            terms = [skipped_loss(loss_head, samples_of(units)) for units in skipped]
            sums[1:] += stage.device.tensor(torch.stack(terms).sum(0).numpy())
        squares, loss, count = self._mesh.everyone.all_reduce(sums).tolist()
        if not count:
            return None
        self._skips = 0 if math.isfinite(squares) else self._skips + 1
        if self._skips:
            return None

        # The gradients are of the loss's sum, so one factor both averages and clips them.
        norm = math.sqrt(squares) / count
        clip = min(1.0, (self._settings.max_grad_norm or math.inf) / (norm + 1e-6))
        self.optimizer.update(gradients.flat, clip / count, lr)
        metrics = {"loss": loss / count, "grad_norm": norm}
        return metrics | {"router_aux_loss": balancing.value} if balancing else metrics
