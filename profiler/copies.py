"""Measures how fast a device copies and maps memory."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from profiler.meter import Meter
from runtime.devices.device import Device
from search.costs.profile import Profile

_COPIED_ELEMENTS = {"cpu": 2**23, "cuda": 2**28}


def measure_copies(profile: Profile, device: Device, meter: Meter) -> Profile:
    """The profile, with the rates of copying into new buffers as reallocation and reloading do."""
    count = _COPIED_ELEMENTS[device.place.type]
    source = device.empty(count).zero_()
    on_host = device.offload_room(source).zero_()
    staging = device.staging(1, count)

    def copy() -> Iterator[str]:
        device.empty(count).copy_(source)
        yield "memory"
        device.empty(count).copy_(on_host, non_blocking=True)
        yield "host"
        deque(staging.chunks(slice(0, count)), maxlen=0)
        staging.finish()
        yield "streaming"

    def map_arena() -> Iterator[str]:
        device.release(device.empty_in("cache", count))
        yield "mapping"

    laps, size, overheads = meter.lap_seconds(copy, trials=5), source.nbytes, profile.overheads
    rates = replace(profile.rates, memory=2 * size / laps["memory"], host=size / laps["host"])
    rates = replace(rates, streaming=staging.content.nbytes / laps["streaming"])
    if device.captures:
        # Torch's allocator must map the memory again too, which is taken to cost as much.
        seconds = 2 * meter.lap_seconds(map_arena)["mapping"]
        overheads = replace(overheads, mapping_seconds=seconds / (size / 1e9))
    return replace(profile, rates=rates, overheads=overheads)
