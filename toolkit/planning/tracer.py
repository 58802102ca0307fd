"""Asks a child process what the real layers allocate, and caches its answers.

Only the child imports torch. One serves all of a command's plans, and ends with its parent.
"""

import hashlib
import os
import pickle
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import runtime
from conf.errors import InputError
from conf.files import read_document, write_document
from conf.site import cache_folder, installed_version
from search.estimate.problem import Problem
from search.exact.memory import Footprint, Probe, Untraceable
from search.plan.kernels import CUBLAS, OPERATIONS, TORCH_FLASH, TRITON, TWIN, with_experts
from slurm.environment import checkout_path, python_module

# flash-attn's kernels are taken to allocate as these do, so a login node need not have them.
_FUSED = with_experts(dict.fromkeys(OPERATIONS, TRITON))
_FUSED |= {"attention": TORCH_FLASH, "matmul": CUBLAS}
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}


def trace(problem: Problem, probes: list[Probe]) -> list[Footprint]:
    config = problem.config
    kernels = {op: _FUSED[op] if problem.profile.is_fused(op) else TWIN for op in _FUSED}
    sampling = config.generation, config.largest_sampler
    identity = _code(), config.cluster.device, config.dtype, sampling, kernels, probes
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = cache_folder(config.cache_dir) / "footprints" / f"{name}.json"
    with suppress(InputError, KeyError, TypeError):
        return [Footprint(*each) for each in read_document(path)["footprints"]]
    # The child may have ended, for being idle, just as it was asked.
    reply = _ask(request := pickle.dumps((config, kernels, probes))) or _ask(request)
    if not isinstance(reply, list):
        raise Untraceable(reply or "`python -m profiler.footprint` ended without an answer")
    with suppress(OSError):
        write_document(path, {"footprints": reply})
    return reply


@cache
def child() -> subprocess.Popen[bytes]:
    """Started before a search, it imports torch meanwhile."""
    return subprocess.Popen(
        python_module("profiler.footprint"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | checkout_path() | _ENVIRONMENT,
    )


def _ask(request: bytes) -> list[Footprint] | str | None:
    process, reply = child(), None
    assert process.stdin and process.stdout
    try:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            process.stdin.write(request)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
    finally:
        if reply is None:  # Also after Ctrl-C, or the next request would get this one's reply.
            child.cache_clear()
            process.kill()
            process.communicate()
    return reply


@cache
def _code() -> object:
    """What changes with the code that is traced."""
    root = Path(runtime.__file__).parent.parent
    folders = ("runtime", "profiler", "search/plan")
    files = sorted(path for folder in folders for path in (root / folder).rglob("*.py"))
    return installed_version("torch"), [path.stat().st_mtime_ns for path in files]
