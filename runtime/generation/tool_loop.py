"""Takes a replica's answers through their turns, while the engine goes on decoding.

Only the rank that keeps results talks to the tools. Between two rounds it tells the others what has
come back, so that all still schedule alike.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from runtime.distributed.lockstep import largest
from runtime.distributed.mesh import Mesh
from runtime.generation.engine import Engine
from runtime.generation.sequence import Sequence
from runtime.tools.messages import TurnReply

# How long the leading rank waits for a tool while nothing decodes. Its ep group waits with it.
_IDLE_SECONDS = 0.02


@dataclass(kw_only=True)
class ToolLoop:
    """For one call. All ranks of the ep group run theirs together."""

    mesh: Mesh
    max_new_tokens: int
    # The most environments at once, or None if there are none to reset.
    environments: int | None
    # On the leading rank: hands over a sequence, by its number; and gets the replies. `collect`
    # takes the seconds that it may wait, and how many replies are due.
    submit: Callable[[int, Sequence], None]
    collect: Callable[[float, int], list[TurnReply]]
    _sequences: list[Sequence] = field(default_factory=list)
    _numbers: dict[Sequence, int] = field(default_factory=dict)
    _unopened: deque[Sequence] = field(default_factory=deque)
    # The sequences that are with the tools.
    _away: int = 0
    # Those that have neither ended nor paused.
    _unfinished: int = 0

    def run(self, engine: Engine, sequences: list[Sequence]) -> Iterator[list[Sequence]]:
        """Yields those that have ended or paused, after each round."""
        self._sequences, self._unfinished = sequences, len(sequences)
        self._numbers = {each: number for number, each in enumerate(sequences)}
        if self.environments:
            self._unopened.extend(sequences)
        else:
            for each in sequences:
                engine.add(each)
        idle = False
        while True:
            self._open()
            finished = self._take_back(engine, idle=idle)
            left = engine.step()
            for each in left or ():
                if each.ended or len(each.tokens) == self.max_new_tokens:
                    self._hand_over(each)
                else:
                    finished.append(each)
            self._unfinished -= len(finished)
            yield finished
            if (idle := left is None) and not largest(self.mesh, [self._unfinished])[0]:
                return

    def _open(self) -> None:
        while self._unopened and self._unfinished - len(self._unopened) < (self.environments or 0):
            self._hand_over(self._unopened.popleft())

    def _hand_over(self, sequence: Sequence) -> None:
        self._away += 1
        if self.mesh.keeps_results:
            self.submit(self._numbers[sequence], sequence)

    def _take_back(self, engine: Engine, *, idle: bool) -> list[Sequence]:
        """Gives the engine those that go on, and returns the others."""
        finished = []
        for number, done, tokens in self._agree(idle=idle) if self._away else ():
            sequence, self._away = self._sequences[number], self._away - 1
            if not sequence.tokens:  # It was away for its reset.
                sequence.prompt = np.array(tokens, np.int64)
                sequence.row = (sequence.row, sequence.prompt.tobytes())
                engine.add(sequence)
                continue
            if tokens:
                sequence.add_results(tokens)
            if done or sequence.remaining <= 0:
                engine.scheduler.release(sequence)
                finished.append(sequence)
            else:
                engine.scheduler.resume(sequence)
        return finished

    def _agree(self, *, idle: bool) -> Iterator[tuple[int, int, list[int]]]:
        """The leading rank's replies, on every rank: number, whether it is done, and tokens."""
        flat: list[int] = []
        if self.mesh.keeps_results:
            replies = self.collect(_IDLE_SECONDS * idle, self._away)
            for reply in sorted(replies, key=lambda each: each.number):
                self._sequences[reply.number].episode = reply.episode
                flat += [reply.number, reply.done, len(reply.tokens), *reply.tokens]
        if self.mesh.tp.size * len(self.mesh.pipeline) > 1:
            [size] = self._broadcast([len(flat)], 1)
            flat = self._broadcast(flat, size) if size else []
        start = 0
        while start < len(flat):
            number, done, count = flat[start : start + 3]
            yield number, done, flat[start + 3 : (start := start + 3 + count)]

    def _broadcast(self, values: list[int], size: int) -> list[int]:
        """Over the last stage's tp group, and from there on the way that sampled tokens take."""
        mesh = self.mesh
        if mesh.keeps_results:
            tensor = mesh.device.tensor(np.array(values, np.int64))
        else:
            tensor = mesh.device.empty(size, dtype=torch.int64)
        if mesh.last:
            mesh.tp.broadcast(tensor, 0)
            mesh.network.exchange(sends=[(tensor, rank) for rank in mesh.pipeline[:-1]])
        else:
            mesh.network.exchange(receives=[(tensor, mesh.pipeline[-1])])
        return tensor.tolist()
