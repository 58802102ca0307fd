"""Options that several policy-gradient algorithms offer. Each is off until it is set.

They have no default in an algorithm's YAML file, so a run that sets none stores none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from conf.convert import convert
from conf.keys import Tag, key


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    dual_clip: float | None = key(None, Tag.FREE, above=1)
    """The largest probability ratio that counts where the advantage is negative; usually 3."""
    entropy_coef: float = key(0.0, Tag.FREE, min=0)
    """The weight of a bonus for the mean entropy of a token."""
    divide_by_max_length: bool = key(False, Tag.FREE)
    """Dr. GRPO's divisor, in place of `average`: samples times `generation.max_new_tokens`."""
    mask_cut_off: bool = key(False, Tag.FREE)
    """Answers that reach `generation.max_new_tokens` unfinished leave the loss."""
    overlong_penalty: float = key(0.0, Tag.FREE, min=0)
    """The reward that an answer loses at `generation.max_new_tokens`. DAPO's default is 1."""
    overlong_tokens: int | None = key(None, Tag.FREE, min=1)
    """That penalty rises linearly over this many last tokens. Unset: a quarter of
    `generation.max_new_tokens`, and at most 4,096."""

    @staticmethod
    def of(algorithm: Mapping[str, Any]) -> "SharedOptions":
        """One that the algorithm does not offer stays off: the name may be an option of its own."""
        given = {name: algorithm.get(name) for name in Offer.of(algorithm).names}
        given = {name: value for name, value in given.items() if value is not None}
        return convert(given, SharedOptions, key="algorithm")


SHARED = tuple(each.name for each in fields(SharedOptions))
OPT_IN = "To turn the shared options on, write `shared_options: {for_module: null}`"


@dataclass(frozen=True, kw_only=True)
class ExtraKey:
    """A key that calls pass to each other only while a shared option is set."""

    needed_by: str = key("", Tag.FREE, choices=SHARED)
    written_by: str
    read_by: list[str]


@dataclass(frozen=True, kw_only=True)
class Offer:
    """`algorithm.shared_options`: those that the algorithm's functions apply."""

    names: list[str] = field(default_factory=list)
    keys: dict[str, ExtraKey] = field(default_factory=dict)
    for_module: str | None = None

    @staticmethod
    def written(algorithm: Mapping[str, Any]) -> "Offer":
        return convert(algorithm.get("shared_options") or {}, Offer, key="algorithm.shared_options")

    @staticmethod
    def of(algorithm: Mapping[str, Any]) -> "Offer":
        offer = Offer.written(algorithm)
        return offer if holds_for(offer.for_module, algorithm) else Offer()


def holds_for(module: str | None, algorithm: Mapping[str, Any]) -> bool:
    """Whether an entry with `for_module: module` applies. A package stands for all its modules."""
    return module is None or f"{algorithm.get('module')}.".startswith(f"{module}.")
