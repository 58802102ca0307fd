"""What a GPU demands and a CPU forgives. Every whole run in the tests also replays its traffic."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runtime.algorithms import sft
from runtime.generation.cache import Cache
from runtime.generation.decode import Decoder, Wave
from runtime.generation.graphs import Graphs
from runtime.generation.pages import Answer
from runtime.generation.sampler import Sampling
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from runtime.network import Mesh, Network
from search.plan.batching import micro_batches
from search.plan.placement import Layout
from search.plan.shape import read_shape
from tests.support import models, stages, traffic
from tests.support.runs import at, difference, train

ROWS = [([1, 5, 6, 7, 8, 9, 4], [[4, 5, 6, 7, 8], [9], [10, 11, 2]]), ([1], [[4, 4], [5, 6], [7]])]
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


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves([args, kwargs, result]) if torch.is_tensor(each)]
        assert all(each.is_meta or each.dim() == 0 for each in tensors), f"{op} has a host tensor"
        return result


@pytest.mark.parametrize(
    "sampling", [{"top_k": 5, "top_p": 0.9, "min_new_tokens": 2}, {"temperature": 0}]
)
def test_a_decode_round_reads_no_value_and_makes_no_host_tensor(folder, sampling):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    device, layout = stages.local_mesh().device, Layout(tp=2)
    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=2, store=FakeStore())
    try:
        device.place, device.backend = torch.device("meta"), "fake"
        network = Network(device, 0, 2)
        network.connect(layout.groups(trains=False))
        mesh = Mesh(network, layout)
        stage = Stage(Weights(read_shape(folder), layout, 0, device), mesh)
        answers = [Answer(sample=0, row=0, prompt=np.array([1, 4]), key=1, pages=[1])]
        settings = Sampling(max_new_tokens=8, end_tokens=(2,), **sampling)
        decoder, wave = (
            Decoder(stage, Cache(stage, 2), settings, Graphs(mesh)),
            Wave(stage, answers, 2, 1),
        )
        with torch.no_grad():
            decoder.run_round([wave], 1)  # As before a capture.
            with OnlyMeta():
                decoder.run_round([wave], 2)
        assert [each.shape for each in wave.tokens] == [(2,)] * 3
        with pytest.raises(RuntimeError, match="meta"):
            wave.tokens[0][0].item()
    finally:
        dist.destroy_process_group()


class Recorder(TorchDispatchMode):
    """Captures as CUDA does: operations with their addresses, and no hold on older tensors."""

    def __init__(self):
        super().__init__()
        self.operations, self._made = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        older = [each for each in tree_leaves([args, kwargs]) if torch.is_tensor(each)]
        before = {each.untyped_storage().data_ptr() for each in older}
        result = op(*args, **(kwargs or {}))
        outputs = [each for each in tree_leaves(result) if torch.is_tensor(each)]
        fresh = [each for each in outputs if each.untyped_storage().data_ptr() not in before]
        self._made |= {each.untyped_storage().data_ptr() for each in fresh}
        if fresh or op._schema.is_mutable:
            pinned = torch.utils._pytree.tree_map_only(
                torch.Tensor, self._by_address, (args, kwargs or {})
            )
            self.operations.append((op, *pinned, fresh))
        return result

    def replay(self):
        for op, args, kwargs, fresh in self.operations:
            results = [each for each in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(each)]
            for target, result in zip(fresh, results, strict=False):
                target.copy_(result)

    def _by_address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._made:
            return tensor
        raw = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        whole = torch.frombuffer(raw, dtype=tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def test_graphs_survive_a_reallocation_and_never_replay_a_changed_address(folder, monkeypatch):
    mesh, captured = stages.local_mesh("runtime.poison=true"), []
    settings = {
        "prompts": [row[0] for row in ROWS],
        "each": 3,
        "max_new_tokens": 12,
        "end_tokens": (2,),
    }
    first, second = (stages.load_weights(folder, mesh) for _ in range(2))
    expected = [answer.tokens for answer in stages.sample(first, mesh, **settings)]
    arenas, allocate = [torch.empty(1 << 16) for _ in range(2)], mesh.device.empty

    def capture(step):
        with Recorder() as recorder:
            result = step()
        captured.append(recorder)
        return recorder.replay, result

    def empty(*size, **options):
        is_cache = len(size) > 2
        return arenas[0][: np.prod(size)].view(size) if is_cache else allocate(*size, **options)

    def captures_in_a_call(weights):
        before = len(captured)
        answers = stages.sample(weights, mesh, graphs=graphs, **settings)
        assert [answer.tokens for answer in answers] == expected
        return len(captured) - before

    for name, value in {"captures": True, "capture": capture, "empty": empty}.items():
        monkeypatch.setattr(mesh.device, name, value)
    graphs = Graphs(mesh)
    assert captures_in_a_call(first) > 0
    first.buffer.release()
    assert first.flat.isnan().all() and arenas[0].isnan().any()
    first.flat.copy_(second.flat)
    assert captures_in_a_call(first) == 0
    first.buffer.release()
    assert captures_in_a_call(second) > 0
    arenas.reverse()
    assert captures_in_a_call(second) > 0


def plain_attention(q, k, v, causal, window_size):
    """flash-attn's documented meaning: the last query sees the last key."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    behind = (torch.arange(len(q)) + len(k) - len(q))[:, None] - torch.arange(len(k))
    seen = (behind >= 0) if causal else torch.ones_like(behind, dtype=torch.bool)
    seen = seen & (behind <= window_size[0]) if window_size[0] >= 0 else seen
    weights = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", weights.masked_fill(~seen, -torch.inf).softmax(-1), v)


