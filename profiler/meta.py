"""A rank's device and network on meta tensors, which have shapes and no values. It needs no GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from conf.schema import Config
from runtime.devices.device import Device
from runtime.devices.live_tensors import LiveTensors, new_storages
from runtime.devices.settings import DeviceSettings
from runtime.distributed import group, region
from runtime.distributed.group import Group, Transfer
from runtime.distributed.network import Network
from runtime.kernels.table import Kernels
from search.plan.kernels import TRITON

aten = torch.ops.aten


def meta_device(config: Config, kernels: Mapping[str, str]) -> Device:
    device = Device(DeviceSettings.of(config))
    device.place, device.kernels = torch.device("meta"), Kernels.of(kernels)
    return device


class MetaNetwork(Network):
    """Any rank of any layout, with no peers. It is for use inside `as_on`."""

    def __init__(self, device: Device, rank: int, kind: str, on_send: Callable[[], None]) -> None:
        super().__init__(device, rank, size=rank + 1)
        self._direct, self._on_send = kind == "cpu", on_send

    def group(self, ranks: range) -> Group:
        return Group(ranks, ranks.index(self.rank), direct=self._direct)

    def exchange(self, sends: Sequence[Transfer] = (), receives: Sequence[Transfer] = ()) -> None:
        if sends:
            self._on_send()


@contextmanager
def as_on(kind: str, kernels: Mapping[str, str]) -> Iterator[None]:
    """Makes meta tensors allocate as those of a `cpu` or `cuda` rank do, and sends nothing."""
    done = SimpleNamespace(wait=lambda: None)
    collectives = ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"]
    collectives += ["all_to_all_single"]
    dist = SimpleNamespace(**dict.fromkeys(collectives, lambda *_, **__: done))
    # megatron-core sums in place, and takes seconds to import.
    mappings = SimpleNamespace(reduce_from_tensor_model_parallel_region=lambda x, _: x)

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        """On meta tensors, torch would choose the kernel that holds all the scores."""
        if kind == "cuda" and options.get("enable_gqa"):
            k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(group, dist=dist, start_transfers=lambda *_: done.wait))
        stack.enter_context(patch.object(region, "_mappings", lambda: mappings))
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", attention))
        if kind == "cuda":
            stack.enter_context(patch.object(F, "rms_norm", cuda_rms_norm))
        if TRITON in kernels.values():
            stack.enter_context(launching(lambda *_, **__: None))
        yield


def launching(instead: Callable[..., object]) -> AbstractContextManager[Any]:
    """Each launch of a Triton kernel becomes `instead(kernel, grid, *arguments, **constants)`."""

    def bind(kernel: Any, grid: tuple[int, ...]) -> Callable[..., object]:
        return lambda *arguments, **constants: instead(kernel, grid, *arguments, **constants)

    return patch("triton.runtime.jit.KernelInterface.__getitem__", bind)


def cuda_rms_norm(x: Tensor, _: Any, weight: Tensor, eps: float) -> Tensor:
    """On CUDA, torch's own norm is fused. On meta tensors it would be eight operators."""
    return _FusedNorm.apply(x, weight)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        [grad], (x, weight) = gradients, ctx.saved_tensors
        return grad * x, grad.sum(tuple(range(grad.dim() - weight.dim())))


class MetaAllocator(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are made under it. The host reads them as ones.

    Most operators work out their shapes in Python, which is slow. Layers repeat, so it remembers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = LiveTensors()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it would import dynamo, for seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **(kwargs or {}))
        if op is aten._local_scalar_dense.default:
            return 1
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = _run(op, args, kwargs or {})
        for storage in new_storages(result, args, kwargs):
            if storage.device.type == "meta":
                self.live.add(storage, storage.nbytes())
        if op is aten._flash_attention_backward.default:
            # Inside the kernel: dq in fp32, and dk and dv for each query head before their sum.
            q, k = args[1:3]
            workspace = q.new_empty(4 * q.numel() + 2 * q[0].nbytes * len(k), dtype=torch.uint8)
            self.live.add(workspace, workspace.nbytes)
        return result


_RESULTS: dict[Any, Any] = {}


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    key = op, _signature(args), _signature([*kwargs.items()])
    if key in _RESULTS:
        known = _RESULTS[key]
        return torch.empty_strided(*known[:2], dtype=known[2], device="meta") if known else args[0]
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta and torch.Tag.inplace_view not in op.tags:
        if args and result is args[0]:
            _RESULTS[key] = None
        elif list(new_storages(result, args, kwargs)):
            _RESULTS[key] = result.shape, result.stride(), result.dtype
    return result


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
