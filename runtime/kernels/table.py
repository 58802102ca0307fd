"""The table of operations that layers call, so that they know no device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from runtime.kernels.dispatch import TokenDispatch
from runtime.kernels.grouped_matmul import GroupedMatmul
from runtime.kernels.matmul import Matmul
from search.plan.kernels import (
    CUBLAS,
    FLASH_2,
    FLASH_3,
    TORCH_FLASH,
    TWIN,
    TWINS,
    with_experts,
)

# Implementations that are not the function OPERATION in OPERATION_IMPLEMENTATION.py.
_ELSEWHERE = {
    ("matmul", CUBLAS): "matmul:cublas",
    ("matmul", "cpu"): "matmul_cpu:linear",
    ("attention", TORCH_FLASH): "attention_flash:torch_flash",
    ("attention", FLASH_2): "attention_flash:flash_attn_2",
    ("attention", FLASH_3): "attention_flash:flash_attn_3",
    ("paged_attention", FLASH_3): "attention_flash:paged_flash_attn_3",
}
_POINTWISE = ("norm", "rope", "swiglu")


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """One implementation of each operation: `NAME_triton.py`'s, say, or its twin in `NAME.py`."""

    # Each one's name, such as `triton`.
    names: Mapping[str, str]
    norm: Callable[..., Any]
    rope: Callable[..., Any]
    swiglu: Callable[..., Any]
    attention: Callable[..., Any]
    paged_attention: Callable[..., Any]
    logprobs: Callable[..., Any]
    sample: Callable[..., Any]
    matmul: Matmul
    route: Callable[..., Any]
    dispatch: Callable[..., TokenDispatch]
    grouped_matmul: GroupedMatmul

    @staticmethod
    def of(names: Mapping[str, str] = TWINS, *, compiled: bool = False) -> "Kernels":
        """Loads them by name. `compiled` applies torch.compile to the pointwise twins."""
        found = {each: load(each, name) for each, name in with_experts(names).items()}
        for operation in _POINTWISE:
            if compiled and names[operation] == TWIN:
                found[operation] = _compile(found[operation])
        return Kernels(names=dict(names), **found)

    @property
    def prefill_attention(self) -> Callable[..., Any]:
        """`attention` for long contexts. Only the twin has masks, and it then keeps them small."""
        twin = self.names["attention"] == TWIN
        return partial(self.attention, tiled=True) if twin else self.attention

    def tuned_for_cpu(self, cache_folder: Path) -> "Kernels":
        """With the `*_cpu.py` variants of two twins, which speed up decoding."""
        linear = partial(load("matmul", "cpu"), cache_folder)
        tuned = replace(self, matmul=self.matmul._replace(linear=linear))
        if self.names["paged_attention"] != TWIN:
            return tuned
        return replace(tuned, paged_attention=load("paged_attention", "cpu"))


def load(operation: str, implementation: str) -> Any:
    """An implementation, imported on demand, as Triton and flash-attn may be missing."""
    module = operation if implementation == TWIN else f"{operation}_{implementation}"
    place = _ELSEWHERE.get((operation, implementation), f"{module}:{operation}")
    return resolve_name(f"runtime.kernels.{place}")


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
