"""Turns a row in any of the usual forms into a prompt and its answers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from conf.sections import Data
from runtime.data.alignment import leaves
from runtime.data.columns import Columns, cell, choose_columns, has_prompt, plain_name
from runtime.data.messages import parse_cell, text_or_messages
from runtime.data.prefix import shared_length
from runtime.data.rows import Message, Prompt
from runtime.data.source import Note, RowError, as_typed
from search.plan.graph import RESPONSES_PER_ROW

_TRANSCRIPT_TURN = "\n\nAssistant:"
_QUESTIONS = ("question", "problem", "query")
_SYSTEM = ("system", "system_prompt")
# Columns whose text is usually meant for the model, and those that only a chat template can use.
_BESIDE_A_PROMPT = (
    *("context", "contexts", "passage", "passages", "document", "documents", "article"),
    *("choices", "options", "instruction", "input", "history"),
)
_FOR_A_TEMPLATE = (*_SYSTEM, "tools", "functions", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its answers, all text or all messages. With no prompt, all is learned."""

    prompt: Prompt
    responses: tuple[Any, ...]
    tools: Any = None
    # The row's `chat_template_kwargs`.
    variables: dict[str, Any] = field(default_factory=dict)
    # What the model will not see of the row.
    notes: tuple[Note, ...] = ()


def as_row(value: Any) -> dict[str, Any]:
    """A bare text or a bare conversation is a row of one column."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"text" if isinstance(value, str) else "messages": value}
    raise RowError(f"a row must be an object or a text, not {json.dumps(value)}.")


def template_inputs(row: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A row's tools and `chat_template_kwargs`, which a table holds as JSON."""
    return _template_inputs(_filled(row))


class ExampleReader:
    """Reads the rows of one file, as `prompts`, `completions` or `pairs`."""

    def __init__(
        self, form: str, settings: Data, *, has_template: bool, observed: bool = False
    ) -> None:
        """`observed` says that an environment adds to each prompt, which may so be empty."""
        self._observed = observed
        self._form, self._settings, self._has_template = form, settings, has_template
        self._columns: Columns | None = None

    def read(self, row: dict[str, Any]) -> Example:
        if self._observed and not (self._settings.prompt_key or has_prompt(row)):
            row = row | {"prompt": ""}
        self._columns = columns = self._columns or choose_columns(row, self._form, self._settings)
        responses = [_response(row, name) for name in columns.responses]
        # Whatever uses one of these takes it out, and the rest may be reported.
        others = _filled(row)
        for name in (columns.prompt, *columns.responses):
            others.pop(plain_name(name or ""), None)
        prompt = self._prompt(row, columns.prompt, others) if columns.prompt else None
        if prompt is None or _repeat_the_prompt(responses):
            prompt, responses = _split_shared_start(responses)
        elif not responses and self._form == "completions":
            prompt, responses = _split_at_first_answer(prompt)
        elif not responses and plain_name(columns.prompt or "") != "prompt":
            # In `prompt` itself, a last message of the assistant is a start to continue from.
            prompt = _without_last_answer(prompt)
        responses = responses[: RESPONSES_PER_ROW[self._form]]
        if self._observed:
            prompt = _as_messages(prompt, "user")
        if not prompt and not responses:
            raise RowError("the prompt is empty.")
        plain = all(isinstance(each, str) for each in (prompt, *responses))
        if plain and not (prompt and (self._settings.as_chat or self._settings.system_prompt)):
            return Example(prompt, tuple(responses), notes=_left_out(others, prompt, responses))
        messages = self._with_system(_as_messages(prompt, "user"), others)
        answers = tuple(_as_messages(each, "assistant") for each in responses)
        tools, variables = _template_inputs(others)
        return Example(messages, answers, tools, variables, _left_out(others, messages, answers))

    def _prompt(self, row: dict[str, Any], column: str, others: dict[str, Any]) -> Prompt:
        prompt = text_or_messages(cell(row, column), column)
        if isinstance(prompt, str) and plain_name(column) == "instruction":
            prompt = self._alpaca(prompt, others)
        elif isinstance(prompt, str) and plain_name(column) in _QUESTIONS and prompt.strip():
            prompt = self._with_context(prompt, others)
        if isinstance(prompt, str):
            empty = not prompt.strip()
        else:
            asked = [m for m in prompt if m["role"] == "user"] or prompt
            empty = not any((m["content"] or "").strip() for m in asked)
        if empty and not self._observed:
            raise RowError(f"the prompt ({column!r}) is empty.")
        return prompt

    def _with_context(self, question: str, others: dict[str, Any]) -> str:
        context = others.get("context")
        if self._settings.prompt_key or not isinstance(context, str) or context in question:
            return question
        return f"{context}\n\n{question}"

    def _alpaca(self, instruction: str, others: dict[str, Any]) -> Prompt:
        parts = (instruction, others.pop("input", ""), others.pop("context", ""))
        text = "\n\n".join(as_typed(part) for part in parts if part != "")
        history = others.pop("history", [])
        if not isinstance(history, list) or any(
            type(t) is not list or len(t) != 2 for t in history
        ):
            raise RowError("'history' must be a list of [question, answer] pairs.")
        if not self._has_template and not history:
            return text + "\n\n"
        turns = [as_typed(each) for turn in history for each in turn] + [text]
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]

    def _with_system(self, messages: list[Message], others: dict[str, Any]) -> list[Message]:
        system = next((others[n] for n in _SYSTEM if n in others), self._settings.system_prompt)
        if not isinstance(system, str) or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]


