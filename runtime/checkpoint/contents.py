"""A checkpoint's tensors: fp32 intervals of flattened parameters, named MODEL/KIND/NAME/START.

Each rank saves its own part of the weights and the optimizer's state. Names say nothing of ranks,
so any other plan can load them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from conf.errors import InputError
from runtime.checkpoint.answers import holds_answers
from runtime.checkpoint.manifest import FileEntries, parse_manifest
from runtime.checkpoint.tensor_file import write_tensors
from runtime.checkpoint.writers import writers
from runtime.devices.device import host_empty
from runtime.model.tensor_reader import StoredTensor, read_header
from runtime.training.optimizer import WEIGHT, Interval
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.shards import Slice


def tensor_name(model: str, interval: Interval) -> str:
    return f"{model}/{interval.kind}/{interval.piece.name}/{interval.start}"


def write_rank_file(folder: Path, rank: int, tensors: dict[str, Tensor]) -> FileEntries:
    """Writes one rank's file, if it has anything to save."""
    if not tensors:
        return {}
    name, shapes = _file_name(rank), {key: (len(each),) for key, each in tensors.items()}
    values = (each.cpu() for each in tensors.values())
    return {name: write_tensors(folder / name, shapes, torch.float32, values)}


class CheckpointReader:
    """A published checkpoint, from which any interval can be read.

    Given the models' `specs`, it opens just the files that the manifest's layouts point to.
    Otherwise, or if those lack the interval, it reads the headers of all.
    """

    def __init__(self, folder: Path, specs: Mapping[str, ModelSpec] | None = None) -> None:
        self.folder, self.manifest = folder, parse_manifest(folder)
        self._hints = {
            model: (specs[model], Layout(**layout))
            for model, layout in self.manifest.layouts.items()
            if specs and model in specs
        }
        self._unopened = {name for name in self.manifest.files if not holds_answers(name)}
        # By MODEL/KIND/NAME, and then by start.
        self._stored: dict[str, dict[int, StoredTensor]] = defaultdict(dict)

    def holds(self, model: str) -> bool:
        if self.manifest.layouts:
            return model in self.manifest.layouts
        self._open(self.manifest.files)
        return any(key.startswith(f"{model}/") and parts for key, parts in self._stored.items())

    def source(self, model: str, kind: str = WEIGHT) -> "_SavedSource":
        return _SavedSource(self, model, kind)

    def read(
        self, model: str, kind: str, name: str, start: int, stop: int, tied_to: str | None = None
    ) -> Tensor:
        """fp32 [stop - start], on the host. `tied_to` is read if the two were saved as one."""
        parameter = f"{model}/{kind}/{name}"
        if model in self._hints:
            self._open(map(_file_name, writers(*self._hints[model], name, start, stop)))
        if not (parts := self._parts(parameter, start, stop)):
            self._open(self.manifest.files)
            parts = self._parts(parameter, start, stop)
        if not parts and tied_to and not self._stored[parameter]:
            return self.read(model, kind, tied_to, start, stop)
        if not parts:
            raise InputError(f"{self.folder} lacks part of {parameter}: it is of another model.")
        values = host_empty(stop - start)
        for stored, begin, low, high in parts:
            stored.read_into(values[low - start : high - start].numpy(), low - begin)
        return values

    def _open(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name in self._unopened):
            self._unopened.remove(name)
            for key, stored in read_header(self.folder / name).items():
                parameter, _, start = key.rpartition("/")
                self._stored[parameter][int(start)] = stored

    def _parts(
        self, parameter: str, start: int, stop: int
    ) -> list[tuple[StoredTensor, int, int, int]]:
        """Each tensor, its start, and what it has of the interval; none unless they cover it."""
        parts = []
        for begin, stored in self._stored[parameter].items():
            low, high = max(start, begin), min(stop, begin + stored.shape[0])
            if low < high:
                parts.append((stored, begin, low, high))
        return parts if sum(high - low for *_, low, high in parts) == stop - start else []


class _SavedSource(NamedTuple):
    reader: CheckpointReader
    model: str
    kind: str

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        return self.reader.read(self.model, self.kind, piece.name, start, stop, piece.param.tied_to)


def _file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"
