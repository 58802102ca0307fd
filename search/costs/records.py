"""Builds nested dataclasses from a file's plain data, and names what is wrong with it."""

import math
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from conf.errors import suggestion


def from_plain(kind: Any, data: Any, where: str = "") -> Any:
    """Raises ValueError. Numbers must be finite and not negative."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if data is None else from_plain(inner[0], data, where)
    if origin is tuple:
        _expect(isinstance(data, list), where, "a list")
        return tuple(from_plain(inner[0], each, where) for each in data)
    if origin is dict:
        _expect(isinstance(data, dict), where, "a mapping")
        return {name: from_plain(inner[1], each, f"{where}.{name}") for name, each in data.items()}
    if is_dataclass(kind):
        return _record(kind, data, where)
    if kind in (int, float):
        number = type(data) in (int, kind) and math.isfinite(data) and data >= 0
        _expect(number, where, "a number, not negative")
    else:
        _expect(isinstance(data, kind), where, f"a {kind.__name__}")
    return data


def _record(kind: Any, data: Any, where: str) -> Any:
    _expect(isinstance(data, dict), where, "a mapping")
    known = {item.name: item for item in fields(kind)}
    prefix = f"{where}." if where else ""
    for name in data.keys() - known.keys():
        raise ValueError(f"{prefix}{name} is not known.{suggestion(str(name), known)}")
    for name, item in known.items():
        if name not in data and item.default is MISSING and item.default_factory is MISSING:
            raise ValueError(f"{prefix}{name} is missing.")
    values = {name: from_plain(known[name].type, data[name], prefix + name) for name in data}
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{where or 'the file'}: {error}.") from None


def _expect(holds: bool, where: str, what: str) -> None:
    if not holds:
        raise ValueError(f"{where} must be {what}.")
