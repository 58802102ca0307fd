"""Forward-only calls."""

from collections.abc import Callable, Sequence

import torch

from runtime.distributed.lockstep import agree_on_passes
from runtime.loss_head import LossHead
from runtime.model.pack import Pack
from runtime.model.stage import Stage
from runtime.model.sublayers import Observer
from search.plan.batching import Unit


@torch.no_grad()
def infer(
    stage: Stage,
    loss_head: LossHead,
    micro_batches: Sequence[Sequence[Unit]],
    observers: Callable[[Pack], tuple[Observer, ...]] = lambda pack: (),
) -> None:
    """Passes each micro-batch down the pipeline. The last stage fills `loss_head.results`."""
    for units, _ in agree_on_passes(stage.mesh, micro_batches):
        if not units:
            stage.serve()
            continue
        pack = loss_head.pack(stage, units)
        context = stage.context_of(pack)._replace(observers=observers(pack))
        hidden = stage.receive(pack)
        for block in stage.blocks:
            hidden = block(hidden, context)
        if stage.mesh.last:
            hidden = stage.mesh.region.gather(hidden)
            for samples, indices in loss_head.chunks(stage, units, pack):
                loss_head.apply(stage, samples, hidden.index_select(0, indices))
        else:
            stage.send(hidden)
        del hidden, context
