"""Loads a reward function, and calls it in the form that its signature asks for."""

import inspect
import math
import sys
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from runtime.rewards import builtin

# A sample holds `prompt`, `completion`, `ids` and `columns`.
Sample = dict[str, Any]
# `score`, NaN where there is none, and any other numbers that the function reports.
Scores = dict[str, float]

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
VERL_ARGUMENTS = ("solution_str", "ground_truth", "data_source", "extra_info")


class Function:
    def __init__(self, kind: str, source: str, member: str, *, reads_prompt: bool) -> None:
        self._call = _find(kind, source, member, reads_prompt)
        parameters = inspect.signature(self._call).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in named):
            raise TypeError(f"{member} is called by keyword, so its signature must have no `/`.")
        self.required = [p.name for p in named if p.default is p.empty]
        self._names = {p.name for p in named}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.form = "trl"
        # A decorator may hide the arguments, and leave only verl's name for the function.
        hidden = member == "compute_score" and not named and self._takes_all
        if "solution_str" in self._names or hidden:
            self.form = "verl"
        elif "solution_strs" in self._names:
            self.form = "verl_batch"
        elif not self._takes_all and not self._names & {"completions", "completion_ids"}:
            raise TypeError(
                f"{member}({', '.join(p.name for p in named)}) is called by keyword, and takes "
                "neither `completions` (TRL's form) nor `solution_str` (verl's)."
            )

    def __call__(self, samples: list[Sample]) -> list[Scores]:
        if self.form == "verl":
            values = [self._invoke(_verl_arguments(sample)) for sample in samples]
        elif self.form == "verl_batch":
            each = [_verl_arguments(sample) for sample in samples]
            values = self._invoke({f"{name}s": [a[name] for a in each] for name in VERL_ARGUMENTS})
        else:
            values = self._invoke(_trl_arguments(samples))
        values = _awaited(values)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise TypeError(
                f"it returned {values!r:.80}, and must return a list of {len(samples)} scores."
            )
        return [_scores(value) for value in values]

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        if not self._takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        return self._call(**arguments)


def _find(kind: str, source: str, member: str, reads_prompt: bool) -> Callable[..., Any]:
    if kind == "regex":
        return builtin.regex(source)
    if kind == "classifier":
        return builtin.classifier(source, member, reads_prompt=reads_prompt)
    if kind == "builtin":
        module: ModuleType = builtin
    else:
        module = _import_file(Path(source)) if kind == "file" else import_module(source)
    found = getattr(module, member, None)
    if not callable(found):
        there = [name for name, each in vars(module).items() if inspect.isfunction(each)]
        raise NameError(f"there is no function {member}; it has {', '.join(there) or 'none'}.")
    return found


@cache
def _import_file(path: Path) -> ModuleType:
    """As a script would be: it can import the files beside it."""
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _trl_arguments(samples: list[Sample]) -> dict[str, Any]:
    def completion(sample: Sample) -> Any:
        if isinstance(sample["prompt"], str):
            return sample["completion"]
        return [{"role": "assistant", "content": sample["completion"]}]

    return {
        **{name: [each["columns"][name] for each in samples] for name in samples[0]["columns"]},
        "prompts": [each["prompt"] for each in samples],
        "completions": [completion(each) for each in samples],
        "completion_ids": [each["ids"] for each in samples],
    }


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    columns = sample["columns"]
    return {
        **columns,
        "solution_str": sample["completion"],
        "ground_truth": builtin.ground_truth(columns),
        "data_source": columns.get("data_source"),
        "extra_info": columns.get("extra_info") or columns,
    }


def _awaited(values: Any) -> Any:
    """An async function's result. In verl's form, a call's samples are awaited together."""
    several = isinstance(values, list) and any(map(inspect.isawaitable, values))
    if not several and not inspect.isawaitable(values):
        return values

    async def wait(pending: list[Awaitable[Any]]) -> list[Any]:
        import asyncio

        return await asyncio.gather(*pending)

    results = _event_loop().run_until_complete(wait(values if several else [values]))
    return results if several else results[0]


@cache
def _event_loop() -> Any:
    """One for all calls: a function's HTTP client is bound to the loop that first used it."""
    import asyncio

    return asyncio.new_event_loop()


def _scores(value: Any) -> Scores:
    if not isinstance(value, dict):
        return {"score": _number(value)}
    if "score" not in value:
        raise TypeError(f"it returned a dict with no `score`: {value!r:.80}.")
    extras = {str(name): float(x) for name, x in value.items() if _is_number(x)}
    return {**extras, "score": _number(value["score"])}


def _is_number(value: Any) -> bool:
    return (
        hasattr(value, "__float__") and not isinstance(value, str) and not getattr(value, "ndim", 0)
    )


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if not _is_number(value):
        raise TypeError(f"it returned {value!r:.80} as a score, which must be a number or None.")
    return float(value)
