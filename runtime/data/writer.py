"""Writes the folder that `Rows` reads, a row at a time."""

import hashlib
import json
from array import array
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from conf.files import write_document
from runtime.data.rows import INDEX, MASK, RECORDS, SUMMARY, TOKENS, Record, Summary

# Parquet's dates, decimals and bytes reach a reward function as text.
_to_json = json.JSONEncoder(default=str, separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class Tokenized:
    prompt: list[int]
    responses: tuple[list[int], ...] = ()
    masks: tuple[list[bool], ...] = ()


class RowWriter(ExitStack):
    def __init__(self, folder: Path, responses: int) -> None:
        super().__init__()
        self.count = 0
        self._folder, self._responses = folder, responses
        self._token_count = self._record_bytes = 0
        self._columns: dict[str, None] = {}
        self._chat = False
        self._hash = hashlib.sha256()

    def __enter__(self) -> Self:
        names = (INDEX, TOKENS, RECORDS, *([MASK] if self._responses else []))
        self._files = {name: self.enter_context((self._folder / name).open("wb")) for name in names}
        return self

    def add(self, tokens: Tokenized, record: Record) -> None:
        content = f"{_to_json(record.prompt)},{_to_json(record.columns)}"
        line = f"[{_to_json(record.place)},{content}]\n".encode()
        self._files[RECORDS].write(line)
        self._hash.update(content.encode())
        self._record_bytes += len(line)
        parts = (tokens.prompt, *tokens.responses)
        lengths = [len(part) for part in parts]
        self._files[INDEX].write(array("q", [self._token_count, self._record_bytes, *lengths]))
        self._token_count += sum(lengths)
        for part in parts:
            self._write(TOKENS, array("i", part).tobytes())
        if self._responses:
            self._write(MASK, b"".join([bytes(lengths[0]), *map(bytes, tokens.masks)]))
        self._columns.update(dict.fromkeys(record.columns))
        self._chat |= not isinstance(record.prompt, str)
        self.count += 1

    def finish(self, end_tokens: list[int], notes: list[str]) -> None:
        summary = Summary(
            count=self.count,
            responses=self._responses,
            fingerprint=self._hash.hexdigest()[:32],
            columns=list(self._columns),
            chat=self._chat,
            end_tokens=end_tokens,
            notes=notes,
        )
        write_document(self._folder / SUMMARY, asdict(summary))

    def _write(self, name: str, content: bytes) -> None:
        self._files[name].write(content)
        self._hash.update(content)
