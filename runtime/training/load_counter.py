"""How many tokens each expert gets. The counts are whole numbers, so no plan changes them."""

import torch
from torch import Tensor

from runtime.model.pack import Pack
from runtime.model.stage import Stage
from runtime.model.sublayers import Observer


class LoadCounter:
    """Counts over any number of passes. A shared prompt counts once for each of its answers."""

    def __init__(self, stage: Stage) -> None:
        assert stage.spec.experts
        self._stage, self._top_k = stage, stage.spec.experts.top_k
        # By layer, its row. Those of other stages stay zero until `total`.
        self.rows = {layer: row for row, layer in enumerate(stage.spec.routed)}
        shape = len(self.rows), stage.spec.experts.count
        self._counts = torch.zeros(shape, dtype=torch.int64, device=stage.device.place)

    def observers(self, pack: Pack) -> tuple[Observer, ...]:
        """What counts one pass. All tp ranks route alike, so only the first does."""
        if self._stage.mesh.tp_rank:
            return ()
        repeats = self._stage.device.tensor(pack.repeats.repeat(self._top_k))

        def count(layer: int, logits: Tensor, experts: Tensor) -> None:
            self._counts[self.rows[layer]].index_add_(0, experts.flatten(), repeats)

        return (count,)

    def total(self) -> Tensor:
        """The counts of all ranks, fp64 [layers, experts]. All must ask."""
        return self._stage.mesh.everyone.all_reduce(self._counts.double())

    def metrics(self) -> dict[str, float]:
        """Means over the layers. Both are NaN if no token was trained."""
        counts = self.total()
        shares = counts / counts.sum(1, keepdim=True)
        busiest, idle = shares.amax(1) * shares.shape[1], 1 - shares.ceil()
        found = torch.stack([busiest.mean(), idle.mean()]).tolist()
        return dict(zip(("expert_load_max", "idle_expert_share"), found, strict=True))
