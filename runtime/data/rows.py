"""A folder of tokenized rows, read one at a time, and the order in which steps take them."""

import json
import os
import weakref
from bisect import bisect_right
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import InputError
from conf.files import read_as, write_document
from runtime.data.columns import cell
from runtime.data.order import RowOrder

SUMMARY, INDEX, TOKENS, MASK = "rows.json", "index.bin", "tokens.bin", "mask.bin"
RECORDS = "records.jsonl"

Message = dict[str, Any]
Prompt = str | list[Message]


@dataclass(frozen=True)
class Summary:
    count: int
    responses: int
    # A hash of the tokens, masks, prompts and columns, however the file was saved.
    fingerprint: str
    columns: list[str]
    # Some prompt is a list of messages.
    chat: bool
    end_tokens: list[int]
    # What the user should hear each time, such as how many rows were dropped.
    notes: list[str] = field(default_factory=list)
    # For a list of data sets, which lie end to end: each one's short name and rows.
    parts: dict[str, int] = field(default_factory=dict)
    # Each part's weight. Empty: the parts are shuffled together.
    weights: list[float] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_document(folder / SUMMARY, asdict(self))


@dataclass(frozen=True, slots=True)
class Record:
    """What a row held before it was tokenized."""

    # As in `prompts.jsonl line 41`.
    place: str
    prompt: Prompt
    columns: dict[str, Any]

    @property
    def data_source(self) -> str | None:
        """verl's column for the data set that a row came from. None if it is missing or empty."""
        value = cell(self.columns, "data_source")
        return None if value in (None, "") or value != value else str(value)


class Rows:
    """A tokenized data set. No mmap: a page fault holds the GIL, and would stop heartbeats."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.summary: Summary = read_as(self.folder / SUMMARY, Summary)
        self.fingerprint = self.summary.fingerprint
        # A line for each row: its first token, its record's end, and its parts' lengths.
        index = np.fromfile(self.folder / INDEX, "<i8").reshape(self.summary.count, -1)
        self._token_starts, self._record_ends = index[:, 0], index[:, 1]
        self._lengths = index[:, 2:]
        self.prompt_lengths = self._lengths[:, 0]
        self.response_lengths = self._lengths[:, 1:]
        sizes = [*self.summary.parts.values()] or [len(self)]
        self.order = RowOrder(sizes, self.summary.weights)
        # The first row of each entry of a list.
        self.part_starts = [0, *accumulate(sizes[:-1])]
        self._descriptors: dict[str, int] = {}
        for name in (TOKENS, RECORDS, *([MASK] if self.summary.responses else [])):
            self._descriptors[name] = os.open(self.folder / name, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptors[name])

    def __reduce__(self) -> tuple[type["Rows"], tuple[Path]]:
        """Another process opens the files anew."""
        return Rows, (self.folder,)

    def __len__(self) -> int:
        return self.summary.count

    def prompt(self, row: int) -> np.ndarray:
        return self._part(TOKENS, "<i4", row, 0).astype(np.int64)

    def response(self, row: int, j: int) -> np.ndarray:
        """A completion, or of a pair the chosen (0) or the rejected (1) answer."""
        return self._part(TOKENS, "<i4", row, 1 + j).astype(np.int64)

    def response_mask(self, row: int, j: int) -> np.ndarray:
        """True for the tokens to learn: those of the assistant's turns."""
        return self._part(MASK, "u1", row, 1 + j).astype(bool)

    def for_step(self, batch_size: int, seed: int, step: int, shuffle: bool) -> list[int]:
        return self.order.for_step(batch_size, seed, step, shuffle)

    def by_step(self, steps: int, batch_size: int, seed: int, shuffle: bool) -> np.ndarray:
        """`for_step`, for all of a run's steps."""
        return self.order.rows(0, steps * batch_size, seed, shuffle).reshape(steps, batch_size)

    def part_name(self, row: int) -> str | None:
        """The name of the list's entry that holds the row. None without a list."""
        names = [*self.summary.parts]
        return names[bisect_right(self.part_starts, row) - 1] if names else None

    def record(self, row: int) -> Record:
        start = self._record_ends[row - 1] if row else 0
        place, *content = json.loads(self._read(RECORDS, start, self._record_ends[row] - start))
        # Files of one name, such as test.parquet, are told apart.
        if (name := self.part_name(row)) and name not in place:
            place = f"{name}: {place}"
        return Record(place, *content)

    def _part(self, name: str, dtype: str, row: int, part: int) -> np.ndarray:
        lengths, width = self._lengths[row].tolist(), np.dtype(dtype).itemsize
        start = int(self._token_starts[row]) + sum(lengths[:part])
        return np.frombuffer(self._read(name, start * width, lengths[part] * width), dtype)

    def _read(self, name: str, start: int, size: int) -> bytes:
        content = os.pread(self._descriptors[name], size, start)
        if len(content) < size:
            raise InputError(f"{self.folder / name} is cut short. Launch again to build it anew.")
        return content


def rows_for_step(count: int, batch_size: int, seed: int, step: int, shuffle: bool) -> list[int]:
    """`Rows.for_step` for one data set of `count` rows."""
    return RowOrder([count]).for_step(batch_size, seed, step, shuffle)
