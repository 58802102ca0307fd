"""Finds a spec's parameters in a folder in transformers' format."""

from functools import cache
from math import prod
from pathlib import Path

from conf.convert import convert
from conf.errors import InputError
from runtime.model.tensor_reader import FLOATS, StoredTensor, read_header
from search.plan.model.config import read_json
from search.plan.shards import Shapes, Slice, stored_forms

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


class Pretrained:
    """A model's safetensors files. A file is opened only once one of its tensors is needed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._header = folder, cache(read_header)
        if (folder / WEIGHTS).exists():
            # Each tensor's file.
            self.weight_map = dict.fromkeys(self._header(folder / WEIGHTS), WEIGHTS)
        else:
            listed = read_json(index := folder / WEIGHTS_INDEX).get("weight_map")
            self.weight_map = convert(listed, dict[str, str], file=index, key="weight_map")

    def tensor(self, name: str) -> StoredTensor:
        if name not in (header := self._header(path := self.folder / self.weight_map[name])):
            raise InputError(f"{WEIGHTS_INDEX} puts {name} in {path}, which lacks it.")
        return header[name]

    def form(self, piece: Slice) -> Shapes:
        """The tensors that these files divide a parameter into, or would if they lack it."""
        held = (each for each in stored_forms(piece) if not self.weight_map.keys().isdisjoint(each))
        return next(held, None) or next(stored_forms(piece))

    def find(self, piece: Slice) -> dict[int, StoredTensor]:
        """The tensors that have a part of `piece`, by their start in the flattened parameter.

        There is one, but for experts that are stored apart; or none, if it starts as zeros.
        """
        form, stored_as, found = self.form(piece), piece.param.stored_as, {}
        for number, (name, shape) in enumerate(form.items()):
            start = number * prod(shape)
            if len(form) > 1 and not piece.start <= start < piece.stop:
                continue
            if name not in self.weight_map:
                if stored_as.optional:
                    return {}
                if stored_as.alias not in self.weight_map:
                    raise InputError(f"{self.folder} lacks {name}, which config.json implies.")
                name = stored_as.alias
            found[start] = self._checked(name, shape)
        return found

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self.tensor(name)
        if stored.shape != shape:
            raise InputError(
                f"{name} in {self.folder} has the shape {list(stored.shape)}, "
                f"and config.json implies {list(shape)}."
            )
        if stored.dtype not in FLOATS:
            raise InputError(
                f"{name} in {self.folder} is quantized ({stored.dtype}): not supported."
            )
        return stored


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / WEIGHTS_INDEX).exists()
