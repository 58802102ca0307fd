"""Times experiments that all ranks run together."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import torch

from runtime.network import Network

# It yields the name of each lap that it has just finished.
Experiment = Callable[[], Iterator[str]]
Key = TypeVar("Key", bound=Hashable)
PASSES = 3
# A short experiment is repeated for this long, so that ranks which share a core take turns.
LEAST_SECONDS = 0.015
_MOST_REPEATS = 50


class Stopwatch:
    def __init__(self, network: Network) -> None:
        self._device, self._everyone = network.device, network.group(range(network.size))

    def measure(
        self, experiments: Mapping[Key, Experiment], passes: int = PASSES
    ) -> dict[str, dict[Key, float]]:
        """Seconds by lap and experiment: each rank's median over the passes, and their largest.

        Every pass goes through all the experiments, so that a slow moment spoils none of them.
        """
        for experiment in experiments.values():
            self._laps(experiment, 1)  # Kernels are chosen, and memory is mapped, on first use.
        repeats = dict.fromkeys(experiments, 1)
        samples: dict[tuple[str, Key], list[float]] = defaultdict(list)
        for _ in range(passes):
            for key, experiment in experiments.items():
                self.largest([0.0])
                started = time.perf_counter()
                for lap, seconds in self._laps(experiment, repeats[key]).items():
                    samples[lap, key].append(seconds)
                [each] = self.largest([(time.perf_counter() - started) / repeats[key]])
                repeats[key] = int(np.clip(LEAST_SECONDS / each + 1, 1, _MOST_REPEATS))
        medians = self.largest([float(np.median(each)) for each in samples.values()])
        found: dict[str, dict[Key, float]] = defaultdict(dict)
        for (lap, key), seconds in zip(samples, medians, strict=True):
            found[lap][key] = seconds
        return found

    def largest(self, values: list[float]) -> list[float]:
        """Over all ranks, which also wait for each other here."""
        own = self._device.tensor(values, torch.float64)
        return self._everyone.all_gather(own).amax(0).tolist()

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
