"""A JSON Lines file with lines by step, in which a resumed run leaves each step once."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from conf.files import FORMAT


class Journal:
    def __init__(self, path: Path, last_step: int) -> None:
        """Cuts off what came after `last_step`, and a line that a kill left half-written."""
        self._path = path
        self.steps: set[int] = set()
        if not path.exists():
            return
        with path.open("r+b") as file:
            kept = 0
            for line in file:
                if (step := _step_of(line)) is None or step > last_step:
                    break
                self.steps.add(step)
                kept += len(line)
            file.truncate(kept)

    def add(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        records = ({"step": step, **line, "format": FORMAT} for line in lines)
        if text := "".join(json.dumps(_finite(r), ensure_ascii=False) + "\n" for r in records):
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                # Some readers of lines also split at these.
                file.write(text.translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)}))
            self.steps.add(step)

    def sync(self) -> None:
        if self._path.exists():
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
