"""Runs one rank's layers for prefill and for decoding."""

import numpy as np
import torch
from torch import Tensor

from runtime.distributed.group import Transfer
from runtime.generation.block_manager import NULL_BLOCK
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.pack import pack
from runtime.model.stage import Stage
from search.plan.batching import Unit, micro_batches
from search.plan.model.param import split


class DecodeBatch:
    """The device's state of sequences that pass through the pipeline together, padded to `size`."""

    def __init__(self, stage: Stage, sequences: list[Sequence], size: int, width: int) -> None:
        self.num_sequences = len(sequences)
        state, last_tokens = np.zeros((4, size), np.int64), np.zeros(size, np.int64)
        block_tables = np.full((size, width), NULL_BLOCK, np.int32)
        for row, each in enumerate(sequences):
            max_position = len(each.block_table) * stage.device.sizes.block_size - 1
            state[:, row] = each.num_prefilled, len(each.tokens), max_position, each.seed
            block_tables[row, : len(each.block_table)] = each.block_table[:width]
            last_tokens[row] = (each.tokens or each.prompt)[-1]
        # `state` is int64 [4, size]: num_prefilled, num_generated, max_position and seed. It is one
        # tensor so that a graph's replay copies it in one kernel.
        self.state, self.block_tables = map(stage.device.tensor, (state, block_tables))
        # For the next step: tokens on the first stage, [size, hidden] on the others.
        self.inputs = stage.device.tensor(last_tokens)
        # On the last stage, a [size] for each step.
        self.tokens: list[Tensor] = []
        self.logprobs: list[Tensor] = []


class ModelRunner:
    """Runs what the scheduler has chosen. `_decode_step` is the way from one token to the next."""

    def __init__(
        self, stage: Stage, params: SamplingParams, graphs: CudaGraphs, num_blocks: int, width: int
    ) -> None:
        """Allocates the KV cache. `width` is that of the longest block table."""
        self._stage, self._params, self._graphs = stage, params, graphs
        self.kv_cache = graphs.allocate_cache(stage, num_blocks, width)

    def prefill(self, sequences: list[Sequence], max_tokens: int) -> None:
        """Writes the prompts to the KV cache, in packed micro-batches. It samples nothing."""
        units = [
            Unit(
                samples=(n,),
                row=n,
                prompt_tokens=each.num_prefilled + len(each.tokens),
                response_tokens=0,
            )
            for n, each in enumerate(sequences)
            if each.num_prefilled or each.tokens
        ]
        for batch in micro_batches(units, max_tokens):
            self._prefill_batch([sequences[unit.row] for unit in batch])

    def decode(
        self, sequences: list[Sequence], steps: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The next tokens, [sequences, steps], on all stages; and on the last, their log-probs."""
        stage, graphs, pp = self._stage, self._graphs, self._stage.mesh.layout.pp
        # A graph needs block tables of one width. Without, they span only the blocks in use.
        longest = max(each.num_prefilled + len(each.tokens) for each in sequences) + steps
        width = graphs.table_width if graphs.enabled else -(-longest // self.kv_cache.block_size)
        batches = [
            DecodeBatch(stage, sequences[own.start : own.stop], graphs.batch_size(len(own)), width)
            for index in range(pp)
            if (own := split(len(sequences), pp, index))
        ]
        self.run_round(batches, steps)
        mesh = stage.mesh
        if not mesh.last:
            tokens = stage.device.empty(len(sequences), steps, dtype=torch.int64)
            mesh.network.exchange(receives=[(tokens, mesh.pipeline[-1])])
            return tokens.tolist(), [[]] * len(sequences)
        tokens = torch.cat([torch.stack(each.tokens, 1)[: each.num_sequences] for each in batches])
        mesh.network.exchange(sends=[(tokens, rank) for rank in mesh.pipeline[:-1]])
        logprobs = [torch.stack(each.logprobs, 1)[: each.num_sequences] for each in batches]
        return tokens.tolist(), torch.cat(logprobs).tolist()

    def run_round(self, batches: list[DecodeBatch], steps: int) -> None:
        """Decodes without reading a tensor's value, so the host never waits for the device.

        The pipeline is a ring, kept full by pp batches. At each tick every stage runs another
        batch, and passes it on: as hidden states, or from the last stage to the first as tokens.
        """
        mesh, pp = self._stage.mesh, self._stage.mesh.layout.pp

        def batch_at(tick: int, pp_rank: int) -> DecodeBatch | None:
            step, index = divmod(tick - pp_rank, pp)
            return batches[index] if 0 <= step < steps and index < len(batches) else None

        def passes_on(tick: int, pp_rank: int) -> bool:
            return pp_rank < pp - 1 or (tick - pp_rank) // pp < steps - 1

        previous = (mesh.pp_rank - 1) % pp
        for tick in range(steps * pp + pp - 1):
            sends: list[Transfer] = []
            receives: list[Transfer] = []
            if batch := batch_at(tick, mesh.pp_rank):
                output = self._advance(batch)
                if pp == 1:
                    batch.inputs = output
                    continue
                if passes_on(tick, mesh.pp_rank):
                    sends.append((output, mesh.next))
            if (batch := batch_at(tick, previous)) and passes_on(tick, previous):
                if not mesh.first:
                    batch.inputs = self._stage.activations(len(batch.block_tables))
                receives.append((batch.inputs, mesh.previous))
            mesh.network.exchange(sends, receives)

    def _advance(self, batch: DecodeBatch) -> Tensor:
        inputs = batch.inputs, batch.state, batch.block_tables
        outputs = self._graphs.run(self._decode_step, *inputs, constants=self._params)
        batch.state[1] += 1  # num_generated
        if self._stage.mesh.last:
            batch.tokens.append(outputs[0])
            batch.logprobs.append(outputs[1])
        return outputs[0]

    def _decode_step(
        self, inputs: Tensor, state: Tensor, block_tables: Tensor
    ) -> tuple[Tensor, ...]:
        """[batch] tokens and their log-probs on the last stage; [batch, hidden] on the others."""
        stage = self._stage
        num_prefilled, num_generated, max_positions, seeds = state
        # A finished sequence decodes on until the round ends, and the scheduler drops those tokens.
        # The clamp keeps its KV writes inside its own blocks.
        positions = torch.minimum(num_prefilled + num_generated, max_positions)
        context = self.kv_cache.decode_context(block_tables, positions)
        hidden = stage.embedding(inputs) if stage.mesh.first else inputs
        hidden = stage.decode(hidden, context)
        if not stage.mesh.last:
            return (hidden,)
        # The logits stay split over tp; runtime/kernels/sample.py tells how a token is sampled.
        head, sample = stage.head, stage.device.kernels.sample
        return sample(head.logits(hidden), seeds, num_generated, self._params, head.vocab, head.tp)

    def _prefill_batch(self, sequences: list[Sequence]) -> None:
        stage, size = self._stage, self.kv_cache.block_size
        prompts = pack([(np.array([*each.prompt, *each.tokens][:-1]), []) for each in sequences])
        blocks = [
            each.block_table[np.arange(each.num_prefilled + len(each.tokens)) // size]
            for each in sequences
        ]
        slots = np.concatenate(blocks, dtype=np.int64) * size + prompts.positions % size
        context = self.kv_cache.writing(stage.context_of(prompts), stage.device.tensor(slots))
        hidden = stage.receive(prompts)
        *layers, last = stage.blocks
        for layer in layers:
            hidden = layer(hidden, context)
        if stage.mesh.last:  # Of the model's last layer, only the keys and values are needed.
            last.fill_cache(hidden, context)
        else:
            stage.send(last(hidden, context))
