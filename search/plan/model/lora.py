"""LoRA: a frozen weight W computes `W x + scale * B A x`, and only A and B train."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from conf.errors import suggestion
from search.plan.model.param import Param, Stored

ALL_LINEAR = "all-linear"
DEFAULT_ALPHA = 32.0
_ENDS = " The embedding and lm_head cannot have one, so leave them out."


@dataclass(frozen=True, kw_only=True)
class Lora:
    """What a user asks for. Each target is a module's name, the end of one, or a regex."""

    rank: int
    alpha: float = DEFAULT_ALPHA
    targets: tuple[str, ...] = (ALL_LINEAR,)

    def select(self, modules: Collection[str]) -> set[str]:
        """The modules that the targets name. A target that names none raises ValueError."""
        chosen: set[str] = set()
        for target in self.targets:
            if not (found := {module for module in modules if matches(target, module)}):
                names = dict.fromkeys(module.rpartition(".")[2] for module in modules)
                last = target.rpartition(".")[2]
                hint = _ENDS if last in ("embed_tokens", "lm_head") else suggestion(last, names)
                raise ValueError(
                    f"{target} names no layer that can have an adapter.{hint} "
                    f"This model has {', '.join(names)}; {ALL_LINEAR} is all of them."
                )
            chosen |= found
        return chosen


class Adapters(NamedTuple):
    """Those of one sublayer, whose own weights are then frozen, even if it has none."""

    rank: int
    alpha: float
    modules: tuple[str, ...]
    # Those that stand for two projections. As in PEFT, they have twice the rank at the same scale.
    doubled: tuple[str, ...] = ()

    def rank_of(self, module: str) -> int:
        return self.rank * (1 + (module in self.doubled))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def matches(target: str, module: str) -> bool:
    """PEFT's rules for `target_modules`, of a list and of a string at once."""
    if target == ALL_LINEAR or f".{module}".endswith(f".{target}"):
        return True
    try:
        return bool(re.fullmatch(target, module))
    except re.error as error:
        raise ValueError(f"{target} is no module's name, and no regex: {error}.") from None


def shortest_targets(chosen: Collection[str], modules: Collection[str]) -> tuple[str, ...]:
    """Targets that name just the `chosen` modules: last names, or else full ones."""
    last = {module: module.rpartition(".")[2] for module in modules}
    spared = {last[module] for module in modules if module not in chosen}
    return tuple(sorted({each if last[each] in spared else last[each] for each in chosen}))


def linear_adapter(module: str, weight: Param, rank: int) -> Iterator[Param]:
    """A and B of a linear layer. The one on the side that tp splits is split as the weight is.

    The other is replicated. Each tp rank then adds its own term to its own product, with no
    traffic, and has a part of that matrix's gradient.
    """
    rows, hidden = weight.shape
    split = replace(weight, shape=(rows, rank), trainable=True, adapts=weight.name)
    whole = replace(split, split={}, partial_over=("tp",), stored_as=Stored())
    if weight.stored_as.transposed:
        a, b = split, replace(whole, shape=(hidden, rank))
    else:
        a, b = replace(whole, shape=(rank, hidden)), split
    yield replace(a, name=f"{module}.lora_A.weight", role=f"{weight.role}_lora_a", init="kaiming")
    yield replace(b, name=f"{module}.lora_B.weight", role=f"{weight.role}_lora_b", init="zeros")
