"""The load on experts, the balancing loss and routing replay."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from conf.compose import compose
from conf.errors import InputError
from runtime.checkpoint.manifest import Manifest, sampling_keys
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.generate import generate
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from runtime.training.gradients import Gradients
from runtime.training.micro_batch import MicroBatch
from search.plan.graph_config import build_graph, held_out_graph
from search.plan.placement import Layout, Placement
from tests.support import models, stages, traffic
from tests.support.data import save_rows
from tests.support.runs import Finished, assert_same_result, at, difference, prepare, train
from tests.test_runtime.test_cuda_jobs import ON_CUDA, serve_on_fake_cuda
from toolkit.inputs.models import find_specs

soak = pytest.mark.soak
LOAD = ("expert_load_max", "idle_expert_share")
PAIRS = [("abc", "d", "efgh"), ("b", "aaal", "c"), ("lkjih", "gf", "edcba"), ("gg", "h", "hi")]
COEF = 3.0


def routers(model):
    return [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]


def routing(model, tokens):
    """transformers' router logits, [tokens, layers of experts, experts]."""
    return torch.stack(model(torch.tensor([tokens]), output_router_logits=True).router_logits, 1)


@pytest.fixture(scope="module")
def dpo(ranks, tmp_path_factory):
    """The keys of one step whose first moment is its gradient, and that step without balancing."""
    root = tmp_path_factory.mktemp("dpo")
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in PAIRS]
    keys = {
        "algorithm": "dpo",
        "models.actor.path": models.save_tiny(root / "model", "qwen3_moe", num_experts=17),
        "data.path": save_rows(root / "pairs.jsonl", rows),
        "train.steps": 1,
        "train.batch_size": len(PAIRS),
        "train.beta1": 0,
        "train.max_grad_norm": 0,
    }
    return keys, train(ranks, root / "run", keys)


def whole_batch(model):
    """The logits of all tokens that the pairs feed, with each prompt twice."""
    texts = [prompt + answer for prompt, *answers in PAIRS for answer in answers]
    return torch.cat([routing(model, [1, *(4 + ord(c) - ord("a") for c in t)]) for t in texts])


def test_the_load_is_that_of_transformers_routers(dpo):
    keys, run = dpo
    chosen = whole_batch(models.load(keys["models.actor.path"])).topk(2).indices
    counts = torch.stack([each.flatten().bincount(minlength=17) for each in chosen.unbind(1)])
    busiest, idle = counts.amax(1) / counts.double().mean(1), (counts == 0).double().mean()
    assert idle > 0 and "router_aux_loss" not in run.metrics[0]
    assert [run.metrics[0][name] for name in LOAD] == pytest.approx(
        [float(busiest.mean()), float(idle)]
    )


@pytest.mark.parametrize(
    "plan",
    [
        at(dp=2, ep=2, tp=2, micro_batch_tokens=8, recompute=True),
        pytest.param(at(dp=2, ep=2, tp=2, pp=2, sequence_parallel=True), marks=soak),
        pytest.param(at(), marks=soak),
        pytest.param(at(dp=6, ep=3), marks=soak),  # Two replicas have no sample.
        pytest.param(at(tp=2, pp=3, micro_batch_tokens=8), marks=soak),  # A stage has no experts.
    ],
)
def test_the_balancing_loss_is_transformers_on_the_whole_batch(ranks, dpo, tmp_path, plan):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    keys, plain = dpo
    model = models.load(keys["models.actor.path"])
    by_layer = [load_balancing_loss_func((each,), 17, 2) for each in whole_batch(model).unbind(1)]
    loss = torch.stack(by_layer).mean()
    (COEF * loss).backward()
    without = plain.saved("actor", "exp_avg")
    added = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    expected = {name: each + added.get(name, 0) for name, each in without.items()}
    assert difference(without, expected) > 0.01

    run = train(
        ranks, tmp_path, {**keys, "train.router_aux_loss_coef": COEF}, {"actor_train": plan}
    )
    assert run.column("router_aux_loss") == pytest.approx([loss.item()], rel=1e-5)
    assert difference(run.saved("actor", "exp_avg"), expected) < 1e-4
    assert all(run.column(name) == plain.column(name) for name in LOAD)


PROMPTS = [[1, 5, 9, 4, 7] * 4, [1], [1, 8, 8]]


