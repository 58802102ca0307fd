"""A source of random weights, for benchmarks and for new adapters."""

import hashlib

import torch
from torch import Tensor

from runtime.devices.device import host_empty
from search.plan.shards import Slice

_RANDOM_BLOCK = 1 << 20
_RANDOM_STD = 0.02


class RandomWeights:
    """Random weights that depend on the seed and on nothing about the plan."""

    def __init__(self, seed: int, *, zero_head: bool = False) -> None:
        self._seed, self._zero_head = seed, zero_head

    def read(self, piece: Slice, start: int, stop: int) -> Tensor:
        if piece.param.init == "zeros" or (self._zero_head and piece.param.role == "score"):
            return torch.zeros(stop - start)
        if piece.param.init == "ones":
            return torch.ones(stop - start)
        first = start - start % _RANDOM_BLOCK
        blocks = [self._block(piece, at, stop) for at in range(first, stop, _RANDOM_BLOCK)]
        return torch.cat(blocks, out=host_empty(stop - first))[start - first :]

    def _block(self, piece: Slice, start: int, stop: int) -> Tensor:
        digest = hashlib.sha256(f"{self._seed} {piece.name} {start}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        # Uniform draws come one by one, so a shorter block is the start of a longer one.
        uniform = host_empty(min(stop - start, _RANDOM_BLOCK)).uniform_(generator=generator)
        if piece.param.init == "kaiming":  # As PEFT draws A: within 1 / sqrt(inputs) of zero.
            return uniform.sub_(0.5).mul_(2 * piece.param.stored_shape[-1] ** -0.5)
        return uniform.sub_(0.5).mul_(_RANDOM_STD * 12**0.5)
