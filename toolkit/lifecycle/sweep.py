"""Expands `--multirun` overrides, by Hydra's grammar."""

import re
from collections.abc import Sequence
from itertools import islice, product
from math import prod

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.as_typed import takes_text
from conf.errors import InputError

_MAX_RUNS = 1000


def expand(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run; the last key varies fastest."""
    choices = list(map(_choices, overrides))
    if prod(map(len, choices)) > _MAX_RUNS:
        raise InputError(f"A sweep has at most {_MAX_RUNS:,} runs. For more, use a campaign.")
    return [list(chosen) for chosen in product(*choices)]


def _choices(override: str) -> list[str]:
    if override.startswith("run_dir="):
        return [override]
    name, _, given = override.partition("=")
    is_text = takes_text(name.lstrip("+"))
    # Hydra would read these as numbers or booleans and spell them anew, or refuse them.
    if is_text and re.fullmatch(r"[\w~/@:*.+-]+(,[\w~/@:*.+-]+)+", given):
        return [f"{name}={each}" for each in given.split(",")]
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return [override]  # Text with characters that the grammar lacks; composing checks it.
    if not parsed.is_sweep_override():
        return [override]
    if not (parsed.is_choice_sweep() or parsed.is_range_sweep()):
        raise InputError(f"{override}: a sweep lists its values, as in a,b,c or range(1,4).")
    if not (values := list(islice(parsed.sweep_string_iterator(), _MAX_RUNS + 1))):
        raise InputError(f"{override} has no values.")
    if is_text:  # Text bypasses the grammar, so its colons must not stay escaped.
        plain = zip(parsed.sweep_iterator(), values, strict=False)
        values = [each if isinstance(each, str) else spelled for each, spelled in plain]
    return [f"{name}={value}" for value in values]
