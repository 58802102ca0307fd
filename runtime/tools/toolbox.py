"""The user's tools and environment in TRL's forms, as a worker process holds them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

from runtime.rewards.child import do_without_torch, event_loop
from runtime.rewards.environments import snapshot
from runtime.rewards.imports import import_file

_NOT_TOOLS = ("reset", "get_reward")


class ResultTooLargeError(Exception):
    """A type of its own, as the log shows one error of each type for a tool."""


class Toolbox:
    """Its public methods are a worker's jobs. It has at most one instance of the environment."""

    def __init__(
        self, tools: list[str], environment: str | None, max_bytes: int, keeps_state: bool
    ) -> None:
        """`keeps_state` says that reward functions will want the environment's attributes."""
        self._spec, self._max_bytes, self._keeps_state = environment, max_bytes, keeps_state
        functions = [_load("generation.tools", each) for each in tools]
        for spec, function in zip(tools, functions, strict=True):
            if inspect.isclass(function):
                raise TypeError(
                    f"generation.tools: {spec} is no function. A class goes in "
                    "generation.environment."
                )
            if not inspect.isroutine(inspect.unwrap(function)):
                raise TypeError(
                    f"generation.tools: {spec} is no function. Write one that calls it."
                )
        self._functions = {function.__name__: function for function in functions}
        self._class = _load("generation.environment", environment) if environment else None
        self._instance: Any = None
        self._methods: list[str] = []
        if environment:
            _check_environment(environment, self._class)
            names = (name for name, _ in inspect.getmembers(self._class, inspect.isfunction))
            self._methods = [n for n in names if not n.startswith("_") and n not in _NOT_TOOLS]
        listed = [*(function.__name__ for function in functions), *self._methods]
        if twice := [name for name in listed if listed.count(name) > 1]:
            raise ValueError(f"two tools are named {twice[0]}. Rename one.")
        for name, tool in self._tools().items():
            if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
                raise TypeError(
                    f"the tool {name} yields, and must return its result.{self._hint(name)}"
                )

    def describe(self) -> dict[str, Any]:
        """The tools' JSON schemas. The worker is of no further use, as it can import no torch."""
        do_without_torch()
        from transformers.utils.chat_template_utils import get_json_schema

        schemas = []
        for name, tool in self._tools().items():
            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:
                cause, hint = str(error).rstrip(".!"), self._hint(name)
                raise ValueError(
                    f"the tool {name} needs type hints and a Google docstring: {cause}.{hint}"
                ) from None
        return {"schemas": schemas, "rewards": hasattr(self._class, "get_reward")}

    def reset(self, row: dict[str, Any]) -> dict[str, Any]:
        assert self._class
        self._instance = self._class()
        parameters = inspect.signature(self._instance.reset).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        observation = self._run(self._instance.reset, row)
        if not (observation is None or isinstance(observation, str) or _is_blocks(observation)):
            raise TypeError(f"reset() must return text or None, not {observation!r:.80}.")
        return {"observation": _text(observation or ""), "state": self._state()}

    def call(self, name: str, arguments: Any) -> str:
        tool = getattr(self._instance, name) if name in self._methods else self._functions[name]
        text = _text(self._run(tool, arguments))
        if (size := len(text.encode())) > self._max_bytes:
            raise ResultTooLargeError(
                f"The result has {size} bytes, over the limit of {self._max_bytes} "
                "(generation.tool_max_bytes)."
            )
        return text

    def finish(self) -> dict[str, Any]:
        try:
            reward = self._run(getattr(self._instance, "get_reward", lambda: None), {})
            if not (reward is None or hasattr(reward, "__float__")):
                raise TypeError(f"get_reward() must return a number or None, not {reward!r:.80}.")
            return {"reward": reward if reward is None else float(reward), "state": self._state()}
        finally:
            self._instance = None

    def _state(self) -> dict[str, Any] | None:
        return snapshot(self._instance, self._spec) if self._spec and self._keeps_state else None

    def _tools(self) -> dict[str, Callable[..., Any]]:
        return self._functions | {name: self._unmade(name) for name in self._methods}

    def _hint(self, name: str) -> str:
        return " A method whose name starts with _ is no tool." if name in self._methods else ""

    def _unmade(self, name: str) -> Callable[..., Any]:
        """A method with no instance, which may need a compute node to be made."""
        method: Callable[..., Any] = getattr(self._class, name)
        static = isinstance(inspect.getattr_static(self._class, name), staticmethod)
        return method if static else MethodType(method, self)

    def _run(self, function: Callable[..., Any], arguments: Any) -> Any:
        result = function(**arguments)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError("The function yields, and must return its result.")
        return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _load(key: str, spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    if not Path(file).is_file():
        raise FileNotFoundError(f"{key}: there is no file {file}.")
    module = import_file(Path(file))
    if not hasattr(module, name):
        own = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
        raise NameError(f"{key}: {file} has no {name}, only {', '.join(own) or 'imports'}.")
    return getattr(module, name)


def _check_environment(spec: str, found: Any) -> None:
    if not inspect.isclass(found):
        raise TypeError(
            f"generation.environment={spec} is no class with reset(). In place of a factory, "
            "write a subclass that needs no arguments."
        )
    if not hasattr(found, "reset"):
        raise TypeError(f"generation.environment={spec} needs a method reset(self, **row).")
    try:
        inspect.signature(found.__init__).bind(None)
    except TypeError as error:
        raise TypeError(
            f"generation.environment={spec} cannot be made with no arguments: {error}. "
            "Write a subclass that needs none."
        ) from None


def _is_blocks(value: Any) -> bool:
    """Whether it is a message's content as a list of text blocks."""
    blocks = value if isinstance(value, list) else []
    return bool(blocks) and all(
        isinstance(each, dict) and each.get("type") == "text" and "text" in each for each in blocks
    )


def _text(value: Any) -> str:
    """Text that a tokenizer takes: half of a character becomes a question mark."""
    text = "".join(str(each["text"]) for each in value) if _is_blocks(value) else str(value)
    return text.encode(errors="replace").decode()
