"""Measures a device's memory, and how CPU ranks slow each other down."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from profiler.stopwatch import Experiment, Stopwatch
from runtime.network import Network
from search.costs.curve import Curve
from search.costs.profile import Rates

_COPIED_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_WIDTH, _MATRICES, _ROWS = 1024, 8, 96
_CROWDING_PASSES = 9


def measure_rates(network: Network, watch: Stopwatch, assumed: Rates, slowdown: float) -> Rates:
    """Copies into new buffers, as reallocation and reloading make them."""
    device = network.device
    source = device.empty(_COPIED_ELEMENTS[device.place.type]).zero_()
    room = device.offload_room(source).zero_()

    def run() -> Iterator[str]:
        device.empty(len(source)).copy_(source)
        yield "memory"
        device.empty(len(source)).copy_(room, non_blocking=True)
        yield "host"

    rates = {
        lap: source.nbytes * slowdown / each[0] for lap, each in watch.measure({0: run}).items()
    }
    return replace(assumed, memory=2 * rates["memory"], host=rates["host"])


def measure_crowding(network: Network, watch: Stopwatch, ranks_on_host: int) -> Curve:
    """The slowdown by the number of busy ranks, where they share cores or memory channels."""
    counts = sorted({min(2**n, ranks_on_host) for n in range(ranks_on_host.bit_length() + 1)})
    weights = [network.device.empty(_WIDTH, _WIDTH).fill_(1 / _WIDTH) for _ in range(_MATRICES)]
    rows = network.device.empty(_ROWS, _WIDTH).fill_(1)

    def work(busy: int) -> Experiment:
        def run() -> Iterator[str]:
            for weight in 2 * weights if network.rank % ranks_on_host < busy else ():
                torch.nn.functional.linear(rows, weight)
            yield "work"

        return run

    seconds = watch.measure({busy: work(busy) for busy in counts}, _CROWDING_PASSES)["work"]
    return Curve.of(counts, lambda busy: max(seconds[n] for n in counts if n <= busy) / seconds[1])
