"""`CudaDevice` on a CPU: torch.cuda's calls are logged, graphs are recorded, and arenas are mmaps.

It shows the order of the device's calls and its arithmetic. It shows nothing about CUDA itself.
"""

import ctypes
import mmap
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # Dispatch modes import it, and that fails once torch.cuda is patched.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from conf.compose import compose
from runtime.devices import cuda as cuda_device
from runtime.devices.settings import DeviceSettings

TOTAL = 8 << 30


class Graph(TorchDispatchMode):
    """Captures as CUDA does: operations with their addresses, and no hold on older tensors."""

    def __init__(self, log):
        super().__init__()
        self._log, self.operations, self._made = log, [], set()

    def capture_begin(self, pool, capture_error_mode):
        self._log.append(("capture",))
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return 0

    def reset(self):
        self._log.append(("reset",))
        self.operations = None

    def replay(self):
        for op, args, kwargs, fresh in self.operations:
            results = [each for each in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(each)]
            for target, result in zip(fresh, results, strict=False):
                target.copy_(result)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        older = [each for each in tree_leaves([args, kwargs]) if torch.is_tensor(each)]
        before = {each.untyped_storage().data_ptr() for each in older}
        result = op(*args, **(kwargs or {}))
        outputs = [each for each in tree_leaves(result) if torch.is_tensor(each)]
        fresh = [each for each in outputs if each.untyped_storage().data_ptr() not in before]
        self._made |= {each.untyped_storage().data_ptr() for each in fresh}
        if fresh or op._schema.is_mutable:
            pinned = tree_map_only(torch.Tensor, self._by_address, (args, kwargs or {}))
            self.operations.append((op, *pinned, fresh))
        return result

    def _by_address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._made:
            return tensor
        whole = _at(storage.data_ptr(), storage.nbytes()).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves([args, kwargs, result]) if torch.is_tensor(each)]
        assert all(each.is_meta or each.dim() == 0 for each in tensors), f"{op} has a host tensor"
        return result


class VirtualMemory:
    """Memory that is mapped again is full of NaN."""

    granule = mmap.PAGESIZE

    def __init__(self, place):
        self._reserved = []

    def reserve(self, size):
        self._reserved.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._reserved[-1]))

    def map(self, address, size):
        return _at(address, size).fill_(0xFF)

    def unmap(self, address, size):
        _at(address, size).fill_(0xFF)


def _at(address, size):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class Event:
    def __init__(self, **_):
        self.synchronize = lambda: None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def open_fake(monkeypatch):
    driver = install_fake(monkeypatch)
    config = compose(["cluster.device=cuda", "runtime.dtype=float32"])
    return cuda_device.CudaDevice(DeviceSettings.of(config), 0), driver


def install_fake(monkeypatch):
    """Returns the driver's state: its `log`, torch's `cap`, and the bytes `free` and `reserved`."""
    state = SimpleNamespace(log=[], free=TOTAL, reserved=0)

    def logged(name):
        return lambda *arguments: state.log.append((name, *arguments)) or 0

    def nothing(*_, **__):
        return None

    stream = SimpleNamespace(wait_stream=nothing, wait_event=nothing)
    cudart = SimpleNamespace(cudaHostRegister=logged("pin"), cudaHostUnregister=logged("unpin"))
    fakes = {
        **dict.fromkeys(["set_device", "synchronize", "check_error"], nothing),
        **dict.fromkeys(["Stream", "current_stream", "default_stream"], lambda **_: stream),
        "stream": nullcontext,
        "device_count": lambda: 8,
        "Event": Event,
        "get_device_properties": lambda _: SimpleNamespace(name="fake H100", total_memory=TOTAL),
        "CUDAGraph": lambda: Graph(state.log),
        "cudart": lambda: cudart,
        "empty_cache": logged("empty_cache"),
        "set_per_process_memory_fraction": lambda share, _: setattr(state, "cap", share * TOTAL),
        "mem_get_info": lambda _: (state.free, TOTAL),
        "memory_reserved": lambda _: state.reserved,
        "max_memory_allocated": lambda _: state.reserved,
        "reset_peak_memory_stats": nothing,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(cuda_device.CudaDevice, "kind", "cpu")
    monkeypatch.setattr(cuda_device, "VirtualMemory", VirtualMemory)
    monkeypatch.setattr(cuda_device.CudaDevice, "backend", "gloo")
    return state
