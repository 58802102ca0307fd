"""Reads what a run has recorded so far, and sums it up."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

Line = dict[str, Any]
Item = TypeVar("Item")


def read_journal(path: Path) -> Iterator[Line]:
    """The whole lines of a JSON Lines file: a job may be in the middle of one, or have died."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError):
                line = json.loads(text)
                if isinstance(line, dict) and isinstance(line.get("step"), int):
                    yield line


def since(lines: Iterable[Line], step: int) -> list[Line]:
    """The lines of the steps after this one."""
    return [line for line in lines if line["step"] > step]


def series(lines: Sequence[Line], key: str) -> dict[int, float]:
    """A metric by step, where it is a number."""
    return {line["step"]: line[key] for line in lines if isinstance(line.get(key), int | float)}


def typical(lines: Sequence[Line], key: str) -> float | None:
    """The median without the first step, which pays for warming up, unless it is the only one."""
    values = series(lines[1:] or lines, key).values()
    return median(values) if values else None


def highest(lines: Sequence[Line], key: str) -> float | None:
    return max(series(lines, key).values(), default=None)


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    """The items of each key, in their order."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
