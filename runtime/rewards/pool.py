"""One node's processes for the reward functions, and the queue of calls for them."""

import math
import time
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from queue import SimpleQueue
from threading import Condition, Thread
from typing import Any

import numpy as np

from conf.sections import Reward
from runtime.data.columns import cell, plain_name
from runtime.data.episode import Episode
from runtime.data.text import Text
from runtime.rewards.function import Sample, Scores
from runtime.rewards.process import (
    CallError,
    CallTimeoutError,
    RewardError,
    RewardWorker,
    by_process,
)
from runtime.rewards.specs import RewardSpec, read_specs


@dataclass(frozen=True, kw_only=True)
class Scored:
    """One function's scores of consecutive samples, and what it logged meanwhile: plain data."""

    # Its place in `reward.fn`, and the first sample's in the batch.
    function: int
    first: int
    scores: list[Scores] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    # The function failed on this one sample, which is left out.
    skipped: bool = False
    warning: str | None = None
    # Why the run must stop.
    error: str | None = None


@dataclass
class PendingSample:
    """An answer that is decoded when a function first needs it, on one of the pool's threads."""

    text: Text
    row: int
    tokens: np.ndarray
    episode: Episode | None = None
    environment: str | None = None
    _sample: Sample | None = None

    def get(self) -> Sample:
        if not self._sample:
            [sample] = make_samples(self.text, [self.row], [self.tokens])
            if self.episode:
                sample = with_episode(sample, self.episode, self.environment)
            self._sample = sample
        return self._sample


@dataclass
class FunctionCall:
    """One call of a function, with the retries of its samples if it fails."""

    function: int
    first: int
    # Empty once a thread has taken it.
    samples: list[PendingSample]
    state: dict[str, Any]
    future: Future[list[Scored]] = field(default_factory=Future)
    seconds: float = 0.0


class RewardPool:
    """Processes that run the reward functions. They load while the caller loads its models."""

    def __init__(self, settings: Reward, seed: int) -> None:
        self._settings, self._seed, self.specs = settings, seed % 2**32, read_specs(settings)
        self._workers: list[RewardWorker] = []
        self._idle: dict[RewardSpec, SimpleQueue[RewardWorker]] = {}
        for specs in by_process(self.specs):
            idle: SimpleQueue[RewardWorker] = SimpleQueue()
            self._idle |= dict.fromkeys(specs, idle)
            for _ in range(settings.workers):
                self._workers.append(RewardWorker(specs, settings, self._seed))
                idle.put(self._workers[-1])
        self._queue: list[tuple[tuple[int, ...], int, FunctionCall]] = []
        self._changed, self._arrivals, self._closed = Condition(), count(), False
        self._threads = [
            Thread(target=self._work, name="reward", daemon=True) for _ in range(settings.workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: FunctionCall, priority: tuple[int, ...] = ()) -> None:
        """Queues a call. The lowest `priority` goes first, and none is lower than the default.

        A call that is queued again moves up, and still runs once."""
        with self._changed:
            if call.samples:
                heappush(self._queue, (priority, next(self._arrivals), call))
                self._changed.notify()

    def close(self) -> None:
        """Drops the queue, and kills the calls in progress."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.close()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                call = heappop(self._queue)[-1]
                samples, call.samples = call.samples, []
            if samples:
                self._run(call, samples)

    def _run(self, call: FunctionCall, samples: list[PendingSample]) -> None:
        began = time.perf_counter()
        try:
            results = self._score(call, call.first, [each.get() for each in samples])
        except RewardError as error:
            results = [Scored(function=call.function, first=call.first, error=str(error))]
        except BaseException as error:
            call.future.set_exception(error)
            return
        call.seconds = time.perf_counter() - began
        call.future.set_result(results)

    def _score(self, call: FunctionCall, first: int, samples: list[Sample]) -> list[Scored]:
        """Scores the samples. After a failure each is tried alone, to find the culprit."""
        spec, scored = (
            self.specs[call.function],
            partial(Scored, function=call.function, first=first),
        )
        try:
            return [scored(**self._call(spec, call.state, samples))]
        except CallError as error:
            if spec.checks_answers and isinstance(error, CallTimeoutError):
                # A tower of powers can outlast math-verify's own time limit, which also gives 0.
                warning = f"an answer to {samples[0]['place']} counts as wrong, as {error}"
                return [scored(scores=[{"score": 0.0}], warning=warning)]
            failure = describe(spec, error, samples)
        singles = enumerate(samples if len(samples) > 1 else [], first)
        results = [result for n, each in singles for result in self._score(call, n, [each])]
        if self._settings.on_error == "stop":
            raise RewardError(f"{failure}\nreward.on_error=skip leaves such samples out.")
        warning = f"a sample is left out. {failure}"
        return results or [scored(scores=[{"score": math.nan}], skipped=True, warning=warning)]

    def _call(self, spec: RewardSpec, state: dict[str, Any], samples: list[Sample]) -> Any:
        content = str([(each["row"], each["ids"]) for each in samples])
        seed = zlib.crc32(content.encode(), self._seed)
        worker = self._idle[spec].get()
        try:
            return worker.call(spec, samples, state, seed, self._settings.timeout_seconds)
        finally:
            self._idle[spec].put(worker)


def describe(spec: RewardSpec, error: CallError, samples: list[Sample]) -> str:
    sample = samples[0]
    which = "an answer" if len(samples) == 1 else f"{len(samples)} answers together, the first"
    return (
        f"The reward function {spec} failed on {which} to {sample['place']}: "
        f"{error}\n  prompt: {_excerpt(sample['prompt'])}\n"
        f"  completion: {_excerpt(sample['completion'])}"
    )


def argument_names(columns: Sequence[str]) -> dict[str, str]:
    """The column behind each argument. `Right Answer` is also passed as `right_answer`."""
    return {plain_name(name): name for name in columns} | {name: name for name in columns}


def make_samples(
    text: Text, rows: Sequence[int], responses: Sequence[Iterable[int]]
) -> list[Sample]:
    names = argument_names(text.rows.summary.columns)
    records = {row: text.rows.record(row) for row in set(map(int, rows))}
    tokens = [np.asarray(each).tolist() for each in responses]
    return [
        {
            "row": row,
            "place": records[row].place,
            "prompt": records[row].prompt,
            "columns": {each: cell(records[row].columns, name) for each, name in names.items()},
            "ids": ids,
            "completion": text.completion(ids),
        }
        for row, ids in zip(map(int, rows), tokens, strict=True)
    ]


def with_episode(sample: Sample, episode: Episode, environment: str | None) -> Sample:
    """`environment` is the config's: no stored episode may name a file to import."""
    turns = {"prompt": episode.prompt or sample["prompt"], "messages": episode.messages}
    return (
        sample | turns | {"environment": episode.environment and [episode.environment, environment]}
    )


def _excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 1000 else f"{text[:500]} ... {text[-500:]}"
