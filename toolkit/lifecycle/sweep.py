"""Expands `--multirun` overrides, by Hydra's grammar."""

from collections.abc import Sequence
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.errors import InputError


def expand(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run; the last key varies fastest."""
    return [list(chosen) for chosen in product(*map(_choices, overrides))]


def _choices(override: str) -> list[str]:
    if override.startswith("run_dir="):
        return [override]
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return [override]  # Text with characters that the grammar lacks; composing checks it.
    if not parsed.is_sweep_override():
        return [override]
    if not (parsed.is_choice_sweep() or parsed.is_range_sweep()):
        raise InputError(f"{override}: a sweep lists its values, as in a,b,c or range(1,4).")
    if not (values := list(parsed.sweep_string_iterator())):
        raise InputError(f"{override} has no values.")
    return [f"{override.partition('=')[0]}={value}" for value in values]
