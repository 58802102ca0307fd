"""The host optimizer's streams, on a real GPU."""

import shutil
from dataclasses import replace

import pytest
import torch

from conf.sections import Train
from runtime.model.weights import Weights
from runtime.training.optimizer import Optimizer
from search.plan.model.spec import uniform_spec
from tests.support import stages
from tests.support.runs import at, difference, train

pytestmark = pytest.mark.gpu

# About 100 million weights, so that a chunk's copy takes far longer than the launch of a kernel.
SPEC = uniform_spec(
    layers=4, hidden=1024, mlp=4096, heads=8, kv_heads=8, head_dim=128, vocab=16_000, qkv_bias=True
)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("busy", [False, True], ids=["copies lag", "compute lags"])
def test_streaming_changes_no_bit_and_keeps_the_state_off_the_device(dtype, busy):
    mesh = stages.local_mesh("cluster.device=cuda", f"runtime.dtype={dtype}")
    settings = replace(Train(), weight_decay=0.1)

    def updated(on_host):
        torch.manual_seed(0)
        weights = Weights(SPEC, mesh.layout, 0, mesh.device)
        weights.flat.normal_()
        gradients = torch.randn(len(weights.flat), device=mesh.device.place)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        optimizer = Optimizer(weights, mesh, settings, on_host=on_host)
        if optimizer.has_masters:
            optimizer.state.content[2].copy_(weights.flat)
        for _ in range(4):
            if busy:
                torch.cuda._sleep(10**8)
            optimizer.update(gradients.normal_(), 0.5, 1e-2)
        mesh.device.synchronize()
        taken = torch.cuda.max_memory_allocated() - before
        return optimizer.state.content.to("cpu", copy=True), weights.flat.cpu(), taken

    (state, weights, taken), (expected_state, expected, whole) = updated(True), updated(False)
    assert torch.equal(state, expected_state) and torch.equal(weights, expected)
    assert taken < whole / 4


def test_a_run_and_its_resume_give_the_bits_of_an_optimizer_on_the_device(ranks, tmp_path):
    keys = {"cluster.device": "cuda", "runtime.deterministic": True, "algorithm": "grpo"}
    keys |= {"generation.max_new_tokens": 6, "train.batch_size": 8, "train.lr": 1e-3}
    keys |= {"train.steps": 4, "train.minibatches": 2, "checkpoint.every_steps": 2}
    plan = {"actor_train": at(host_optimizer=True)}
    expected = train(ranks, tmp_path / "device", keys)
    train(ranks, tmp_path / "host", keys, plan)
    shutil.rmtree(tmp_path / "host/checkpoints/step-4")
    run = train(ranks, tmp_path / "host", keys, plan)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert difference(run.saved("actor", kind), expected.saved("actor", kind)) == 0