def record(mesh, folder, cache_tokens=None):
    """Two answers to each prompt, dealt to the replicas, and the count of preemptions."""
    sequences = [
        Sequence(sample=n, row=n // 2, prompt=np.array(PROMPTS[n // 2]), seed=n)
        for n in range(2 * len(PROMPTS))
        if n // 4 % mesh.layout.dp == mesh.dp_rank
    ]
    for each in sequences[1::4]:
        each.forced_length = 13  # It ends within a round.
    stage = Stage(stages.load_weights(folder, mesh), mesh)
    placement = Placement(layout=mesh.layout, micro_batch_tokens=8, cache_tokens=cache_tokens)
    params = SamplingParams(max_new_tokens=70)
    count = generate(stage, sequences, params, placement, CudaGraphs(mesh), records=True)
    return (sequences if mesh.keeps_results else []), count


def record_on_ranks(mpi, folder, layout, cache_tokens):
    from runtime import bootstrap
    from runtime.distributed.mesh import Mesh

    world = bootstrap.start(compose([f"cluster.devices_per_node={mpi.size}"]), mpi)
    with traffic.recording() as log:
        world.network.connect(
            layout.collective_groups(trains=False), layout.group(world.rank, "pp")
        )
        found = record(Mesh(world.network, layout), folder, cache_tokens)
    world.barrier()
    world.close()
    return *found, log


@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        ("qwen3_moe", Layout(pp=2), {}),
        pytest.param("qwen3_moe", Layout(dp=2, ep=2, pp=3), {}, marks=soak),
        pytest.param("mixtral", Layout(dp=3, ep=3, tp=2), {}, marks=soak),
        pytest.param("qwen3_moe", Layout(pp=3), {"mlp_only_layers": [2]}, marks=soak),
        pytest.param("mixtral", Layout(pp=2), {"num_local_experts": 200}, marks=soak),
    ],
)
def test_generation_records_the_experts_that_transformers_chooses(
    ranks, tmp_path, family, layout, config
):
    folder = models.save_tiny(tmp_path, family, vocab_size=100, **config)
    model = models.load(folder).requires_grad_(False)
    found, preemptions, logs = zip(
        *ranks.run(layout.size, record_on_ranks, folder, layout, 128), strict=True
    )
    traffic.check(logs)
    sequences = [each for own in found for each in own]
    assert len(sequences) == 6 and any(preemptions) and any(each.ended for each in sequences)
    for each in sequences:
        expected = routing(model, [*each.prompt, *each.tokens[:-1]]).topk(2).indices.numpy()
        if hasattr(model.model.layers[-1].mlp, "gate"):
            expected[: len(each.prompt) - 1, -1] = -1  # No output depends on these.
        np.testing.assert_array_equal(each.experts.reshape(expected.shape), expected)


def replayed_logprobs(model, sequence):
    """By transformers, whose routers give their own weights to the recorded experts."""
    gates = routers(model)
    recorded = torch.from_numpy(sequence.experts).long().view(-1, len(gates), 2)
    fed = torch.cat([recorded, recorded[-1:]])  # It also feeds the last token.

    def force(gate, inputs, output):
        logits, _, own = output
        experts = torch.where((given := fed[:, gates.index(gate)]) < 0, own, given)
        weights = logits.softmax(1).gather(1, experts)
        return logits, weights / (weights.sum(1, True) if gate.norm_topk_prob else 1), experts

    hooks = [gate.register_forward_hook(force) for gate in gates]
    logprobs = models.logprobs(model, sequence.prompt.tolist(), sequence.tokens)
    for hook in hooks:
        hook.remove()
    return logprobs


@pytest.mark.parametrize(("renormalise", "recompute"), [(True, 0), (False, 3)])
def test_training_takes_the_recorded_experts_with_its_own_gates(tmp_path, renormalise, recompute):
    from runtime.algorithms.batch import Mean

    mesh, sizes = stages.local_mesh(), {"norm_topk_prob": renormalise}
    sequences, _ = record(mesh, models.save_tiny(tmp_path / "old", "qwen3_moe", **sizes))
    folder = models.save_tiny(tmp_path / "new", "qwen3_moe", seed=1, **sizes)
    model, weights = models.load(folder), stages.load_weights(folder, mesh)
    loss = -torch.cat([replayed_logprobs(model, each) for each in sequences]).sum()
    loss.backward()
    afresh = models.logprobs(model, PROMPTS[0], sequences[0].tokens)
    assert (afresh - replayed_logprobs(model, sequences[0])).abs().max() > 0.01

    rows = [(p, [s.tokens for s in sequences[2 * n :][:2]]) for n, p in enumerate(PROMPTS)]
    head, units = stages.readout_of(
        rows,
        fn=lambda batch, output: {"loss": Mean(-output.logprobs)},
        experts=[each.experts for each in sequences],
    )
    call = replace(head.samples.call, replays="experts")
    head = replace(head, samples=replace(head.samples, call=call))
    gradients = Gradients(weights, mesh)
    gradients.reset()
    batch = MicroBatch(Stage(weights, mesh, gradients.flat), head, units, recompute=recompute)
    batch.forward(None)
    batch.backward(None, None)
    assert batch.loss[0].item() == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: p.grad for name, p in model.named_parameters()}
    ours = {name: weights.arrangement.view(gradients.flat, name) for name in expected}
    assert difference(ours, expected) < 1e-4


STALE = {
    "algorithm": "grpo",
    "models.actor.path": "tiny-moe",
    "generation.routing_replay": True,
    "generation.slices": 2,
    "generation.lag": 1,
    "generation.max_new_tokens": 6,
    "generation.samples_per_prompt": 4,
    "train.router_aux_loss_coef": 0.01,
    "train.batch_size": 3,
    "train.minibatches": 2,
    "train.steps": 3,
    "train.lr": 3e-3,
    "train.eps": 1e-3,
    "checkpoint.every_steps": 1,
    "checkpoint.keep": 3,
}
SPREAD = {
    "actor_gen": at(dp=2, ep=2, pp=2),
    "actor_train": at(dp=2, ep=2, tp=2, micro_batch_tokens=12, sequence_parallel=True),
    "rest": at(dp=2, pp=2),
}


