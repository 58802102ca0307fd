"""The user's Python files in an algorithm: its `module`, and a call's `fn: FILE.py:NAME`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.errors import InputError


def split_function(fn: str) -> tuple[str, str]:
    """The file and the name in a call's `fn`. The file is empty for a function of the module."""
    file, _, name = fn.rpartition(":")
    return file, name


def function_files(algorithm: Mapping[str, Any]) -> list[str]:
    files = (split_function(call["fn"])[0] for call in _calls_with_fn(algorithm).values())
    return [file for file in dict.fromkeys(files) if file]


def locate_files(algorithm: dict[str, Any], folders: list[Path]) -> None:
    """Make the paths absolute."""
    if (module := str(algorithm.get("module", ""))).endswith(".py"):
        algorithm["module"] = _locate(module, folders, f"algorithm.module={module}")
    for call_name, call in _calls_with_fn(algorithm).items():
        file, name = split_function(fn := call["fn"])
        where = f"algorithm.calls.{call_name}.fn={fn}"
        if file.endswith(".py") and name.isidentifier():
            call["fn"] = f"{_locate(file, folders, f'{where}: {file}')}:{name}"
        elif ":" in fn or fn.endswith(".py"):
            raise InputError(f"{where} must be FILE.py:NAME, or a name in algorithm.module.")


def _locate(file: str, folders: list[Path], what: str) -> str:
    places = [base for folder in folders for base in (folder / "algorithm", folder)]
    found = [base / file for base in [*places, Path.cwd()] if (base / file).is_file()]
    if not found:
        raise InputError(f"{what} is not beside the algorithm's YAML file.")
    return str(found[0])


def _calls_with_fn(algorithm: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Calls of another form are left to the graph, which refuses them."""
    calls = algorithm.get("calls")
    return {
        name: call
        for name, call in (calls.items() if isinstance(calls, dict) else ())
        if isinstance(call, dict) and isinstance(call.get("fn"), str)
    }
