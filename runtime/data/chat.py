"""Chat templates, rendered as transformers renders them, and where their answers lie."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from conf.errors import InputError
from runtime.data.prefix import shared_length
from runtime.data.rows import Message
from runtime.data.source import RowError
from runtime.data.tokenizer import Tokenizer

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def with_template(tokenizer: Tokenizer, setting: str | None) -> Tokenizer:
    """Apply `data.chat_template`."""
    if setting is None:
        return tokenizer
    try:
        text = PLAIN_TEMPLATE if setting == "plain" else Path(setting).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template={setting} cannot be read: {error}.") from None
    return replace(tokenizer, template=text)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int] = ()) -> None:
        if tokenizer.template is None:
            raise RowError(
                "the row holds chat messages, and the model's tokenizer has no chat template. "
                "Set data.chat_template to a Jinja file, or to `plain`."
            )
        try:
            self._template = _environment().from_string(tokenizer.template, tokenizer.special)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template fails on its line {error.lineno}: {error}"
            ) from None
        backend = tokenizer.backend
        ends = [backend.id_to_token(each) for each in end_tokens]
        special = [
            each.content for each in backend.get_added_tokens_decoder().values() if each.special
        ]
        self._end = re.compile(_any_of(ends))
        self._closing = re.compile(rf"\s*(?:{_any_of([*ends, *special])})")

    def render(self, messages: list[Message], tools: Any = None, *, ask: bool = False) -> str:
        """`ask` adds the start of the assistant's next turn."""
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=ask
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"the chat template refuses the conversation: {error}") from None

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        if messages[-1]["role"] != "assistant":
            return self.render(messages, tools, ask=True)
        text, begun = self.render(messages, tools), messages[-1]["content"].strip()
        if not begun or begun not in text:
            raise RowError("the prompt ends with an answer that cannot be continued.")
        return text[: text.rindex(begun) + len(begun)]

    def answers(
        self, prompt: list[Message], response: list[Message], tools: Any = None
    ) -> tuple[str, list[range]]:
        """The conversation up to the end of its last answer, and the characters to learn: each
        answer in `response` with the token that closes it."""
        messages = prompt + response
        text = self.render(messages, tools)
        spans: list[range] = []
        for n in range(len(prompt), len(messages)):
            if messages[n]["role"] == "assistant" and messages[n].get("weight") != 0:
                spans.append(self._answer(text, messages[: n + 1], tools))
        if not spans:
            raise RowError("the conversation has no answer of the assistant to learn.")
        return text[: spans[-1].stop], spans

    def _answer(self, text: str, messages: list[Message], tools: Any) -> range:
        asked, answer = self.render(messages[:-1], tools, ask=True), messages[-1]
        content = answer["content"].strip()
        start = len(asked)
        if not text.startswith(asked):
            # Some templates write a turn in another way once it is not the last. The answer
            # starts where the text would change with it.
            blank = {**answer, "content": "\0"}
            start = self._start_by_content(text, [*messages[:-1], blank], content, tools)
        # The nearest end token bounds the search, as a later turn may quote this one.
        end = self._end.search(text, start)
        found = text.find(content, start, end.end() + len(content) if end else len(text))
        if found >= 0 and content and not answer.get("tool_calls"):
            closing = self._closing.match(text, found + len(content))
            if closing:
                return range(start, closing.end())
            return range(start, end.end() if end else found + len(content))
        if end:
            return range(start, end.end())
        return range(start, shared_length(self.render(messages, tools).rstrip(), text))

    def _start_by_content(self, text: str, marked: list[Message], content: str, tools: Any) -> int:
        before = self.render(marked, tools).partition("\0")[0]
        shared = shared_length(before, text)
        start = shared if shared == len(before) else text.find(content, shared)
        if start < 0:
            raise RowError("the chat template does not write the assistant's answer.")
        return start


class _Generation(Extension):
    """transformers' `{% generation %}` block, which only marks its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    return environment


def _any_of(texts: Iterable[str | None]) -> str:
    """A pattern that matches one of the texts, and nothing where there are none."""
    return "|".join(re.escape(each) for each in texts if each) or "(?!)"
