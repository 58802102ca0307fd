"""Loads a reward function, and calls it in the form that its signature asks for."""

import inspect
import math
from collections.abc import Awaitable, Callable
from copy import deepcopy
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from runtime.rewards import builtin
from runtime.rewards.child import event_loop
from runtime.rewards.environments import restore
from runtime.rewards.forks import ending_children
from runtime.rewards.imports import import_file

# A sample holds `prompt`, `completion`, `ids` and `columns`. With tools, also `messages` and
# its `environment`: the arguments of `restore`.
Sample = dict[str, Any]
# `score`, NaN where there is none, and any other numbers that the function reports.
Scores = dict[str, float]

TRL_ARGUMENTS = (
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_metric", "log_extra"),
)
ENVIRONMENTS = "environments"
VERL_ARGUMENTS = ("solution_str", "ground_truth", "data_source", "extra_info")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)
# What verl adds to `extra_info`. It counts the prompt and the answer as a turn each.
_VERL_EXTRA_INFO: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}


class Function:
    def __init__(
        self, kind: str, source: str, member: str, *, reads_prompt: bool, kwargs: dict[str, Any]
    ) -> None:
        self._call, self._kwargs = _find(kind, source, member, reads_prompt), kwargs
        parameters = inspect.signature(self._call).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in named):
            raise TypeError(f"{member} is called by keyword, so its signature must have no `/`.")
        self.required = [p.name for p in named if p.default is p.empty]
        self._names = {p.name for p in named}
        self.optional = [p.name for p in named if p.default is not p.empty]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.form = "trl"
        # A decorator may hide the arguments, and leave only verl's name for the function.
        hidden = member == "compute_score" and not named and self.takes_all
        if "solution_str" in self._names or hidden:
            self.form = "verl"
        elif "solution_strs" in self._names:
            self.form = "verl_batch"
        elif not self.takes_all and not self._names & {"completions", "completion_ids"}:
            raise TypeError(
                f"{member}({', '.join(p.name for p in named)}) is called by keyword, and takes "
                "neither `completions` (TRL's form) nor `solution_str` (verl's)."
            )

    def __call__(self, samples: list[Sample], state: dict[str, Any]) -> dict[str, Any]:
        """The `scores` by sample, and the `metrics` and `extras` that the function logged."""
        log = _LoggingHooks()
        if self.form == "verl":
            values = [
                self._invoke(self._required_columns(each) | _verl_arguments(each))
                for each in samples
            ]
        elif self.form == "verl_batch":
            each = [_verl_arguments(sample) for sample in samples]
            values = self._invoke({f"{name}s": [a[name] for a in each] for name in VERL_ARGUMENTS})
        else:
            values = self._invoke(_trl_arguments(samples, state, log))
        values = _awaited(values)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise TypeError(
                f"it returned {values!r:.80}, and must return a list of {len(samples)} scores."
            )
        return {"scores": [_scores(value) for value in values], **vars(log)}

    def _required_columns(self, sample: Sample) -> dict[str, Any]:
        """The parameters that columns must fill. As in verl, one with a default keeps it."""
        return {name: cell for name, cell in sample["columns"].items() if name in self.required}

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        # A copy, so that no call sees what another did to a list or a mapping.
        arguments = arguments | deepcopy(self._kwargs)
        if not self.takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        with ending_children():
            return self._call(**arguments)


class _LoggingHooks:
    """TRL's logging hooks, for one call."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, list[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def extra(self, column: str, values: list[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_plain, values))


def _find(kind: str, source: str, member: str, reads_prompt: bool) -> Callable[..., Any]:
    if kind == "regex":
        return builtin.regex(source)
    if kind == "classifier":
        return builtin.classifier(source, member, reads_prompt=reads_prompt)
    if kind == "builtin":
        module: ModuleType = builtin
        if member == "math":
            import_module("math_verify")  # Now, and not within a call's time limit.
    else:
        module = import_file(Path(source)) if kind == "file" else import_module(source)
    found = getattr(module, member, None)
    if not callable(found):
        there = [name for name, each in vars(module).items() if inspect.isfunction(each)]
        raise NameError(f"there is no function {member}; it has {', '.join(there) or 'none'}.")
    return found


def _trl_arguments(
    samples: list[Sample], state: dict[str, Any], log: _LoggingHooks
) -> dict[str, Any]:
    def completion(sample: Sample) -> Any:
        if "messages" in sample:
            return sample["messages"]
        if isinstance(sample["prompt"], str):
            return sample["completion"]
        return [{"role": "assistant", "content": sample["completion"]}]

    states = [each.get("environment") for each in samples]
    environments = [each and restore(*each) for each in states] if any(states) else None
    return {
        **{name: [each["columns"][name] for each in samples] for name in samples[0]["columns"]},
        "prompts": [each["prompt"] for each in samples],
        "completions": [completion(each) for each in samples],
        "completion_ids": [each["ids"] for each in samples],
        "trainer_state": SimpleNamespace(**state),
        "log_metric": log.metric,
        "log_extra": log.extra,
        **({ENVIRONMENTS: environments} if environments else {}),
    }


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    columns = sample["columns"]
    extra = columns.get("extra_info") or columns
    added = deepcopy(_VERL_EXTRA_INFO)
    if messages := sample.get("messages"):
        added["num_turns"] = 1 + len([*groupby(each["role"] for each in messages)])
    return {
        "solution_str": sample["completion"],
        "ground_truth": builtin.ground_truth(columns),
        "data_source": columns.get("data_source"),
        "extra_info": extra | added if isinstance(extra, dict) else extra,
    }


def _awaited(values: Any) -> Any:
    """An async function's result. In verl's form, a call's samples are awaited together."""
    several = isinstance(values, list) and any(map(inspect.isawaitable, values))
    if not several and not inspect.isawaitable(values):
        return values

    async def alone(pending: Awaitable[Any]) -> Any:
        with ending_children():
            return await pending

    async def wait(pending: list[Awaitable[Any]]) -> list[Any]:
        import asyncio

        return await asyncio.gather(*map(alone, pending))

    results = event_loop().run_until_complete(wait(values if several else [values]))
    return results if several else results[0]


def _scores(value: Any) -> Scores:
    if not isinstance(value, dict):
        return {"score": _number(value)}
    if "score" not in value:
        raise TypeError(f"it returned a dict with no `score`: {value!r:.80}.")
    extras = {str(name): float(x) for name, x in value.items() if _is_number(x)}
    return {**extras, "score": _number(value["score"])}


def _plain(value: Any) -> Any:
    """The value as data that JSON can hold."""
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if _is_number(value) else str(value)


def _is_number(value: Any) -> bool:
    scalar = not isinstance(value, str) and not getattr(value, "ndim", 0)
    return scalar and hasattr(value, "__float__")


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if not _is_number(value):
        raise TypeError(f"it returned {value!r:.80} as a score, which must be a number or None.")
    return float(value)
