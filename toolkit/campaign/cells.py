"""Expands a grid into configs, and names each by what it computes."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cache, reduce
from itertools import product
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from conf.compose import compose
from conf.convert import convert
from conf.errors import InputError
from conf.keys import Tag, flatten
from conf.schema import KEYS, Config, tags_of
from conf.site import site_folder
from search.plan.graph_config import build_graph
from toolkit.campaign.file import CampaignSpec, Keys
from toolkit.campaign.ledger import Campaign
from toolkit.inputs.defaults import with_defaults


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One repeat of one point of the grid."""

    # Its folder. It follows from the config, so a changed grid finds its finished runs again.
    name: str
    number: int
    repeat: int
    values: dict[str, Any]
    # Or else why the keys make no config. A fork's lacks its defaults, as its source comes first.
    config: Config | None
    problem: str = ""
    # Cells with the same task share one check and one plan.
    task: str = ""


def expand(spec: CampaignSpec, campaign: Campaign) -> list[Cell]:
    """The grid's cells: all first repeats, then all second. The last axis varies fastest."""
    composer, points = _Composer(spec), []
    for number, levels in enumerate(product(*spec.grid.values()), 1):
        keys = reduce(lambda keys, level: keys | level.keys, levels, spec.base)
        values = {axis: level.shown for axis, level in zip(spec.grid, levels, strict=True)}
        points.append(_point(number, values, keys, composer))
    _check_roles(points)
    cells, seen = [], Counter[str]()
    for repeat, point in product(range(1, spec.settings.repeats + 1), points):
        seen[point.name] += 1
        name = f"{point.name}-{seen[point.name]}"
        config = point.config and replace(point.config, run_dir=str(campaign.run(name).path))
        cells.append(replace(point, name=name, repeat=repeat, config=config))
    return cells


def _check_roles(points: list[Cell]) -> None:
    """A model role that no cell's algorithm uses is a misspelled key, so it refuses the grid."""
    used = {role for each in points if each.config for role in each.config.models}
    for point in points:
        role = re.match(r"models\.(\w+)\.\w+ is not a config key", point.problem)
        if role and role[1] not in used:
            raise InputError(point.problem)


def _point(number: int, values: dict[str, Any], keys: Keys, composer: "_Composer") -> Cell:
    cell = Cell(name=_digest(keys), number=number, repeat=1, values=values, config=None)
    try:
        config = with_defaults(given := composer.config(keys))
    except InputError as error:
        return replace(cell, problem=str(error))
    chosen = {name: repr(value) for name, value in flatten(config.non_default())}
    name = _digest(_without(chosen, Tag.JOB))
    # A shared key may still decide whether a call runs, as train.kl_coef does.
    graph = build_graph(config)
    calls = [(each, graph.calls[each].skips_by) for each in graph.placed]
    trains = config.train.steps > 0
    task = _digest(_without(chosen, Tag.SHARED) | {"calls": repr(calls), "trains": trains})
    return replace(cell, name=name, config=given if given.from_checkpoint else config, task=task)


class _Composer:
    """Makes the cells' configs. Hydra takes 1/6 s for one, so plain values are set on a copy."""

    def __init__(self, spec: CampaignSpec) -> None:
        self._spec = spec
        self._composed = cache(self._compose)
        folders = filter(None, [*spec.config_dirs, site_folder()])
        files = (f for folder in folders for p in ("*.y*ml", "*/*.y*ml") for f in folder.glob(p))
        # Where one value refers to another, only Hydra knows what follows from a change.
        self._interpolated = any(b"${" in file.read_bytes() for file in files)

    def config(self, keys: Keys) -> Config:
        plain = {name: typed for name, v in keys.items() if (typed := _plain(name, v)) is not None}
        if self._interpolated or "${" in str(keys):
            plain = {}
        overrides = tuple(_override(name, v) for name, v in keys.items() if name not in plain)
        if isinstance(shared := self._composed(overrides), InputError):
            raise InputError(str(shared))
        values = deepcopy(shared)
        for name, value in plain.items():
            *sections, last = name.split(".")
            reduce(dict.__getitem__, sections, values)[last] = value
        return convert(values, Config)

    def _compose(self, overrides: Sequence[str]) -> dict[str, Any] | InputError:
        try:
            return asdict(compose(overrides, self._spec.config_dirs, self._spec.config_name))
        except InputError as error:
            return error


def _plain(name: str, value: Any) -> Any:
    """The value as its key's type, or None if Hydra has to judge it."""
    if name in ("train.steps", "train.passes"):  # Each also overrides the other in a file.
        return None
    kind = KEYS[name].type if name in KEYS and ".NAME." not in name else None
    if kind in (float, float | None) and type(value) in (int, float, str):
        try:
            return float(value)  # YAML reads 1e-3 as text.
        except ValueError:
            return None
    if isinstance(value, str) and (value == "null" or value.startswith(("'", '"'))):
        return None
    return value if value is not None and kind in (type(value), type(value) | None) else None


def _override(name: str, value: Any) -> str:
    """A key as an override. Text is passed as if it were typed on a launch's command line."""
    if name.startswith("cluster.env."):
        return f"++{name}={_literal(value if isinstance(value, str) else json.dumps(value))}"
    return f"{name}={value if isinstance(value, str) else _literal(value)}"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return json.dumps(value, default=str)


def _without(values: dict[str, str], tag: Tag) -> dict[str, str]:
    return {name: value for name, value in values.items() if tag not in tags_of(name)}


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:12]
