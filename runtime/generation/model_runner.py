"""Runs one rank's layers for prefill and for decoding."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from runtime.distributed.group import Transfer
from runtime.generation.block_tables import BlockTables
from runtime.generation.chunks import PrefillSpan
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.expert_recorder import ExpertRecorder
from runtime.generation.sequence import Sequence
from runtime.kernels.attention import Segment
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.pack import Pack
from runtime.model.stage import Stage
from search.plan.model.param import split
from search.plan.sizes import GRAPH_TABLE_BLOCKS


class DecodeBatch:
    """The device's state of sequences that pass through the pipeline together."""

    def __init__(self, stage: Stage, sequences: list[Sequence], block_tables: Tensor) -> None:
        """`block_tables` is int32 [size, width]. Its rows beyond the sequences' pad the batch."""
        self.num_sequences, self.block_tables = len(sequences), block_tables
        size = stage.device.sizes.block_size
        rows = np.zeros((len(block_tables), 5), np.int64)
        real = [
            (
                len(each.prompt) - 1,
                len(each.tokens),
                len(each.block_table) * size - 1,
                each.seed,
                (each.tokens or each.prompt)[-1],
            )
            for each in sequences
        ]
        rows[: len(real)] = np.array(real, np.int64).reshape(-1, rows.shape[1])
        *state, last_tokens = rows.T
        # `state` is int64 [4, size]: first_position, num_generated, max_position and seed. It is
        # one tensor so that a graph's replay copies it in one kernel.
        self.state = stage.device.tensor(state)
        # For the next step: tokens on the first stage, [size, hidden] on the others.
        self.inputs = stage.device.tensor(last_tokens)
        # On the last stage, a [size] for each step.
        self.tokens: list[Tensor] = []
        self.logprobs: list[Tensor] = []
        # With a recorder, a [size, layers, top_k] for each step.
        self.experts: list[Tensor] = []


class ModelRunner:
    """Runs what the scheduler has chosen. `_decode_step` is the way from one token to the next."""

    def __init__(
        self,
        stage: Stage,
        params: SamplingParams,
        graphs: CudaGraphs,
        *,
        num_blocks: int,
        max_context: int,
        recorder: ExpertRecorder | None = None,
    ) -> None:
        """Allocates the KV cache. No sequence will have more than `max_context` tokens in it."""
        self._stage, self._params, self._graphs = stage, params, graphs
        self._recorder = recorder if stage.mesh.tp_rank == 0 else None
        # Alike on all ranks, as they must capture a step together.
        self._constants = params, recorder is not None
        self.kv_cache, sizes = graphs.allocate_cache(stage, num_blocks), stage.device.sizes
        # The width decides how kernels split a context, so it must not depend on earlier calls.
        width = -(-max_context // sizes.block_size)
        width += -width % GRAPH_TABLE_BLOCKS
        rows = min(num_blocks, sizes.max_num_seqs * stage.mesh.layout.pp)
        self.block_tables = BlockTables(stage.device, rows, width)

    def prefill(self, chunk: list[PrefillSpan]) -> None:
        """Writes one packed micro-batch to the KV cache. It samples nothing.

        An empty chunk is an idle pass, beside the prefill of other replicas of the ep group.
        """
        if not chunk:
            self._stage.serve(slice(-1 if self._stage.mesh.last else None))
            return
        stage, pack = self._stage, _pack(chunk)
        context = self.kv_cache.prefill_context(chunk, pack)
        context = self._recorder.observing(context) if self._recorder else context
        hidden = stage.receive(pack)
        *layers, last = stage.blocks
        for layer in layers:
            hidden = layer(hidden, context)
        if stage.mesh.last:  # Of the model's last layer, only the keys and values are needed.
            last.fill_cache(hidden, context)
        else:
            stage.send(last(hidden, context))
        if self._recorder:
            self._recorder.note_prefill(chunk)

    def decode(
        self, sequences: list[Sequence], steps: int, padded: int = 0
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The next tokens, [sequences, steps], on all stages; and on the last, their log-probs.

        It runs the batches that `padded` sequences would take, if those are more.
        """
        stage, graphs, pp = self._stage, self._graphs, self._stage.mesh.layout.pp
        # A graph needs block tables of one width. Without, they span only the blocks in use.
        tables = self.block_tables
        in_use = (len(each.block_table) for each in sequences)
        width = tables.width if graphs.enabled else max(in_use, default=1)
        padded, batches = max(padded, len(sequences)), []
        for index in range(min(pp, padded)):
            part, size = split(len(sequences), pp, index), len(split(padded, pp, index))
            own = sequences[part.start : part.stop]
            batches.append(DecodeBatch(stage, own, tables.of(own, graphs.batch_size(size), width)))
        self.run_round(batches, steps)
        if self._recorder:
            chosen = [torch.stack(each.experts, 1)[: each.num_sequences] for each in batches]
            self._recorder.note_round(sequences, torch.cat(chosen))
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
        outputs = self._graphs.run(self._decode_step, *inputs, constants=self._constants)
        batch.state[1] += 1  # num_generated
        if self._stage.mesh.last:
            batch.tokens.append(outputs[0])
            batch.logprobs.append(outputs[1])
        if self._recorder:
            batch.experts.append(outputs[-1])
        return outputs[0]

    def _decode_step(
        self, inputs: Tensor, state: Tensor, block_tables: Tensor
    ) -> tuple[Tensor, ...]:
        """[batch] tokens and their log-probs on the last stage; [batch, hidden] on the others.

        A recorder's choices come after them.
        """
        stage, recorder = self._stage, self._recorder
        first_positions, num_generated, max_positions, seeds = state
        # A finished sequence decodes on until the round ends, and the scheduler drops those tokens.
        # The clamp keeps its KV writes inside its own blocks.
        positions = torch.minimum(first_positions + num_generated, max_positions)
        context = self.kv_cache.decode_context(block_tables, positions)
        hidden = stage.embedding(inputs) if stage.mesh.first else inputs
        hidden = stage.decode(hidden, recorder.observing(context) if recorder else context)
        chosen = (recorder.take(len(hidden)),) if recorder else ()
        if not stage.mesh.last:
            return hidden, *chosen
        # The logits stay split over tp; runtime/kernels/sample.py tells how a token is sampled.
        head, sample = stage.head, stage.device.kernels.sample
        drawn = sample(head.logits(hidden), seeds, num_generated, self._params, head.vocab, head.tp)
        return *drawn, *chosen


def _pack(spans: list[PrefillSpan]) -> Pack:
    """A span's prefix is its cached keys, which lie behind the pack's own tokens."""
    own = np.cumsum([0, *(each.stop - each.start for each in spans)]).tolist()
    cached = np.cumsum([own[-1], *(each.start for each in spans)]).tolist()
    bounds = zip(pairwise(own), pairwise(cached), strict=True)
    return Pack(
        tokens=np.concatenate([each.token_ids(start, stop) for each, start, stop in spans]),
        positions=np.concatenate([np.arange(each.start, each.stop) for each in spans]),
        segments=[Segment(range(*tokens), range(*prefix)) for tokens, prefix in bounds],
        outputs=np.empty(0, np.int64),
    )