def _response(row: dict[str, Any], column: str) -> Prompt:
    value = cell(row, column)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value == value:
        return as_typed(value)
    return text_or_messages(value, column)


def _as_messages(value: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    """The cells that are not empty, by their plain names. pandas writes an empty one as NaN."""
    return {
        plain_name(name): value
        for name, value in row.items()
        if value == value and value not in (None, "", [], {})
    }


def _template_inputs(cells: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Removes the tools and the template's variables from `cells`, and returns them."""
    tools = _tools(cells.pop("tools", None))
    if not tools and "functions" in cells:
        with suppress(RowError):  # Sets of code use this name for other things.
            tools = _tools(cells["functions"])
            del cells["functions"]
    variables = cells.pop("chat_template_kwargs", None)
    variables = _from_json(variables, dict, "'chat_template_kwargs' must be an object")
    return tools or None, {k: v for k, v in (variables or {}).items() if v is not None}


def _tools(value: Any) -> list[dict[str, Any]]:
    listed = _from_json(value, list, "'tools' must be a list of tool descriptions") or []
    return [_from_json(each, dict, "each of 'tools' must be an object") for each in listed]


def _from_json(value: Any, kind: type, rule: str) -> Any:
    parsed = parse_cell(value) if isinstance(value, str) else value
    if value in (None, "null") or isinstance(parsed, kind):
        return parsed
    raise RowError(f"{rule}, or its JSON.")


def _left_out(
    others: dict[str, Any], prompt: Prompt, answers: Sequence[Prompt]
) -> tuple[Note, ...]:
    """The columns that seem meant for the model, and whose text it does not get."""
    plain = isinstance(prompt, str)
    texts = [m["content"] or "" for each in (prompt, *answers) for m in _as_messages(each, "user")]
    notes = []
    for name, value in others.items():
        if name not in _BESIDE_A_PROMPT and name not in _FOR_A_TEMPLATE:
            continue
        parts = [*leaves(value)] or [as_typed(value)]
        if not all(any(part.strip() in text for text in texts) for part in parts):
            remedy = "To use it, write it into the prompt's column."
            if plain and name in _FOR_A_TEMPLATE:
                remedy = "A chat template uses it: set data.as_chat=true."
            notes.append(Note(f"have a column {name!r} that the model does not see", remedy))
    return tuple(notes)


def _repeat_the_prompt(responses: list[Prompt]) -> bool:
    """Whether each answer starts with the prompt again, as in many sets of pairs."""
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
