"""Scores answers with the run's reward functions."""

import math
import sys
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from conf.schema import Config
from runtime.data.columns import plain_name
from runtime.data.text import Text
from runtime.folder import Inputs
from runtime.rewards.function import Sample, Scores
from runtime.rewards.process import CallError, RewardError, Worker
from runtime.rewards.specs import metric_names, read_specs, read_weights

__all__ = ["RewardError", "RewardPool"]

# Each metric's sum and count.
Metrics = dict[str, tuple[float, int]]
# Skipped samples are all counted, and this many are also shown.
_SHOWN_FAILURES = 10


@dataclass(frozen=True, slots=True)
class _Failure:
    message: str


class RewardPool:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        """Starts the workers, which load the functions while the caller loads its models."""
        self._settings, self._seed = config.reward, config.seed % 2**32
        self._specs, self._weights = read_specs(config.reward), read_weights(config.reward)
        reads_prompt = config.reward.classifier_reads_prompt
        self._workers = [
            Worker(self._specs, reads_prompt=reads_prompt, seed=self._seed)
            for _ in range(config.reward.workers if self._specs else 0)
        ]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(config.reward.workers, "reward")
        self._texts = {Path(each): Text(each) for each in (inputs.data, inputs.eval_data) if each}
        self._shown = 0

    def score(
        self, data_folder: Path | str, rows: Sequence[int], responses: Sequence[Iterable[int]]
    ) -> tuple[np.ndarray, Metrics]:
        """The weighted sum for each sample; NaN where any function gave no finite number."""
        samples = _samples(self._texts[Path(data_folder)], rows, responses)
        batches = _batches(samples, self._settings.prompts_per_call)
        total, failed = np.zeros(len(samples)), np.zeros(len(samples), bool)
        metrics: Metrics = {}
        for function, name in enumerate(metric_names(self._specs)):
            calls = self._threads.map(self._score_batch, [function] * len(batches), batches)
            results = [result for batch in calls for result in batch]
            for n, result in enumerate(results):
                if isinstance(result, _Failure):
                    self._warn(result.message)
                    total[n], failed[n] = math.nan, True
                else:
                    total[n] = float(total[n]) + self._weights[function] * result["score"]
                    _add_metrics(metrics, f"reward/{name}", result)
        valid = np.abs(total) <= np.finfo(np.float32).max
        metrics["reward_invalid_share"] = (float((~valid).sum()), len(samples))
        metrics["reward_failed_share"] = (float(failed.sum()), len(samples))
        return np.where(valid, total, np.nan).astype(np.float32), metrics

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._threads.shutdown(cancel_futures=True)

    def _score_batch(self, function: int, samples: list[Sample]) -> list[Scores | _Failure]:
        """After a failure each sample is tried alone, to find the one at fault."""
        stop = self._settings.on_error == "stop"
        try:
            return list(self._call(function, samples))
        except CallError as error:
            together = self._describe(function, error, samples)
        results: list[Scores | _Failure] = []
        for sample in samples if len(samples) > 1 else []:
            try:
                results += self._call(function, [sample])
            except CallError as error:
                results.append(failure := _Failure(self._describe(function, error, [sample])))
                if stop:
                    raise RewardError(failure.message) from None
        if stop:
            raise RewardError(together)
        return results or [_Failure(together)]

    def _call(self, function: int, samples: list[Sample]) -> list[Scores]:
        seed = zlib.crc32(
            str([(each["row"], each["ids"]) for each in samples]).encode(), self._seed
        )
        worker = self._idle.get()
        try:
            return list(worker.call(function, samples, seed, self._settings.timeout_seconds))
        finally:
            self._idle.put(worker)

    def _describe(self, function: int, error: CallError, samples: list[Sample]) -> str:
        sample = samples[0]
        which = "an answer" if len(samples) == 1 else f"{len(samples)} answers together, the first"
        advice = "reward.on_error=skip leaves such samples out."
        return (
            f"The reward function {self._specs[function]} failed on {which} to {sample['place']}: "
            f"{error}\n  prompt: {_excerpt(sample['prompt'])}\n"
            f"  completion: {_excerpt(sample['completion'])}"
            + (f"\n{advice}" if self._settings.on_error == "stop" else "")
        )

    def _warn(self, message: str) -> None:
        self._shown += 1
        if self._shown <= _SHOWN_FAILURES:
            print(f"warning: a sample is left out. {message}", file=sys.stderr, flush=True)


def argument_names(columns: Sequence[str]) -> dict[str, str]:
    """The column behind each argument. `Right Answer` is also passed as `right_answer`."""
    return {plain_name(name): name for name in columns} | {name: name for name in columns}


def _samples(text: Text, rows: Sequence[int], responses: Sequence[Iterable[int]]) -> list[Sample]:
    names = argument_names(text.rows.summary.columns)
    shared = {}
    for row in set(map(int, rows)):
        record = text.rows.record(row)
        columns = {argument: record.columns.get(name) for argument, name in names.items()}
        shared[row] = {
            "row": row,
            "place": record.place,
            "prompt": record.prompt,
            "columns": columns,
        }
    tokens = [np.asarray(each).tolist() for each in responses]
    return [
        {**shared[row], "ids": ids, "completion": text.completion(ids)}
        for row, ids in zip(rows, tokens, strict=True)
    ]


def _batches(samples: list[Sample], prompts: int) -> list[list[Sample]]:
    """What a call gets depends on the samples alone, so scores do not depend on the workers."""
    groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample["row"])]
    starts = range(0, len(groups), prompts)
    return [[sample for group in groups[n : n + prompts] for sample in group] for n in starts]


def _add_metrics(metrics: Metrics, name: str, scores: Scores) -> None:
    for part, value in scores.items():
        if math.isfinite(value):
            key = name if part == "score" else f"{name}/{part}"
            total, count = metrics.get(key, (0.0, 0))
            metrics[key] = (total + value, count + 1)


def _excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 1000 else f"{text[:500]} ... {text[-500:]}"
