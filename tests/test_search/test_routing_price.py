"""What routing replay and the balancing loss add to a plan's price."""

import numpy as np
import pytest

from search.plan.plan import load_plan
from tests.support import models
from tests.support.planning import at, on_h100, predict, priced
from tests.support.runs import train

JOB = "algorithm=grpo cluster.nodes=4 train.batch_size=256"
PLACEMENT = at(dp=8, ep=8, tp=4, micro_batch_tokens=4096, recompute=True)


def test_the_records_take_host_memory_on_every_rank_that_replays():
    plain, replaying = (
        predict(on_h100(f"{JOB} generation.routing_replay={each}", "qwen3-30b-a3b"), PLACEMENT)
        for each in (False, True)
    )
    # A node has two replicas of four ranks. Each replica has 256 samples of 512 tokens.
    fetched = 2 * 4 * 256 * 512 * 384 / 1e9
    added = replaying.host_memory_gb_per_node - plain.host_memory_gb_per_node
    assert fetched < added < 3 * fetched


def test_the_balancing_loss_costs_a_forward_pass():
    plain, balanced = (
        predict(on_h100(f"{JOB} train.router_aux_loss_coef={each}", "qwen3-30b-a3b"), PLACEMENT)
        for each in (0, 0.001)
    )
    added = balanced.seconds["actor_train"] - plain.seconds["actor_train"]
    assert added == pytest.approx(plain.seconds["ref_inf"], rel=0.2)


@pytest.mark.soak
@pytest.mark.parametrize("recompute", [False, True])
def test_no_device_holds_more_than_printed_with_both_on(ranks, tmp_path, recompute):
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 4}
    keys = {
        "algorithm": "grpo",
        "models.actor.path": models.save_tiny(tmp_path / "model", "qwen3_moe", **sizes),
        "data.path": "synthetic",
        "workload.prompt_tokens": 40,
        "workload.response_tokens": 20,
        "generation.routing_replay": True,
        "train.router_aux_loss_coef": 0.01,
        "train.batch_size": 4,
        "train.steps": 2,
        "checkpoint.final": False,
        "runtime.count_tensors": True,
        "cluster.devices_per_node": 3,
    }
    plan = {"rest": at(pp=2, micro_batch_tokens=400, recompute=recompute), "actor_gen": at(2)}
    run = train(ranks, tmp_path / "run", keys, plan)
    measured = np.max(run.column("memory_gb"), axis=0)
    predicted = priced(keys, load_plan(run.folder.plan)).plan.predicted.peak_memory_gb
    print(f"predicted over measured: {predicted / measured}")
    assert (predicted >= measured).all()
