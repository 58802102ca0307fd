"""Continuous batching: which sequences run. Every rank of a replica decides the same."""

from collections import deque

from runtime.generation.block_manager import BlockManager
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams


class Scheduler:
    """Admits sequences first come, first served, while the KV cache has room."""

    def __init__(self, sequences: list[Sequence], blocks: BlockManager, max_num_seqs: int) -> None:
        self._blocks, self._max_num_seqs = blocks, max_num_seqs
        self.waiting = deque(sequences)
        self.running: list[Sequence] = []

    def schedule(self) -> tuple[list[Sequence], list[tuple[int, int]]]:
        """Admits what fits. Returns the sequences to prefill, and then blocks to copy (from, to).

        A prompt is prefilled once. Later siblings copy its partial last block, which they write to.
        """
        to_prefill, to_copy = [], []
        siblings = {each.row: each for each in self.running}
        while self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting[0]
            if not self._blocks.allocate(sequence, sibling := siblings.get(sequence.row)):
                break
            self.running.append(self.waiting.popleft())
            last, filled = divmod(sequence.num_prefilled, self._blocks.block_size)
            if not sibling:
                siblings[sequence.row] = sequence
                to_prefill.append(sequence)
            elif filled:
                to_copy.append((int(sibling.block_table[last]), int(sequence.block_table[last])))
        return to_prefill, to_copy

    def postprocess(
        self, tokens: list[list[int]], logprobs: list[list[float]], params: SamplingParams
    ) -> None:
        """Appends a round's [running, steps] tokens up to each one's end, and frees those ended."""
        for sequence, new, new_logprobs in zip(self.running, tokens, logprobs, strict=True):
            forced = sequence.forced_length or params.max_new_tokens
            limit = min(params.max_new_tokens, sequence.max_tokens, forced)
            new = new[: limit - len(sequence.tokens)]
            ends = [n + 1 for n, token in enumerate(new) if token in params.end_tokens]
            kept = min(ends, default=len(new))
            sequence.tokens += new[:kept]
            sequence.logprobs += new_logprobs[:kept]
            sequence.ended = bool(ends) or len(sequence.tokens) == sequence.forced_length
            sequence.finished = sequence.ended or len(sequence.tokens) == limit
        self._blocks.deallocate([each for each in self.running if each.finished])
        self.running = [each for each in self.running if not each.finished]
