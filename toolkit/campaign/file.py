"""Reads a campaign's file and command line. All that is malformed is refused here."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from conf.compose import GROUPS, KEYS, quote_clock_times
from conf.errors import InputError, suggestion
from conf.files import FORMAT
from conf.keys import build, flatten, walk
from toolkit.campaign.settings import Settings
from toolkit.campaign.table import OWN_COLUMNS

# Launch keys by their dotted names.
Keys = dict[str, Any]

_SETTINGS = dict(walk(Settings))
_SECTIONS = {name.rsplit(".", n)[0] for name in KEYS for n in range(1, name.count(".") + 1)}
_MOST_RUNS = 100_000


@dataclass(frozen=True)
class Level:
    """One value of an axis: what results.csv shows, and the keys that it sets."""

    shown: Any
    keys: Keys


@dataclass(frozen=True, kw_only=True)
class Spec:
    settings: Settings
    base: Keys
    grid: dict[str, list[Level]]
    config_dirs: Sequence[Path] = ()
    config_name: str = "config"


def read_campaign(
    path: Path,
    overrides: Sequence[str] = (),
    config_dirs: Sequence[Path] = (),
    config_name: str = "config",
) -> Spec:
    document = _load(path)
    try:
        base, grid = _pairs(document.pop("base", None)), _read_grid(document.pop("grid", None))
        for name in document.keys() - _SETTINGS.keys():
            hint = suggestion(str(name), [*_SETTINGS, "base", "grid"])
            raise InputError(f"{name} is not a setting.{hint or ' Launch keys go under `base`.'}")
        # A launch's `wait`, `dry_run` and `json` mean the same for the campaign.
        given = _take_settings(base) | document
        base = _checked(base)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    added = _pairs(list(overrides))
    given |= _take_settings(added)
    for name in _checked(added).keys() & _varied(grid).keys():
        raise InputError(f"{name} is varied by the grid of {path}. Change it there.")
    settings = build(Settings, {name: _typed(name, value) for name, value in given.items()})
    if not settings.run_dir:
        raise InputError(f"{path} needs `run_dir`, the folder for the campaign's runs and results.")
    if (runs := settings.repeats * math.prod(map(len, grid.values()))) > _MOST_RUNS:
        raise InputError(f"{path} asks for {runs:,} runs; a campaign holds {_MOST_RUNS:,} at most.")
    return Spec(
        settings=settings,
        base=base | added,
        grid=grid,
        config_dirs=config_dirs,
        config_name=config_name,
    )


class _Loader(yaml.SafeLoader):
    """YAML would silently keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [name.value for name, _ in node.value]
        for position, (name, _) in enumerate(node.value):
            if name.value in names[:position]:
                raise yaml.YAMLError(f"line {name.start_mark.line + 1} repeats {name.value}.")
        return super().construct_mapping(node, deep)


# A date is text to a launch.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _load(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(quote_clock_times(path.read_text("utf-8-sig")), _Loader)
    except OSError as error:
        raise InputError(
            f"The campaign's file, {path}, cannot be read: {error.strerror}."
        ) from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a mapping with `run_dir`, `base` and `grid`.")
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this release reads format {FORMAT}.")
    return document


def _pairs(given: Any) -> Keys:
    """Keys that are dotted, nested, or listed as on a command line."""
    if isinstance(given, list):
        for each in given:
            if not isinstance(each, str) or "=" not in each:
                raise InputError(f"{each!r} is not of the form KEY=VALUE.")
        given = dict(each.split("=", 1) for each in given)
    if not isinstance(given, dict | None):
        raise InputError(f"launch keys are written as `KEY: VALUE`, not as {given!r}.")
    return dict(flatten(given or {}))


def _take_settings(keys: Keys) -> dict[str, Any]:
    return {name: keys.pop(name) for name in _SETTINGS if name in keys}


def _checked(keys: Keys) -> Keys:
    for name in keys:
        bare = name.lstrip("+")
        if bare in _SETTINGS:
            raise InputError(f"{name} holds for the whole campaign, and cannot be varied.")
        if not _is_key(bare):
            known = [*KEYS, *GROUPS, *_SETTINGS]
            raise InputError(f"{name} is not a config key.{suggestion(bare, known)}")
    return keys


def _is_key(name: str) -> bool:
    return name in KEYS or name in GROUPS or name.startswith(("algorithm.", "cluster.env."))


def _read_grid(given: Any) -> dict[str, list[Level]]:
    if not given or not isinstance(given, dict):
        raise InputError("`grid` must map keys to lists of values, as in `plan: [search, split]`.")
    grid: dict[str, list[Level]] = {}
    for name, values in ((str(name), values) for name, values in given.items()):
        if isinstance(values, dict) and not (name in _SECTIONS or _is_key(name)):
            grid[name] = _named_levels(name, values)
            continue
        for key, listed in _checked(_pairs({name: values})).items():
            if not isinstance(listed, list) or not listed:
                raise InputError(
                    f"{key} in the grid needs a list of values. A fixed value goes under `base`."
                )
            grid[key.lstrip("+")] = [Level(each, _checked(_pairs({key: each}))) for each in listed]
    _varied(grid)
    return grid


def _named_levels(name: str, levels: dict[Any, Any]) -> list[Level]:
    """An axis of the user's own naming, whose values each set several keys."""
    if name in OWN_COLUMNS or name in _SETTINGS:
        raise InputError(f"the name {name} is taken. Give this axis of the grid another.")
    if not levels or not all(isinstance(keys, dict) for keys in levels.values()):
        raise InputError(
            f"{name} in the grid is not a config key, so each of its entries must be a name with "
            f"launch keys, as in `large: {{cluster.nodes: 4}}`.{suggestion(name, _SECTIONS)}"
        )
    return [Level(label, _checked(_pairs(keys))) for label, keys in levels.items()]


def _varied(grid: dict[str, list[Level]]) -> dict[str, str]:
    """The axis that sets each key."""
    axes: dict[str, str] = {}
    for axis, levels in grid.items():
        for name in (name for level in levels for name in level.keys):
            if axes.setdefault(name, axis) != axis:
                raise InputError(f"{name} is set by two axes of the grid, {axes[name]} and {axis}.")
    return axes


def _typed(name: str, value: Any) -> Any:
    kind: Any = _SETTINGS[name].type
    if name == "run_dir":
        return None if value in (None, "null") else str(value)
    if isinstance(value, str):
        value = {"true": True, "false": False, "null": None}.get(value.lower(), value)
    if type(value) in (str, int) and kind is not bool:
        with suppress(ValueError):
            value = int(value) if kind is int else float(value)
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        need = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise InputError(f"{name}={value} must be {need}.")
    return value
