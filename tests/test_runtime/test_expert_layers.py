"""Layers of experts against transformers', and what a GPU demands of them."""

import numpy as np
import pytest
import torch

from conf.compose import compose
from conf.schema import Config
from conf.sections import Train
from runtime import bootstrap
from runtime.algorithms import sft
from runtime.distributed.mesh import Mesh
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.model_runner import DecodeBatch, ModelRunner
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from runtime.training.trainer import Trainer
from search.costs.datasheet import datasheet
from search.plan.model.reading import read_spec
from search.plan.placement import Layout, Placement
from search.plan.plan import load_plan
from tests.support import models, stages, traffic
from tests.support.data import save_rows
from tests.support.fake_backend import meta_mesh
from tests.support.fake_cuda import OnlyMeta
from tests.support.parity import ROWS, assert_matches, reference
from tests.support.runs import at, difference, train
from toolkit.inputs.check import check_inputs, data_lengths
from toolkit.inputs.models import SHAPES
from toolkit.planning import selection

soak = pytest.mark.soak


def train_and_probe(mpi, folder, placement, keys):
    """A replica's outputs for its share of ROWS, and this rank's intervals of the gradient."""

    layout = placement.layout
    with traffic.recording() as log:
        world = bootstrap.start(compose([f"cluster.devices_per_node={mpi.size}", *keys]), mpi)
        world.network.connect(layout.collective_groups(trains=True))
        mesh = Mesh(world.network, layout)
        weights, rows = stages.load_weights(folder, mesh), ROWS[mesh.dp_rank :: layout.dp]
        found = stages.forward(weights, mesh, rows, ["logprobs"], most_tokens=40)
        prompts = [prompt for prompt, _ in rows]
        found["greedy"] = stages.sample(weights, mesh, prompts, max_new_tokens=10, temperature=0)
        masks = [np.ones(len(answer), bool) for _, group in rows for answer in group]
        head, units = stages.readout_of(rows, fn=sft.loss, response_mask=masks)
        mesh = Mesh(world.network, layout, sequence_parallel=placement.sequence_parallel)
        settings = Train(beta1=0, max_grad_norm=0)
        trainer = Trainer(weights, mesh, settings, keep_tokens=placement.keep_tokens)
        trainer.train(head, [[units] if units else []], lr=0)
        world.barrier()
        world.close()
    intervals = [each for each in trainer.optimizer.intervals() if each.kind == "exp_avg"]
    return found, [(each.piece, each.start, each.values.numpy()) for each in intervals], log


def assert_as_in_transformers(ranks, folder, layout, keys=(), **options):
    """Log-probs, greedy answers and the gradient. Returns the ranks' traffic."""
    placement = Placement(layout=layout, **options)
    found, intervals, logs = zip(
        *ranks.run(layout.size, train_and_probe, folder, placement, keys), strict=True
    )
    traffic.check(logs)
    model = models.load(folder)
    for replica in range(min(layout.dp, len(ROWS))):
        last = layout.device(dp_rank=replica, pp_rank=layout.pp - 1)
        assert_matches(found[last], reference(model, ROWS[replica :: layout.dp], 10))
    texts = [(prompt, answer) for prompt, group in ROWS for answer in group]
    (-torch.cat([models.logprobs(model, *text) for text in texts]).mean()).backward()
    theirs = {name: each.grad for name, each in model.named_parameters()}
    ours = {name: torch.full((each.numel(),), torch.nan) for name, each in theirs.items()}
    for piece, start, values in (each for own in intervals for each in own):
        ours[piece.name][start : start + len(values)] = torch.from_numpy(values)
        theirs[piece.name] = model.get_parameter(piece.name).grad
        if piece.transposed:
            theirs[piece.name] = theirs[piece.name].t()
    for name, flat in ours.items():
        assert difference({name: flat}, {name: theirs[name].flatten()}) < 1e-4, name
    return logs


@pytest.mark.parametrize(
    ("family", "config", "layout"),
    [
        pytest.param(
            "qwen3_moe", {"norm_topk_prob": False}, Layout(dp=2, ep=2, tp=2, pp=2), marks=soak
        ),
        ("mixtral", {"fused": True}, Layout(dp=4, ep=4)),
        pytest.param("mixtral", {}, Layout(dp=2, ep=2, tp=2, pp=2), marks=soak),
        pytest.param("mixtral", {"num_experts_per_tok": 5}, Layout(tp=3), marks=soak),
        pytest.param("qwen3_moe", {"fused": True}, Layout(dp=6, ep=3), marks=soak),
        pytest.param("qwen3_moe", {"num_experts_per_tok": 3}, Layout(dp=7, ep=7), marks=soak),
    ],
    ids=str,
)
def test_a_family_matches_transformers_under_tp_pp_and_ep(ranks, tmp_path, family, config, layout):
    folder = models.save_tiny(tmp_path, family, vocab_size=300, **config)
    assert_as_in_transformers(ranks, folder, layout)


@soak
def test_the_triton_kernels_match_transformers_under_tp_and_ep(ranks, tmp_path):
    folder = models.save_tiny(tmp_path, "qwen3_moe", vocab_size=300, num_hidden_layers=1)
    assert_as_in_transformers(ranks, folder, Layout(dp=4, ep=4, tp=2), ["runtime.kernels=triton"])


