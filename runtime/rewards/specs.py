"""Reads `reward.fn` and `reward.weights`."""

import re
from dataclasses import dataclass
from pathlib import Path

from conf.convert import convert
from conf.errors import InputError, suggestion
from conf.sections import Reward
from search.plan.scorers import ANSWER_CHECKERS

BUILT_IN = ("gsm8k", "math", "letters", "synthetic")


@dataclass(frozen=True, kw_only=True)
class RewardSpec:
    """One reward function."""

    # `file`, `module`, `builtin`, `regex` or `classifier`.
    kind: str
    # The file, module, pattern or model.
    source: str
    # The function, or a classifier's label.
    member: str = ""

    @property
    def name(self) -> str:
        return self.kind if self.kind in ("regex", "classifier") else self.member

    @property
    def checks_answers(self) -> bool:
        return self.kind == "builtin" and self.member in ANSWER_CHECKERS

    @property
    def takes_kwargs(self) -> bool:
        """Only the user's own functions get `reward.kwargs`."""
        return self.kind in ("file", "module")

    def __str__(self) -> str:
        prefix = self.kind if self.kind in ("regex", "classifier") else ""
        return ":".join(part for part in (prefix, self.source, self.member) if part)


def read_specs(settings: Reward) -> list[RewardSpec]:
    given = convert(settings.fn or [], str | list[str], key="reward.fn")
    return [_parse(each) for each in (given if isinstance(given, list) else [given])]


def read_weights(settings: Reward) -> list[float]:
    count = len(read_specs(settings))
    weights = list(settings.weights) or [1.0] * count
    if len(weights) != count:
        raise InputError(
            f"reward.weights={weights} must hold a number for each of the {count} "
            "functions in reward.fn."
        )
    return weights


def metric_names(specs: list[RewardSpec]) -> list[str]:
    """Functions of one name are numbered."""
    names = [spec.name for spec in specs]
    return [
        f"{name}_{names[: n + 1].count(name)}" if names.count(name) > 1 else name
        for n, name in enumerate(names)
    ]


def _parse(text: str) -> RewardSpec:
    if text in BUILT_IN:
        return RewardSpec(kind="builtin", source="", member=text)
    kind, _, rest = text.partition(":")
    if kind == "regex" and rest:
        try:
            re.compile(rest)
        except re.error as error:
            raise InputError(f"reward.fn={text} is not a regular expression: {error}.") from None
        return RewardSpec(kind=kind, source=rest)
    if kind == "classifier" and rest:
        model, _, label = rest.partition(":")
        return RewardSpec(kind=kind, source=model, member=label)
    source, _, member = text.rpartition(":")
    if source.endswith(".py") and member.isidentifier():
        path = Path(source).expanduser().absolute()
        return RewardSpec(kind="file", source=str(path), member=member)
    if all(part.isidentifier() for part in [*source.split("."), member]):
        return RewardSpec(kind="module", source=source, member=member)
    raise InputError(
        f"reward.fn={text} must be FILE.py:NAME, MODULE:NAME, regex:PATTERN, "
        f"classifier:MODEL[:LABEL] or one of {', '.join(BUILT_IN)}.{suggestion(text, BUILT_IN)}"
    )
