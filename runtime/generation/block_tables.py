"""The running sequences' block tables, kept on the device from round to round."""

import numpy as np
import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.generation.block_manager import NULL_BLOCK
from runtime.generation.sequence import Sequence

# This row stays null, and pads batches.
_PADDING = 0


class BlockTables:
    """A row for each running sequence. The host sends only the blocks that are new in a round."""

    def __init__(self, device: Device, max_num_seqs: int, width: int) -> None:
        self._device, self.width = device, width
        self._tensor = device.empty(max_num_seqs + 1, width, dtype=torch.int32).fill_(NULL_BLOCK)
        self._free_rows = list(range(max_num_seqs, _PADDING, -1))
        # By sequence: its row, and how many of its blocks are there.
        self._rows: dict[Sequence, int] = {}
        self._sent: dict[Sequence, int] = {}

    def update(self, running: list[Sequence], admitted: list[Sequence]) -> None:
        kept = set(running).difference(admitted)
        for gone in [each for each in self._rows if each not in kept]:
            self._free_rows.append(self._rows.pop(gone))
            del self._sent[gone]
        for each in admitted:
            self._rows[each], self._sent[each] = self._free_rows.pop(), 0
        if admitted:
            rows = self._device.tensor([self._rows[each] for each in admitted])
            self._tensor.index_fill_(0, rows, NULL_BLOCK)
        places: list[int] = []
        blocks: list[int] = []
        for each in running:
            start, sent = self._rows[each] * self.width, self._sent[each]
            places += range(start + sent, start + len(each.block_table))
            blocks += each.block_table[sent:]
            self._sent[each] = len(each.block_table)
        if blocks:
            new = self._device.tensor(places), self._device.tensor(np.array(blocks, np.int32))
            self._tensor.view(-1).index_copy_(0, *new)

    def of(self, sequences: list[Sequence], size: int, width: int) -> Tensor:
        """Their tables' first `width` blocks, padded to int32 [size, width]."""
        rows = [self._rows[each] for each in sequences] + [_PADDING] * (size - len(sequences))
        return self._tensor[:, :width].index_select(0, self._device.tensor(rows))