@pytest.fixture(scope="module")
def stale(ranks, tmp_path_factory):
    return train(ranks, tmp_path_factory.mktemp("stale"), STALE)


def test_begun_answers_keep_their_records_through_a_resume_on_another_plan(ranks, stale, tmp_path):
    shutil.copytree(stale.folder.path, tmp_path, dirs_exist_ok=True)
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step}")
    run = train(ranks, tmp_path, STALE, SPREAD)
    assert run.column("step_seconds")[0] == stale.column("step_seconds")[0]
    assert_same_result(run, stale, ["actor"])
    for name in (*LOAD, "router_aux_loss", "sampler_kl", "staleness"):
        assert run.column(name) == pytest.approx(stale.column(name), rel=1e-3, abs=1e-7), name


@soak
def test_replay_changes_only_the_steps_whose_weights_are_not_the_samplers(ranks, stale, tmp_path):
    keys = {**STALE, "train.minibatches": 1}
    on, off = (
        train(ranks, tmp_path / str(each), keys | {"generation.routing_replay": each}, SPREAD)
        for each in (True, False)
    )
    first, later = (
        difference(on.saved("actor", "exp_avg", step), off.saved("actor", "exp_avg", step))
        for step in (1, 3)
    )
    assert first < 1e-5 and later > 1e-2


@soak
def test_turning_replay_on_at_a_resume_drops_the_answers_that_have_no_record(ranks, tmp_path):
    train(ranks, tmp_path, STALE | {"generation.routing_replay": False, "train.steps": 1})
    ranks.output()
    assert train(ranks, tmp_path, STALE).column("step") == [1, 2, 3]
    assert "generation.routing_replay changed" in ranks.output()


def test_turning_replay_on_drops_the_answers_of_an_earlier_release_too():
    off, on = compose([]), compose(["generation.routing_replay=true"])
    del (sampling := sampling_keys(off))["generation.routing_replay"]
    begun = {"2/actor_gen": 0}
    manifest = Manifest(step=1, state={}, updates={}, files={}, begun=begun, sampling=sampling)
    assert "generation.routing_replay changed" in manifest.dropped_answers(on)
    assert not manifest.dropped_answers(off)


@soak
def test_captured_steps_record_also_beside_an_evaluation_that_does_not(ranks, tmp_path):
    keys = STALE | {"eval.path": "letters", "eval.max_rows": 3, "eval.every_steps": 1}
    plan = {"actor_gen": at(dp=2)}
    folder, devices = prepare(tmp_path / "cuda", keys | ON_CUDA | {"runtime.poison": True}, plan)
    logs = ranks.run(devices, serve_on_fake_cuda, folder.path, os.environ["XDG_CACHE_HOME"])
    assert all("capture" in log for log in logs)
    assert_same_result(Finished(folder), train(ranks, tmp_path / "cpu", keys), ["actor"], 1e-4)


@pytest.mark.parametrize(
    ("keys", "replaying"),
    [
        (
            ["algorithm=ppo", "generation.lag=1", "train.epochs=2"],
            {"actor_gen_anchor", "actor_train"},
        ),
        (["algorithm=grpo", "models.actor.lora_rank=2"], {"actor_train"}),
        (["algorithm=remax"], {"actor_train"}),
    ],
)
def test_only_the_sampling_model_replays_and_only_its_answers_are_recorded(keys, replaying):
    config = compose([*keys, "generation.routing_replay=true", "reward.fn=letters"])
    graph = build_graph(config)
    assert {name for name, call in graph.calls.items() if call.replays} == replaying
    assert [name for name, call in graph.calls.items() if call.records] == ["actor_gen"]
    assert not any(call.records for call in held_out_graph(graph, config).calls.values())


def test_with_a_balancing_loss_no_sample_is_skipped():
    keys = ["algorithm=grpo", "train.kl_coef=0", "reward.fn=letters"]
    assert build_graph(compose(keys)).calls["actor_train"].skips_by
    balanced = compose([*keys, "train.router_aux_loss_coef=0.01"])
    assert not build_graph(balanced).calls["actor_train"].skips_by


@pytest.mark.parametrize("key", ["generation.routing_replay=true", "train.router_aux_loss_coef=1"])
def test_a_dense_model_is_refused_by_the_key(key):
    with pytest.raises(InputError, match=f"{key.partition('=')[0]} needs a mixture of experts"):
        find_specs(compose(["algorithm=grpo", "models.actor.path=tiny", key]))


@soak
def test_a_lora_model_replays_and_balances_alike_on_two_plans(ranks, tmp_path):
    keys = STALE | {"models.actor.lora_rank": 2}
    alone, spread = train(ranks, tmp_path / "a", keys), train(ranks, tmp_path / "b", keys, SPREAD)
    assert_same_result(spread, alone, ["actor"])
