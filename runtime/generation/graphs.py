"""Replays decode steps from captured graphs, for as long as the addresses in them hold."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from runtime.network import Mesh

Step = Callable[..., tuple[Tensor, ...]]
_BATCH_GRAIN = 16


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class Graphs:
    """One generate call's. They outlive a step, and keep neither weights nor cache alive."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.enabled = mesh.device.captures
        self._graphs: dict[Hashable, _Graph] = {}
        self._bound: Hashable = None

    def bind(self, buffers: Sequence[Tensor], settings: Hashable) -> None:
        """Name all that the steps touch besides their inputs. If it has moved, capture anew."""
        if not self.enabled:
            return
        bound = (settings, *((buffer.data_ptr(), buffer.shape) for buffer in buffers))
        # NCCL wants all ranks of a collective to replay, or none.
        if self._mesh.tp.all_reduce(self._mesh.device.tensor([int(bound != self._bound)])).item():
            self._graphs.clear()
        self._bound = bound

    def batch_size(self, sequences: int) -> int:
        """Batches are filled up to a few sizes, so that a few graphs serve them all."""
        if not self.enabled:
            return sequences
        if sequences <= _BATCH_GRAIN:
            return 1 << (sequences - 1).bit_length()
        return sequences + -sequences % _BATCH_GRAIN

    def run(self, step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.enabled:
            return step(*inputs)
        key = tuple(each.shape for each in inputs)
        if key not in self._graphs:
            outputs = step(*inputs)  # Also the warm-up that capturing needs.
            fixed = [each.clone() for each in inputs]
            replay, results = self._mesh.device.capture(lambda: step(*fixed))
            self._graphs[key] = _Graph(replay, fixed, results)
            return outputs
        graph = self._graphs[key]
        for fixed_input, given in zip(graph.inputs, inputs, strict=True):
            fixed_input.copy_(given)
        graph.replay()
        return tuple(output.clone() for output in graph.outputs)
