"""Checks `reward.kwargs` against the functions' signatures and the data's columns."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from conf.errors import InputError, warn
from runtime.rewards.function import BATCH_ARGUMENTS, TRL_ARGUMENTS, VERL_ARGUMENTS
from runtime.rewards.specs import RewardSpec

_BUILT_IN = {*TRL_ARGUMENTS, *VERL_ARGUMENTS, *BATCH_ARGUMENTS}


def check_kwargs(kwargs: Collection[str], signatures: Mapping[RewardSpec, dict[str, Any]]) -> None:
    """Refuses an argument that no function takes, or that Reshard passes itself."""
    own = {spec: each for spec, each in signatures.items() if spec.takes_kwargs}
    named = {name for each in own.values() for name in each["required"] + each["optional"]}
    named -= _BUILT_IN
    catch_all = ", ".join(spec.name for spec, each in own.items() if each["takes_all"])
    for name in (name for name in kwargs if name not in named):
        key, meant = f"reward.kwargs.{name}", get_close_matches(name, named - {*kwargs}, 1, 0.8)
        if name in _BUILT_IN:
            raise InputError(f"{key} is an argument that Reshard passes itself. Rename yours.")
        if meant:
            raise InputError(
                f"{key} is no parameter of a function in reward.fn. Did you mean {meant[0]}? If "
                "not, add it to the function's signature."
            )
        if not catch_all:
            raise InputError(
                f"{key} is taken by no function in reward.fn. Their own parameters: "
                f"{', '.join(sorted(named)) or 'none'}."
            )
        warn(f"{key} is named by no function, and goes only to the **kwargs of {catch_all}.")


def check_no_column(kwargs: Collection[str], columns: Mapping[str, str], key: str) -> None:
    """`columns` holds the column behind each argument, in the data that `key` names."""
    for name in sorted(columns.keys() & kwargs):
        raise InputError(
            f"reward.kwargs.{name} collides with the column {columns[name]!r} of {key}, which the "
            "functions get under that name. Rename one of them."
        )
