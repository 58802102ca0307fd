"""`toolkit.run` and `toolkit.estimate`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from conf.errors import InputError
from toolkit.api.process import call_command
from toolkit.api.results import PlanEstimate, RunResult
from toolkit.plan import listed_keys
from toolkit.run_folder.metrics import read_journal
from toolkit.run_folder.run import Run

_CONFIG_FLAGS = ("--config-dir", "-cd", "--config-name", "-cn")


def run(*overrides: str | Path) -> RunResult:
    """Launches or resumes a run, with the arguments of `python -m toolkit.launch`.

    A local run has ended when this returns. A Slurm job has been queued, or with "wait=true" has
    ended. Bad input raises `InputError`; a run that fails is returned with `state == "failed"`.
    """
    summary = call_command("launch", _checked("run", overrides, "--resume"))
    folder = Run(summary["run_dir"])
    more = {
        "metrics": folder.read_metrics(),
        "evaluations": list(read_journal(folder.evaluations)),
        "plan": summary.get("plan") and _with_summary(summary["plan"]),
    }
    return msgspec.convert(_with_summary(summary) | more, RunResult, dec_hook=_as_path)


def estimate(*overrides: str | Path) -> PlanEstimate:
    """Searches or prices a plan, with the arguments of `python -m toolkit.plan`.

    Nothing is submitted. Bad input, or a job that cannot fit, raises `InputError`.
    """
    arguments = _checked("estimate", overrides, "--save", "--picture")
    for key in listed_keys(arguments):
        raise InputError(f"toolkit.estimate returns one plan. Call it for each value of {key}.")
    return msgspec.convert(_with_summary(call_command("plan", arguments)), PlanEstimate)


def _checked(function: str, overrides: Sequence[object], *own_flags: str) -> list[str]:
    """The overrides as text. Flags such as --multirun and --help have no single result."""
    arguments, flags = [], (*_CONFIG_FLAGS, *own_flags)
    for each in overrides:
        if not isinstance(each, str | os.PathLike):
            raise InputError(
                f"toolkit.{function} takes each override as a string of its own, as in "
                f'toolkit.{function}("algorithm=grpo", "train.lr=2e-6"), not {each!r:.80}.'
            )
        arguments.append(os.fspath(each))
    for each, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if each.startswith("-") and (flag := each.partition("=")[0]) not in flags:
            raise InputError(
                f"toolkit.{function} does not take {flag}. It takes KEY=VALUE, and the flags "
                f"{', '.join(name for name in flags if name.startswith('--'))}."
            )
        if each in flags and following.startswith("-"):
            raise InputError(f"{each} needs a value, as the next argument.")
    return arguments


def _with_summary(summary: dict[str, Any]) -> dict[str, Any]:
    return summary | {"summary": summary}


def _as_path(_: type, text: str) -> Path:
    return Path(text)
