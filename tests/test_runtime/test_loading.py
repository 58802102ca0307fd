"""What each rank reads to load its models, and that it ends with the right bits."""

import errno
import json
import os
import shutil
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from conf.errors import InputError
from runtime.checkpoint import manifest
from runtime.checkpoint.contents import CheckpointReader
from runtime.devices.live_tensors import LiveTensors
from runtime.model import loading
from runtime.model.arrangement import Arrangement
from runtime.model.loading import fill
from runtime.model.pretrained import Pretrained
from search.plan.model.reading import read_spec
from search.plan.placement import ShardId
from search.plan.shards import shard
from tests.support import traffic
from tests.support.models import save_tiny
from tests.support.runs import at, prepare, train

# Small enough to cut every matrix into several chunks.
CHUNK_BYTES = 4096

EMBEDDING = "model.embed_tokens.weight"


@contextmanager
def counting_reads():
    """Yields, by file, the intervals of bytes that this process reads past the header."""
    reads, preadv, header_ends = defaultdict(list), os.preadv, {}

    def counted(file, buffers, offset):
        count, path = preadv(file, buffers, offset), Path(os.readlink(f"/proc/self/fd/{file}"))
        if offset == 0:
            header_ends[path] = 8 + int.from_bytes(buffers[0], "little")
        reads[path] += [(offset, offset + count)] if offset >= header_ends[path] else []
        return count

    with patch.object(os, "preadv", counted):
        yield reads


def load_models(mpi, path, checkpoint, chunk_bytes):
    """Loads as a job does. Tensors come back by model, kind and name, each with its start."""
    from conf.schema import Config
    from runtime import bootstrap
    from runtime.context import RunContext
    from runtime.folder import RunFolder
    from runtime.worker.checkpoint_io import CheckpointIO
    from runtime.worker.model_registry import ModelRegistry

    config = Config.load(RunFolder(path).config)
    world, run, tensors = bootstrap.start(config, mpi), RunContext.open(RunFolder(path), config), {}
    settings = {"train": config.train, "seed": config.seed, "bucket_mb": config.runtime.bucket_mb}
    models = ModelRegistry(run.graph, run.plan, run.specs, run.inputs, world.network, **settings)
    files, live = (
        CheckpointIO(run.folder, world.network, models, None, {}, keep=1, stored_config={}),
        LiveTensors(),
    )
    with (
        patch.object(loading, "CHUNK_BYTES", chunk_bytes),
        counting_reads() as reads,
        traffic.recording() as log,
        live.watching(),
    ):
        files.load(checkpoint)
    peak, held = live.take_peak(), live.take_peak()
    for model, home in models.home_layouts.items():
        if world.rank in home.devices:
            weights = models.weights(model, home)
            assert not weights.flat.isnan().any()
            for name, piece in weights.arrangement.slices.items():
                interval = weights.interval(name, piece.start, piece.stop)
                tensors[model, "held", name] = piece.start, interval.float().numpy()
    for model in run.graph.updated:
        at_home = world.rank in models.home_layouts[model].devices
        for kind, piece, start, values in models.intervals(model) if at_home else ():
            tensors[model, kind, piece.name] = start, values.numpy()
    world.barrier()
    world.close()
    return {"tensors": tensors, "reads": dict(reads), "log": log, "extra_bytes": peak - held}


def load(ranks, path, keys, plan, checkpoint=None, chunk_bytes=CHUNK_BYTES):
    folder, devices = prepare(path, {"runtime.poison": True, **keys}, plan)
    loaded = ranks.run(devices, load_models, folder.path, checkpoint, chunk_bytes)
    traffic.check([each["log"] for each in loaded])
    return loaded


def assert_exact(loaded, expected, dtype):
    """`expected(model, kind)` gives tensors as transformers shapes them, or None to skip."""
    expected, checked = cache(expected), Counter()
    for rank in loaded:
        for (model, kind, name), (start, values) in rank["tensors"].items():
            key = model, "weight" if kind == "held" else kind
            if (tensors := expected(*key)) is None:
                continue
            whole = (
                tensors[name].t() if "o_proj.w" in name or "down_proj.w" in name else tensors[name]
            )
            part = whole.reshape(-1)[start : start + len(values)]
            assert (
                part.to(dtype if kind == "held" else torch.float32)
                .float()
                .equal(torch.from_numpy(values))
            ), (model, kind, name)
            checked[kind] += len(values)
    assert checked["held"] and checked["weight"]


def bytes_read(rank, folder):
    return sum(b - a for p, each in rank["reads"].items() if folder in p.parents for a, b in each)


