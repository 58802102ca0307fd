"""Declares a config key: its default, its bounds, and what it means for resuming and caching."""

import ast
import inspect
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Flag, auto
from functools import cache
from itertools import pairwise
from typing import Any, get_args

from conf.convert import Bounds


class Tag(Flag):
    """What a key means for resuming, caches and campaigns. Every key must state its tags."""

    # No tag: a resumed run may change it and keeps its plan, no cache's name holds it, and a
    # campaign checks and plans anew for each of its values.
    FREE = 0

    # Resuming.
    LAUNCH = auto()  # How one command behaves. It is no part of the run.
    FIXED = auto()  # It fixes a step's rows or a checkpoint's content, so a change is refused.
    REPLAN = auto()  # The plan was made for it, so a change drops the stored plan.

    # The caches whose names hold its value.
    TOKENS = auto()  # Tokenized rows.
    PROFILE = auto()  # Measured profiles.
    HISTORY = auto()  # The calibration by the same job's last run.

    # Campaigns.
    JOB = auto()  # How a run gets its job. With another value, a cell is still the same run.
    SHARED = auto()  # Neither checks nor step time depend on it, so cells share them and a plan.

    # It has an effect only with the following, and draws a warning if it is set without.
    SLURM = auto()  # cluster.launcher=slurm.
    CUDA = auto()  # cluster.device=cuda.
    REWARD_FN = auto()  # reward.fn.
    DATA_FILE = auto()  # Data that is not synthetic.
    SAMPLING = auto()  # An algorithm that generates.
    TOOLS = auto()  # generation.tools or generation.environment.


def key(default: Any, tags: Tag, entries: dict[str, Tag] | None = None, **bounds: Any) -> Any:
    """A field that is a config key. The docstring below it goes to `--help` and the reference.

    `entries` tags single entries of a mapping, and `bounds` are the arguments of `Bounds`.
    """
    metadata = {"tags": tags, "entries": entries or {}, "bounds": Bounds(**bounds)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Key:
    """A key as `key` declared it."""

    section: type
    name: str
    type: Any
    default: Any
    tags: Tag
    entries: dict[str, Tag]
    bounds: Bounds

    @property
    def meaning(self) -> str:
        choices = ", ".join(f"`{choice}`" for choice in self.bounds.choices or ())
        return _docstrings(self.section)[self.name] + (f" One of {choices}." if choices else "")


def walk(kind: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Every key below a section, by its dotted name."""
    for item in fields(kind):
        name = prefix + item.name
        if is_dataclass(item.type):
            yield from walk(item.type, f"{name}.")
        elif "names" in item.metadata:  # An open mapping of sections.
            for each in item.metadata["names"]:
                yield from walk(get_args(item.type)[1], f"{name}.{each}.")
        else:
            value = item.default if item.default_factory is MISSING else item.default_factory()
            yield name, Key(kind, item.name, item.type, value, **item.metadata)


@cache
def _docstrings(section: type) -> dict[str, str]:
    """Python does not keep the docstring of a field, so it is read from the source."""
    tree: Any = ast.parse(inspect.getsource(section))
    return {
        ast.unparse(above.target): " ".join(ast.literal_eval(below.value).split())
        for above, below in pairwise(tree.body[0].body)
        if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def flatten(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in nested mappings, by its dotted name."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
