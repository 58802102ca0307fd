import json
import shutil
import signal
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from conf.errors import InputError
from runtime.checkpoint import export as export_module
from runtime.checkpoint.manifest import Manifest, describe, draft_folder, publish, remove
from runtime.checkpoint.tensor_file import write_tensors
from runtime.model.pretrained import Pretrained
from search.plan.shards import shard
from tests.support.checkpoints import EVERY_STEP, files_in, ppo_keys, trained, write
from tests.support.launches import command_line, until
from tests.support.runs import at
from tests.support.shared import ROOT
from toolkit.export import main
from toolkit.lifecycle import exporting
from toolkit.run_folder.state import RunState

SPREAD = {"actor_train": at(tp=2, pp=2), "critic_train": at(dp=2, pp=2)}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return ppo_keys(tmp_path_factory.mktemp("inputs")) | EVERY_STEP | {"train.steps": 2}


@pytest.fixture
def released(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.soak), "bfloat16"])
def test_an_export_of_step_n_is_that_of_a_run_of_n_steps(ranks, keys, tmp_path, monkeypatch, dtype):
    keys = keys | {"runtime.dtype": dtype}
    short = trained(ranks, tmp_path / "short", keys | {"train.steps": 1}, SPREAD).folder
    long = trained(ranks, tmp_path / "long", keys, SPREAD).folder
    # Every matrix is read in several chunks, and written in several blocks.
    monkeypatch.setattr(export_module, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(export_module, "_BLOCK_BYTES", 3000)
    assert main([str(long.path), "step=1", f"to={tmp_path}/one"]) == 0
    assert files_in(tmp_path / "one") == files_in(short.export) != files_in(long.export)
    assert main([str(long.path)]) == 0
    assert files_in(long.path / "exports/step-2") == files_in(long.export)
    assert RunState(long).finished and not RunState(long).export_fault(read_contents=True)


def test_a_released_run_is_exported_without_its_model_or_with_a_moved_one(released, capsys):
    own = files_in(released / "export")
    assert main([f"{released}/checkpoints/step-2", "json=true"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 2
    shutil.rmtree(released / "export")
    with pytest.raises(InputError, match=r"/elsewhere/model, which is gone.*models.actor.path=DIR"):
        main([str(released), f"to={released}/moved"])
    moved = [f"models.{model}.path={released.parent}/model" for model in ("actor", "critic")]
    assert main([str(released), f"to={released}/moved", *moved]) == 0
    found = files_in(released / "moved")
    assert found == files_in(released / "exports/step-2") and found.keys() == own.keys()
    assert all(found[name] == own[name] for name in own if name.suffix == ".safetensors")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("step=1", "no checkpoint step-1: .* has step 2."),
        ("step=best", "no checkpoint.keep_best.* has step 2."),
        ("step=-1", "must be a number or `best`"),
        ("stepp=2", "Did you mean step"),
        ("to={run}/export", "written by the run itself"),
        ("to={run}/export/more", "written by the run itself"),
        ("to={run}/../mine", "critic exists, and is left as it is"),
        ("to={run}/config.yaml/out", "Not a directory. Nothing was written"),
        ("models.actor.path=tiny", "not a folder"),
    ],
)
def test_a_refused_export_changes_nothing(released, key, message):
    (mine := released.parent / "mine/critic").mkdir(parents=True)
    (mine / "notes.txt").write_text("mine")
    before = sorted(released.parent.rglob("*"))
    with pytest.raises(InputError, match=message):
        main([str(released), key.format(run=released)])
    assert sorted(released.parent.rglob("*")) == before


def test_a_checkpoint_with_one_wrong_bit_is_not_exported(released):
    content = (file := released / "checkpoints/step-2/rank-1.safetensors").read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match=r"rank-1\.safetensors fails its checksum"):
        main([str(released)])
    assert not (released / "exports").exists()


