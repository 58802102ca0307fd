"""A checkpoint's tensors: fp32 intervals of flattened parameters, named MODEL/KIND/NAME/START."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from conf.errors import InputError
from runtime.checkpoint.manifest import read_manifest
from runtime.checkpoint.tensor_file import write_tensors
from runtime.training.optimizer import WEIGHT, Interval
from search.plan.shards import Slice


def name_intervals(model: str, intervals: Iterable[Interval]) -> dict[str, Tensor]:
    return {
        f"{model}/{each.kind}/{each.piece.name}/{each.start}": each.values for each in intervals
    }


def write_part(folder: Path, rank: int, tensors: dict[str, Tensor]) -> dict[str, dict[str, int]]:
    """One rank's file, if it has anything to save. Returns its entry in the manifest."""
    if not tensors:
        return {}
    name, shapes = f"rank-{rank}.safetensors", {key: (len(each),) for key, each in tensors.items()}
    values = (each.cpu() for each in tensors.values())
    return {name: write_tensors(folder / name, shapes, torch.float32, values)}


class Saved:
    """A published checkpoint, which serves any interval under any plan."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._stored: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for name in self.manifest.files:
            file = safe_open(folder / name, "pt")
            for key in file.keys():  # noqa: SIM118
                parameter, _, start = key.rpartition("/")
                self._stored[parameter].append((int(start), file))

    def holds(self, model: str) -> bool:
        return any(parameter.startswith(f"{model}/") for parameter in self._stored)

    def source(self, model: str, kind: str = WEIGHT) -> "_SavedSource":
        return _SavedSource(self, f"{model}/{kind}")

    def read(self, parameter: str, start: int, stop: int) -> Tensor:
        parts = []
        for begin, file in sorted(self._stored[parameter], key=lambda each: each[0]):
            stored = file.get_slice(f"{parameter}/{begin}")
            low, high = max(start - begin, 0), min(stop - begin, stored.get_shape()[0])
            if low < high:
                parts.append(stored[low:high])
        if sum(map(len, parts)) != stop - start:
            raise InputError(f"{self.folder} lacks part of {parameter}: it is of another model.")
        return parts[0] if len(parts) == 1 else torch.cat(parts)


@dataclass(frozen=True)
class _SavedSource:
    saved: Saved
    prefix: str

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        return self.saved.read(f"{self.prefix}/{piece.name}", start, stop)
