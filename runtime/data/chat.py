"""A model's chat template: what it makes of a conversation, and where the answers lie in that."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal

import jinja2
import tokenizers

from conf.errors import InputError, warn
from conf.sections import Data
from runtime.data.alignment import Aligned, Conversation, Outline, Piece, PieceKind, Place
from runtime.data.messages import SYSTEM_ROLES
from runtime.data.prefix import shared_length
from runtime.data.source import Note, RowError
from runtime.data.tokenizer import Tokenizer
from runtime.data.tool_calls import spellings

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)

# The option of `apply_chat_template` that leaves the text open for the model, if any.
Ending = Literal["add_generation_prompt", "continue_final_message", None]

# Its other options, which `chat_template_kwargs` may not set.
_OPTIONS = frozenset(
    {"add_generation_prompt", "continue_final_message", "chat_template", "tokenize", "messages"}
)
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_OTHER_TEMPLATE = "set data.chat_template to a template that writes it"
_RESPELLED = Note(
    "have tools or calls that the chat template would drop or garble in the usual spelling, "
    "and are given to it in the spelling that it reads"
)


def with_template(tokenizer: Tokenizer, setting: str | None) -> Tokenizer:
    """Apply `data.chat_template`."""
    return tokenizer if setting is None else replace(tokenizer, template=template_text(setting))


def template_text(setting: str) -> str:
    try:
        return PLAIN_TEMPLATE if setting == "plain" else Path(setting).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template={setting} cannot be read: {error}.") from None


def warn_of_a_foreign_template(tokenizer: Tokenizer, setting: str | None) -> None:
    """Warns if the tokenizer knows none of the special tokens that the template writes."""
    marks = re.findall(r"<[|｜][^<>|｜\s]+[|｜]>", str(tokenizer.template)) if setting else []
    if marks and all(tokenizer.backend.token_to_id(mark) is None for mark in marks):
        warn(
            f"data.chat_template={setting} writes marks such as {marks[0]}, and the "
            "tokenizer has a token for none of them. Choose a template of the model's own family."
        )


def printed_date(tokenizer: Tokenizer, settings: Data) -> date | None:
    """The date that the template sees, if it asks for one."""
    given = settings.template_date
    try:
        day = date.fromisoformat(given) if given else date.today()
    except ValueError:
        raise InputError(f"data.template_date={given} must be a date, as 2025-01-31.") from None
    return day if "strftime_now" in str(tokenizer.template) else None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Iterable[int], settings: Data) -> None:
        if tokenizer.template is None:
            raise RowError(
                "the row holds chat messages, and the model's tokenizer has no chat template. "
                "Set data.chat_template to a Jinja file, or to `plain`."
            )
        from transformers import PreTrainedTokenizerFast  # Importing it takes a second.

        source, day = tokenizer.template, printed_date(tokenizer, settings)
        named = source if isinstance(source, dict) else {"default": source}
        # It only renders, so it needs no copy of the vocabulary.
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE())
        )
        self._renderer.chat_template = {name: _dated(text, day) for name, text in named.items()}
        self._added_lines = int(day is not None)
        self._words = set(re.findall(r"\w+", " ".join(named.values())))
        self._special, self._variables = tokenizer.special, settings.chat_template_kwargs
        self._outline = lru_cache(maxsize=64)(self._apply_to_json)
        backend = tokenizer.backend
        ends = [backend.id_to_token(each) for each in end_tokens]
        added = backend.get_added_tokens_decoder().values()
        self.end = re.compile(_any_of(ends))
        self._closing = re.compile(rf"\s*(?:{_any_of(t.content for t in added if t.special)})")

    def render(self, conversation: Conversation) -> str:
        return self._best(conversation, None)[1].text

    def prompt(self, conversation: Conversation) -> tuple[str, frozenset[Note]]:
        """The text to generate after. A last message of the assistant is continued."""
        begun = conversation.messages[-1]["role"] == "assistant"
        ending: Ending = "continue_final_message" if begun else "add_generation_prompt"
        _, aligned, notes = self._best(conversation, ending)
        last = len(conversation.messages) - begun
        return aligned.text, frozenset(notes + [_loss(each, last) for each in aligned.lost])

    def answers(
        self, conversation: Conversation, first: int, *, cut: bool
    ) -> tuple[str, list[range], frozenset[Note]]:
        """The text, and the characters to learn: each answer from message `first` on, with the
        token that closes it. `cut` leaves out what follows the last one."""
        conversation, whole, notes = self._best(conversation, None)
        learned = [
            n
            for n, message in enumerate(conversation.messages)
            if n >= first and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not learned:
            raise RowError("the conversation has no answer of the assistant to learn.")
        last = learned[-1]
        lost = {each.kind for each in whole.lost if each.message == last}
        if PieceKind.ANSWER in lost and all(each.message != last for each in whole.places):
            raise RowError(f"the chat template drops the assistant's answer: {_OTHER_TEMPLATE}.")
        spans = [span for n in learned for span in self._spans(conversation, n, whole)]
        notes += [_loss(each, last) for each in whole.lost if each.message <= last or not cut]
        return whole.text[: spans[-1].stop if cut else None], spans, frozenset(notes)

    def _best(
        self, conversation: Conversation, ending: Ending
    ) -> tuple[Conversation, Aligned, list[Note]]:
        """The first spelling of the tool calls of which the template drops the least."""
        tried: list[tuple[Conversation, Aligned, list[Note]]] = []
        refusals = []
        for messages, tools in spellings(conversation.messages, conversation.tools):
            spelled = Conversation(messages, tools, conversation.variables)
            try:
                aligned = self._align(spelled, ending)
            except RowError as error:
                refusals.append(error)
                continue
            tried.append((spelled, aligned, [_RESPELLED] if tried else []))
            if not aligned.lost:
                break
        if not tried:
            raise refusals[0]
        spelled, aligned, notes = min(tried, key=lambda each: len(each[1].lost))
        for name in {*self._variables, *conversation.variables} - self._words:
            notes.append(Note(f"set {name!r} in chat_template_kwargs, which the template ignores"))
        return spelled, aligned, notes

    def _start(self, conversation: Conversation, n: int, whole: Aligned) -> int:
        """Where an answer's loss starts: after as much of the generation prompt as is there."""
        before = replace(conversation, messages=conversation.messages[:n])
        text, asked = whole.text, self._apply(before, "add_generation_prompt")
        # Some templates move a later system message to the top.
        roles = [each["role"] for each in conversation.messages]
        ahead = (p for p in whole.places if p.message >= n and roles[p.message] not in SYSTEM_ROLES)
        limit = next((each.start for each in ahead), len(text))
        if text.startswith(asked):
            return min(len(asked), limit)
        # Some templates rewrite earlier turns, so only what follows the last piece is compared.
        earlier = {each.piece: each.stop for each in whole.places if each.stop <= limit}
        places = self._align(before, "add_generation_prompt").places
        anchor = next((each for each in reversed(places) if each.piece in earlier), None)
        at, header = (earlier[anchor.piece], asked[anchor.stop :]) if anchor else (0, asked)
        shared = header[: shared_length(header, text[at:limit])]
        return max([at + len(_HALF_A_TAG.sub("", shared)), *earlier.values()])

    def _spans(self, conversation: Conversation, n: int, whole: Aligned) -> Iterator[range]:
        """An answer's spans of text: one, unless the template puts tool results within it."""
        start, runs = self._start(conversation, n, whole), _runs(whole, n)
        if not runs:
            yield range(start, self._stop(conversation, n, whole, None, start))
        for run in runs:
            stop = self._stop(conversation, n, whole, run[-1].piece, run[-1].stop)
            yield range(start if run is runs[0] else run[0].start, stop)

    def _stop(
        self, conversation: Conversation, n: int, whole: Aligned, piece: int | None, at: int
    ) -> int:
        """After the end token that follows `piece`, which ends `at`; or else after what closes
        the turn."""
        text, calls = whole.text, conversation.messages[n].get("tool_calls")
        later = (each.start for each in whole.places if each.message > n and each.start >= at)
        limit = next(later, len(text))
        # The last call's arguments follow its name, and may quote an end token.
        quoted = len(self.end.findall(str(calls[-1]["function"]["arguments"]))) if calls else 0
        if end := next(islice(self.end.finditer(text, at, limit), quoted, None), None):
            return end.end()
        if not calls and (closing := self._closing.match(text, at, limit)):
            return closing.end()
        ended = self._align(replace(conversation, messages=conversation.messages[: n + 1]), None)
        there = next((each.stop for each in ended.places if each.piece == piece), None)
        if there is None:
            return max(at, min(shared_length(ended.text.rstrip(), text), limit))
        return at + shared_length(ended.text[there:].rstrip(), text[at:limit])

    def _align(self, conversation: Conversation, ending: Ending) -> Aligned:
        text, outline = self._apply(conversation, ending), Outline(conversation)
        marked = outline.marked
        key = json.dumps([marked.messages, marked.tools, marked.variables], default=str)
        return outline.align(text, self._outline(key, ending))

    def _apply_to_json(self, conversation: str, ending: Ending) -> str:
        return self._apply(Conversation(*json.loads(conversation)), ending)

    def _apply(self, conversation: Conversation, ending: Ending) -> str:
        messages, variables = conversation.messages, self._variables | conversation.variables
        if reserved := _OPTIONS.intersection(variables):
            raise RowError(f"chat_template_kwargs may not set {min(reserved)}; remove it.")
        options = {"tools": conversation.tools, **self._special, **variables}
        if ending:
            options[ending] = True
        try:
            return self._renderer.apply_chat_template(messages, tokenize=False, **options)
        except jinja2.TemplateSyntaxError as error:
            line = error.lineno - self._added_lines
            raise InputError(f"The chat template fails on its line {line}: {error}") from None
        except Exception as error:  # A template is a program, and may raise anything.
            if str(error).startswith("continue_final_message"):
                raise RowError(
                    "the prompt ends with an answer that cannot be continued, as the chat "
                    f"template drops some of it: {_OTHER_TEMPLATE}."
                ) from None
            raise RowError(f"the chat template refuses the conversation: {error}") from None


