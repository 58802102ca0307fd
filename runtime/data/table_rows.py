"""Streams the rows of CSV and TSV files, as spreadsheets save them."""

import csv
import sys
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from conf.errors import InputError
from runtime.data.columns import plain_name
from runtime.data.source import MAX_ROW_CHARACTERS, Found

DELIMITERS = ",\t;|"
# A title and blank rows may stand above the header.
HEADER_LINES = 30


def find_header(head: list[str], known: Collection[str]) -> tuple[int, str] | None:
    """The first line that names a known column, and the delimiter that splits it most."""
    for number, line in enumerate(head):
        splits = {each: _cells(line[:100_000], each) for each in DELIMITERS}
        fits = [each for each, cells in splits.items() if set(map(plain_name, cells)) & {*known}]
        if fits:
            return number, max(fits, key=lambda each: len(splits[each]))
    return None


def table_rows(lines: Iterator[str], path: Path, known: Collection[str]) -> Iterator[Found]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(lines, HEADER_LINES))
    first = next((n for n, line in enumerate(head) if line.strip()), None)
    if first is None:
        return
    # With no known column, the first line's names go into the message that asks for one.
    skipped, delimiter = find_header(head, known) or (first, max(DELIMITERS, key=head[first].count))
    names = [name.strip() for name in _cells(head[skipped], delimiter)]
    if skipped > first:
        print(
            f"{path}: the header is on line {skipped + 1}; the rest above is skipped.",
            file=sys.stderr,
        )
    if len(names) == 1 and ".tsv" in path.name.lower():
        delimiter = "\t"
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path} line {skipped + 1}: the header names {name!r} twice.")
    # Some writers put a space after each delimiter, which would hide an opening quote.
    spaced = delimiter + " " in head[skipped]
    body = chain(head[skipped + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skipped + 2
    try:
        for cells in reader:
            empty_prompt = len(names) == 1 and cells == [""]
            if (any(map(str.strip, cells)) or empty_prompt) and cells != names:
                _check_width(cells, names, f"{path} line {line}", delimiter)
                yield f"line {line}", {n: c for n, c in zip(names, cells, strict=False) if n}
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path} line {line}: the row cannot be read as CSV ({error}). A cell that starts "
            'with a quote must end with one, and a quote inside it is written "".'
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _check_width(cells: list[str], names: list[str], place: str, delimiter: str) -> None:
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        raise InputError(
            f"{place}: the header has {len(names)} cells and this row has {len(cells)}. "
            f"Put quotes around a cell that holds {delimiter!r} or a line break."
        )
