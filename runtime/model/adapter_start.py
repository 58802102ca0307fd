"""The values that a model's adapter and score head start from, before it has a checkpoint."""

import torch
from torch import Tensor

from runtime.model.loading import stored_rows
from runtime.model.peft_files import AdapterFile, is_lora_b
from runtime.model.pretrained import Pretrained
from runtime.model.random_weights import RandomWeights
from runtime.model.tensor_reader import StoredTensor
from search.plan.shards import Slice


class AdapterStart:
    """A PEFT adapter's values, or else PEFT's initial ones. A head may also be the base's."""

    def __init__(
        self, base: Pretrained | RandomWeights, file: AdapterFile | None, seed: int
    ) -> None:
        self._base, self._file, self._new = base, file, RandomWeights(seed)

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        if self._file and (stored := self._file.find(piece)):
            tensors = list(stored.values())
            if len(piece.param.shape) == 3:
                return _of_experts(piece, tensors, start, stop)
            return _held(piece, tensors[0])[start:stop]
        if piece.param.adapts:
            return self._new.read(piece, start, stop)
        if isinstance(self._base, RandomWeights):
            return self._base.read(piece, start, stop)
        found = self._base.find(piece)
        return _held(piece, found[0])[start:stop] if found else torch.zeros(stop - start)


def _held(piece: Slice, stored: StoredTensor) -> Tensor:
    """The flattened parameter. These are small, so they are read whole."""
    whole = _whole(stored)
    return (whole.t() if piece.transposed else whole).flatten()


def _of_experts(piece: Slice, tensors: list[StoredTensor], start: int, stop: int) -> Tensor:
    """A part of the experts' flattened A or B, from any of `peft_forms`."""
    experts, rows, columns = piece.param.shape
    own = range(start // (rows * columns), -(-stop // (rows * columns)))
    if parts := len(tensors) // experts:
        # Two adapters are one of twice the rank, whose B is block-diagonal.
        join = torch.block_diag if is_lora_b(piece) else lambda *each: torch.cat(each)
        found = torch.stack([join(*map(_whole, tensors[n * parts :][:parts])) for n in own])
    elif is_lora_b(piece):
        found = _whole(tensors[0]).view(rows, columns, experts)[..., own].permute(2, 0, 1)
    else:
        found = stored_rows(tensors[0], range(own.start * rows, own.stop * rows)).float()
    return found.flatten()[start - own.start * rows * columns :][: stop - start]


def _whole(stored: StoredTensor) -> Tensor:
    return stored_rows(stored, range(stored.shape[0])).float()
