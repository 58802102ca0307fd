"""What can be shown of the GPU's kernels without one: that they compile, and how many they are."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.kernel_builds import DENSE_PARTS
from benchmarks.kernel_counts import count
from search.plan.kernels import EXPERT_OPERATIONS
from tests.support.shared import ROOT, some


def assert_built(cache, parts, *, of_experts):
    """All kernels of experts, or all others, for A100 and H100 and without spills."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "benchmarks.kernel_builds", *parts]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    paths = (ROOT / "runtime/kernels").glob("*_triton.py")
    paths = [p for p in paths if p.name.startswith(EXPERT_OPERATIONS) == of_experts]
    # Only the functions that are launched name arguments not to specialize on.
    kernels = sum(path.read_text().count("@triton.jit(") for path in paths)
    assert done.stdout.count("| sm_80 |") == done.stdout.count("| sm_90 |") == kernels > 0


@pytest.mark.parametrize("parts", some([["llama-3.1-70b:8"], list(DENSE_PARTS)], 0), ids=" ".join)
def test_every_kernel_compiles_for_a100_and_h100_without_spills(tmp_path, parts):
    assert_built(tmp_path, parts, of_experts=False)


@pytest.mark.soak
@pytest.mark.parametrize("part", ["qwen3-30b-a3b:1", "qwen3-30b-a3b:1:32", "mixtral-8x7b:8"])
def test_the_kernels_of_experts_compile_without_spills(tmp_path, part):
    assert_built(tmp_path, [part], of_experts=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its meta addmm has no out_dtype")
def test_fusion_keeps_kernels_and_memory_traffic_within_their_budgets():
    budgets = [10, 8, 20, 5, 8]
    fused, plain = count(fused=True).values(), count(fused=False).values()
    assert all(a <= most < b for a, most, b in zip(fused, budgets, plain, strict=True))
