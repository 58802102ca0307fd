"""What a profiling job is asked to measure."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from conf.convert import convert
from conf.files import read_document, write_document
from conf.schema import Config
from profiler.grid import grid_for
from search.costs.collectives import TpTraffic
from search.costs.datasheet import nearest_datasheet
from search.costs.network import Traffic
from search.costs.profile import Profile, layer_kinds
from search.plan.model.ends import Embedding, Head
from search.plan.model.experts import Experts
from search.plan.model.spec import Layer, ModelSpec, uniform_spec
from search.plan.model.sublayers import Attention, SwiGLU
from search.plan.placement import Layout
from search.space import expert_splits

_START_MINUTES, _SLACK = 10, 6
# What an older release wrote about a model, besides the arguments of `uniform_spec`.
_UNUSED = ("family", "max_positions", "rope", "windowed_layers", "pad_token", "used_vocab")


@dataclass(frozen=True, kw_only=True)
class ProfileRequest:
    config: Config
    specs: list[ModelSpec]
    # The profile to write, or to add these models' layers to.
    target: Path

    @property
    def kinds(self) -> dict[str, ModelSpec]:
        """The `layer_kinds` of all the models."""
        return {key: kind for spec in self.specs for key, kind in layer_kinds(spec).items()}

    @property
    def work(self) -> list[tuple[ModelSpec, int]]:
        """Each kind of layer, with each tp degree that it is measured at."""
        return [(kind, tp) for kind in self.kinds.values() for tp in self.tp_degrees(kind)]

    @property
    def seconds(self) -> float:
        """What timing the layers should take."""
        profile = nearest_datasheet(self.config, self.config.cluster.hardware)
        again = [(kind, each.tp) for kind in self.kinds.values() for each in self.ep_layouts(kind)]
        return sum(
            grid_for(profile, spec, self.traffic(profile, spec, tp)).seconds
            for spec, tp in self.work + again
        )

    @property
    def minutes(self) -> float:
        """A time limit, with room for slower hardware, and for importing from a slow disk."""
        return math.ceil(_START_MINUTES + _SLACK * self.seconds / 60)

    def traffic(self, profile: Profile, spec: ModelSpec, tp: int) -> TpTraffic:
        links = Traffic(profile.network, Layout(tp=tp), self.config.cluster.devices_per_node)
        return TpTraffic(links, spec, profile)

    def tp_degrees(self, spec: ModelSpec) -> list[int]:
        """The degrees that are measured. Others are scaled from the nearest of these."""
        degrees = {1, 2, 4, 8, self._ranks}
        return sorted(tp for tp in degrees if self._ranks % tp == 0 and tp <= spec.max_tp)

    def ep_layouts(self, spec: ModelSpec) -> list[Layout]:
        """Where experts are measured with their all-to-all: at each tp, a node's largest ep."""
        nodes = (Layout(dp=self._ranks // tp, tp=tp) for tp in self.tp_degrees(spec))
        largest = (expert_splits(node, spec)[-1] for node in nodes)
        return [replace(each, dp=each.ep) for each in largest if each.ep > 1]

    @property
    def _ranks(self) -> int:
        """Those that share a layer. With one device a node, they can only span nodes."""
        cluster = self.config.cluster
        return cluster.devices_per_node if cluster.devices_per_node > 1 else cluster.devices

    def save(self, path: Path) -> None:
        specs = [asdict(spec) for spec in self.specs]
        content = {"config": asdict(self.config), "shapes": specs, "target": str(self.target)}
        write_document(path, content)

    @staticmethod
    def load(path: Path) -> "ProfileRequest":
        document = read_document(path)
        specs = [
            _read_spec(each, path)
            if "embedding" in each
            else uniform_spec(**{name: each[name] for name in each.keys() - _UNUSED})
            for each in document["shapes"]
        ]
        config = convert(document["config"], Config)
        return ProfileRequest(config=config, specs=specs, target=Path(document["target"]))


def _read_spec(document: dict[str, Any], path: Path) -> ModelSpec:
    """Part by part, as msgspec cannot tell the kinds of MLP apart."""
    read = partial(convert, file=path)
    layers = tuple(
        Layer(read(attention, Attention), read(mlp, Experts if "top_k" in mlp else SwiGLU))
        for attention, mlp in document["layers"]
    )
    embedding, head = read(document["embedding"], Embedding), read(document["head"], Head)
    rest = {name: document[name] for name in document.keys() - {"embedding", "layers", "head"}}
    return ModelSpec(embedding=embedding, layers=layers, head=head, **rest)