def files_opened(rank, folder):
    return {path.name for path in rank["reads"] if folder in path.parents}


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each model, so that reads can be told apart."""
    root = tmp_path_factory.mktemp("models")
    actor = save_tiny(root / "actor", "qwen2", shard_size="40KB", vocab_size=300)
    reward = save_tiny(root / "reward", scores=True, seed=1, vocab_size=300)
    halved = {name: tensor.half() for name, tensor in stored(reward).items()}
    save_file(halved, reward / "model.safetensors", {"format": "pt"})
    copies = {model: shutil.copytree(actor, root / model) for model in ("ref", "critic")}
    return {"actor": actor, "reward": reward, **copies}


@pytest.fixture(scope="module")
def keys(folders):
    paths = {f"models.{model}.path": folder for model, folder in folders.items()}
    sizes = {"train.steps": 1, "train.batch_size": 4, "generation.max_new_tokens": 4}
    return {**paths, **sizes, "data.path": "letters", "runtime.dtype": "bfloat16", "train.lr": 1e-3}


@pytest.mark.soak
@pytest.mark.parametrize(
    ("plan", "changes"),
    [
        ({"rest": at(dp=3), "reward_inf": at(1, dp=2)}, {"train.ref_ema": 0.1}),
        ({"rest": at(dp=2, tp=2), "ref_inf": at(dp=2, pp=2)}, {"runtime.dtype": "float32"}),
        ({"rest": at(dp=2, tp=2), "critic_train": at(tp=4), "ref_inf": at(dp=4)}, {}),
    ],
)
def test_weights_masters_and_averages_have_the_bits_of_the_files(
    ranks, folders, keys, tmp_path, plan, changes
):
    def expected(model, kind):
        no_head = {"score.weight": torch.zeros(1, 48)}
        return {**no_head, **stored(folders[model])} if kind == "weight" else None

    keys = {**keys, **changes}
    assert_exact(load(ranks, tmp_path, keys, plan), expected, getattr(torch, keys["runtime.dtype"]))


def test_the_replicas_share_the_reading_of_trained_and_frozen_models(
    ranks, folders, keys, tmp_path
):
    loaded = load(ranks, tmp_path, keys, {"rest": at(dp=4), "reward_inf": at(1, dp=3)})
    for model, readers in (("actor", loaded), ("ref", loaded), ("reward", loaded[1:])):
        total = sum(tensor.nbytes for tensor in stored(folders[model]).values())
        each = [bytes_read(rank, folders[model]) for rank in readers]
        print(f"{model}: {total} bytes in its files, {each} read")
        assert sum(each) == total and max(each) < 1.3 * total / len(readers)
    assert max(rank["extra_bytes"] for rank in loaded) < 100


def test_under_tp_a_byte_is_still_read_by_one_replica_only(ranks, folders, keys, tmp_path):
    loaded = load(ranks, tmp_path, keys, {"rest": at(dp=2, tp=2)})
    for path in folders["actor"].glob("*.safetensors"):
        first, second = (
            {n for rank in replica for a, b in rank["reads"].get(path, []) for n in range(a, b)}
            for replica in (loaded[:2], loaded[2:])
        )
        assert first.isdisjoint(second)
        assert len(first | second) == sum(tensor.nbytes for tensor in load_file(path).values())


def test_a_stage_opens_only_its_files_and_reads_a_tensor_at_once(ranks, folders, keys, tmp_path):
    folder = folders["actor"]
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for stage, rank in enumerate(load(ranks, tmp_path, keys, {"rest": at(pp=3)}, None, 1 << 20)):
        names = [piece.name for piece in shard(read_spec(folder), ShardId(pp=3, pp_rank=stage))]
        assert files_opened(rank, folder) == {places[n] for n in names} < set(places.values())
        assert sum(len(each) for p, each in rank["reads"].items() if p.parent == folder) == len(
            names
        )


class Copies(TorchDispatchMode):
    """Counts the elements that a copy transposes, by the device that it reads."""

    def __init__(self):
        super().__init__()
        self.transposed, self.temporaries = Counter(), LiveTensors()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        copied = {"copy_": args[1:2], "clone": args[:1], "_to_copy": args[:1]}
        for source in copied.get(op.overloadpacket.__name__, ()):
            if source.dim() == 2 and source.stride(1) > 1:
                self.transposed[source.device.type] += source.numel()
        if op.overloadpacket.__name__ in ("_to_copy", "empty", "clone") and result.is_meta:
            self.temporaries.add(result.untyped_storage(), result.nbytes)
        return result


def test_the_device_transposes_and_holds_two_chunks_at_most(folders, monkeypatch):
    monkeypatch.setattr(loading, "CHUNK_BYTES", CHUNK_BYTES)
    slices = shard(read_spec(folders["actor"]), ShardId(tp=2, tp_rank=1))
    arrangement = Arrangement(slices, 3)
    flat = torch.empty(arrangement.size, dtype=torch.bfloat16, device="meta")

    class Replicas:
        size, index = 3, 1

        def broadcast(self, tensor, index):
            return tensor

    with Copies() as copies:
        fill(flat, arrangement, Pretrained(folders["actor"]), Replicas())
    assert copies.transposed == {"meta": sum(piece.size for piece in slices if piece.transposed)}
    assert CHUNK_BYTES < copies.temporaries.take_peak() <= 2 * CHUNK_BYTES


def with_entry(content, **changes):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[EMBEDDING] |= changes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda content: content[:-1], "cut short or damaged .it ends before"),
        (lambda content: content[:5], "cut short or damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "header does not fit"),
        (lambda content: content[:8] + b"[" + content[9:], "header cannot be parsed"),
        (lambda content: with_entry(content, data_offsets=[-4, 8]), "header cannot be parsed"),
        (lambda content: with_entry(content, shape=[300, 47]), "does not match its shape"),
        (lambda content: with_entry(content, shape=[48, 300]), r"has the shape \[48, 300\]"),
        (lambda content: with_entry(content, dtype="I16"), f"{EMBEDDING} .* is quantized"),
        (lambda content: content + b"\0", "goes on after its last tensor"),
        (lambda content: with_entry(content, data_offsets=[2, 28802]), "does not start where"),
    ],
)
def test_a_bad_weight_file_is_named_with_its_fault(folders, tmp_path, harm, said):
    content = (folders["reward"] / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(harm(content))
    arrangement = Arrangement(shard(read_spec(folders["reward"], scores=True)), 1)
    with pytest.raises(InputError, match=said) as caught:
        fill(torch.empty(arrangement.size), arrangement, Pretrained(tmp_path))
    assert str(tmp_path) in str(caught.value)


def test_a_file_that_shrinks_or_goes_after_its_header_was_read_is_named(folders, tmp_path):
    path = Path(shutil.copy(folders["reward"] / "model.safetensors", tmp_path))
    source, piece = Pretrained(tmp_path), shard(read_spec(folders["reward"], scores=True))[0]
    stored, room = source.find(piece)[0], torch.empty(piece.size).numpy()
    with patch("os.preadv", side_effect=OSError(errno.ESTALE, "")), pytest.raises(OSError):
        stored.read_into(room, 0)  # Not bad input: a restart may cure it.
    os.truncate(path, stored.offset + 10)
    with pytest.raises(InputError, match="safetensors is cut short"):
        stored.read_into(room, 0)
    path.unlink()
    with pytest.raises(InputError, match="safetensors cannot be read: No such file"):
        stored.read_into(room, 0)


CHANGING = ("actor", "critic", "ref")
SAVED_ON = {"rest": at(dp=4), "critic_train": at(dp=2, tp=2), "ref_inf": at(dp=2, pp=2)}


@pytest.fixture(scope="module")
def finished(ranks, keys, tmp_path_factory):
    return train(ranks, tmp_path_factory.mktemp("run"), {**keys, "train.ref_ema": 0.1}, SAVED_ON)


def resume(ranks, finished, path, keys, plan, layouts=None):
    """`layouts` replaces the manifest's hint."""
    folder = shutil.copytree(finished.folder.checkpoints / "step-1", path / "checkpoints/.draft-1")
    written = manifest.read_manifest(folder)
    folder = manifest.publish(
        folder.parent, written if layouts is None else replace(written, layouts=layouts), keep=1
    )
    loaded = load(ranks, path, keys, plan, folder.name)
    assert_exact(
        loaded, lambda m, k: finished.saved(m, k) if m in CHANGING else None, torch.bfloat16
    )
    return loaded, folder


