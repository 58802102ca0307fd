"""Measures a device's memory, and how CPU ranks slow each other down."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from profiler.stopwatch import Experiment, Stopwatch, faster_half
from runtime.network import Network
from search.costs.curve import Curve
from search.costs.profile import Rates

_COPIED_ELEMENTS = {"cpu": 2**23, "cuda": 2**28}
_WIDTH, _MATRICES, _ROWS = 1024, 8, 96


def measure_rates(network: Network, watch: Stopwatch, assumed: Rates) -> Rates:
    """Copies into new buffers, as reallocation and reloading make them."""
    device = network.device
    source = device.empty(_COPIED_ELEMENTS[device.place.type]).zero_()
    room = device.offload_room(source).zero_()

    def run() -> Iterator[str]:
        device.empty(len(source)).copy_(source)
        yield "memory"
        device.empty(len(source)).copy_(room, non_blocking=True)
        yield "host"

    laps = watch.measure({0: run}, passes=5)
    return replace(
        assumed, memory=2 * source.nbytes / laps["memory"][0], host=source.nbytes / laps["host"][0]
    )


class Crowding:
    """The slowdown by the number of busy ranks on a host. It drifts, so sample it now and then."""

    def __init__(self, network: Network, ranks_on_host: int) -> None:
        self._watch, self._place = Stopwatch(network), network.rank % ranks_on_host
        counts = sorted({min(2**n, ranks_on_host) for n in range(ranks_on_host.bit_length() + 1)})
        self._seconds: dict[int, list[float]] = {busy: [] for busy in counts}
        self._weights = [torch.ones(_WIDTH, _WIDTH) for _ in range(_MATRICES)]
        self._rows = torch.ones(_ROWS, _WIDTH)

    def sample(self) -> None:
        experiments = {busy: self._work(busy) for busy in self._seconds}
        for busy, seconds in self._watch.measure(experiments, passes=3)["work"].items():
            self._seconds[busy].append(seconds)

    def curve(self) -> Curve:
        usual = {busy: faster_half(seconds) for busy, seconds in self._seconds.items()}
        return Curve.of(usual, lambda busy: max(usual[n] for n in usual if n <= busy) / usual[1])

    def _work(self, busy: int) -> Experiment:
        def run() -> Iterator[str]:
            for weight in self._weights if self._place < busy else ():
                torch.nn.functional.linear(self._rows, weight)
            yield "work"

        return run
