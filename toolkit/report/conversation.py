"""An answer that called tools, turn by turn, cut to a size that a page can hold."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from toolkit.report.page import ends
from toolkit.run_folder.metrics import Line
from toolkit.terminal.text import spell_value

CONVERSATION_FIELDS = ("messages", "tool_errors", "tool_overflow")
# Of one conversation, which so has as much room as an answer without tools.
_MAX_PARTS, _MAX_CHARACTERS = 40, 8000
_MAX_RESULT_CHARACTERS = 1000


@dataclass(frozen=True, kw_only=True)
class ShownPart:
    """A turn's reasoning, its text or one of its calls; a tool's result; or a gap in these."""

    kind: Literal["reasoning", "assistant", "call", "result", "error", "gap"]
    text: str
    tool: str = ""


def conversation(line: Line) -> list[ShownPart]:
    """The parts of a line's `messages`. Empty unless those are an answer's turns."""
    try:
        parts = [
            part
            for number, message in enumerate(line["messages"])
            for part in _parts(message, failed=number in line.get("tool_errors", ()))
        ]
    except (KeyError, TypeError, ValueError):
        return []
    if (extra := len(parts) - _MAX_PARTS) > 1:
        gap = ShownPart(kind="gap", text=f"[… {extra:,} turns, calls and results left out …]")
        parts[_MAX_PARTS // 2 : -_MAX_PARTS // 2] = [gap]
    if line.get("tool_overflow"):
        parts.append(ShownPart(kind="gap", text="[The results did not fit, so the answer ended.]"))
    return _shortened(parts)


def _parts(message: Any, *, failed: bool) -> Iterator[ShownPart]:
    if message["role"] == "tool":
        text, tool = spell_value(message["content"]), spell_value(message.get("name") or "")
        yield ShownPart(kind="error" if failed else "result", text=text, tool=tool)
        return
    if message["role"] != "assistant":
        raise ValueError(message["role"])
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    if reasoning := message.get("reasoning_content"):
        yield ShownPart(kind="reasoning", text=spell_value(reasoning))
    if (content := message.get("content")) or not calls:
        yield ShownPart(kind="assistant", text=spell_value(content or ""))
    for call in calls:
        tool = spell_value(call["name"])
        yield ShownPart(kind="call", text=_arguments(call["arguments"]), tool=tool)


def _arguments(arguments: Any) -> str:
    """One a line. Strings are not quoted, so code keeps its lines."""
    if not isinstance(arguments, dict):
        return spell_value(arguments)
    return "\n".join(f"{name}: {spell_value(value)}" for name, value in arguments.items())


def _shortened(parts: list[ShownPart]) -> list[ShownPart]:
    """The longest texts lose their middles, down to the one length at which all fit."""

    def length(part: ShownPart, limit: int) -> int:
        is_result = part.kind in ("result", "error")
        return min(len(part.text), limit, _MAX_RESULT_CHARACTERS if is_result else limit)

    def total(limit: int) -> int:
        return sum(length(part, limit) for part in parts)

    limit = bisect_right(range(_MAX_CHARACTERS + 1), _MAX_CHARACTERS, key=total) - 1
    return [replace(part, text=ends(part.text, length(part, limit))) for part in parts]
