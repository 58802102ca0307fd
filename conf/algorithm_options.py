"""Checks the `algorithm` section, which has no schema but its own YAML file."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import yaml

from conf.algorithm_keys import COMMON, CORRECTIONS, CommonOptions
from conf.config_files import BUILT_IN
from conf.convert import Bounds, convert
from conf.errors import InputError, suggestion, warn
from conf.key_names import foreign_hint, hint
from conf.shared_options import OPT_IN, SHARED, Offer, SharedOptions

Algorithm = dict[str, Any]
# Every algorithm may have these. `kl_coef` takes the place of train.kl_coef.
ALWAYS_SETTABLE = ("kl_coef", *COMMON)
_STRUCTURE = (
    "data",
    "limits",
    "calls",
    "optional_calls",
    "zero_advantage",
    "shared_options",
    "least_samples_per_prompt",
)
_COMMON_OPTIONS = {*ALWAYS_SETTABLE, *_STRUCTURE}
# An algorithm's file may spell these bounds either way.
_BOUND_ALIASES = {"least": "min", "most": "max"}
_SWITCHES = ("yes", "no", "y", "n", "on", "off", "true", "false")


def check_option_names(overrides: Iterable[str], algorithm: Algorithm) -> None:
    known = (*algorithm, *ALWAYS_SETTABLE, *Offer.of(algorithm).names)
    names = dict.fromkeys(override.partition("=")[0] for override in overrides)
    if unknown := [name for name in names if name.split(".")[1] not in known]:
        raise InputError("\n".join(_no_option(name, algorithm) for name in unknown))


def check_name(algorithm: Algorithm, own: Algorithm, names: Collection[str]) -> None:
    """Refuse an `algorithm.name` of another algorithm than would run; `ppo-long` is a label.

    `own` is the algorithm's file alone, and `names` are those of all algorithms' files.
    """
    name, runs = algorithm.get("name"), own.get("name")
    same_code = algorithm.get("module") == own.get("module")
    a_label = runs in re.split(r"[\W_]", str(name)) or not (same_code and _is_built_in(own))
    if name == runs or (a_label and name not in names):
        return
    choose = (
        f"Write algorithm={name}, or in a file `defaults: [{{algorithm: {name}}}]`."
        if name in names
        else f"Choose from {', '.join(names)}, or give a variant its own algorithm/{name}.yaml."
    )
    raise InputError(
        f"algorithm.name={name} would only rename {runs}, which would still run. "
        f"`algorithm=NAME` chooses the algorithm. {choose}"
    )


def check_options(algorithm: Algorithm, own: Algorithm, written: Algorithm) -> None:
    """Refuse unknown options of a built-in algorithm, and any option out of its bounds.

    `own` is the algorithm's file alone, and `written` has the other files' changes too.
    """
    # Code of the user's own may read any option, and take any value.
    if algorithm.get("module") == own.get("module") and _is_built_in(own):
        # A shared option acts where it is offered. PPO has its own `entropy_coef`, with limits.
        known = {*(own.keys() - SHARED), *_bounds(own), *_COMMON_OPTIONS, *Offer.of(own).names}
        for option in sorted(algorithm.keys() - known, key=str):
            # One file may hold the options of several algorithms.
            if option in written and option not in _built_in_options():
                raise InputError(_no_option(f"algorithm.{option}", own))
            warn(f"algorithm.{option} has no effect: it is not an option of {own.get('name')}.")
        for option, default in own.items():
            if default is not None and option in _bounds(own) and algorithm.get(option) is None:
                raise InputError(f"algorithm.{option} cannot be unset. Its default is {default}.")
        convert(algorithm.get("kl_coef", 0), float, key="algorithm.kl_coef", bounds=Bounds(min=0))
    for option, default in own.items():
        value = algorithm.get(option)
        # The command line gives `no` as text, which Python takes for true.
        if isinstance(default, bool) and isinstance(value, str) and value.lower() in _SWITCHES:
            raise InputError(f"algorithm.{option}={value} must be true or false.")
    if own.get("correction") in (None, *CORRECTIONS):  # Else the name is the algorithm's own.
        given = {name: algorithm[name] for name in COMMON if algorithm.get(name) is not None}
        convert(given, CommonOptions, key="algorithm")
    SharedOptions.of(algorithm)
    for option, bounds in _bounds(algorithm).items():
        numeric = (bounds.min, bounds.above, bounds.max) != (None, None, None)
        kind = float | None if numeric else Any
        convert(algorithm.get(option), kind, key=f"algorithm.{option}", bounds=bounds)


def _is_built_in(algorithm: Algorithm) -> bool:
    return str(algorithm.get("module")).startswith("runtime.algorithms.")


def _built_in_options() -> set[str]:
    files = [yaml.safe_load(path.read_bytes()) for path in BUILT_IN.glob("algorithm/*.yaml")]
    return {*SHARED, *(option for each in files for option in each.get("algorithm", each))}


def _bounds(algorithm: Algorithm) -> dict[str, Bounds]:
    """`algorithm.limits`, as in `clip: {above: 0}`, by option."""
    written = convert(algorithm.get("limits") or {}, dict[Any, dict], key="algorithm.limits")
    renamed = {
        option: {_BOUND_ALIASES.get(name, name): value for name, value in each.items()}
        for option, each in written.items()
    }
    return convert(renamed, dict[Any, Bounds], key="algorithm.limits")


def _no_option(name: str, algorithm: Algorithm) -> str:
    if name.split(".")[1] in Offer.written(algorithm).names:
        return (
            f"{name} is not an option of {algorithm.get('name')}, which has a module of its own. "
            f"{OPT_IN} in its YAML file."
        )
    options = [*map(str, algorithm), *COMMON, *Offer.of(algorithm).names]
    advice = foreign_hint(name) or suggestion(name.split(".")[1], options) or hint(name)
    # For another algorithm's option, the hint would only repeat the name.
    advice = "" if advice.endswith(f" {name}?") else advice
    return f"{name} is not an option of {algorithm.get('name')}.{advice}"
