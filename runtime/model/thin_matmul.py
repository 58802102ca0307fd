"""Builds thin_matmul.c, once for each cache, where a CPU rank has a C compiler."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import InputError
from runtime.data.cache import cached, digest

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast")


@cache
def thin_matmul(cache_folder: Path) -> Callable[[Tensor, Tensor], Tensor] | None:
    """`x @ weight.T` in fp32, for an `x` of a few rows; or None."""
    if platform.machine() == "x86_64" and "AVX" not in torch.backends.cpu.get_cpu_capability():
        return None
    folder = cache_folder / "kernels" / digest(_SOURCE.read_text(), _FLAGS, platform.machine())
    try:
        kernel = ctypes.CDLL(str(cached(folder, _compile) / "kernel.so")).thin_matmul
    except (OSError, InputError, subprocess.CalledProcessError) as error:
        print(f"note: decoding is slower without a C compiler and OpenMP: {error}", file=sys.stderr)
        return None
    kernel.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 6

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        x, y = x.contiguous(), x.new_empty(len(x), len(weight))
        addresses = (x.data_ptr(), weight.data_ptr(), y.data_ptr())
        if not kernel(*addresses, *x.shape, len(weight), *weight.stride(), torch.get_num_threads()):
            raise MemoryError
        return y

    return multiply


def _compile(folder: Path) -> None:
    command = [os.environ.get("CC", "cc"), *_FLAGS, str(_SOURCE), "-o", str(folder / "kernel.so")]
    subprocess.run(command, check=True, capture_output=True)
