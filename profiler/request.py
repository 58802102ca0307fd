"""What a profiling job is asked to measure."""

from dataclasses import asdict, dataclass
from pathlib import Path

from conf.files import read_document, write_document
from conf.keys import build
from conf.schema import Config
from search.plan.plan import most_tp
from search.plan.shape import Shape

_START_MINUTES, _SHAPE_MINUTES = 5, 5


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    shapes: list[Shape]
    # The profile to write, or to add these shapes to.
    target: Path

    @property
    def minutes(self) -> float:
        """A time limit, with room for a slow file system."""
        return _START_MINUTES + _SHAPE_MINUTES * len(self.shapes)

    def tp_degrees(self, shape: Shape) -> list[int]:
        """Others are scaled from the nearest of these."""
        cluster = self.config.cluster
        # With one device a node, tp can only span nodes.
        ranks = cluster.devices_per_node if cluster.devices_per_node > 1 else cluster.devices
        degrees = {1, 2, 4, 8, ranks}
        return sorted(tp for tp in degrees if ranks % tp == 0 and tp <= most_tp(shape))

    def save(self, path: Path) -> None:
        shapes = [{**asdict(shape), "windowed_layers": []} for shape in self.shapes]
        content = {"config": asdict(self.config), "shapes": shapes, "target": str(self.target)}
        write_document(path, content)

    @staticmethod
    def load(path: Path) -> "Request":
        document = read_document(path)
        shapes = [
            Shape(
                **{**each, "rope": tuple(map(tuple, each["rope"])), "windowed_layers": frozenset()}
            )
            for each in document["shapes"]
        ]
        config = build(Config, document["config"])
        return Request(config=config, shapes=shapes, target=Path(document["target"]))
