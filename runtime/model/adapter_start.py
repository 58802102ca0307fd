"""The values that a model's adapter and score head start from, before it has a checkpoint."""

import torch
from torch import Tensor

from runtime.model.loading import stored_rows
from runtime.model.peft_files import AdapterFile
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
            return _held(piece, stored)[start:stop]
        if piece.param.adapts:
            return self._new.read(piece, start, stop)
        if isinstance(self._base, RandomWeights):
            return self._base.read(piece, start, stop)
        found = self._base.find(piece)
        return _held(piece, found[0])[start:stop] if found else torch.zeros(stop - start)


def _held(piece: Slice, stored: StoredTensor) -> Tensor:
    """The flattened parameter. These are small, so they are read whole."""
    whole = stored_rows(stored, range(stored.shape[0])).float()
    return (whole.t() if piece.transposed else whole).flatten()
