"""The frozen weights that a rank keeps for LoRA models, in layouts other than their homes."""

from collections.abc import Callable, Collection, Mapping

from runtime.distributed.network import Network
from runtime.model.weights import Weights
from runtime.reallocation import Reallocation
from search.plan.bases import Base, holder
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout

Place = tuple[str, Layout]


class BaseStore:
    """Each base is filled once, from the home, so that a model's files are read only once."""

    def __init__(
        self,
        bases: tuple[Base, ...],
        specs: Mapping[str, ModelSpec],
        home_layouts: Mapping[str, Layout],
        network: Network,
        generating: Collection[Place],
    ) -> None:
        self._specs, self._home_layouts, self._network = specs, home_layouts, network
        self._bases, self._generating = bases, generating
        self._fillings: dict[Base, Reallocation] = {}
        self._weights: dict[Place, Weights] = {}
        # Those that wait on the host between uses.
        self._movable: dict[Place, Weights] = {}

    def prepare(self, moves: Callable[[ModelSpec, Layout, Layout], Reallocation]) -> set[int]:
        """Works out the routes, and returns this rank's peers on them."""
        for base in self._bases:
            spec, home = self._specs[base.model].base, self._home_layouts[base.model]
            self._fillings[base] = moves(spec, home, base.layout)
        return {peer for each in self._fillings.values() for peer in each.peers}

    def fill(self, model: str, home: Weights | None) -> None:
        """All ranks call this, once the model's home is loaded."""
        rank, home_layout = self._network.rank, self._home_layouts[model]
        for base in (each for each in self._bases if each.model == model):
            place, weights = (model, base.layout), None
            if rank in base.layout.devices:
                if (serving := holder(base, home_layout, self._bases, rank)) == base.layout:
                    weights = self._allocate(base)
                else:
                    weights = home if serving == home_layout else self._weights[model, serving]
                assert weights
                self._weights[place] = weights
            self._fillings.pop(base).run(self._network, home, weights)
            self.offload(*place)

    def get(self, model: str, layout: Layout) -> Weights | None:
        """None for a model without LoRA."""
        return self._weights.get((model, layout))

    def offload(self, model: str, layout: Layout) -> None:
        if weights := self._movable.get((model, layout)):
            weights.buffer.offload(changed=False)

    def reload(self, model: str, layout: Layout) -> None:
        if weights := self._movable.get((model, layout)):
            weights.buffer.reload()

    def _allocate(self, base: Base) -> Weights:
        """One that leaves the device and generates gets an arena, for CUDA graphs to stay valid."""
        place, network = (base.model, base.layout), self._network
        arena = ("base", *place) if base.offload and place in self._generating else None
        spec = self._specs[base.model].base
        weights = Weights(spec, base.layout, network.rank, network.device, arena)
        if base.offload:
            self._movable[place] = weights
        return weights
