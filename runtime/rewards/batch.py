"""Turns a batch's answers, as they come, into calls of the reward functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runtime.data.episode import Episode
from runtime.data.text import Text
from runtime.rewards.pool import FunctionCall, PendingSample, RewardPool, Scored

# By sample, if the answers have had tools.
Conversations = Mapping[int, Episode] | None


class BatchCalls:
    """One node's calls for one batch. Each is made once, as soon as all its samples are there.

    It is for one thread at a time.
    """

    def __init__(
        self,
        pool: RewardPool,
        text: Text,
        rows: Sequence[int] | np.ndarray,
        chunks: np.ndarray,
        state: dict[str, Any],
        priority: tuple[int, ...] = (),
        environment: str | None = None,
    ) -> None:
        """`rows` and `chunks` are [samples of the whole batch]: each one's row of the data, and its
        chunk, which ascend. `state` is the functions' argument `trainer_state`."""
        self._pool, self._text, self._rows, self._chunks = pool, text, rows, chunks
        self._state, self._priority, self._environment = state, priority, environment
        self._sizes = np.bincount(chunks)
        self._seen: set[int] = set()
        # By chunk that is not yet whole, its samples so far.
        self._waiting: dict[int, dict[int, PendingSample]] = {}
        self._calls: list[FunctionCall] = []

    def add(self, answers: Mapping[int, np.ndarray], episodes: Conversations = None) -> None:
        """Queues the calls that these tokens, by sample, complete. It returns at once."""
        for call in self._complete(answers, episodes):
            self._pool.submit(call, self._priority)

    def results(
        self, answers: Mapping[int, np.ndarray], episodes: Conversations = None
    ) -> list[Scored]:
        """Waits for the calls on all the node's `answers`, which go before any other batch's.

        The results end with the first error, as those after it do not count."""
        self._complete(answers, episodes)
        assert not self._waiting
        self._calls.sort(key=lambda call: (call.function, call.first))
        for call in self._calls:
            self._pool.submit(call)
        results: list[Scored] = []
        for call in self._calls:
            results += call.future.result()
            if results[-1].error:
                break
        return results

    @property
    def seconds(self) -> float:
        """What its calls have taken, added up."""
        return sum(call.seconds for call in self._calls)

    def _complete(
        self, answers: Mapping[int, np.ndarray], episodes: Conversations
    ) -> list[FunctionCall]:
        before = len(self._calls)
        for number in sorted(answers.keys() - self._seen):
            episode = episodes[number] if episodes else None
            row = int(self._rows[number])
            sample = PendingSample(self._text, row, answers[number], episode, self._environment)
            self._add_calls({number: sample}, checkers=True)
            chunk = self._chunks[number]
            self._waiting.setdefault(chunk, {})[number] = sample
            if len(self._waiting[chunk]) == self._sizes[chunk]:
                self._add_calls(self._waiting.pop(chunk), checkers=False)
        self._seen.update(answers)
        return self._calls[before:]

    def _add_calls(self, samples: dict[int, PendingSample], *, checkers: bool) -> None:
        self._calls += [
            FunctionCall(function, min(samples), [samples[n] for n in sorted(samples)], self._state)
            for function, spec in enumerate(self._pool.specs)
            if spec.checks_answers == checkers
        ]
