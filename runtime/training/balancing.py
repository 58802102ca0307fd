"""Switch Transformer's balancing loss, over a whole minibatch as in Qwen3's training.

For a layer it is `experts * sum(f * P)`: f is an expert's choices a token, and P its mean
probability. The loss is the mean over layers, and top_k under an even load, as transformers' is.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from runtime.inference import infer
from runtime.loss_head import LossHead
from runtime.model.pack import Pack
from runtime.model.stage import Stage
from runtime.model.sublayers import Observer
from runtime.samples import Results
from runtime.training.load_counter import LoadCounter
from search.plan.batching import Unit


class BalancingLoss:
    """The loss of one update. All ranks make it together, by one more forward pass.

    Each micro-batch's gradient needs f of the whole minibatch. Taken from the micro-batch alone,
    as transformers does, it would depend on the plan.
    """

    def __init__(
        self, stage: Stage, loss_head: LossHead, minibatch: Sequence[Sequence[Unit]], coef: float
    ) -> None:
        assert stage.spec.experts
        self._stage, self._load, mesh = stage, LoadCounter(stage), stage.mesh
        shape = len(self._load.rows), stage.spec.experts.count
        self._probabilities = torch.zeros(shape, dtype=torch.float64, device=stage.device.place)
        results = Results(loss_head.samples.call)
        trial = replace(loss_head, results=results, decoupled=deepcopy(loss_head.decoupled))
        infer(stage, trial, minibatch, self._measuring)

        counts, probabilities = self._load.total(), mesh.everyone.all_reduce(self._probabilities)
        tokens = (counts[0].sum() / stage.spec.experts.top_k).clamp(min=1)
        # The loss's derivative by any one token's probabilities, [layers, experts].
        slopes = counts / tokens**2 * shape[1] / shape[0]
        self.value = (slopes * probabilities).sum().item()
        # The update divides all gradients by the count of the algorithm's loss.
        _, own = results.metrics().get("loss", (0, 0)) if mesh.keeps_results else (0, 0)
        count = mesh.everyone.all_reduce(stage.device.tensor([own], torch.float64))
        self._slopes = (slopes * coef * count).float()

    def observers(self, pack: Pack) -> tuple[Observer, ...]:
        """What adds the loss's gradient to that of each router's logits, which tp then sums."""
        if self._stage.mesh.tp_rank:
            return ()
        repeats = self._stage.device.tensor(pack.repeats, torch.float32)

        def attach(layer: int, logits: Tensor, experts: Tensor) -> None:
            values, slopes = logits.detach(), self._slopes[self._load.rows[layer]]

            def add_gradient(grad: Tensor) -> Tensor:
                p = values.softmax(1)
                return grad + (slopes - (p * slopes).sum(1, keepdim=True)) * p * repeats[:, None]

            if logits.requires_grad:
                logits.register_hook(add_gradient)

        return (attach,)

    def _measuring(self, pack: Pack) -> tuple[Observer, ...]:
        if self._stage.mesh.tp_rank:
            return ()
        repeats = self._stage.device.tensor(pack.repeats, torch.float32)

        def add(layer: int, logits: Tensor, experts: Tensor) -> None:
            weighted = logits.softmax(1) * repeats[:, None]
            self._probabilities[self._load.rows[layer]] += weighted.sum(0)

        return (*self._load.observers(pack), add)
