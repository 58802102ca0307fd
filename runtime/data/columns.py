"""Which columns of a file hold the prompt and the answers."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from conf.errors import suggestion
from conf.sections import Data
from runtime.data.source import RowError

# In order of preference.
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = (
    *("prompt", *CONVERSATIONS, "instruction", "question", "problem"),
    *("query", "prompts", "input", "text"),
)
RESPONSES = ("completion", "response", "output", "answer", "solution", "target", "chosen")


@dataclass(frozen=True, slots=True)
class Columns:
    # None where it is the shared start of a pair.
    prompt: str | None
    # Empty where the prompt's column holds the answer too, or none is needed.
    responses: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Ground Truth`, `groundTruth` and `ground_truth` are one column."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s-]+", "_", words).lower()


def known_names(settings: Data) -> set[str]:
    """Names by which a table's header is told from a title above it."""
    if settings.prompt_key:
        return {plain_name(settings.prompt_key)}
    return {*PROMPTS, plain_name(settings.chosen_key or "chosen")}


def cell(row: dict[str, Any], name: str) -> Any:
    """A column's value, or None. `extra_info.answer` reaches into a column."""
    if name in row:
        return row[name]
    for each, value in row.items():
        if plain_name(each) == plain_name(name):
            return value
    outer, dot, inner = name.partition(".")
    value = cell(row, outer) if dot else None
    return cell(value, inner) if isinstance(value, dict) else None


def has_prompt(row: dict[str, Any]) -> bool:
    return any(plain_name(name) in (*PROMPTS, "chosen") for name in row)


def choose_columns(row: dict[str, Any], form: str, settings: Data) -> Columns:
    """A file's columns, by its first row, so that a later row's missing cell is an error."""
    names = {plain_name(name): name for name in row}
    listed = ", ".join(repr(name[:40]) for name in list(row)[:20])

    def find(key: str, usual: tuple[str, ...]) -> str | None:
        given: str | None = getattr(settings, key)
        if given is None:
            return next(
                (name if name in row else names[name] for name in usual if name in names), None
            )
        if plain_name(given) not in names and cell(row, given) is None:
            raise RowError(f"data.{key}={given} is not among {listed}.{suggestion(given, row)}")
        return given

    def missing(what: str, keys: str) -> RowError:
        return RowError(f"no column holds {what}; there are {listed}. Name it with {keys}.")

    prompt = find("prompt_key", PROMPTS)
    chosen, rejected = find("chosen_key", ("chosen",)), find("rejected_key", ("rejected",))
    pair = (chosen, rejected) if chosen and rejected else ()
    if form == "pairs":
        if not pair:
            raise missing("a chosen or a rejected answer", "data.chosen_key and data.rejected_key")
        return Columns(prompt, pair)
    if prompt is None:
        if not pair:
            raise missing("a prompt", "data.prompt_key")
        return Columns(None, pair)
    if form == "prompts":
        return Columns(prompt)
    whole = plain_name(prompt) in CONVERSATIONS and not pair and not settings.response_key
    if not whole and (response := find("response_key", RESPONSES)):
        return Columns(prompt, (response,))
    prompt = find("prompt_key", (*CONVERSATIONS, "text")) or prompt
    if plain_name(prompt) in (*CONVERSATIONS, "text") or settings.prompt_key:
        return Columns(prompt)
    raise missing("a completion", "data.response_key")
