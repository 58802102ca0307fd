"""The options that every algorithm has, whether or not its YAML file names them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from conf.convert import convert
from conf.keys import Tag, key

CORRECTIONS = ("auto", "none", "truncate", "mask")


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    correction: str = key("auto", Tag.FREE, choices=CORRECTIONS)
    """The importance weight for the gap between sampler and trainer. `auto` truncates where samples
    are stale."""
    correction_cap: float | None = key(None, Tag.FREE, min=1)
    """The largest weight. Unset: 2 to truncate, and 5 to mask."""
    correction_floor: float = key(0.5, Tag.FREE, min=0, max=1)
    """With `mask`, the smallest weight."""

    @staticmethod
    def of(algorithm: Mapping[str, Any]) -> "CommonOptions":
        """An algorithm whose own `correction` means something else keeps it, and gets `auto`."""
        given = {name: algorithm[name] for name in COMMON if algorithm.get(name) is not None}
        if given.get("correction", "auto") not in CORRECTIONS:
            given = {}
        return convert(given, CommonOptions, key="algorithm")


COMMON = tuple(each.name for each in fields(CommonOptions))
