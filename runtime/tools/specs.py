"""Reads `generation.tools` and `generation.environment`."""

from dataclasses import replace
from pathlib import Path

from conf.errors import InputError
from conf.sections import Generation


def with_absolute_tools(generation: Generation) -> Generation:
    environment = generation.environment or None
    return replace(
        generation,
        tools=[_absolute("generation.tools", each, "NAME") for each in generation.tools],
        environment=environment and _absolute("generation.environment", environment, "CLASS"),
    )


def tool_files(generation: Generation) -> list[str]:
    specs = filter(None, [*generation.tools, generation.environment])
    return [each.rpartition(":")[0] for each in specs]


def _absolute(key: str, spec: str, member: str) -> str:
    file, _, name = spec.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InputError(f"{key}: {spec} must be FILE.py:{member}.")
    return f"{Path(file).expanduser().absolute()}:{name}"
