"""Reads safetensors files by their headers' offsets. It needs no torch, so a launch can use it.

The library maps a file into memory, which a parallel file system serves in small page faults.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from conf.errors import InputError

# The types that are not quantized. NumPy has no bfloat16, which is the upper half of a float32.
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
TORCH_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class StoredTensor(NamedTuple):
    path: Path
    # Of its first byte in the file.
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return np.dtype(FLOATS[self.dtype]).itemsize

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fills a contiguous array with the bytes from element `start` on, in one read."""
        with _opened(self.path) as file:
            _read_fully(self.path, file, out.data.cast("B"), self.offset + start * self.itemsize)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors, by name."""
    with _opened(path) as file:
        size, prefix = os.fstat(file).st_size, bytearray(8)
        _read_fully(path, file, memoryview(prefix), 0)
        length = int.from_bytes(prefix, "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise _damaged(path, "its header does not fit")
        text = bytearray(length)
        _read_fully(path, file, memoryview(text), 8)
    try:
        header = msgspec.json.decode(text, type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged(path, "its header cannot be parsed") from None
    tensors, offset = {}, 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        tensor = tensors[name] = StoredTensor(path, offset, entry.dtype, entry.shape)
        begin, end = (8 + length + each for each in entry.data_offsets)
        if begin != offset:
            raise _damaged(path, f"{name} does not start where the tensor before it ends")
        if end > size:
            raise _damaged(path, f"it ends before {name} does")
        if entry.dtype in FLOATS and end - begin != prod(entry.shape) * tensor.itemsize:
            raise _damaged(path, f"the size of {name} does not match its shape")
        offset = end
    if offset != size:
        raise _damaged(path, "it goes on after its last tensor")
    return tensors


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """No file stays open: a checkpoint may have more of them than a process may hold."""
    try:
        with path.open("rb", buffering=0) as file:
            yield file.fileno()
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        # Others, such as a stale handle, may pass, and so get a restart.
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _read_fully(path: Path, file: int, into: memoryview, offset: int) -> None:
    while into.nbytes:
        if not (count := os.preadv(file, [into], offset)):
            raise _damaged(path, f"it has no byte {offset}")
        into, offset = into[count:], offset + count


def _damaged(path: Path, why: str) -> InputError:
    return InputError(
        f"{path} is cut short or damaged ({why}). Download or copy it again; "
        "in a Git clone, run `git lfs pull`."
    )
