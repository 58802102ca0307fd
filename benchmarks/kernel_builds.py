"""Compiles every Triton kernel for A100 and H100, and reads its registers. It needs no GPU.

python -m benchmarks.kernel_builds [SHAPE:TP[:LORA_RANK]...]

Exit status 1 if a kernel spills registers, or needs more shared memory than an A100 gives it.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from conf.compose import compose
from profiler.meta import launching, meta_device
from runtime.kernel_check.cases import KernelCase
from search.plan.kernels import EXPERT_OPERATIONS, TRITON_OPERATIONS, expected
from search.plan.model.lora import Lora
from toolkit.checkup.setup import built_in_spec

ARCHITECTURES = (80, 90)
# Qwen3 has the norms of queries and keys.
DENSE_PARTS = ("llama-3.1-8b:1", "llama-3.1-70b:1", "llama-3.1-70b:8", "qwen3-8b:1")
# Of a model with experts, only their kernels are built.
PARTS = (*DENSE_PARTS, "qwen3-30b-a3b:1")
_MAX_SHARED_BYTES = 163 * 1024


class Build(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def build(architecture: int, parts: list[str]) -> dict[str, list[Build]]:
    """By kernel: every variant that the operations launch."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    variants: dict[str, dict[str, Any]] = defaultdict(dict)

    def compile_only(kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> None:
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        module = kernel.fn.__module__.rpartition(".")[2].removesuffix("_triton")
        variants[f"{module}.{kernel.fn.__name__.lstrip('_')}"][compiled.hash] = compiled

    config = compose(["cluster.device=cuda"])
    device = meta_device(config, expected(config))
    for name, *numbers in (part.split(":") for part in parts):
        tp, *rank = map(int, numbers or ["1"])
        spec = built_in_spec(name).with_lora(Lora(rank=rank[0])) if rank else built_in_spec(name)
        case = KernelCase(device=device, spec=spec, tp=tp, tokens=8192)
        with launching(compile_only):
            for operation in EXPERT_OPERATIONS if case.spec.experts else TRITON_OPERATIONS:
                getattr(case, operation)()(getattr(device.kernels, operation))
            # With the most splits, and with the fewest.
            for contexts in () if case.spec.experts else ((131072,), (8192,) * 256):
                replace(case, contexts=contexts).paged_attention()(device.kernels.paged_attention)
    return {name: list(map(_usage, each.values())) for name, each in variants.items()}


def _usage(compiled: Any) -> Build:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    used = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}
    return Build(used["REG"], used["STACK"] + used["LOCAL"], compiled.metadata.shared)


def main(parts: list[str]) -> int:
    print(f"Triton {triton.__version__}. The most of any variant, for {', '.join(parts)}.\n")
    print("| kernel | target | variants | registers | spilled bytes | shared bytes |")
    print("|---" * 6 + "|")
    sound = True
    for architecture in ARCHITECTURES:
        for name, builds in build(architecture, parts).items():
            worst = Build(*map(max, zip(*builds, strict=True)))
            sound &= not worst.spilled_bytes and worst.shared_bytes <= _MAX_SHARED_BYTES
            cells = (name, f"sm_{architecture}", len(builds), *worst)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)))
