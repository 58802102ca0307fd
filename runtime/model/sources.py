"""Where weights come from. A rank reads just the intervals that it holds."""

import hashlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from runtime.model.weights import Arrangement
from search.plan.shape import read_json
from search.plan.shards import EMBEDDING, LM_HEAD, SCORE_HEAD, Slice

_DRAWN_AT_ONCE = 1 << 20
_DRAWN_SPREAD = 0.02


class Source(Protocol):
    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        """An interval of the flattened parameter that `piece` is a slice of."""


def fill(flat: Tensor, arrangement: Arrangement, source: Source) -> None:
    for gap in arrangement.padding():
        flat[gap] = 0
    for piece in arrangement.slices.values():
        if piece.size:
            target = arrangement.interval(flat, piece.name, piece.start, piece.stop)
            target.copy_(source.read(piece, piece.start, piece.stop))


class Pretrained:
    """A folder in transformers' format."""

    def __init__(self, folder: Path) -> None:
        names = ["model.safetensors"]
        if not (folder / names[0]).exists():
            index = read_json(folder / "model.safetensors.index.json")
            names = sorted(set(index["weight_map"].values()))
        files = [safe_open(folder / name, "pt") for name in names]
        self._files: dict[str, Any] = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        name = piece.name
        if name == SCORE_HEAD and name not in self._files:
            return torch.zeros(stop - start)  # A language model becomes a critic.
        if name == EMBEDDING and name not in self._files:
            name = LM_HEAD
        stored = self._files[name].get_slice(name)
        first, last = start // piece.width, -(-stop // piece.width)
        rows = stored[:, first:last].t() if piece.transposed else stored[first:last]
        return rows.reshape(-1).narrow(0, start - first * piece.width, stop - start)


class Drawn:
    """Random weights that depend on the seed and on nothing about the plan."""

    def __init__(self, seed: int, *, zero_head: bool = False) -> None:
        self._seed, self._zero_head = seed, zero_head

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        if piece.name.endswith("bias") or (piece.name == SCORE_HEAD and self._zero_head):
            return torch.zeros(stop - start)
        if not piece.matrix:
            return torch.ones(stop - start)
        first = start - start % _DRAWN_AT_ONCE
        blocks = [self._block(piece.name, at, stop) for at in range(first, stop, _DRAWN_AT_ONCE)]
        return torch.cat(blocks)[start - first :]

    def _block(self, name: str, start: int, stop: int) -> Tensor:
        digest = hashlib.sha256(f"{self._seed} {name} {start}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        # Uniform draws come one by one, so a shorter block is the start of a longer one.
        uniform = torch.rand(min(stop - start, _DRAWN_AT_ONCE), generator=generator)
        return uniform.sub_(0.5).mul_(_DRAWN_SPREAD * 12**0.5)
