"""Times experiments that all ranks run together."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from profiler.grid import LEAST_SECONDS, PASSES
from runtime.network import Network

# It yields the name of each lap that it has just finished.
Experiment = Callable[[], Iterator[str]]
Key = TypeVar("Key", bound=Hashable)
_MOST_REPEATS = 50


class Pace:
    """Follows a CPU whose speed swings, as a shared or a virtual one's does, by a fixed task."""

    def __init__(self) -> None:
        self._rows, self._weight = torch.ones(48, 256), torch.ones(512, 256)
        self._unit = min(self._task() for _ in range(30))
        self._seen: list[float] = []

    def now(self) -> float:
        """How much slower it is than at its first best."""
        return min(self._task(), self._task()) / self._unit

    def note(self, pace: float) -> None:
        self._seen.append(pace)

    @property
    def usual(self) -> float:
        return middle_mean(self._seen)

    def _task(self) -> float:
        started = time.thread_time()
        for _ in range(4):
            torch.nn.functional.linear(self._rows, self._weight).sigmoid_().sum(1).neg()
        return time.thread_time() - started


class Stopwatch:
    """With a `pace`, it gives the times that the CPU would have taken at a pace of 1."""

    def __init__(self, network: Network, pace: Pace | None = None) -> None:
        self._device, self._everyone = network.device, network.group(range(network.size))
        self._pace = pace

    def measure(
        self, experiments: Mapping[Key, Experiment], passes: int = PASSES
    ) -> dict[str, dict[Key, float]]:
        """Seconds by lap and experiment: the median over the passes, on the slowest rank.

        Every pass goes through all the experiments, so that a slow moment spoils none of them.
        """
        repeats = dict.fromkeys(experiments, 1)
        samples: dict[tuple[str, Key], list[float]] = defaultdict(list)
        for _ in range(1 + passes):
            for key, experiment in experiments.items():
                [before] = self.largest([self._pace.now() if self._pace else 1])
                laps = self._laps(experiment, repeats[key])
                seconds, after = self.largest(
                    [sum(laps.values()), self._pace.now() if self._pace else 1]
                )
                if self._pace:
                    self._pace.note((before + after) / 2)
                for lap in laps:
                    samples[lap, key].append(laps[lap] / ((before + after) / 2))
                repeats[key] = int(np.clip(LEAST_SECONDS / seconds + 1, 1, _MOST_REPEATS))
        # The first pass chooses kernels, captures graphs and maps memory.
        medians = self.largest([float(np.median(each[1:])) for each in samples.values()])
        found: dict[str, dict[Key, float]] = defaultdict(dict)
        for (lap, key), seconds in zip(samples, medians, strict=True):
            found[lap][key] = seconds
        return found

    def largest(self, values: list[float]) -> list[float]:
        """Over all ranks, which also wait for each other here."""
        own = self._device.tensor(values, torch.float64)
        return self._everyone.all_gather(own).amax(0).tolist() if values else []

    def _laps(self, experiment: Experiment, repeats: int) -> dict[str, float]:
        laps: dict[str, float] = defaultdict(float)
        for _ in range(repeats):
            last = time.perf_counter()
            for lap in experiment():
                self._device.synchronize()
                now = time.perf_counter()
                laps[lap] += (now - last) / repeats
                last = now
        return laps


def middle_mean(values: Sequence[float]) -> float:
    """Of the middle half."""
    quarter = len(values) // 4
    return float(np.mean(sorted(values)[quarter : len(values) - quarter]))
