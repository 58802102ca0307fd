"""A CUDA rank: NCCL, streams, captured graphs, and a cap on torch's memory."""

import mmap
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conf.errors import InputError
from runtime.devices.arenas import Arenas, VirtualMemory
from runtime.devices.device import Device, Result, use_threads
from runtime.devices.settings import DeviceSettings
from runtime.devices.staging import CudaStaging

# Kept from torch for what is allocated later outside it: NCCL's last buffers, kernels and graphs.
_HEADROOM_BYTES = 1 << 30


class CudaDevice(Device):
    """One GPU. `Device` documents the methods."""

    backend, kind = "nccl", "cuda"
    cpu_tuning = False
    _staging = CudaStaging

    def __init__(self, settings: DeviceSettings, index: int) -> None:
        super().__init__(settings)
        if index >= torch.cuda.device_count():
            raise InputError(
                f"cluster.device=cuda needs GPU {index} on this node, and torch sees "
                f"{torch.cuda.device_count()}. Check cluster.devices_per_node and that torch is a "
                "CUDA build; where Slurm binds one GPU to each task, set cluster.gpu_index=0."
            )
        self.place = torch.device(self.kind, index)
        torch.cuda.set_device(self.place)
        torch.use_deterministic_algorithms(settings.runtime.deterministic)
        # cuDNN's attention builds a plan for each new shape, and packs seldom repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.captures = settings.runtime.cuda_graphs
        # Torch deals out 32 streams of each priority in turn. No lane or group may get this one.
        self._capture_stream = torch.cuda.Stream(priority=-1)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        # Giving memory back to the driver would break a capture on another thread.
        self._driver_lock = threading.Lock()
        self._arenas: Arenas | None = None
        self._peak = 0
        self.limit_memory()
        if self.captures:
            self._open_arenas()

    def enter_thread(self, *, beside_compute: bool = False) -> AbstractContextManager[Any]:
        use_threads(1)
        torch.cuda.set_device(self.place)
        return torch.cuda.stream(torch.cuda.Stream()) if beside_compute else nullcontext()

    def synchronize(self) -> None:
        done = torch.cuda.Event(blocking=True)
        done.record()
        done.synchronize()

    def seconds_of(self, work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def take_peak_bytes(self) -> int:
        self._note_peak()
        peak, self._peak = self._peak, 0
        return peak

    def limit_memory(self) -> None:
        """Caps torch, so that it frees its cache before it takes what NCCL and the driver need."""
        free, self._total_bytes = torch.cuda.mem_get_info(self.place)
        ours = free + torch.cuda.memory_reserved(self.place) + self._mapped_bytes
        self._max_bytes = ours - _HEADROOM_BYTES
        self._cap_torch()

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        # From pageable memory, a copy would wait for all that the stream has queued.
        staged = torch.from_numpy(np.array(values)).to(dtype=dtype).pin_memory()
        return staged.to(self.place, non_blocking=True)

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        # The allocator keeps a pool for each stream. From the compute stream's, the memory serves
        # other calls once it is freed; kernels queued there may still be using it now.
        compute = torch.cuda.default_stream()
        with torch.cuda.stream(compute):
            tensor = super().empty(*size, dtype=dtype)
        if torch.cuda.current_stream() != compute:
            torch.cuda.current_stream().wait_stream(compute)
        return tensor

    def empty_in(self, arena: Hashable, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        wanted = prod(size) * dtype.itemsize
        if self._arenas is None or arena is None or not wanted:
            return self.empty(*size, dtype=dtype)
        with self._driver_lock:
            self.synchronize()  # Also gives a new thread its CUDA context.
            self._note_peak()
            taken = torch.cuda.memory_reserved(self.place) + self._mapped_bytes
            if taken + wanted > self._max_bytes:
                torch.cuda.empty_cache()
            tensor = self._arenas.map(arena, wanted).view(dtype).view(size)
            self._cap_torch()
        self.poison(tensor)
        return tensor

    def release(self, tensor: Tensor) -> None:
        super().release(tensor)
        if self._arenas and self._arenas.holds(tensor):
            with self._driver_lock:
                self._note_peak()
                self._arenas.unmap(tensor)
                self._cap_torch()

    def offload_room(self, tensor: Tensor) -> Tensor:
        """Host memory, pinned in place: torch's allocator would round up to a power of two."""
        size, cudart = max(1, tensor.nbytes), torch.cuda.cudart()
        pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        torch.cuda.check_error(cudart.cudaHostRegister(pages.ctypes.data, size, 0))
        weakref.finalize(pages, cudart.cudaHostUnregister, pages.ctypes.data).atexit = False
        return torch.from_numpy(pages)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def capture(self, step: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at once, so they share a pool, which lives as long as one of them.
        sharer = next(iter(self._graphs), None)
        with self._driver_lock:
            # During a capture the allocator cannot free its cache to make room.
            self.synchronize()
            torch.cuda.empty_cache()
            self._capture_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._capture_stream):
                # The link lane may be allocating meanwhile.
                graph.capture_begin(
                    pool=sharer.pool() if sharer else None, capture_error_mode="thread_local"
                )
                result = step()
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(self._capture_stream)
        self._graphs.add(graph)
        return graph.replay, result

    def reset_graphs(self) -> None:
        torch.cuda.synchronize(self.place)
        for graph in list(self._graphs):
            graph.reset()
        self._graphs.clear()

    @property
    def _mapped_bytes(self) -> int:
        return self._arenas.mapped_bytes if self._arenas else 0

    def _cap_torch(self) -> None:
        share = max(0, self._max_bytes - self._mapped_bytes) / self._total_bytes
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.place)

    def _note_peak(self) -> None:
        """Updates the peak. Torch does not count the arenas, so call it before they change."""
        peak = torch.cuda.max_memory_allocated(self.place) + self._mapped_bytes
        torch.cuda.reset_peak_memory_stats(self.place)
        self._peak = max(self._peak, peak)

    def _open_arenas(self) -> None:
        try:
            self._arenas = Arenas(VirtualMemory(self.place), self._total_bytes)
            for _ in range(2):
                self.release(self.empty_in("trial", 1024).zero_())
        except (ImportError, RuntimeError) as error:
            self._arenas = None
            self.warnings.append(
                f"CUDA's virtual memory cannot be used ({error}). Decoding is captured again "
                "whenever its memory moves, which takes seconds that the prediction leaves out."
            )