def test_a_checkpoint_that_is_pruned_meanwhile_is_still_exported(released, monkeypatch):
    def prune_first(path):
        remove(released / "checkpoints/step-2")
        return describe(path)

    monkeypatch.setattr(exporting, "describe", prune_first)
    assert main([str(released)]) == 0
    weights = Path("actor/model.safetensors")
    assert files_in(released / "exports/step-2")[weights] == files_in(released / "export")[weights]


@pytest.mark.soak
def test_the_runs_chat_template_is_exported_without_the_cache(ranks, keys, tmp_path):
    keys = keys | {"data.chat_template": "plain", "data.as_chat": True, "train.steps": 1}
    run = trained(ranks, tmp_path / "run", keys | {"cache_dir": tmp_path / "cache"}).folder
    own = files_in(run.export)
    assert Path("actor/chat_template.jinja") in own
    for folder in (tmp_path / "cache", run.export):
        shutil.rmtree(folder)
    assert main([str(run.path)]) == 0
    assert files_in(run.path / "exports/step-1") == own


@pytest.mark.soak
def test_a_model_of_several_gb_is_exported_in_under_2_gb(tmp_path):
    """One layer of Llama 3 70B, with its embedding: 7.6 GB in fp32, and 4.2 GB in one tensor."""
    shape = json.loads((ROOT / "conf/shapes/llama-3-70b/config.json").read_text())
    (model := tmp_path / "model").mkdir()
    small = {"num_hidden_layers": 1, "tie_word_embeddings": True}
    (model / "config.json").write_text(json.dumps(shape | small))
    keys = {"models.actor.path": model, "models.actor.random_weights": True}
    keys |= {"algorithm": "sft", "data.path": "synthetic", "workload.prompt_tokens": 4}
    # Nothing is trained, so the run need not fit this machine.
    keys |= {"cluster.device_memory_gb": 1000, "cluster.host_memory_gb": 1000}
    run, _ = write(tmp_path / "run", keys)
    pieces = shard(run.load_inputs().spec("actor", scores=False))
    shapes = {f"actor/weight/{piece.name}/0": (piece.size,) for piece in pieces}
    # Each held row is filled with its number, modulo what bf16 holds exactly.
    rows = (
        (part % 251).float().repeat_interleave(piece.width)
        for piece in pieces
        for part in torch.arange(len(piece.rows)).split(1024)
    )
    file = draft_folder(run.checkpoints, 1) / "rank-0.safetensors"
    try:
        files = {file.name: write_tensors(file, shapes, torch.float32, rows)}
        config = asdict(RunState(run).config)
        manifest = Manifest(step=1, state={}, updates={"actor": 1}, files=files, config=config)
        publish(run.checkpoints, manifest, keep=1)
        command = command_line("export", run.path, "dtype=bfloat16")

        with subprocess.Popen(command) as ended_early:
            until(lambda: any(run.path.glob("exports/*/.exporting-*/.draft-actor/*")))
            ended_early.send_signal(signal.SIGTERM)
        assert ended_early.returncode and not (run.path / "exports").exists()

        # A child of this process would start with this one's peak.
        measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
        measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        printed = subprocess.check_output([command[0], "-c", measure, *command])
        peak = 1024 * int(printed.split()[-1])
        print(f"{files[file.name]['bytes'] / 1e9:.1f} GB exported in {peak / 1e9:.2f} GB")
        assert files[file.name]["bytes"] > 7e9 and peak < 2e9
        exported = Pretrained(run.path / "exports/step-1/actor")
        down = next(piece for piece in pieces if "down_proj" in piece.name)
        last = torch.empty(len(down.rows), dtype=torch.bfloat16)
        [stored] = exported.find(down).values()
        stored.read_into(last.view(torch.uint8).numpy(), down.size - len(last))
        assert last.tolist() == [row % 251 for row in down.rows]
    finally:
        shutil.rmtree(run.path)
