"""One rank's layers. It is made of views, for one call, so it never keeps weights alive."""

import numpy as np
from torch import Tensor

from runtime.distributed.mesh import Mesh
from runtime.kernels.attention import Attend
from runtime.model.block import Block
from runtime.model.embedding import VocabParallelEmbedding
from runtime.model.head import ParallelHead
from runtime.model.pack import Pack
from runtime.model.parameters import Parameters
from runtime.model.rope import rotation
from runtime.model.sublayers import Context
from runtime.model.weights import Weights
from search.plan.shards import stage_layers


class Stage:
    # On the first stage, and on the last.
    embedding: VocabParallelEmbedding
    head: ParallelHead

    def __init__(
        self,
        weights: Weights,
        mesh: Mesh,
        gradients: Tensor | None = None,
        *,
        adapters: bool = True,
    ) -> None:
        """Without its `adapters`, a model under LoRA is its own reference."""
        parameters = Parameters(weights, gradients, adapters=adapters)
        self.weights, self.mesh, self.device = weights, mesh, mesh.device
        self.spec = parameters.spec
        self.layers = stage_layers(self.spec, mesh.layout.pp, mesh.pp_rank)
        self.blocks = [Block(parameters, mesh, layer) for layer in self.layers]
        attentions = (self.spec.layers[layer].attention for layer in self.layers)
        self._ropes = dict.fromkeys((each.rope, each.head_dim) for each in attentions)
        if mesh.first:
            self.embedding = VocabParallelEmbedding(parameters, mesh)
        if mesh.last:
            self.head = ParallelHead(parameters, mesh)

    def context(self, positions: Tensor, attend: Attend) -> Context:
        rotations = {each: rotation(*each, positions, self.device.dtype) for each in self._ropes}
        return Context(rotations, attend)

    def context_of(self, pack: Pack) -> Context:
        attend = self.device.kernels.attention(pack.segments, self.device)
        context = self.context(self.device.tensor(pack.positions), attend)
        if pack.experts is None:
            return context
        by_layer = pack.experts.reshape(len(pack), len(self.spec.routed), -1).swapaxes(0, 1)
        own = {layer: row for row, layer in enumerate(self.spec.routed) if layer in self.layers}
        replayed = self.device.tensor(np.ascontiguousarray(by_layer[list(own.values())]))
        return context._replace(replayed=dict(zip(own, replayed, strict=True)))

    def decode(self, hidden: Tensor, context: Context) -> Tensor:
        """Runs all blocks, with each residual add fused into the next norm to save a launch."""
        residual = None
        for block in self.blocks:
            hidden, residual = block.unsummed(hidden, residual, context)
        return hidden if residual is None else residual + hidden

    def serve(self, blocks: slice = slice(None)) -> None:
        """An idle forward pass, in which these blocks' experts compute for the ep group."""
        for block in self.blocks[blocks]:
            block.serve()

    def activations(self, tokens: int) -> Tensor:
        """Room for this rank's part of the [tokens, hidden] that a neighbouring stage sends."""
        return self.device.empty(tokens // self.mesh.region.parts, self.spec.hidden)

    def receive(self, pack: Pack) -> Tensor:
        """The input of this stage's first block."""
        if self.mesh.first:
            return self.embedding(self.device.tensor(pack.tokens))
        hidden = self.activations(len(pack))
        self.mesh.network.exchange(receives=[(hidden, self.mesh.previous)])
        return hidden

    def send(self, hidden: Tensor) -> None:
        self.mesh.network.exchange(sends=[(hidden, self.mesh.next)])
