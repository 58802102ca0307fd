"""Carries an environment's state, as plain data, from its tool process to the reward functions.

A value comes back with its own type, or not at all. The data names no code: only the types below,
and classes that the environment's file has.
"""

import json
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from runtime.rewards.imports import import_file

_MAX_ATTRIBUTE_BYTES = 1_000_000
_TOO_LARGE = f"is over {_MAX_ATTRIBUTE_BYTES:,} bytes"
_DEFAULTS = {each.__name__: each for each in (bool, int, float, str, list, set, dict)}
# By type: a value's parts, and the value from them.
_PARTS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset)},
    **{kind: (lambda v: [[*item] for item in v.items()], kind) for kind in (dict, OrderedDict)},
    Counter: (dict, Counter),
    deque: (lambda v: [list(v), v.maxlen], lambda parts: deque(*parts)),
    SimpleNamespace: (vars, lambda parts: SimpleNamespace(**parts)),
}
_MAKERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: make for kind, (_, make) in _PARTS.items()},
    "defaultdict": lambda parts: defaultdict(_DEFAULTS[parts[0]], parts[1]),
    "array": lambda parts: import_module("numpy").array(*parts)[()],
}


def snapshot(environment: object, spec: str) -> dict[str, Any]:
    """The instance's attributes that can be `kept`, and for the `lost` ones the reason."""
    kept, lost = {}, {}
    for name, value in _attributes(environment).items():
        try:
            encoded = _AttributeEncoder(_names(spec)).encode(value)
            if len(json.dumps(encoded)) > _MAX_ATTRIBUTE_BYTES:
                raise ValueError(_TOO_LARGE)
            kept[name] = encoded
        except ValueError as error:
            lost[name] = str(error)
        except RecursionError:
            lost[name] = "refers to itself"
    return {"kept": kept, "lost": lost}


def restore(state: dict[str, Any], spec: str) -> object:
    """An instance of the user's class with those attributes. Its `__init__` is not run."""
    attributes = {name: _decode(value, _names(spec)) for name, value in state["kept"].items()}
    return _instance(_copy_class(spec, tuple(state["lost"].items())), attributes)


@cache
def _copy_class(spec: str, lost: tuple[tuple[str, str], ...]) -> type:
    name = spec.rpartition(":")[2]

    def refusing(attribute: str, reason: str) -> property:
        # No AttributeError, which `getattr` with a default would hide.
        def read(_: object) -> None:
            raise RuntimeError(
                f"{name}.{attribute} stays in the tools' process, as it {reason}. Read it in "
                "get_reward(), or keep what the reward needs in an attribute of its own."
            )

        return property(read)

    members = {attribute: refusing(attribute, reason) for attribute, reason in lost}
    # A copy owns nothing that it should clean up.
    return type(name, (_names(spec)[name],), members | {"__del__": lambda _: 0})


class _AttributeEncoder:
    """For one attribute. It gives up at the limit, as a whole corpus would take seconds to read."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names, self._room = names, _MAX_ATTRIBUTE_BYTES

    def encode(self, value: Any) -> Any:
        """JSON, with {TYPE: PARTS} for what that lacks."""
        kind = type(value)
        is_array = kind.__module__ == "numpy" and hasattr(value, "dtype")
        self._room -= 2 + (len(value) if kind is str else value.size if is_array else 0)
        if self._room < 0:
            raise ValueError(_TOO_LARGE)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [*map(self.encode, value)]
        if kind in _PARTS:
            return {kind.__name__: self.encode(_PARTS[kind][0](value))}
        if kind is defaultdict and value.default_factory in _DEFAULTS.values():
            return {"defaultdict": self.encode([value.default_factory.__name__, dict(value)])}
        if is_array:
            return {"array": self.encode([value.tolist(), value.dtype.str])}
        if self._names.get(kind.__name__) is kind:
            if isinstance(value, Enum):
                return {"own": [kind.__name__, self.encode(value.value)]}
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return {"own": [kind.__name__, self.encode(list(value))]}
            if is_dataclass(value):
                return {"own": [kind.__name__, self.encode(_attributes(value))]}
        raise ValueError(f"holds a {kind.__name__}, which is no plain data")


def _decode(value: Any, names: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(each, names) for each in value]
    if not isinstance(value, dict):
        return value
    [(tag, parts)] = value.items()
    if tag != "own":
        return _MAKERS[tag](_decode(parts, names))
    kind, parts = names[parts[0]], _decode(parts[1], names)
    if issubclass(kind, Enum):
        return kind(parts)
    return tuple.__new__(kind, parts) if issubclass(kind, tuple) else _instance(kind, parts)


def _names(spec: str) -> dict[str, Any]:
    return vars(import_file(Path(spec.rpartition(":")[0])))


def _attributes(instance: object) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)  # With `__slots__`, a pair of mappings.
    return dict(ChainMap(*filter(None, state if type(state) is tuple else [state])))


def _instance(kind: type, attributes: dict[str, Any]) -> object:
    instance: object = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance
