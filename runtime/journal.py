"""A JSON Lines file with lines by step, in which a resumed run leaves each step once."""

import json
import math
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from conf.files import FORMAT

# Every line starts so, and no text within one holds it, since quotes are escaped there.
_LINE_START = b'{"step": '
# Some readers of lines also split at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Journal:
    def __init__(self, path: Path, kept_steps: Container[int], superseded: Path) -> None:
        """Lines of other steps, and damaged ones, move to the folder `superseded`."""
        self._path = path
        self.steps: set[int] = set()
        tidy = True
        for line, step in self._lines():
            if step is not None and step in kept_steps:
                self.steps.add(step)
            tidy &= step in self.steps and line.endswith(b"\n")
        if not tidy:
            self._move_other_lines(superseded / path.name)

    def add(self, step: int, lines: list[dict[str, Any]]) -> None:
        if lines:
            append_lines(self._path, step, lines)
            self.steps.add(step)

    def records(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line, _ in self._lines())

    def sync(self) -> None:
        if self._path.exists():
            sync_file(self._path)

    def _lines(self) -> Iterator[tuple[bytes, int | None]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line in file:
                step = _step_of(line)
                # Damage may have taken the newline before a whole line.
                if step is None and (start := line.rfind(_LINE_START)) > 0:
                    yield line[:start], None
                    yield line[start:], _step_of(line[start:])
                else:
                    yield line, step

    def _move_other_lines(self, target: Path) -> None:
        draft = self._path.with_name(f".draft-{self._path.name}")
        target.parent.mkdir(exist_ok=True)
        with draft.open("wb") as kept, target.open("ab") as moved:
            for line, step in self._lines():
                (kept if step in self.steps else moved).write(line.removesuffix(b"\n") + b"\n")
            for file in (kept, moved):
                file.flush()
                os.fsync(file.fileno())
        draft.replace(self._path)


def append_lines(path: Path, step: int, lines: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8", errors="replace") as file:
        for line in lines:
            text = json.dumps(_finite({"step": step, **line, "format": FORMAT}), ensure_ascii=False)
            file.write(text.translate(_LINE_BREAKS) + "\n")


def sync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
