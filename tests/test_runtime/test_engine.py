"""Preemption, chunked prefill and begun answers change no token, by any layout or kernel."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from conf.compose import compose
from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.generate import generate
from runtime.generation.model_runner import ModelRunner
from runtime.generation.sequence import Sequence, sequence_seed
from runtime.kernels import attention
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from search.plan.kernels import FLASH_2, TWINS
from search.plan.placement import Layout, Placement
from tests.support import models, stages
from tests.support.fake_cuda import open_fake
from tests.support.runs import at, train
from tests.test_kernels.test_flash import plain_varlen

PROMPTS = [[1, *range(4, 4 + n)] for n in (40, 0, 16)]
PARAMS = SamplingParams(max_new_tokens=45, end_tokens=tuple(range(100, 106)))
TIGHT = {"cache_tokens": 150, "micro_batch_tokens": 13}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its last two layers have a window."""
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    return models.save_tiny(tmp_path_factory.mktemp("model"), "qwen2", vocab_size=300, **window)


@pytest.fixture(scope="module")
def expected(folder):
    sequences = fresh()
    assert run(folder, stages.local_mesh(), sequences) == 0
    model = models.load(folder).requires_grad_(False)
    for each in sequences:
        theirs = models.logprobs(model, each.prompt.tolist(), each.tokens)
        np.testing.assert_allclose(each.logprobs, theirs, atol=1e-4)
    assert {each.ended for each in sequences} == {True, False}
    return sequences


def fresh(prompts=PROMPTS):
    return [
        Sequence(
            sample=n, row=n // 3, prompt=np.array(prompts[n // 3]), seed=sequence_seed(0, 1, "", n)
        )
        for n in range(3 * len(prompts))
    ]


def run(folder, mesh, sequences, graphs=None, on_finished=None, **placement):
    stage = Stage(stages.load_weights(folder, mesh), mesh)
    placement = Placement(layout=mesh.layout, **placement)
    return generate(stage, sequences, PARAMS, placement, graphs or CudaGraphs(mesh), on_finished)


def in_slices(folder, mesh):
    """Under pressure, and with a pause at a length of each answer's own."""
    sequences, preemptions = fresh(), 0
    for limits in (range(1, 28, 3), [45] * 9):
        for each, limit in zip(sequences, limits, strict=True):
            each.max_tokens = limit
        preemptions += run(folder, mesh, sequences, **TIGHT)
    assert preemptions
    return sequences


def on_ranks(mpi, folder, layout):
    from runtime import bootstrap

    world = bootstrap.start(compose([f"cluster.devices_per_node={mpi.size}"]), mpi)
    world.network.connect(layout.collective_groups(trains=False))
    sequences = in_slices(folder, Mesh(world.network, layout))
    world.barrier()
    world.close()
    return sequences


def assert_same(ours, theirs):
    assert [(s.tokens, s.ended) for s in ours] == [(s.tokens, s.ended) for s in theirs]
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


def test_pauses_preemptions_chunks_and_tiles_change_nothing(folder, expected, monkeypatch):
    sizes, masks, prefill, mask = [], [], ModelRunner.prefill, attention.additive_mask

    def counting(runner, chunk):
        sizes.append(sum(stop - start for _, start, stop in chunk))
        prefill(runner, chunk)

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    monkeypatch.setattr(attention, "MAX_MASK_PAIRS", 100)
    monkeypatch.setattr(attention, "additive_mask", lambda *a: masks.append(mask(*a)) or masks[-1])
    assert_same(in_slices(folder, stages.local_mesh("runtime.poison=true")), expected)
    assert max(sizes) == 13
    assert max(each.numel() for each in masks) < 300


def test_nor_do_tp_and_pp(ranks, folder, expected):
    *others, last = ranks.run(4, on_ranks, folder, Layout(tp=2, pp=2))
    assert_same(last, expected)
    assert all([s.tokens for s in each] == [s.tokens for s in last] for each in others)


def test_nor_do_flash_attentions_arguments(folder, expected, monkeypatch):
    package, mesh = SimpleNamespace(flash_attn_varlen_func=plain_varlen), stages.local_mesh()
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", package)
    mesh.device.use_kernels(TWINS | {"attention": FLASH_2})
    assert_same(in_slices(folder, mesh), expected)


def test_nor_do_cuda_graphs(folder, expected, monkeypatch):
    device, driver = open_fake(monkeypatch)
    assert_same(in_slices(folder, Mesh(Network(device), Layout())), expected)
    assert ("capture",) in driver.log


def test_a_begun_answer_keeps_its_logprobs_and_goes_on_by_the_new_weights(
    folder, expected, tmp_path
):
    newer = models.save_tiny(tmp_path, vocab_size=300, seed=1)
    old = [each for each in expected if len(each.tokens) > 20]
    begun = [replace(s, tokens=s.tokens[:20], logprobs=s.logprobs[:20], ended=False) for s in old]
    run(newer, stages.local_mesh(), begun, **TIGHT)
    model = models.load(newer).requires_grad_(False)
    for each, before in zip(begun, old, strict=True):
        assert (each.tokens[:20], each.logprobs[:20]) == (before.tokens[:20], before.logprobs[:20])
        theirs = models.logprobs(model, each.prompt.tolist(), each.tokens)
        np.testing.assert_allclose(each.logprobs[20:], theirs[20:], atol=1e-4)


def test_an_answer_is_reported_once_as_it_finishes_and_not_when_it_pauses(folder, expected):
    sequences, reports, mesh = fresh(), [], stages.local_mesh()

    def note(finished):
        reports.append({each.sample: list(each.tokens) for each in finished})

    for limit in (20, 45):
        for each in sequences:
            each.max_tokens = limit
        run(folder, mesh, sequences, on_finished=note)
    assert len(reports) > 2
    found = sorted(item for each in reports for item in each.items())
    assert found == [(each.sample, each.tokens) for each in expected]


def test_an_earlier_call_changes_no_bit(folder, monkeypatch):
    mesh = Mesh(Network(open_fake(monkeypatch)[0]), Layout())
    used, widths, paged = CudaGraphs(mesh), set(), mesh.device.kernels.paged_attention
    run(folder, mesh, fresh([[5] * 250])[:1], used)

    def noting(tables, *rest):
        widths.add(tables.shape[1])
        return paged(tables, *rest)

    mesh.device.kernels = replace(mesh.device.kernels, paged_attention=noting)
    later, alone = fresh(PROMPTS[1:2]), fresh(PROMPTS[1:2])
    run(folder, mesh, later, used)
    run(folder, mesh, alone)
    assert torch.tensor(later[0].logprobs).equal(torch.tensor(alone[0].logprobs))
    assert widths == {16}


def test_a_run_counts_its_preemptions_once(ranks, tmp_path):
    keys = {"algorithm": "grpo", "train.steps": 1, "train.batch_size": 2}
    keys |= {"generation.max_new_tokens": 40, "generation.min_new_tokens": 30}
    roomy, tight, split = (
        train(ranks, tmp_path / str(n), keys, {"actor_gen": each})
        for n, each in enumerate([at(), at(cache_tokens=200), at(tp=2, cache_tokens=200)])
    )
    assert roomy.column("preemptions") == [0] < tight.column("preemptions")
    assert split.column("preemptions") == tight.column("preemptions")
    assert roomy.samples == tight.samples == split.samples
