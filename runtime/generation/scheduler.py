"""Continuous batching: which sequences run. Every rank of a replica decides the same, by counts."""

from collections import deque
from dataclasses import dataclass, field

from runtime.generation.block_manager import BlockManager
from runtime.generation.chunks import PrefillSpan
from runtime.generation.sequence import Sequence
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from search.plan.sizes import Sizes, headroom_tokens


@dataclass(kw_only=True)
class SchedulerOutput:
    """What runs next: the prefills in their order, then the copies, then `steps` of decoding."""

    sequences: list[Sequence]
    steps: int
    # The last of `sequences`, whose block tables are new.
    admitted: list[Sequence] = field(default_factory=list)
    prefills: list[PrefillSpan] = field(default_factory=list)
    # Blocks, (from, to).
    copies: list[tuple[int, int]] = field(default_factory=list)


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence is preempted.

    It goes back to the head of the queue with its tokens, and is prefilled again. So that this is
    rare, a sequence is admitted only if all that run would still have `headroom_tokens` to grow.
    """

    def __init__(
        self,
        blocks: BlockManager,
        params: SamplingParams,
        sizes: Sizes,
        pp: int = 1,
        stop: StopStrings | None = None,
    ) -> None:
        self._blocks, self._params, self._stop = blocks, params, stop
        self._round_steps, self._max_num_seqs = sizes.round_steps, sizes.max_num_seqs * pp
        self._end_tokens = frozenset(params.end_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence, new or begun. It must be short of its limit."""
        sequence.max_tokens = min(sequence.max_tokens, self._params.max_new_tokens)
        sequence.finished = False
        self.waiting.append(sequence)

    def schedule(self) -> SchedulerOutput:
        """Gives each running sequence the blocks for one round, and admits those that fit."""
        self._grow()
        found = SchedulerOutput(sequences=self.running, steps=0)
        self._admit(found)
        longest = max((each.remaining for each in self.running), default=0)
        found.steps = min(self._round_steps, longest)
        return found

    def postprocess(self, tokens: list[list[int]], logprobs: list[list[float]]) -> list[Sequence]:
        """Appends a round's [running, steps] tokens up to each one's end. Returns who leaves."""
        for sequence, new, new_logprobs in zip(self.running, tokens, logprobs, strict=True):
            self._append(sequence, new, new_logprobs)
        finished = [each for each in self.running if each.finished]
        for each in finished:
            self._blocks.deallocate(each)
        self.running = [each for each in self.running if not each.finished]
        return finished

    def _grow(self) -> None:
        blocks, steps, running = self._blocks, self._round_steps, self.running
        missing = [blocks.missing(each, steps) for each in running]
        total = sum(missing)
        while total > blocks.num_free:
            total -= missing.pop()
            blocks.deallocate(running[-1])
            self.waiting.appendleft(running.pop())
            self.preemptions += 1
        for each, count in zip(running, missing, strict=True):
            if count:
                blocks.allocate(each, steps)

    def _admit(self, into: SchedulerOutput) -> None:
        blocks, running = self._blocks, self.running
        if not self.waiting or len(running) == self._max_num_seqs:
            return
        spare = blocks.num_free - sum(map(self._wanted, running))
        while self.waiting and len(running) < self._max_num_seqs:
            sequence = self.waiting[0]
            if (spare := spare - self._wanted(sequence)) < 0:
                if not running:
                    raise ValueError("The KV cache is too small for one sequence.")
                break
            sibling = blocks.sibling(sequence)
            blocks.allocate(sequence, self._round_steps)
            running.append(self.waiting.popleft())
            into.admitted.append(sequence)
            shared = blocks.num_shared(sequence)
            cached = shared * blocks.block_size if sibling else 0
            if cached == sequence.num_prefilled:
                continue
            if sibling and not sequence.tokens:  # It lacks only the prompt's partial last block.
                into.copies.append((sibling.block_table[shared], sequence.block_table[shared]))
            else:
                into.prefills.append(PrefillSpan(sequence, cached, sequence.num_prefilled))

    def _wanted(self, sequence: Sequence) -> int:
        """The free blocks that admission leaves for it."""
        steps = headroom_tokens(sequence.max_tokens, self._round_steps)
        return self._blocks.missing(sequence, steps)

    def _append(self, sequence: Sequence, new: list[int], logprobs: list[float]) -> None:
        tokens, before = sequence.tokens, len(sequence.tokens)
        tokens += new[: sequence.remaining]
        ends = [sequence.forced_length]
        if not self._end_tokens.isdisjoint(new):
            ends.append(next(n for n, t in enumerate(new, before + 1) if t in self._end_tokens))
        if self._stop:
            ends.append(self._stop.end(tokens, max(before, self._params.min_new_tokens)))
        if reached := [end for end in ends if end and end <= len(tokens)]:
            del tokens[min(reached) :]
        sequence.logprobs += logprobs[: len(tokens) - before]
        sequence.ended = bool(reached)
        sequence.finished = sequence.ended or not sequence.remaining
