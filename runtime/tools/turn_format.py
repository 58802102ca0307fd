"""How a model writes a turn with calls, and how its chat template hands back their results."""

import json
import re
from contextlib import suppress
from typing import Any

from conf.errors import InputError
from conf.sections import Data
from runtime.data.alignment import Conversation
from runtime.data.chat import ChatTemplate
from runtime.data.rows import Message
from runtime.data.source import RowError
from runtime.data.tokenizer import Tokenizer
from runtime.data.tool_calls import read_calls
from runtime.tools.forms import Template, built_in_forms

# Marks the made-up call that results are rendered after.
_MARK = "q7k2x9w4"
_QUESTION = {"role": "user", "content": "Go."}


class TurnFormat:
    """Sampled ids are only read. A result's ids come from a made-up conversation, and not from the
    real one, whose earlier turns a template may write otherwise than they were sampled."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: list[int],
        data: Data,
        schemas: list[dict[str, Any]],
        own_form: Template | None,
    ) -> None:
        """`own_form` is the model's `response_template`. Raises if calls cannot be made."""
        from transformers import PreTrainedTokenizerFast

        if tokenizer.template is None:
            raise InputError(
                "Tools and environments need a chat template, and the model's tokenizer has none. "
                "Choose an instruct model, or set data.chat_template to a Jinja file."
            )
        self._tokenizer, self._end_tokens, self._schemas = tokenizer, end_tokens, schemas
        self._template = ChatTemplate(tokenizer, end_tokens, data)
        self._parser = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend)
        self._end = re.compile(f"(?:{self._template.end.pattern})")
        self._form: Template | None = None
        self._one_call = False
        if schemas:
            self._form = self._find_form(own_form)
            self._check_results()

    def prompt(self, messages: list[Message], variables: dict[str, Any]) -> tuple[str, list[int]]:
        text, _ = self._template.prompt(Conversation(messages, self._schemas or None, variables))
        return text, self._tokenizer.encode([text])[0]

    def parse(self, prefix: list[int], tokens: list[int]) -> tuple[Message, bool]:
        """A turn as a message, and whether it is malformed. It is then given as plain text."""
        if self._form:
            with suppress(Exception):  # The parser raises all kinds.
                return self._parse(self._form, prefix, tokens), False
        text = self._tokenizer.backend.decode(tokens[: -1 if self.is_end(tokens[-1]) else None])
        return {"role": "assistant", "content": text}, bool(self._form)

    def is_end(self, token: int) -> bool:
        return token in self._end_tokens

    def results(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        """The ids from the token that closes a turn, over its results, to the next turn's start."""
        calls = _calling(*(each["name"] for each in messages[: 1 if self._one_call else None]))
        named = [each | {"tool_call_id": _call_id(n)} for n, each in enumerate(messages)]
        conversation = Conversation([_QUESTION, calls, *named], self._schemas, variables)
        text, _ = self._template.prompt(conversation)
        if (mark := text.find(_MARK)) < 0 or not (end := self._end.search(text, mark)):
            raise RowError("it does not close a turn with calls by one of the model's end tokens.")
        return self._tokenizer.encode([text[end.start() :]])[0]

    def _parse(self, form: Template, prefix: list[int], tokens: list[int]) -> Message:
        parsed: Any = self._parser.parse_response(tokens, form, prefix=prefix, tools=self._schemas)
        message = {"role": "assistant", **parsed}
        message["content"] = re.sub(rf"{self._end.pattern}\Z", "", message.get("content") or "")
        if message.get("tool_calls"):
            message["tool_calls"] = read_calls(message["tool_calls"], "the turn")
        json.dumps(message, allow_nan=False, ensure_ascii=False).encode()  # It must be storable.
        return message

    def _find_form(self, own: Template | None) -> Template:
        """The form that reads a call back as the chat template writes it."""
        forms = {"own": own} if own else built_in_forms(self._end.pattern, self._header())
        turn = _calling(self._schemas[0]["function"]["name"])
        conversation = Conversation([_QUESTION, turn], self._schemas, {})
        for form in forms.values():
            with suppress(Exception):  # Templates and the parser raise all kinds.
                text, [span], _ = self._template.answers(conversation, 1, cut=True)
                parts = self._tokenizer.encode([text[: span.start], text[span.start :]])
                [call] = self._parse(form, *parts)["tool_calls"]
                if call["function"] == turn["tool_calls"][0]["function"]:
                    return form
        if own:
            raise InputError(
                "The model's response_template does not read a tool call back as its chat "
                "template writes it. Correct it in tokenizer_config.json, or set "
                "data.chat_template to the template that goes with it."
            )
        raise InputError(
            "The model's form of a tool call is unknown. Its tokenizer has no response_template, "
            f"and its chat template writes no call in the form of {', or of '.join(forms)}. Add a "
            "response_template to tokenizer_config.json, or set data.chat_template to a template "
            "with one of those forms. The tokenizer must also be able to spell a call."
        )

    def _header(self) -> str:
        """What the template writes between a message and the model's reasoning or answer."""
        try:
            text, _ = self.prompt([_QUESTION], {})
        except RowError:
            return ""
        after = text.rpartition(_QUESTION["content"])[2]
        return self._end.split(after)[-1].partition("<think>")[0].lstrip()

    def _check_results(self) -> None:
        name = self._schemas[0]["function"]["name"]
        results = [{"role": "tool", "name": name, "content": f"result{n}"} for n in range(2)]
        for self._one_call in (False, True):  # Llama's template refuses a turn with two calls.
            try:
                text = self._tokenizer.backend.decode(self.results(results, {}))
            except RowError as error:
                problem = str(error)
                continue
            if all(each["content"] in text for each in results):
                return
            problem = "it drops them."
        raise InputError(
            f"The chat template cannot hand a tool's results to the model: {problem} "
            "Set data.chat_template to one that can."
        )


def _calling(*names: str) -> Message:
    functions = ({"name": name, "arguments": {"mark": _MARK}} for name in names)
    calls = [
        {"id": _call_id(n), "type": "function", "function": each}
        for n, each in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _call_id(number: int) -> str:
    """Mistral's templates want nine letters or digits."""
    return f"call{number:05}"