def plain_varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, causal, window_size, deterministic):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and all(t.stride(-1) == 1 for t in (q, k, v))
    sizes_q, sizes_k = cu_q.diff().tolist(), cu_k.diff().tolist()
    assert (max_q, max_k) == (max(sizes_q), max(sizes_k))
    parts = zip(q.split(sizes_q), k.split(sizes_k), v.split(sizes_k), strict=True)
    return torch.cat([plain_attention(*each, causal, window_size) for each in parts])


def plain_with_cache(q, k_cache, v_cache, *, k, v, cache_seqlens, block_table, causal, window_size):
    assert cache_seqlens.dtype == block_table.dtype == torch.int32 and k_cache.shape[1] % 256 == 0
    outputs, page = [], k_cache.shape[1]
    for row, (length, pages) in enumerate(zip(cache_seqlens.tolist(), block_table, strict=True)):
        slot = (pages[length // page], length % page)
        k_cache[slot], v_cache[slot] = k[row, 0], v[row, 0]
        held = (cache[pages].flatten(0, 1)[: length + 1] for cache in (k_cache, v_cache))
        outputs.append(plain_attention(q[row], *held, causal, window_size))
    return torch.stack(outputs)


@pytest.fixture
def flash_mesh():
    from search.plan.sizes import SIZES

    mesh = stages.local_mesh()
    kernels = {"flash_attn_varlen_func": plain_varlen, "flash_attn_with_kvcache": plain_with_cache}
    mesh.device.flash, mesh.device.sizes = SimpleNamespace(**kernels), SIZES["cuda"]
    return mesh


def test_flash_attns_arguments_give_the_same_gradients_with_a_shared_prompt(folder, flash_mesh):
    loss, gradient = sft_gradient(folder, flash_mesh, ROWS)
    for most_tokens in (4096, 1):  # Prompts shared, and each sample on its own.
        expected_loss, expected = sft_gradient(folder, stages.local_mesh(), ROWS, most_tokens)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert difference(gradient, expected) < 1e-5


def test_flash_attns_arguments_give_the_same_tokens_from_the_paged_cache(folder, flash_mesh):
    settings = {
        "prompts": [[1] + [5, 6, 7] * 84, [1] + [4, 9] * 150],
        "each": 2,
        "max_new_tokens": 20,
    }
    ours, theirs = (
        stages.sample(stages.load_weights(folder, mesh), mesh, **settings)
        for mesh in (flash_mesh, stages.local_mesh())
    )
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in theirs]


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
