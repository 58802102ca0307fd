"""Finds the files that a path names, and reads the rows of each by its format."""

import glob
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from conf.errors import InputError, suggestion
from conf.sections import Data
from runtime.data.columns import PROMPTS, known_names
from runtime.data.json_rows import json_rows
from runtime.data.saved_rows import find_dataset, saved_rows
from runtime.data.source import Found, lines, open_bytes, open_text
from runtime.data.table_rows import UNQUOTED, names_a_column, table_rows

_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel 97 file. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xff\xff\xff\xff": "an Arrow file. Name its save_to_disk folder, or save it with to_parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def find_files(key: str, pattern: str) -> list[Path]:
    """The files, or the folders of saved data sets."""
    path = Path(pattern)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{key}={path} is not a regular file, and it must be read twice.")
    found = [path] if path.exists() else [Path(each) for each in sorted(glob.glob(pattern))]
    if not found:
        beside = (each.name for each in islice(path.parent.glob("*"), 1000))
        hub = "" if path.suffix else " A data set on the Hub is named hf:NAME[:CONFIG]:SPLIT."
        advice = suggestion(path.name, beside) or hub
        raise InputError(f"{key}={path}: there is no such file.{advice}")
    return [find_dataset(key, each) if each.is_dir() else each for each in found]


def read_rows(path: Path, settings: Data) -> Iterator[Found]:
    if path.is_dir():
        yield from saved_rows(path)
        return
    try:
        kind = settings.format or _format_of(path, settings)
        if kind == "parquet":
            from runtime.data.parquet_rows import parquet_rows  # pyarrow is slow to import.

            yield from parquet_rows(path)
            return
        with open_text(path, settings.encoding) as file:
            if kind == "json":
                yield from json_rows(file, path, {*PROMPTS, *known_names(settings)})
            elif kind in ("csv", UNQUOTED):
                yield from table_rows(lines(file, path), path, settings)
            else:
                numbered = enumerate(lines(file, path), 1)
                yield from ((f"line {n}", s.rstrip("\n")) for n, s in numbered if s.strip())
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _format_of(path: Path, settings: Data) -> str:
    with open_bytes(path) as raw:
        start = raw.read(32)
    for mark, kind in _OTHER_KINDS.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {kind}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return "parquet"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    with open_text(path, settings.encoding) as file:
        head = file.read(4096).lstrip()
    if re.match(r'\{\s*"|\[\s*[{"]', head):
        return "json"
    # Spreadsheets save tab-separated text as .txt.
    first = head.partition("\n")[0]
    return "csv" if "\t" in first and names_a_column(first, "\t", known_names(settings)) else "text"
