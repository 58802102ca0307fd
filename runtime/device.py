"""Every difference between a CPU rank and a CUDA rank."""

import os
import resource
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import Config
from conf.site import cache_folder
from runtime.live_tensors import LiveTensors
from runtime.model.thin_matmul import thin_matmul
from search.plan.sizes import SIZES

Result = TypeVar("Result")
THIN_ROWS = range(2, 33)
# A matrix with fewer elements gains too little to be worth a compiler's start.
_THIN_FROM = 1 << 15


class Device:
    """A CPU rank: some threads, gloo, and torch's own attention."""

    backend = "gloo"
    # The flash_attn module, where it is installed and serves this dtype.
    flash: Any = None
    captures = False
    # Where the ranks fill their cores exactly, those that this one computes on.
    own_cores: Sequence[int] = ()

    def __init__(self, config: Config, threads: int = 1) -> None:
        self.place = torch.device("cpu")
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.sizes = SIZES[config.cluster.device]
        self.threads = threads
        self.compiles = config.runtime.compile
        self._cache_folder = cache_folder(config.cache_dir)
        self._poisons = config.runtime.poison
        limit = config.cluster.device_memory_gb
        self._live = LiveTensors(limit and limit * 1e9) if config.runtime.count_tensors else None

    def enter_thread(self, *, beside_compute: bool = False) -> AbstractContextManager[Any]:
        """Every thread that touches tensors does all its work inside this."""
        if self.own_cores and not beside_compute:
            with suppress(AttributeError, OSError):
                os.sched_setaffinity(0, self.own_cores)
        use_threads(1 if beside_compute else self.threads)
        # Softmax's gradient and Adam's moments are full of denormals, which slow a CPU down.
        torch.set_flush_denormal(True)
        return self._live.watching() if self._live else nullcontext()

    def synchronize(self) -> None:
        """Wait for what this thread has launched."""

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

    def to_host(self, tensor: Tensor) -> Tensor:
        return _host_like(tensor).copy_(tensor)

    def offload_room(self, tensor: Tensor) -> Tensor:
        """Host memory for a tensor that will go back and forth."""
        return _host_like(tensor)

    def poison(self, tensor: Tensor) -> None:
        if self._poisons and tensor.is_floating_point():
            tensor.fill_(torch.nan)

    def thin_matmul(self, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A kernel for `x @ weight.T` that beats the usual one on `THIN_ROWS`, if there is one."""
        suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _THIN_FROM
        return thin_matmul(self._cache_folder) if suits else None

    def capture(self, step: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Record `step` without running it. Each replay fills the same result."""
        raise NotImplementedError("Only a device that `captures` has graphs.")


class CudaDevice(Device):
    backend = "nccl"

    def __init__(self, config: Config, threads: int, index: int) -> None:
        super().__init__(config, threads)
        if index >= torch.cuda.device_count():
            raise InputError(
                f"cluster.device=cuda needs GPU {index} on this node, and torch sees "
                f"{torch.cuda.device_count()}. Check cluster.devices_per_node and that torch is a "
                "CUDA build; where Slurm binds one GPU to each task, set cluster.gpu_index=0."
            )
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(self.place)
        torch.use_deterministic_algorithms(config.runtime.deterministic)
        self.captures = config.runtime.cuda_graphs
        self.flash = _flash_attn() if self.dtype == torch.bfloat16 else None
        self._capture_stream = torch.cuda.Stream()
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def enter_thread(self, *, beside_compute: bool = False) -> AbstractContextManager[Any]:
        use_threads(1)
        torch.cuda.set_device(self.place)
        return torch.cuda.stream(torch.cuda.Stream()) if beside_compute else nullcontext()

    def synchronize(self) -> None:
        done = torch.cuda.Event(blocking=True)
        done.record()
        done.synchronize()

    def take_peak_bytes(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.place)
        torch.cuda.reset_peak_memory_stats(self.place)
        return peak

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        # The allocator keeps a pool for each stream. From the compute stream's, the memory serves
        # other calls once it is freed; kernels queued there may still be using it now.
        compute = torch.cuda.default_stream()
        with torch.cuda.stream(compute):
            tensor = super().empty(*size, dtype=dtype)
        if torch.cuda.current_stream() != compute:
            torch.cuda.current_stream().wait_stream(compute)
        return tensor

    def offload_room(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)

    def capture(self, step: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at once, so they share a pool, which lives as long as one of them.
        pool = self._last_graph.pool() if self._last_graph else None
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            # The link lane may be allocating meanwhile.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            result = step()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        self._last_graph = graph
        return graph.replay, result


def use_threads(count: int) -> None:
    """For the calling thread."""
    torch.get_num_threads()  # Else its first operation would adopt another thread's setting.
    torch.set_num_threads(count)


def open_device(config: Config, threads: int, local_rank: int) -> Device:
    if config.cluster.device == "cpu":
        return Device(config, threads)
    index = config.cluster.gpu_index
    return CudaDevice(config, threads, local_rank if index is None else index)


def _host_like(tensor: Tensor) -> Tensor:
    # NumPy owns it, so that it does not count as a CPU device's memory.
    raw = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return raw.view(tensor.dtype).view(tensor.shape)


def _flash_attn() -> Any:
    try:
        import flash_attn
    except ImportError:
        return None
    # flash-attn 4 takes the same name and has no kernel for the cache.
    return flash_attn if hasattr(flash_attn, "flash_attn_with_kvcache") else None
