"""Routing replay and the balancing loss on a real GPU, with captured decode steps."""

import numpy as np
import pytest

from tests.support import models, stages
from tests.support.runs import train
from tests.test_runtime.test_routing import STALE, record, replayed_logprobs

pytestmark = pytest.mark.gpu


def test_the_recorded_experts_give_the_samplers_logprobs_in_transformers(tmp_path):
    sizes = {"vocab_size": 100, "head_dim": 32, "hidden_size": 64, "moe_intermediate_size": 32}
    folder = models.save_tiny(tmp_path, "qwen3_moe", **sizes)
    sequences, _ = record(stages.local_mesh("cluster.device=cuda"), folder)
    model = models.load(folder).requires_grad_(False)
    for each in sequences:
        np.testing.assert_allclose(each.logprobs, replayed_logprobs(model, each), atol=0.1)


def test_a_stale_run_replays_and_balances_in_bf16(ranks, tmp_path):
    run = train(ranks, tmp_path, {**STALE, "cluster.device": "cuda"})
    assert run.column("skipped_updates") == [0, 0, 0]
    assert run.metrics[0]["sampler_kl"] < 1e-3
    assert all(1.9 < each < 8 for each in run.column("router_aux_loss"))
