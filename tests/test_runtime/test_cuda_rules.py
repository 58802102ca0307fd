"""What a GPU demands and a CPU forgives. Every whole run in the tests also replays its traffic."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from runtime.algorithms import sft
from runtime.algorithms.batch import Mean
from runtime.distributed.group import Group
from runtime.distributed.region import Region
from runtime.errors import AlgorithmError
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.model_runner import DecodeBatch, ModelRunner
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.linear import Linear
from runtime.model.pack import pack
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from search.plan.batching import micro_batches
from search.plan.model.reading import read_spec
from search.plan.placement import Layout
from tests.support import models, stages, traffic
from tests.support.fake_backend import fake_world, meta_mesh
from tests.support.fake_cuda import OnlyMeta
from tests.support.runs import at, difference, train

BOTH = (0, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
    return models.save_tiny(tmp_path_factory.mktemp("model"), "qwen2", vocab_size=300, **window)


def sft_gradient(folder, mesh, rows, most_tokens=4096):
    masks = [np.ones(len(answer), bool) for _, group in rows for answer in group]
    readout, units = stages.readout_of(rows, fn=sft.loss, response_mask=masks)
    weights = stages.load_weights(folder, mesh)
    return stages.gradients(weights, mesh, readout, micro_batches(units, most_tokens))


def test_the_replay_finds_sends_that_only_a_buffer_would_let_through():
    def send(peer):
        return True, peer, 4

    def receive(peer):
        return False, peer, 4

    traffic.replay([[("batch", BOTH, [send(peer), receive(peer)])] for peer in (1, 0)])
    with pytest.raises(AssertionError, match="deadlock"):
        traffic.replay(
            [[("batch", BOTH, [send(p)]), ("batch", BOTH, [receive(p)])] for p in (1, 0)]
        )
    with pytest.raises(AssertionError, match="deadlock"):
        summing = ("all_reduce", BOTH, 4)
        traffic.replay(
            [[("batch", BOTH, [send(1)]), summing], [summing, ("batch", BOTH, [receive(0)])]]
        )
    with pytest.raises(AssertionError, match="first used by some"):
        traffic.check_groups([[("batch", (0, 1, 2), [send(1)])]])


def test_the_replay_holds_an_all_to_all_to_its_sizes_and_its_order():
    def swap(sends, receives):
        return traffic.ALL_TO_ALL, BOTH, (sends, receives)

    first, second, summing = swap([4, 8], [4, 0]), swap([0, 2], [8, 2]), ("all_reduce", BOTH, 4)
    traffic.replay([[first, summing], [second, summing]])
    with pytest.raises(AssertionError, match="disagree on the sizes"):
        traffic.replay([[first], [swap([0, 2], [4, 2])]])
    for other in ([summing, second], [summing]):
        with pytest.raises(AssertionError, match="deadlock"):
            traffic.replay([[first, summing], other])


@pytest.mark.parametrize(
    "sampling", [{"top_k": 5, "top_p": 0.9, "min_new_tokens": 2}, {"temperature": 0}]
)
def test_a_decode_round_reads_no_value_and_makes_no_host_tensor(folder, sampling):
    with meta_mesh(Layout(tp=2)) as mesh:
        device, layout = mesh.device, mesh.layout
        stage = Stage(Weights(read_spec(folder), layout, 0, device), mesh)
        answers = [Sequence(sample=0, row=0, prompt=np.array([1, 4]), seed=1, block_table=[1])]
        settings = SamplingParams(max_new_tokens=8, end_tokens=(2,), **sampling)
        runner = ModelRunner(stage, settings, CudaGraphs(mesh), num_blocks=2, max_context=9)
        batch = DecodeBatch(stage, answers, device.tensor([[1], [0]], torch.int32))
        with torch.no_grad():
            runner.run_round([batch], 1)  # As before a capture.
            with OnlyMeta():
                runner.run_round([batch], 2)
        assert [each.shape for each in batch.tokens] == [(2,)] * 3
        with pytest.raises(RuntimeError, match="meta"):
            batch.tokens[0][0].item()


def test_bf16_logits_are_not_rounded(folder):
    mesh = stages.local_mesh("runtime.dtype=bfloat16")
    head = Stage(stages.load_weights(folder, mesh), mesh).head
    hidden, targets = torch.randn(9, 48).bfloat16(), torch.arange(9)
    head.weight.mul_(50)
    exact = head._normed(hidden).double() @ head.weight.double().t()
    assert exact.max() > 16
    torch.testing.assert_close(head.logits(hidden).double(), exact, atol=1e-4, rtol=0)
    logprobs = head.logprobs(hidden, targets, 1.0, entropy=False).logprobs
    torch.testing.assert_close(logprobs.double(), exact.log_softmax(1).diag(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("row_parallel", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_bf16_weights_gradient_is_never_rounded(tp, row_parallel):
    x, grad = torch.randn(50, 7).bfloat16().requires_grad_(), torch.randn(50, 5).bfloat16()
    weight = torch.randn(5, 7).bfloat16().requires_grad_()
    weight.grad_dtype, weight.grad = torch.float32, torch.zeros(5, 7)
    with fake_world(2):
        group, device = Group(range(tp), 0, dist.group.WORLD), stages.local_mesh().device
        Linear(weight, None, Region(group), device, row_parallel=row_parallel)(x).backward(grad)
    torch.testing.assert_close(weight.grad, grad.float().t() @ x.float())


def test_recomputing_a_block_leaves_out_its_last_matmul(folder, monkeypatch):
    mesh, multiplied, multiply = stages.local_mesh(), [], Linear.multiply
    weights = stages.load_weights(folder, mesh)
    stage = Stage(weights, mesh, torch.zeros_like(weights.flat))
    x, block = torch.randn(3, 48, requires_grad=True), stage.blocks[0]
    monkeypatch.setattr(Linear, "multiply", lambda *a: multiplied.append(a[0]) or multiply(*a))
    block.recompute_backward(x, stage.context_of(pack([(np.arange(3), [])])), torch.ones(3, 48))
    assert multiplied == list(block.linears[:3]) and block.linears[3].weight.grad.any()


def test_bf16_gradients_add_up_in_fp32(folder):
    mesh, row = stages.local_mesh("runtime.dtype=bfloat16"), ([1, 5, 6], [[4, 5, 2]])
    # A bf16 sum would stop growing at 256 times one term.
    many = sft_gradient(folder, mesh, [row] * 300, most_tokens=1)[1]
    assert difference(many, sft_gradient(folder, mesh, [row])[1]) < 1e-4


def test_a_bf16_run_keeps_updates_that_bf16_weights_would_lose(ranks, folder, tmp_path):
    keys = {
        "algorithm": "sft",
        "models.actor.path": folder,
        "data.path": "letters",
        "train.steps": 2,
    }
    plan = {"rest": at(dp=2, tp=2, micro_batch_tokens=1)}
    exact = train(ranks, tmp_path / "fp32", keys)
    rounded = train(ranks, tmp_path / "bf16", {**keys, "runtime.dtype": "bfloat16"}, plan)
    assert rounded.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.05)
    start = dict(models.load(folder).named_parameters())
    assert 1e-6 < difference(rounded.saved("actor"), start) < 1e-5


def test_a_loss_that_spoils_its_own_graph_is_the_algorithms_fault(folder):
    def loss(batch, output):
        return {"loss": Mean(output.logprobs.exp().add_(1))}

    mesh, (readout, units) = stages.local_mesh(), stages.readout_of([([1], [[4, 5]])], fn=loss)
    with pytest.raises(AlgorithmError):
        stages.gradients(stages.load_weights(folder, mesh), mesh, readout, [units])