def save_collapsed(folder, width=24):
    """Every token takes the first 2 of 12 experts: they alone weigh a feature that all share."""
    sizes = {"vocab_size": 300, "num_experts": 12, "moe_intermediate_size": width}
    model = models.load(models.save_tiny(folder, "qwen3_moe", **sizes))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 8
        for layer in (0, 2):
            model.model.layers[layer].mlp.gate.weight[:, 0] = 2 * (torch.arange(12) < 2)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(dp=2, ep=2, tp=2), {}),
        pytest.param(Layout(dp=4, ep=4, tp=2), {"recompute": True}, marks=soak),
        pytest.param(Layout(dp=4, ep=4, tp=2), {"sequence_parallel": True}, marks=soak),
    ],
    ids=str,
)
def test_a_collapsed_router_drops_no_token(ranks, tmp_path, layout, options):
    logs = assert_as_in_transformers(ranks, save_collapsed(tmp_path), layout, **options)
    # The first tp rank has all the load, and so runs slices.
    crowded, idle = (sum(each[0] == traffic.ALL_TO_ALL for each in log) for log in logs[:2])
    assert crowded > 2 * idle > 0


@soak
@pytest.mark.parametrize("plan", [at(dp=4, ep=4), at(dp=4, ep=4, recompute=True), at(tp=3)])
def test_a_collapsed_router_takes_no_more_memory_than_predicted(ranks, tmp_path, plan):
    rows = [{"prompt": "ab" * 20, "completion": "cd" * 100}] * 8
    keys = {"algorithm": "sft", "models.actor.path": save_collapsed(tmp_path / "model", 96)}
    keys |= {"data.path": save_rows(tmp_path / "rows.jsonl", rows), "checkpoint.final": False}
    keys |= {"train.batch_size": 8, "train.steps": 1, "runtime.count_tensors": True}
    run = train(ranks, tmp_path / "run", keys | {"cluster.devices_per_node": 4}, {"rest": plan})
    checked = check_inputs(Config.load(run.folder.config))
    task = checked.config, checked.graph, checked.specs, datasheet(checked.config)
    chosen = selection.price_plan(*task, load_plan(run.folder.plan), data_lengths(checked.inputs))
    [measured] = run.column("memory_gb")
    assert chosen.untraced is None
    assert (np.array(chosen.plan.predicted.peak_memory_gb) >= measured).all()


def test_a_decode_round_under_tp_and_ep_reads_no_value():
    spec = read_spec(SHAPES / "tiny-moe")
    with meta_mesh(Layout(dp=2, ep=2, tp=2)) as mesh:
        device, layout = mesh.device, mesh.layout
        stage, settings = (
            Stage(Weights(spec, layout, 0, device), mesh),
            SamplingParams(max_new_tokens=8),
        )
        runner = ModelRunner(stage, settings, CudaGraphs(mesh), num_blocks=1, max_context=9)
        batch = DecodeBatch(stage, [], device.tensor([[0]] * 3, torch.int32))
        with torch.no_grad():
            runner.run_round([batch], 1)  # As before a capture.
            with traffic.recording() as log, OnlyMeta():
                runner.run_round([batch], 1)
    over_ep = [name for name, members, _ in log if members == (0, 2)]
    assert over_ep == ["all_gather_into_tensor", "reduce_scatter_tensor"] * len(spec.layers)


def generate_with_graphs(mpi, folder, layout, calls):
    """Each call's greedy answers, and this rank's captures and replays. A replay runs the step."""

    world, events, answers = bootstrap.start(compose(["cluster.devices_per_node=4"]), mpi), [], []

    def capture(step):
        outputs, number = step(), events.count("capture")
        events.append("capture")

        def replay():
            events.append(number)
            torch._foreach_copy_(outputs, step())

        return replay, outputs

    world.network.connect(layout.collective_groups(trains=False))
    mesh, arena = Mesh(world.network, layout), torch.empty(1 << 20)
    mesh.device.captures, mesh.device.capture = True, capture
    weights, graphs = stages.load_weights(folder, mesh), CudaGraphs(mesh)
    mesh.device.empty_in = lambda name, size: arena[:size]
    for prompts in (each[mesh.dp_rank] for each in calls):
        found = stages.sample(
            weights, mesh, prompts, 1, None, graphs, max_new_tokens=3, temperature=0
        )
        answers.append([each.tokens for each in found])
        events.append("end")
    world.close()
    return answers, events


@pytest.mark.parametrize(
    "layout",
    [Layout(dp=2, ep=2, tp=2), pytest.param(Layout(dp=2, ep=2, pp=2), marks=soak)],
    ids=str,
)
def test_the_ranks_of_an_ep_group_capture_and_replay_together(ranks, tmp_path, layout):
    folder = models.save_tiny(tmp_path, "mixtral", vocab_size=300, num_hidden_layers=2)
    few, many = [[5, 6]], [[7, n, 9] for n in range(3, 13)]
    # Only the second replica's cache grows for the second call. The third changes nothing.
    calls = [(many, []), (few, many), (many, few)]
    found = ranks.run(4, generate_with_graphs, folder, layout, calls)
    events = found[0][1]
    assert all(each == events for _, each in found)
    captures = [n for n, event in enumerate(events) if event == "capture"]
    assert [events[:n].count("end") for n in (captures[0], captures[-1])] == [0, 1]
    model = models.load(folder)
    for replica in range(2):
        for call, ours in zip(calls, found[layout.device(dp_rank=replica)][0], strict=True):
            rows = [(prompt, [[3]]) for prompt in call[replica]]
            assert ours == (reference(model, rows, 3)[1] if rows else [])
