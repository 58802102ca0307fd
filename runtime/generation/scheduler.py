"""Continuous batching: which sequences run. Every rank of a replica decides the same, by counts."""

from collections import deque
from dataclasses import dataclass, field

from runtime.generation.block_manager import BlockManager
from runtime.generation.chunks import PrefillSpan
from runtime.generation.sequence import Sequence
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from search.plan.sizes import PARKED_ROUNDS, Sizes, headroom_tokens

# Towards `PARKED_ROUNDS`, a round in which nothing runs counts so many times.
_IDLE_ROUND = 8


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

    With `parks`, a sequence that ends a turn keeps its blocks until it is resumed or released, so
    that only its tools' results need a prefill. It is the first to lose them if they are short.
    """

    def __init__(
        self,
        blocks: BlockManager,
        params: SamplingParams,
        sizes: Sizes,
        pp: int = 1,
        stop: StopStrings | None = None,
        *,
        parks: bool = False,
    ) -> None:
        self._blocks, self._params, self._stop = blocks, params, stop
        self._round_steps, self._max_num_seqs = sizes.round_steps, sizes.max_num_seqs * pp
        self._end_tokens = frozenset(params.end_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._parks, self._clock = parks, 0
        # Those that hold blocks and do not run, the oldest first: since when, and how many tokens.
        self._parked: dict[Sequence, tuple[int, int]] = {}

    @property
    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence, new or begun. It must be short of its limit."""
        sequence.max_tokens = min(sequence.max_tokens, self._params.max_new_tokens)
        sequence.finished = False
        self.waiting.append(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Queues a sequence that has got its tools' results, ahead of all others."""
        sequence.finished = False
        self.waiting.appendleft(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees a parked sequence's blocks, if it still has them."""
        if self._parked.pop(sequence, None):
            self._blocks.deallocate(sequence)

    def schedule(self) -> SchedulerOutput:
        """Gives each running sequence the blocks for one round, and admits those that fit."""
        self._clock += 1 if self.running else _IDLE_ROUND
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
            if self._parks and each.ended:
                self._parked[each] = self._clock, each.num_prefilled
            else:
                self._blocks.deallocate(each)
        self.running = [each for each in self.running if not each.finished]
        return finished

    def _grow(self) -> None:
        blocks, steps, running = self._blocks, self._round_steps, self.running
        missing = [blocks.missing(each, steps) for each in running]
        total = sum(missing)
        while total > blocks.num_free:
            if self._parked:
                self._evict(next(iter(self._parked)))
                continue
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
            if (wanted := self._wanted(sequence)) > spare:
                oldest = next((each for each in self._parked if each is not sequence), None)
                overdue = oldest and self._clock - self._parked[oldest][0] >= PARKED_ROUNDS
                if oldest and overdue and not into.copies:  # A copy may be yet to read its blocks.
                    spare += self._evict(oldest)
                    continue
                if not (running or oldest):
                    raise ValueError("The KV cache is too small for one sequence.")
                break
            spare -= wanted
            sibling = blocks.sibling(sequence)
            blocks.allocate(sequence, self._round_steps)
            running.append(self.waiting.popleft())
            into.admitted.append(sequence)
            if parked := self._parked.pop(sequence, None):
                into.prefills.append(PrefillSpan(sequence, parked[1], sequence.num_prefilled))
                continue
            shared = blocks.num_shared(sequence)
            cached = shared * blocks.block_size if sibling else 0
            if cached == sequence.num_prefilled:
                continue
            if sibling and not sequence.tokens:  # It lacks only the prompt's partial last block.
                into.copies.append((sibling.block_table[shared], sequence.block_table[shared]))
            else:
                into.prefills.append(PrefillSpan(sequence, cached, sequence.num_prefilled))

    def _evict(self, sequence: Sequence) -> int:
        """Returns the blocks that it frees."""
        before = self._blocks.num_free
        self.release(sequence)
        self.preemptions += 1
        return self._blocks.num_free - before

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
            start = max(before, self._params.min_new_tokens)
            ends.append(self._stop.end(tokens, start, len(sequence.past_turns)))
        if reached := [end for end in ends if end and end <= len(tokens)]:
            del tokens[min(reached) :]
        sequence.logprobs += logprobs[: len(tokens) - before]
        sequence.ended = bool(reached)
        sequence.finished = sequence.ended or not sequence.remaining
