"""Writes safetensors files.

The library's writer wants all tensors in memory at once, and gives no checksum. This one streams,
and leaves the interpreter free for the training that goes on beside it.
"""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from itertools import chain
from math import prod
from pathlib import Path

import torch
from torch import Tensor

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write_tensors(
    path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, tensors: Iterable[Tensor]
) -> dict[str, int]:
    """Writes `tensors`, whole or in parts, in the order of `shapes`. Returns a manifest's entry."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    contents = (each.to(dtype).contiguous().view(torch.uint8).numpy().data for each in tensors)
    crc = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for data in chain([memoryview(len(text).to_bytes(8, "little") + text)], contents):
            file.write(data)
            crc = zlib.crc32(data, crc)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": crc}
