"""What a rank asks of its device, and how a CPU does it. `CudaDevice` has the differences."""

import resource
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from runtime.devices.live_tensors import LiveTensors
from runtime.devices.settings import DeviceSettings
from runtime.devices.staging import Staging
from runtime.kernels.table import Kernels
from search.plan.kernels import TWINS
from search.plan.sizes import SIZES, STAGING_SLOTS, staged_weights

Result = TypeVar("Result")


class Device:
    """A CPU rank: some threads, and gloo."""

    backend, kind = "gloo", "cpu"
    captures, cpu_tuning = False, True
    _staging = Staging

    def __init__(self, settings: DeviceSettings) -> None:
        self.place = torch.device("cpu")
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.sizes = SIZES[settings.kind]
        self.settings, self.threads = settings, settings.cores.threads
        self.use_kernels(TWINS)  # Until `choose_kernels` has checked faster ones.
        # What the user should hear of: this device works, but slower than it might.
        self.warnings: list[str] = []
        limit = settings.memory_gb
        self._live = LiveTensors(limit and limit * 1e9) if settings.runtime.count_tensors else None

    def use_kernels(self, names: Mapping[str, str]) -> None:
        kernels = Kernels.of(names, compiled=self.settings.runtime.compile)
        self.kernels = kernels.tuned_for_cpu(self.settings.cache) if self.cpu_tuning else kernels

    def enter_thread(self, *, beside_compute: bool = False) -> AbstractContextManager[Any]:
        """Sets up this thread. Every thread that touches tensors does all its work inside this."""
        if not beside_compute:
            self.settings.cores.bind_thread()
        use_threads(1 if beside_compute else self.threads)
        # Softmax's gradient and Adam's moments are full of denormals, which slow a CPU down.
        torch.set_flush_denormal(True)
        return self._live.watching() if self._live else nullcontext()

    def synchronize(self) -> None:
        """Wait for what this thread has launched."""

    def seconds_of(self, work: Callable[[], object]) -> float:
        """How long `work` takes, by the device's own clock."""
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def limit_memory(self) -> None:
        """Cap torch's share of the device's memory, once the communicators have taken theirs."""

    def take_peak_bytes(self) -> int:
        """The most memory in use since the last call; a process's peak is never reset."""
        if self._live:
            return self._live.take_peak()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.place, dtype, non_blocking=True)

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(size, dtype=dtype or self.dtype, device=self.place)
        self.poison(tensor)
        return tensor

    def empty_in(self, arena: Hashable, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        """An empty tensor. Where graphs are captured, an `arena` always gives the same address.

        The last one there must be released before that. None is no arena.
        """
        return self.empty(*size, dtype=dtype)

    def release(self, tensor: Tensor) -> None:
        """Ends a tensor's use, before its last reference goes: another stream may get it next."""
        self.poison(tensor)
        self.synchronize()

    def to_host(self, tensor: Tensor) -> Tensor:
        return host_empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def offload_room(self, tensor: Tensor) -> Tensor:
        """Host memory, full of zeros, for a tensor that will go back and forth."""
        return host_empty(*tensor.shape, dtype=tensor.dtype).zero_()

    def staging(self, rows: int, columns: int) -> Staging:
        """An fp32 matrix of zeros on the host, with room on the device for a few chunks of it."""
        host = self.offload_room(torch.empty(rows, columns, dtype=torch.float32, device="meta"))
        width = int(staged_weights(columns, self.sizes))
        return self._staging(host, self.empty(STAGING_SLOTS, rows, width, dtype=torch.float32))

    def poison(self, tensor: Tensor) -> None:
        if self.settings.runtime.poison and tensor.is_floating_point():
            tensor.fill_(torch.nan)

    def capture(self, step: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Record `step` without running it. Each replay fills the same result."""
        raise NotImplementedError("Only a device that `captures` has graphs.")

    def reset_graphs(self) -> None:
        """Drops all graphs: NCCL does not shut down while one that captured a collective lives."""


def use_threads(count: int) -> None:
    """Sets torch's intra-op threads for the calling thread."""
    torch.get_num_threads()  # Else its first operation would adopt another thread's setting.
    torch.set_num_threads(count)


def open_device(settings: DeviceSettings, gpu_index: int = 0) -> Device:
    if settings.kind == "cpu":
        return Device(settings)

    from runtime.devices.cuda import CudaDevice

    return CudaDevice(settings, gpu_index)


def host_empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A staging buffer. NumPy owns it, so that it does not count as a CPU device's memory."""
    raw = torch.from_numpy(np.empty(prod(shape) * dtype.itemsize, np.uint8))
    return raw.view(dtype).view(shape)
