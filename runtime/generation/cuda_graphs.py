"""Captures decode steps in CUDA graphs, and replays them while the addresses in them hold."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.generation.kv_cache import KVCache
from runtime.model.stage import Stage
from search.plan.sizes import graph_batch

Step = Callable[..., tuple[Tensor, ...]]


class _Captured(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class CudaGraphs:
    """The graphs of one generate call, kept between steps. Unless `enabled`, `run` is eager.

    They keep neither weights nor KV cache alive: arenas bring both back at the same addresses.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self.enabled = mesh, mesh.device.captures
        self._graphs: dict[Hashable, _Captured] = {}
        self._bound: Hashable = None
        self._num_blocks = 0

    def allocate_cache(self, stage: Stage, num_blocks: int) -> KVCache:
        """A call's KV cache. Drops the graphs if it has grown, or it or the weights have moved."""
        # For graphs it never shrinks. The call uses only its own blocks, so no result changes.
        self._num_blocks = max(self._num_blocks, num_blocks) if self.enabled else num_blocks
        # A device runs one call at a time, so all caches share an arena.
        cache = KVCache(stage, self._num_blocks, arena="cache")
        if self.enabled:
            buffers = *stage.weights.flats, cache.tensor
            bound = tuple((each.data_ptr(), each.shape) for each in buffers)
            # NCCL wants all ranks of a collective to replay, or none.
            moved = stage.device.tensor([int(bound != self._bound)])
            if self._mesh.ep.all_reduce(self._mesh.tp.all_reduce(moved)).item():
                self._graphs.clear()
            self._bound = bound
        return cache

    def batch_size(self, sequences: int) -> int:
        """What a batch is padded to, so that a dozen graphs serve all."""
        return graph_batch(sequences) if self.enabled else sequences

    def run(self, step: Step, *inputs: Tensor, constants: Hashable = None) -> tuple[Tensor, ...]:
        """`step(*inputs)`, with a graph for each set of shapes and of the step's `constants`."""
        if not self.enabled:
            return step(*inputs)
        key = (constants, *(each.shape for each in inputs))
        if key not in self._graphs:
            outputs = step(*inputs)  # Also the warm-up that capturing needs.
            static_inputs = [each.clone() for each in inputs]
            replay, static_outputs = self._mesh.device.capture(lambda: step(*static_inputs))
            self._graphs[key] = _Captured(replay, static_inputs, static_outputs)
            return outputs
        graph = self._graphs[key]
        for static, given in zip(graph.inputs, inputs, strict=True):
            static.copy_(given)
        graph.replay()
        return tuple(output.clone() for output in graph.outputs)
