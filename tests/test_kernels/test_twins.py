"""Each Triton kernel against its twin: in the interpreter, or on a GPU where there is one."""

from functools import partial

import numpy as np
import pytest
import torch

from runtime.distributed.group import Group
from runtime.kernel_check.cases import KernelCase
from runtime.kernels import launch
from runtime.kernels.sampling_params import SamplingParams
from runtime.kernels.table import load
from search.plan.kernels import TRITON_OPERATIONS
from search.plan.model.spec import uniform_spec
from tests.support import stages

KIND = "cpu" if launch.INTERPRETED else "cuda"
odd = partial(
    uniform_spec, layers=1, hidden=101, mlp=1101, heads=9, kv_heads=3, head_dim=22, vocab=4999
)
PARTS = {
    "whole": (odd(), 1, 0),
    "qk norms, the larger of two parts": (odd(qk_norm=True), 2, 0),
    "more parts than key heads": (odd(), 5, 4),
    "a part with no vocabulary": (odd(vocab=130, head_dim=2), 3, 2),
}


def case_of(spec, tp, tp_rank, dtype="float32", **sizes):
    device = stages.local_mesh(f"cluster.device={KIND}", f"runtime.dtype={dtype}").device
    return KernelCase(device=device, spec=spec, tp=tp, tp_rank=tp_rank, **sizes)


@pytest.fixture(params=["the GPU's tiles", "wide tiles"])
def tiles(request, monkeypatch):
    if request.param == "the GPU's tiles":
        monkeypatch.setattr(launch, "WIDENED_TILE", 0)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("operation", TRITON_OPERATIONS)
def test_a_kernel_matches_its_twin_forward_and_backward(operation, part, tiles):
    # A tenth of what a job's check allows.
    assert case_of(*PARTS[part], tokens=7).error(operation, load(operation, "triton")) < 0.1


@pytest.mark.parametrize("operation", TRITON_OPERATIONS)
def test_a_kernel_matches_its_twin_in_bf16(operation):
    case = case_of(odd(qk_norm=True), 1, 0, "bfloat16")
    assert case.error(operation, load(operation, "triton")) < 0.5


@pytest.mark.parametrize("operation", TRITON_OPERATIONS)
def test_a_kernel_takes_no_tokens(operation):
    case = case_of(odd(qk_norm=True), 1, 0, tokens=0, contexts=())
    results = getattr(case, operation)()(load(operation, "triton"))
    assert results and not any(each.any() for each in results)


def test_the_norms_backward_pass_loops_where_rows_outnumber_its_programs(monkeypatch):
    monkeypatch.setattr(launch, "WIDENED_TILE", 0)
    monkeypatch.setattr("runtime.kernels.norm_triton._BACKWARD_PROGRAMS", 2)
    assert case_of(odd(), 1, 0, tokens=83).error("norm", load("norm", "triton")) < 0.1


@pytest.mark.parametrize(
    "contexts",
    [
        (1, 15, 16, 17, 255),
        (256, 257, 1100, 3),
        pytest.param((9000, *[2] * 200), marks=pytest.mark.soak),
    ],
    ids=len,
)
def test_paged_attention_is_the_same_however_contexts_are_split(contexts):
    narrow = odd(heads=3, kv_heads=3 if len(contexts) > 100 else 1, head_dim=4)
    windows = (None,) if len(contexts) > 100 else (None, 1, 16, 300, 10**6)
    case = case_of(narrow, 1, 0, contexts=contexts, windows=windows)
    assert case.error("paged_attention", load("paged_attention", "triton")) < 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.0, "min_new_tokens": 3},
        {"temperature": 0.6, "logprob_temperature": 0.9, "min_new_tokens": 3},
        {"top_k": 1},
        {"top_k": 700, "top_p": 0.5},
        {"top_p": 1e-6},
        {"top_p": 0.95},
        {"top_p": 0.999999},
    ],
    ids=str,
)
def test_the_sampler_draws_the_twins_tokens(settings):
    device, random = case_of(odd(), 1, 0).device, np.random.default_rng(0)
    # From flat to peaked, and the last rows full of ties.
    logits = random.normal(size=(400, 1001)) * np.geomspace(0.01, 30, 400)[:, None]
    logits[-40:] = random.integers(3, size=(40, 1001))
    logits[::3, 5] += 8
    keys, drawn = random.integers(-(2**63), 2**63, 400), random.integers(6, size=400)
    drawn[::7] = 2**30
    arguments = (
        *(device.tensor(logits, torch.float32), device.tensor(keys), device.tensor(drawn)),
        *(SamplingParams(max_new_tokens=9, end_tokens=(5, 1000), **settings), range(1001)),
        Group(range(1)),
    )
    ours, theirs = (load("sample", name)(*arguments) for name in ("triton", "torch"))
    assert ours[0].tolist() == theirs[0].tolist() and len(set(ours[0].tolist())) > 100
    torch.testing.assert_close(ours[1], theirs[1], atol=2e-5, rtol=1e-5)


def test_nan_logits_give_a_nan_logprob_and_a_token_of_the_vocabulary():
    device = case_of(odd(), 1, 0).device
    logits, zeros = device.tensor(np.full((2, 300), np.nan, np.float32)), device.tensor([0, 0])
    tokens, logprobs = load("sample", "triton")(
        logits,
        zeros,
        zeros,
        SamplingParams(max_new_tokens=1, top_p=0.9),
        range(300),
        Group(range(1)),
    )
    assert all(token in range(300) for token in tokens.tolist()) and logprobs.isnan().all()
