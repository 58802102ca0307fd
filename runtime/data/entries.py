"""Reads `data.path`, `eval.path` and `data.weights`: a list's entries, and their short names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from conf.convert import convert
from conf.errors import InputError
from conf.sections import Data
from runtime.data.builtin import SYNTHETIC
from runtime.data.saved_rows import is_split

HUB_PREFIX = "hf:"
_HUB_ENTRY = re.compile(
    r"hf:(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?(:(?P<config>[^:]+))?"
    r":(?P<split>[\w.]+(\[(-?\d+%?)?:(-?\d+%?)?\])?)"
)


@dataclass(frozen=True, kw_only=True)
class HubEntry:
    """A split of a data set on the Hugging Face Hub."""

    name: str
    revision: str | None
    config: str | None
    # It may end in a slice, as in `train[:1000]`.
    split: str

    def __str__(self) -> str:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        return HUB_PREFIX + ":".join(filter(None, [name, self.config, self.split]))


def read_entries(key: str, path: Any) -> list[str]:
    """The entries of the config key `key`: none, one, or those of its list."""
    given = convert(path or [], str | list[str], key=key)
    entries: list[str] = given if isinstance(given, list) else [given]
    if "" in entries:
        raise InputError(f"{key} has an empty entry. Remove it.")
    if SYNTHETIC in entries and len(entries) > 1:
        raise InputError(f"{key} lists `{SYNTHETIC}`, whose random tokens mix with no other data.")
    for entry in entries:
        hub_entry(key, entry)
    return entries


def hub_entry(key: str, entry: str) -> HubEntry | None:
    """None if the entry is a path on this machine."""
    if not entry.startswith(HUB_PREFIX):
        return None
    if not (found := _HUB_ENTRY.fullmatch(entry)):
        raise InputError(
            f"{key}={entry} is not of the form hf:NAME[:CONFIG]:SPLIT, as in "
            "hf:openai/gsm8k:main:train or hf:trl-lib/tldr:validation."
        )
    return HubEntry(**found.groupdict())


def check_data_weights(settings: Data) -> None:
    weights, given = settings.weights, f"data.weights={settings.weights}"
    if not weights:
        return
    if not isinstance(settings.path, list):
        raise InputError(
            f"{given} needs a list in data.path, as in data.path=[a.jsonl,b.jsonl]. For one data "
            "set, leave the weights out."
        )
    if len(weights) != len(settings.path):
        raise InputError(
            f"{given} must hold a number for each of the {len(settings.path)} entries of data.path."
        )
    if min(weights) < 0 or not max(weights):
        raise InputError(f"{given} must hold no negative number, and at least one above 0.")


def short_names(key: str, entries: Sequence[str]) -> list[str]:
    """A name for each entry, for its metrics. Equal names get more of the path, then a number."""
    choices = [_names_for(key, entry) for entry in entries]
    names = [each[0] for each in choices]
    for level in (1, 2):
        uses = Counter(names)
        names = [
            own[min(level, len(own) - 1)] if uses[name] > 1 else name
            for name, own in zip(names, choices, strict=True)
        ]
    uses, unique = Counter(names), list[str]()
    for name, own in zip(names, choices, strict=True):
        numbered = (f"{own[0]}_{n}" for n in count(1))
        free = (each for each in numbered if each not in uses and each not in unique)
        unique.append(next(free) if uses[name] > 1 else name)
    return unique


def _names_for(key: str, entry: str) -> list[str]:
    """From short to long. None has a slash, which parts the name of a metric."""
    words: list[list[str | None]]
    if hub := hub_entry(key, entry):
        owner, _, name = hub.name.rpartition("/")
        words = [[name], [name, hub.config, hub.split], [owner, name, hub.config, hub.split]]
    elif is_split(path := Path(entry)):
        words = [[path.parent.name], [*path.parts[-2:]], [*path.parts[-3:]]]
    else:
        stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
        # Of a pattern such as train-*.parquet, the start.
        steps = (re.split(r"[*?\[]", each)[0].strip("-_./") for each in (*path.parent.parts, stem))
        known = [each for each in steps if each] or ["data"]
        words = [[*known[-n:]] for n in (1, 2, 3)]
    return [re.sub(r"[\s/:\[\]]+", "_", "_".join(filter(None, each))).rstrip("_") for each in words]
