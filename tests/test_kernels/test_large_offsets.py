"""Tensors of over 2^31 elements. Only their ends are touched, so they take little memory."""

from unittest.mock import patch

import pytest
import torch
from triton.runtime import interpreter

from runtime.distributed.group import Group
from runtime.kernels import grouped_matmul_triton, launch
from runtime.kernels.dispatch import TokenDispatch
from runtime.kernels.dispatch_triton import TritonDispatch
from runtime.kernels.rope import CacheWrite, QKNorm
from runtime.kernels.sampling_params import SamplingParams
from runtime.kernels.table import load

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def only_the_last_programs(monkeypatch):
    """A grid's first axis runs over tokens. The interpreter's int32 overflows as a GPU's does."""
    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def call(executor, *arguments, **constants):
        whole = (*executor.grid, 1, 1)[:3]
        skipped = max(0, whole[0] - 2)
        executor.grid = (whole[0] - skipped, *whole[1:])
        with monkeypatch.context() as patch:
            patch.setattr(builder, "set_grid_dim", lambda *_: setattr(builder, "grid_dim", whole))
            patch.setattr(
                builder,
                "set_grid_idx",
                lambda x, *yz: setattr(builder, "grid_idx", (x + skipped, *yz)),
            )
            return run(executor, *arguments, **constants)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", call)
    # It would copy every tensor onto itself.
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)


def huge(*size, dtype=torch.bfloat16):
    """With random numbers in its last row."""
    tensor = torch.empty(size, dtype=dtype)
    assert tensor[:-1].numel() > 2**31
    tensor[-1].normal_()
    return tensor


def last_rows(function, *inputs):
    """Of the outputs and of the inputs' gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    grads = [torch.empty(each.shape, dtype=each.dtype) for each in outputs]
    for grad in grads:
        grad[-1] = 1
    results = *outputs, *torch.autograd.grad(outputs, leaves, grads)
    return [each[-1].detach().float() for each in results]


def assert_ends_agree(operation, call, *inputs):
    ours = last_rows(lambda *each: call(load(operation, "triton"), *each), *inputs)
    ends = [each[-1:] for each in inputs]
    theirs = last_rows(lambda *each: call(load(operation, "torch"), *each), *ends)
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.05)


def test_norm():
    x, weight = huge(2**19 + 2**15, 4096), torch.randn(4096).bfloat16()
    assert_ends_agree("norm", lambda norm, *x: norm(*x, weight, 1e-5), x, huge(*x.shape))


def test_swiglu():
    assert_ends_agree("swiglu", lambda swiglu, x: [swiglu(x)], huge(2**20 + 2, 4096))


def test_rope():
    qkv = huge(2**18 + 2, 80, 128)
    cos, sin = (torch.empty(len(qkv), 1, 128, dtype=qkv.dtype) for _ in range(2))
    cos[-1], sin[-1, :, :64], sin[-1, :, 64:] = 0.6, -0.8, 0.8
    norm = QKNorm(*torch.randn(2, 128).bfloat16(), 1e-5)
    assert_ends_agree(
        "rope", lambda rope, x: rope(x, 8, cos[-len(x) :], sin[-len(x) :], norm, None), qkv
    )


def test_the_cache_is_written_and_read_at_its_end():
    keys, values = (huge(2**19 + 2, 16, 2, 128) for _ in range(2))
    qkv, last = torch.randn(1, 16, 128).bfloat16(), len(keys) - 1
    write = CacheWrite(keys, values, torch.tensor([last * 16 + 9]))
    q, k, v = load("rope", "triton")(qkv, 2, qkv[:, :1], qkv[:, 1:2], None, write)
    assert keys[-1, 9].equal(k[0]) and values[-1, 9].equal(v[0])
    table = torch.tensor([[last]], dtype=torch.int32)
    step = table, torch.tensor([9]), 16
    ours, theirs = (
        load("paged_attention", name)(*step)(q, keys, values, None, 128**-0.5)
        for name in ("triton", "torch")
    )
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.05)


def test_logprobs():
    logits = huge(2**18 + 2, 8192, dtype=torch.float32)
    columns, ones = torch.full((len(logits),), 77), torch.ones(len(logits))

    def last_row(name, rows):
        softmax = load("logprobs", name)(
            logits[rows] if name == "triton" else end, columns[rows], 2
        )
        statistics = softmax.statistics(entropy=True, keep=True)[:, -1]
        return statistics, softmax.gradient(*[ones[rows]] * 4, torch.float32)[-1]

    end = logits[-1:].clone()
    ours, theirs = last_row("triton", slice(None)), last_row("torch", slice(-1, None))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_sampler(top_p, monkeypatch):
    logits, amax = huge(2**13 + 2, 2**18, dtype=torch.float32), torch.Tensor.amax
    monkeypatch.setattr(
        torch.Tensor,
        "amax",
        lambda x, dim, **kw: amax(x[-1:], dim, **kw).repeat_interleave(len(x), 0),
    )
    keys, rest = torch.arange(len(logits)), (range(2**18), Group(range(1)))
    sampling = SamplingParams(max_new_tokens=1, top_p=top_p)
    ours = load("sample", "triton")(logits, keys, keys, sampling, *rest)
    theirs = load("sample", "torch")(logits[-1:], keys[-1:], keys[-1:], sampling, *rest)
    torch.testing.assert_close([each[-1:] for each in ours], list(theirs))


def test_the_last_expert_and_the_last_rows_of_grouped_matmuls():
    count, rows, width = 2**15 + 2, 2**23 + 16, 256
    # Only the last group has a row, so the first program of a product serves it.
    offsets = torch.tensor([rows - 1] * count + [rows], dtype=torch.int32)
    sources = torch.empty(rows, dtype=torch.int32)
    sources[-1] = rows - 1
    groups = TokenDispatch(offsets=offsets, sources=sources, places=sources[:, None], static=False)
    x, weight = huge(rows, width), huge(count, width, width)
    matmul, total = load("grouped_matmul", "triton"), huge(*weight.shape, dtype=torch.float32)
    before = total[-1].clone()
    matmul.accumulate(total, x, x, groups, gathers=True)
    torch.testing.assert_close(total[-1], before + x[-1].float().outer(x[-1].float()))
    with patch.object(grouped_matmul_triton, "launch", lambda k, _, *a, **c: k[(1,)](*a, **c)):
        y = matmul.multiply(x, weight, groups, gathers=True)
    torch.testing.assert_close(y[-1], weight[-1] @ x[-1], atol=0.1, rtol=0.05)


def test_the_last_token_is_copied_to_its_row_and_summed():
    x = huge(2**19 + 2**15, 4096)
    places = torch.arange(len(x), dtype=torch.int32)
    groups = TritonDispatch(offsets=places, sources=places, places=places[:, None], static=False)
    assert groups.gather(x)[-1].equal(x[-1])
    assert groups.combine(x)[-1].equal(x[-1])
