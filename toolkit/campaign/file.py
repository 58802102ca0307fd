"""Reads a campaign's file and command line. All that is malformed is refused here."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.as_typed import MAPPINGS, read_nodes
from conf.config_files import GROUPS
from conf.convert import convert
from conf.errors import InputError, suggestion
from conf.files import FORMAT, check_format, construct, reading
from conf.key_names import hint, unknown_key
from conf.keys import Tag, flatten, key, walk
from conf.schema import KEYS, schema_name
from conf.secret_check import check_no_secret
from toolkit.campaign.table import OWN_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a campaign takes besides its `base` and its `grid`."""

    run_dir: str | None = key(None, Tag.LAUNCH)
    """The campaign's folder. It must be set."""
    repeats: int = key(1, Tag.LAUNCH, min=1)
    """Runs of each cell, with the same seed and plan."""
    max_jobs: int = key(8, Tag.LAUNCH, min=1)
    """The most jobs that run at once, whatever their size."""
    max_gpu_hours: float | None = key(None, Tag.LAUNCH, min=0)
    """No run starts that would take the campaign over this. Unset: no limit."""
    retry: bool = key(True, Tag.LAUNCH)
    """Run the cells that have failed again."""
    wait: bool = key(False, Tag.LAUNCH)
    """Follow the jobs to their end."""
    dry_run: bool = key(False, Tag.LAUNCH)
    """Check, plan and print; write and submit nothing."""
    stop: bool = key(False, Tag.LAUNCH)
    """Cancel the campaign's Slurm jobs."""
    json: bool = key(False, Tag.LAUNCH)
    """Print one JSON object on stdout."""


# Launch keys by their dotted names.
Keys = dict[str, Any]

_SETTINGS = dict(walk(Settings))
_SECTIONS = {name.rsplit(".", n)[0] for name in KEYS for n in range(1, name.count(".") + 1)}
_MAPPINGS = tuple(f"{name}." for name in MAPPINGS)
_MAX_RUNS = 100_000


@dataclass(frozen=True)
class Level:
    """One value of an axis: what results.csv shows, and the keys that it sets."""

    shown: Any
    keys: Keys


@dataclass(frozen=True, kw_only=True)
class CampaignSpec:
    """A campaign's file and command line, checked."""

    settings: Settings
    base: Keys
    grid: dict[str, list[Level]]
    config_dirs: Sequence[Path] = ()
    config_name: str | None = None

    @property
    def seed_axes(self) -> list[str]:
        """The axes that set nothing but the seed."""
        keys = {
            axis: {name for each in levels for name in each.keys}
            for axis, levels in self.grid.items()
        }
        return [axis for axis, names in keys.items() if names == {"seed"}]


def read_campaign(
    path: Path,
    overrides: Sequence[str] = (),
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
) -> CampaignSpec:
    document = _load(path)
    try:
        check_no_secret(document)
        base, grid = _pairs(document.pop("base", None)), _read_grid(document.pop("grid", None))
        for name in document.keys() - _SETTINGS.keys():
            close = suggestion(str(name), [*_SETTINGS, "base", "grid"])
            raise InputError(f"{name} is not a setting.{close or ' Launch keys go under `base`.'}")
        # A launch's `wait`, `dry_run` and `json` mean the same for the campaign.
        given = _once([*_take_settings(base).items(), *document.items()])
        base = _checked(base)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    added = _pairs(list(overrides))
    given |= _take_settings(added)
    for name in _checked(added).keys() & _varied(grid).keys():
        raise InputError(f"{name} is varied by the grid of {path}. Change it there.")
    settings = convert({name: _typed(name, value) for name, value in given.items()}, Settings)
    if not settings.run_dir:
        raise InputError(f"{path} needs `run_dir`, the folder for the campaign's runs and results.")
    if (runs := settings.repeats * math.prod(map(len, grid.values()))) > _MAX_RUNS:
        raise InputError(f"{path} asks for {runs:,} runs; a campaign holds {_MAX_RUNS:,} at most.")
    return CampaignSpec(
        settings=settings,
        base=base | added,
        grid=grid,
        config_dirs=config_dirs,
        config_name=config_name,
    )


def _load(path: Path) -> dict[str, Any]:
    with reading(path) as text:
        document = construct(read_nodes(text))
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a mapping with `run_dir`, `base` and `grid`.")
    check_format(path, document.pop("format", FORMAT))
    return document


def _pairs(given: Any) -> Keys:
    """Keys that are dotted, nested, or listed as on a command line, where the last one holds."""
    if isinstance(given, list):
        for each in given:
            if not isinstance(each, str) or "=" not in each:
                raise InputError(f"{each!r} is not of the form KEY=VALUE.")
        given = dict(each.split("=", 1) for each in given)
    if not isinstance(given, dict | None):
        raise InputError(f"launch keys are written as `KEY: VALUE`, not as {given!r}.")
    check_no_secret(keys := _once(flatten(given or {})))
    return keys


def _once(pairs: Iterable[tuple[str, Any]]) -> Keys:
    """The pairs as keys, none set twice: nested and dotted, or in `base` and beside it."""
    keys: Keys = {}
    for name, value in pairs:
        if name in keys:
            raise InputError(f"{name} is set twice. Keep one.")
        keys[name] = value
    return keys


def _take_settings(keys: Keys) -> dict[str, Any]:
    return {name: keys.pop(name) for name in _SETTINGS if name in keys}


def _checked(keys: Keys) -> Keys:
    for name in keys:
        bare = name.lstrip("+")
        if bare in _SETTINGS:
            raise InputError(f"{name} holds for the whole campaign, and cannot be varied.")
        if not _is_key(bare):
            raise unknown_key(bare, _SETTINGS)
    return keys


def _is_key(name: str) -> bool:
    return schema_name(name) in KEYS or name in GROUPS or name.startswith(_MAPPINGS)


def _read_grid(given: Any) -> dict[str, list[Level]]:
    if not given or not isinstance(given, dict):
        raise InputError("`grid` must map keys to lists of values, as in `plan: [search, split]`.")
    grid: dict[str, list[Level]] = {}
    for name, values in ((str(name), values) for name, values in given.items()):
        if isinstance(values, dict) and not (
            name in _SECTIONS or _is_key(name) or _is_key(f"{name}.path")
        ):
            grid[name] = _named_levels(name, values)
            continue
        for axis, listed in _checked(_pairs({name: values})).items():
            if not isinstance(listed, list) or not listed:
                raise InputError(
                    f"{axis} in the grid needs a list of values. A fixed value goes under `base`."
                )
            if axis.lstrip("+") in grid:
                raise InputError(f"{axis} is in the grid twice. Keep one.")
            grid[axis.lstrip("+")] = [
                Level(each, _checked(_pairs({axis: each}))) for each in listed
            ]
    _varied(grid)
    return grid


def _named_levels(name: str, levels: dict[Any, Any]) -> list[Level]:
    """An axis of the user's own naming, whose values each set several keys."""
    if name in OWN_COLUMNS or name in _SETTINGS:
        raise InputError(f"the name {name} is taken. Give this axis of the grid another.")
    if not levels or not all(isinstance(keys, dict) for keys in levels.values()):
        raise InputError(
            f"{name} in the grid is not a config key, so each of its entries must be a name with "
            f"launch keys, as in `large: {{cluster.nodes: 4}}`."
            + hint(next(flatten({name: levels}), (name,))[0])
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
    """A setting from the command line is text, and so is a number such as 1e3 in YAML."""
    if name == "run_dir":
        return None if value in (None, "null") else str(value)
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value) if _SETTINGS[name].type is int else float(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)
