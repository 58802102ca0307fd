"""The estimator prices the kernels that will run."""

from dataclasses import replace

import numpy as np
import pytest

from profiler.grid import grid_for
from search.costs.collectives import TpTraffic
from search.costs.network import Traffic
from search.costs.shard_sizes import widths
from search.plan.kernels import OPERATIONS
from search.plan.placement import Layout
from search.planner import Planner
from tests.support.planning import at, on_h100, predict
from toolkit.planning import selection

GRPO = "algorithm=grpo train.batch_size=32 workload.prompt_tokens=2048 generation.top_p=0.9"


def with_profile(problem, **changes):
    return replace(problem, profile=replace(problem.profile, **changes))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_replaced_kernel_makes_a_step_longer(operation):
    fast = on_h100(GRPO)
    slow = with_profile(fast, kernels={**fast.profile.kernels, operation: "torch"})
    placement = at(micro_batch_tokens=8192, recompute=False)
    assert predict(slow, placement).step_seconds > predict(fast, placement).step_seconds
    assert predict(slow).kernels[operation] == "torch"


def test_decoding_by_plain_torch_is_priced_with_its_gathered_pages():
    fast, plain = (predict(on_h100(f"{GRPO} runtime.kernels={k}")) for k in ("auto", "torch"))
    assert plain.seconds["actor_gen"] > 2.5 * fast.seconds["actor_gen"]
    assert plain.memory_gb["actor_gen"] > fast.memory_gb["actor_gen"] + 1


def test_the_graphs_pool_is_charged_to_training_on_the_same_device_only():
    def training_gb(graphs, generates_on):
        problem = on_h100(f"{GRPO} runtime.cuda_graphs={graphs}")
        rest = at(micro_batch_tokens=4096, recompute=False)
        return predict(problem, rest, actor_gen=at(generates_on)).memory_gb["actor_train"]

    # At least the fp32 logits of 256 sequences.
    assert training_gb(True, 0) > training_gb(False, 0) + 256 * 128256 * 4 / 1e9
    assert training_gb(True, 1) == training_gb(False, 1)


def test_a_batch_costs_what_its_graphs_size_does():
    def seconds(batch):
        keys = f"train.batch_size={batch} workload.prompt_tokens=2 workload.response_tokens=64"
        return predict(on_h100(keys, "llama-3.1-8b"), at(tp=8)).seconds["actor_gen"]

    assert seconds(257) - seconds(256) > 10 * (seconds(256) - seconds(255))


def test_mapping_the_cache_is_priced():
    problem = on_h100(GRPO)
    free = with_profile(problem, overheads=replace(problem.profile.overheads, mapping_seconds=0))
    assert predict(problem).seconds["actor_gen"] > predict(free).seconds["actor_gen"] + 0.01


@pytest.mark.soak
def test_a_profile_of_other_kernels_is_named_in_the_plans_notes():
    fast, config = on_h100(), on_h100("runtime.kernels=torch").config
    plan = Planner(fast).baselines["heuristic"].candidate.plan(fast.graph)
    for settings, warns in ((config, True), (fast.config, False)):
        settings = replace(settings, profile="profile.json")
        notes = selection.price_plan(settings, fast.graph, fast.specs, fast.profile, plan).notes
        assert any("sample by triton, not torch" in note for note in notes) == warns


@pytest.mark.parametrize("model", ["llama-3.1-8b", "llama-3.1-70b"])
@pytest.mark.parametrize("tp", [1, 8])
def test_a_gpus_decoding_is_profiled_far_above_the_timers_noise(model, tp):
    problem = on_h100("", model)
    profile, spec = problem.profile, problem.specs["actor"]
    traffic = TpTraffic(Traffic(profile.network, Layout(tp=tp), 8), spec, profile)
    grid = grid_for(profile, spec, traffic)
    tokens = grid.decode_layers * grid.cached_sequences * grid.long_context
    cache_bytes = tokens * 2 * widths(spec, tp).keys * 2
    assert grid.decode_layers == 8 and np.isclose(cache_bytes, 2e9, rtol=0.01)  # L2 has 50 MB.
    assert grid.replays * cache_bytes / profile.rates.memory > 5e-3
    assert grid.attention_tokens == 16384 and grid.truncated_sequences == 256
