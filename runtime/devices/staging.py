"""A matrix that lives on the host, and is changed on the device a chunk of columns at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Staging:
    """`content` is [rows, columns]. Its chunks take turns in `slots`, [slots, rows, chunk]."""

    def __init__(self, content: Tensor, slots: Tensor) -> None:
        self.content, self._slots, self._turn = content, slots, 0

    def chunks(self, columns: slice) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's columns, and its values on the device, which go back once the loop goes on.

        `content` has them all after `finish`, when the device has been synchronized.
        """
        width = self._slots.shape[2]
        for start in range(columns.start, columns.stop, width):
            chunk = slice(start, min(start + width, columns.stop))
            self._turn = (self._turn + 1) % len(self._slots)
            staged = self._slots[self._turn, :, : chunk.stop - start]
            self._upload(staged, self.content[:, chunk])
            yield chunk, staged
            self._download(self.content[:, chunk], staged)

    def finish(self) -> None:
        """Orders all later work of this thread after the copies."""

    def _upload(self, staged: Tensor, host: Tensor) -> None:
        _copy_rows(staged, host)

    def _download(self, host: Tensor, staged: Tensor) -> None:
        _copy_rows(host, staged)


class CudaStaging(Staging):
    """With a stream for each direction: one chunk arrives, one is worked on, and one leaves.

    The host never waits. It runs ahead, so the next upload is queued while a chunk is worked on.
    """

    def __init__(self, content: Tensor, slots: Tensor) -> None:
        super().__init__(content, slots)
        self._inward, self._outward = torch.cuda.Stream(), torch.cuda.Stream()
        self._emptied = [torch.cuda.Event() for _ in slots]
        self._inward.wait_stream(torch.cuda.current_stream())

    def finish(self) -> None:
        for stream in (torch.cuda.current_stream(), self._inward):
            stream.wait_stream(self._outward)

    def _upload(self, staged: Tensor, host: Tensor) -> None:
        self._inward.wait_event(self._emptied[self._turn])
        with torch.cuda.stream(self._inward):
            _copy_rows(staged, host)
        torch.cuda.current_stream().wait_stream(self._inward)

    def _download(self, host: Tensor, staged: Tensor) -> None:
        self._outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._outward):
            _copy_rows(host, staged)
            self._emptied[self._turn].record()


def _copy_rows(target: Tensor, source: Tensor) -> None:
    """Only a contiguous copy is one DMA transfer. torch would gather any other on the host."""
    for into, row in zip(target, source, strict=True):
        into.copy_(row, non_blocking=True)
