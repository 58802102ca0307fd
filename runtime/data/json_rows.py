"""Streams the rows of JSON Lines and of JSON, with the line on which each starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from conf.errors import InputError
from runtime.data.columns import PROMPTS, cell
from runtime.data.source import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    Found,
    check_text,
    nested_too_deeply,
    row_too_large,
)

_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s\ufeff]")
_BARE_MESSAGES = re.compile(r'\[\s*\{\s*"(role|from)"')
_decode = json.JSONDecoder().raw_decode


def json_rows(file: TextIO, path: Path) -> Iterator[Found]:
    """The content decides, since each kind is often saved under the other's suffix."""
    stream = _Stream(file, path)
    count = 0
    while stream.peek():
        if stream.peek() == "[" and not _BARE_MESSAGES.match(stream.buffer, stream.at):
            yield from _array(stream)
        else:
            place, value = f"line {stream.line}", stream.value()
            inner = None if count or stream.peek() else _rows_inside(value)
            if inner is None:
                yield place, value
            else:
                yield from ((f"row {n}", row) for n, row in enumerate(inner, 1))
        count += 1


def _array(stream: "_Stream") -> Iterator[Found]:
    stream.skip()
    count = 0
    while stream.peek() != "]":
        count += 1
        yield f"line {stream.line} (row {count})", stream.value()
        if stream.peek() == ",":
            stream.skip()
        elif stream.peek() != "]":
            problem = "a comma or ] is missing" if stream.peek() else "the file is cut short"
            raise InputError(f"{stream.path} line {stream.line}: not valid JSON: {problem}.")
    stream.skip()


def _rows_inside(value: Any) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, or a list for each column."""
    if not isinstance(value, dict) or not value:
        return None
    if any(isinstance(cell(value, name), str) for name in PROMPTS):
        return None
    columns = [
        list(each.values()) if isinstance(each, dict) and all(map(str.isdigit, each)) else each
        for each in value.values()
    ]
    lists = [each for each in columns if isinstance(each, list) and each]
    objects = [each for each in lists if isinstance(each[0], dict)]
    if any("role" in each[0] or "from" in each[0] for each in objects):
        return None
    if len(objects) == 1:
        return objects[0]
    if len(lists) == len(columns) and len(set(map(len, lists))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return None


class _Stream:
    """JSON values, one after another, from a buffer that holds little more than one."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not a space, and give it; nothing at the end."""
        while not (found := _CONTENT.search(self.buffer, self.at)):
            self._move(len(self.buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def skip(self) -> None:
        self.at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self.buffer, self.at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if not (cut and self._read_more()):
                    raise self._invalid(error) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError as error:
                raise InputError(f"{self.path} line {self.line}: {error}.") from None
        if end - self.at > MAX_ROW_CHARACTERS:
            raise row_too_large(self.path, self.line)
        brackets = self.buffer.count("[", self.at, end) + self.buffer.count("{", self.at, end)
        if brackets > MAX_NESTING and nested_too_deeply(value):
            raise self._too_deep()
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.at
        if held > MAX_ROW_CHARACTERS:
            raise row_too_large(self.path, self.line)
        if more := self.file.read(max(_CHUNK, held)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
            check_text(self.buffer, self.path, self.line)
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        line = self.line + self.buffer.count("\n", self.at, error.pos)
        near = self.buffer[error.pos : error.pos + 30].partition("\n")[0]
        where = f"at {near!r}" if near else "at the line's end"
        where += f" on line {line}" if line != self.line else ""
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return InputError(f"{self.path} line {self.line}: not valid JSON: {problem} {where}.")

    def _too_deep(self) -> InputError:
        return InputError(
            f"{self.path} line {self.line}: the row is nested over {MAX_NESTING} levels deep."
        )
