"""Carries an environment's state, as plain data, from its tool process to the reward functions."""

import json
import math
from collections import ChainMap
from functools import cache
from pathlib import Path
from typing import Any

from runtime.rewards.imports import import_file

_MAX_ATTRIBUTE_BYTES = 1_000_000
_CONTAINERS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def snapshot(environment: object, spec: str) -> dict[str, Any]:
    """The instance's attributes that are plain data, and the names of the others."""
    kept, lost = {}, []
    state: Any = object.__getstate__(environment)  # With `__slots__`, a pair of mappings.
    for name, value in ChainMap(*filter(None, state if type(state) is tuple else [state])).items():
        try:
            encoded = _Encoder().encode(value)
            if len(json.dumps(encoded)) > _MAX_ATTRIBUTE_BYTES:
                raise ValueError
            kept[name] = encoded
        except (TypeError, ValueError, RecursionError):
            lost.append(name)
    return {"spec": spec, "kept": kept, "lost": lost}


def restore(state: dict[str, Any]) -> object:
    """An instance of the user's class with those attributes. Its `__init__` is not run."""
    environment: object = object.__new__(_copy_class(state["spec"], tuple(state["lost"])))
    for name, value in state["kept"].items():
        object.__setattr__(environment, name, _decode(value))
    return environment


@cache
def _copy_class(spec: str, lost: tuple[str, ...]) -> type:
    file, _, name = spec.rpartition(":")

    def refusing(attribute: str) -> property:
        # No AttributeError, which `getattr` with a default would hide.
        def read(_: object) -> None:
            raise RuntimeError(
                f"{name}.{attribute} stays in the tools' process, as it is no plain data or is "
                f"over {_MAX_ATTRIBUTE_BYTES:,} bytes. Read it in get_reward(), or keep what the "
                "reward needs in an attribute of its own."
            )

        return property(read)

    members = {attribute: refusing(attribute) for attribute in lost}
    # A copy owns nothing that it should clean up.
    return type(name, (getattr(import_file(Path(file)), name),), members | {"__del__": lambda _: 0})


class _Encoder:
    """For one attribute. It gives up at the limit, as a whole corpus would take seconds to read."""

    def __init__(self) -> None:
        self._room = _MAX_ATTRIBUTE_BYTES

    def encode(self, value: Any) -> Any:
        """JSON that keeps tuples, sets and keys that are no text. Arrays become lists."""
        self._room -= len(value) + 2 if type(value) is str else 2
        if self._room < 0:
            raise ValueError
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, list):
            return [*map(self.encode, value)]
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(each)] for key, each in value.items()]}
        if type(value) in _CONTAINERS.values():
            return {type(value).__name__: [*map(self.encode, value)]}
        if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) < self._room:
            return self.encode(value.tolist())
        raise TypeError


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(each) for each in value]
    if isinstance(value, dict):
        [(kind, items)] = value.items()
        return (_CONTAINERS | {"dict": dict})[kind](_decode(items))
    return value
