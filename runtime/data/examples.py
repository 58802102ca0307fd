"""Turns a row in any of the usual forms into a prompt and its answers."""

import json
from dataclasses import dataclass
from typing import Any

from conf.data_keys import Data
from runtime.data.columns import Columns, cell, choose_columns, plain_name
from runtime.data.messages import text_or_messages
from runtime.data.prefix import shared_length
from runtime.data.rows import Message, Prompt
from runtime.data.source import RowError
from search.plan.graph import RESPONSES_PER_ROW

_TRANSCRIPT_TURN = "\n\nAssistant:"


@dataclass(frozen=True, slots=True)
class Example:
    """All text, or all messages. An empty prompt means that the whole text is learned."""

    prompt: Prompt
    responses: tuple[Any, ...]
    tools: Any = None


def as_row(value: Any) -> dict[str, Any]:
    """A bare text or a bare conversation is a row of one column."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    raise RowError(f"a row must be an object or a text, not {json.dumps(value)}.")


class ExampleReader:
    """Reads the rows of one file, as `prompts`, `completions` or `pairs`."""

    def __init__(self, form: str, settings: Data, *, has_template: bool) -> None:
        self._form, self._settings, self._has_template = form, settings, has_template
        self._columns: Columns | None = None

    def read(self, row: dict[str, Any]) -> Example:
        self._columns = columns = self._columns or choose_columns(row, self._form, self._settings)
        responses = [_response(row, name) for name in columns.responses]
        prompt = self._prompt(row, columns.prompt) if columns.prompt else None
        if prompt is None or _repeat_the_prompt(responses):
            prompt, responses = _split_shared_start(responses)
        elif not responses and self._form == "completions":
            prompt, responses = _split_at_first_answer(prompt)
        elif not responses and plain_name(columns.prompt or "") != "prompt":
            # In `prompt` itself, a last message of the assistant is a start to continue from.
            prompt = _without_last_answer(prompt)
        responses = responses[: RESPONSES_PER_ROW[self._form]]
        if not prompt and not responses:
            raise RowError("the prompt is empty.")
        plain = all(isinstance(each, str) for each in (prompt, *responses))
        if plain and not (prompt and (self._settings.as_chat or self._settings.system_prompt)):
            return Example(prompt, tuple(responses))
        messages = self._with_system(_as_messages(prompt, "user"), row)
        answers = tuple(_as_messages(each, "assistant") for each in responses)
        return Example(messages, answers, _tools(row))

    def _prompt(self, row: dict[str, Any], column: str) -> Prompt:
        prompt = text_or_messages(cell(row, column), column)
        if isinstance(prompt, str) and plain_name(column) == "instruction":
            prompt = self._alpaca(prompt, row)
        if isinstance(prompt, str):
            empty = not prompt.strip()
        else:
            asked = [m for m in prompt if m["role"] == "user"] or prompt
            empty = not any(m["content"].strip() for m in asked)
        if empty:
            raise RowError(f"the prompt ({column!r}) is empty.")
        return prompt

    def _alpaca(self, instruction: str, row: dict[str, Any]) -> Prompt:
        parts = (instruction, cell(row, "input"), cell(row, "context"))
        text = "\n\n".join(str(part) for part in parts if part not in (None, ""))
        history = cell(row, "history") or []
        if not isinstance(history, list) or any(
            type(t) is not list or len(t) != 2 for t in history
        ):
            raise RowError("'history' must be a list of [question, answer] pairs.")
        if not self._has_template and not history:
            return text + "\n\n"
        turns = [str(each) for turn in history for each in turn] + [text]
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]

    def _with_system(self, messages: list[Message], row: dict[str, Any]) -> list[Message]:
        system = cell(row, "system") or self._settings.system_prompt
        if not isinstance(system, str) or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]


def _response(row: dict[str, Any], column: str) -> Prompt:
    value = cell(row, column)
    if type(value) in (int, float) and value == value:  # pandas writes an empty cell as NaN.
        return str(value)
    return text_or_messages(value, column)


def _as_messages(value: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _tools(row: dict[str, Any]) -> Any:
    tools = row.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError):
        raise RowError("'tools' must be a list of tool descriptions, or its JSON.") from None


def _repeat_the_prompt(responses: list[Prompt]) -> bool:
    """Many pair sets give a prompt column, and also each whole conversation."""
    starts = (each[0]["role"] if isinstance(each, list) else None for each in responses)
    return bool(responses) and all(role in ("system", "user") for role in starts)


def _split_shared_start(wholes: list[Any]) -> tuple[Prompt, list[Prompt]]:
    if len({type(each) for each in wholes}) > 1:
        raise RowError("one answer is text and the other is a list of messages.")
    if len(wholes) == 1:
        return _split_at_first_answer(wholes[0])
    if isinstance(wholes[0], str):
        shared = wholes[0][: shared_length(*wholes)]
        if _TRANSCRIPT_TURN in shared:
            cut = shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)
        else:
            cut = max(shared.rfind(" "), shared.rfind("\n"), 0)
    else:
        cut = shared_length(wholes[0][:-1], wholes[1][:-1])
        if not cut:
            raise RowError("the chosen and the rejected conversation start with no shared prompt.")
    return wholes[0][:cut], [each[cut:] for each in wholes]


def _split_at_first_answer(whole: Prompt) -> tuple[Prompt, list[Prompt]]:
    if isinstance(whole, str):
        return "", [whole]
    for n, message in enumerate(whole):
        if n and message["role"] == "assistant":
            return whole[:n], [whole[n:]]
    raise RowError("the conversation has no answer of the assistant to learn.")


def _without_last_answer(prompt: Prompt) -> Prompt:
    while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    return prompt
