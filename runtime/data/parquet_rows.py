"""Streams the rows of a Parquet file or an Arrow table, as they were before they got one schema."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from conf.errors import InputError
from runtime.data.columns import plain_name
from runtime.data.source import Found, parse_float

Restore = Callable[[Any], Any]

_FOR_A_TEMPLATE = ("tools", "functions", "chat_template_kwargs")
_LISTS = (pyarrow.ListType, pyarrow.LargeListType, pyarrow.FixedSizeListType)
# A date out of Python's range, text that is not UTF-8, or JSON that is not valid.
_BAD_VALUE = (OverflowError, ValueError, RecursionError)


def parquet_rows(path: Path) -> Iterator[Found]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from arrow_rows(path, file.iter_batches(batch_size=256, use_threads=False))
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def arrow_rows(path: Path, batches: Iterable[pyarrow.RecordBatch]) -> Iterator[Found]:
    first = 1
    for batch in batches:
        names = batch.schema.names
        columns = [_values(path, first, *each) for each in zip(names, batch.columns, strict=True)]
        for number, cells in enumerate(zip(*columns, strict=True), first):
            yield f"row {number}", dict(zip(names, cells, strict=True))
        first += len(batch)


def _values(path: Path, first: int, name: str, column: pyarrow.Array) -> list[Any]:
    restore = _restorer(column.type, sparse=plain_name(name) in _FOR_A_TEMPLATE)
    try:
        return [*map(restore, column.to_pylist())]
    except _BAD_VALUE as error:
        # One by one, to name the row.
        for at in range(len(column) if len(column) > 1 else 0):
            _values(path, first + at, name, column.slice(at, 1))
        raise InputError(
            f"{path} row {first}: the {column.type} in {name!r} cannot be read: {error}. "
            "Correct the value, or save the file without that column."
        ) from None


def _restorer(kind: pyarrow.DataType, *, sparse: bool) -> Restore:
    """A struct has the fields of all rows, so one tool gets the others' arguments as nulls.

    They are dropped where `sparse`, and from messages. Other columns, such as `extra_info` or a
    list of test cases, keep them: reward functions that were written for verl or TRL index them.
    """
    if isinstance(kind, pyarrow.JsonType):
        return lambda text: text and json.loads(text, parse_float=parse_float)
    if isinstance(kind, pyarrow.StructType):
        fields = {each.name: _restorer(each.type, sparse=sparse) for each in kind}
        return lambda struct: (
            struct and {k: fields[k](v) for k, v in struct.items() if v is not None or not sparse}
        )
    if isinstance(kind, pyarrow.MapType):
        item = _restorer(kind.item_type, sparse=sparse)
        return lambda pairs: None if pairs is None else {str(k): item(v) for k, v in pairs}
    if isinstance(kind, _LISTS):
        item = _restorer(kind.value_type, sparse=sparse or _is_message(kind.value_type))
        return lambda items: items and [*map(item, items)]
    return lambda value: value


def _is_message(kind: pyarrow.DataType) -> bool:
    names = [each.name for each in kind] if isinstance(kind, pyarrow.StructType) else []
    return any(plain_name(name) in ("role", "from") for name in names)
