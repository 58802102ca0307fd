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
_SLOW_SPELL = 1.3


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
        """The median. A long slow spell counts only in part, since it may end before the run."""
        best, median = np.quantile(self._seen, (0.1, 0.5))
        return float(min(median, _SLOW_SPELL * best))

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
        """Seconds by lap and experiment, on the slowest rank, in the faster half of the passes.

        The slower half has the first pass, which chooses kernels, captures graphs and maps
        memory, and those that something else disturbed.
        """
        repeats = dict.fromkeys(experiments, 1)
        samples: dict[tuple[str, Key], list[float]] = defaultdict(list)
        for _ in range(1 + passes):
            for key, experiment in experiments.items():
                [before] = self.largest([self._pace_now()])
                laps = self._laps(experiment, repeats[key])
                after, *seconds = self.largest([self._pace_now(), *laps.values()])
                pace = (before + after) / 2
                if self._pace:
                    self._pace.note(pace)
                for lap, each in zip(laps, seconds, strict=True):
                    samples[lap, key].append(each / pace)
                repeats[key] = int(np.clip(LEAST_SECONDS / sum(seconds) + 1, 1, _MOST_REPEATS))
        found: dict[str, dict[Key, float]] = defaultdict(dict)
        for (lap, key), values in samples.items():
            found[lap][key] = faster_half(values)
        return found

    def largest(self, values: list[float]) -> list[float]:
        """Over all ranks, which also wait for each other here."""
        own = self._device.tensor(values, torch.float64)
        return self._everyone.all_gather(own).amax(0).tolist()

    def _pace_now(self) -> float:
        return self._pace.now() if self._pace else 1.0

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


def faster_half(values: Sequence[float]) -> float:
    """Its mean."""
    return float(np.mean(sorted(values)[: max(1, len(values) // 2)]))