def _dated(template: str, day: date | None) -> str:
    """transformers' `strftime_now` reads the clock, and no function can be passed in its place.
    A macro of that name hides it."""
    if day is None:
        return template
    codes = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filters = "".join(f" | replace('{code}', {json.dumps(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _runs(aligned: Aligned, message: int) -> list[list[Place]]:
    """A message's pieces, split where a later message comes between. Only a piece's first place
    counts, as a tool's result may repeat the call's name."""
    runs: list[list[Place]] = [[]]
    seen = set()
    for each in aligned.places:
        if each.message == message and each.piece not in seen:
            seen.add(each.piece)
            runs[-1].append(each)
        elif each.message > message and runs[-1]:
            runs.append([])
    return [each for each in runs if each]


def _loss(piece: Piece, last_answer: int) -> Note:
    what, remedy = str(piece.kind), _OTHER_TEMPLATE
    if piece.kind is PieceKind.REASONING and piece.message < last_answer:
        what = "the reasoning of earlier turns"
        remedy += ", or give each answer a row that ends with it"
    elif piece.kind is PieceKind.REASONING:
        what = "the answer's reasoning"
        remedy += ", such as one of TRL's *_training.jinja, or move it into or out of `content`"
    return Note(f"lose {what}, which the chat template drops", f"To keep that, {remedy}.")


def _any_of(texts: Iterable[str | None]) -> str:
    """A pattern that matches one of the texts, and nothing where there are none."""
    return "|".join(re.escape(each) for each in texts if each) or "(?!)"