def test_on_the_same_plan_a_rank_resumes_from_its_own_file(ranks, keys, finished, tmp_path):
    loaded, folder = resume(ranks, finished, tmp_path, {**keys, "train.ref_ema": 0.1}, SAVED_ON)
    for number, rank in enumerate(loaded):
        own = folder / f"rank-{number}.safetensors"
        # The critic's norms are saved by the first tp part alone.
        assert files_opened(rank, folder) == {own.name, f"rank-{number & 2}.safetensors"}
        size = sum(tensor.nbytes for tensor in load_file(own).values())
        print(f"rank {number}: {bytes_read(rank, folder)} bytes read, {size} in its file")
        assert size <= bytes_read(rank, folder) < 1.03 * size
        assert all(a[1] <= b[0] for a, b in pairwise(sorted(rank["reads"][own])))
        assert rank["extra_bytes"] < 100


@pytest.mark.parametrize(
    "layouts",
    [None, {}, {model: {"dp": 3, "tp": 2} for model in CHANGING}],
    ids=["with the hint", "without it", "with a wrong one"],
)
def test_another_plan_reads_a_checkpoint_once_in_all(ranks, keys, finished, tmp_path, layouts):
    loaded, folder = resume(ranks, finished, tmp_path, keys, {"rest": at(dp=3)}, layouts)
    total = sum(tensor.nbytes for tensor in stored(folder).values())
    assert sum(bytes_read(rank, folder) for rank in loaded) == total


def test_the_hint_leads_to_just_the_files_that_hold_an_interval(folders, finished):
    folder = finished.folder.checkpoints / "step-1"
    specs = {m: read_spec(folders[m], scores=m == "critic") for m in CHANGING}
    for path in folder.glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            model, kind, name, start = key.split("/")
            if kind == "weight":
                with counting_reads() as reads:
                    saved = CheckpointReader(folder, specs)
                    values = saved.read(model, kind, name, int(start), int(start) + len(tensor))
                assert values.equal(tensor) and set(reads) == {path}
