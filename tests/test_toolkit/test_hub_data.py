"""Data from the Hub and from `save_to_disk` folders, through the real `datasets` library."""

import json
import shutil
import subprocess
import sys

import datasets
import pytest

from conf.errors import InputError
from runtime.data.rows import Rows
from tests.support.data import Workspace
from tests.support.hub import stand_in_hub
from tests.support.launches import stand_in
from toolkit import launch

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
- config_name: hard
  data_files: [{split: train, path: hard.jsonl}]
---
"""


def sums(letters):
    return [{"question": letter, "answer": letter * 2} for letter in letters]


def repository(train="abcd"):
    splits = {"train": train, "test": "ef", "hard": "g"}
    files = {f"{name}.jsonl": "\n".join(map(json.dumps, sums(v))) for name, v in splits.items()}
    return {"README.md": CARD, **files}


def prompts(folder):
    rows = Rows(folder)
    return "".join(rows.record(n).prompt for n in range(len(rows)))


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "client") as hub:
        hub.first = hub.push("school/sums", repository())
        yield hub


def go_offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def refusal(space, path, **keys):
    with pytest.raises(InputError) as caught:
        space.check("sft", path, **keys)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_split_gives_the_rows_of_its_file_and_is_fetched_once(space, hub):
    held_out = ["hf:school/sums:main:test", "hf:school/sums:main:train[-1:]"]
    inputs = space.check("sft", "hf:school/sums:main:train", eval__path=held_out).inputs
    assert Rows(inputs.data).fingerprint == space.rows(sums("abcd"), "sft").fingerprint
    assert Rows(inputs.data).record(1).place == "hf:school/sums:main:train row 2"
    assert prompts(inputs.eval_data) == "efd"
    hub.push("school/sums", repository("hij"))
    hub.requests.clear()
    again = space.check("sft", "hf:school/sums:main:train", data__max_prompt_tokens=99)
    assert (prompts(again.inputs.data), hub.requests) == ("abcd", [])


def test_without_the_hub_the_librarys_copy_serves_but_not_for_another_revision(
    space, hub, monkeypatch
):
    space.check("sft", "hf:school/sums:main:train")
    newer = hub.push("school/sums", repository("hij"))
    go_offline(monkeypatch)
    assert prompts(space.check("sft", "hf:school/sums:main:test").inputs.data) == "ef"
    assert f"only the revision {hub.first}" in refusal(space, f"hf:school/sums@{newer}:main:train")
    assert "Launch where the Hub can be reached" in refusal(space, "hf:school/other:train")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("hf:school/sum:train", "doesn't exist on the Hub or cannot be accessed. Check the name"),
        ("hf:school/sums:easy:train", "'easy' not found. Available: ['main', 'hard']"),
        ("hf:school/sums:train", "['main', 'hard']. Write hf:school/sums:CONFIG:SPLIT."),
        ("hf:school/sums:main:dev", "there is no split dev, only train, test."),
        ("hf:school/sums:main:train[:0]", "Choose a slice that has rows"),
        ("hf:school/sums@v9:main:train", "Revision 'v9' doesn't exist"),
        ("hf:school/sums", "is not of the form hf:NAME[:CONFIG]:SPLIT"),
        ("school/sums", "A data set on the Hub is named hf:NAME[:CONFIG]:SPLIT."),
    ],
)
def test_an_unknown_set_config_or_split_is_refused_in_a_line(space, hub, entry, message):
    assert message in refusal(space, entry)


def test_a_data_sets_script_is_never_run(space, hub, tmp_path):
    hub.push("school/coded", {"coded.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    assert "scripts are no longer supported" in refusal(space, "hf:school/coded:train")
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_the_data_sets_name_is_not_taken_for_it(space, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "would read the folder model here" in refusal(space, "hf:model:train")


@pytest.mark.soak
def test_a_private_sets_run_stores_no_token_and_goes_on_only_with_its_own_rows(
    hub, tmp_path, monkeypatch, capsys
):
    run, cache, token = tmp_path / "run", tmp_path / "cache", "hf_not_a_real_token"
    hub.tokens["school/sums"] = token
    monkeypatch.setenv("HF_TOKEN", token)
    keys = [*stand_in(tmp_path, "finish"), "algorithm=sft", f"run_dir={run}", f"cache_dir={cache}"]
    keys += ["data.path=hf:school/sums:main:train"]
    assert launch.main([*keys, "train.steps=1"]) == 0
    stored = [each for folder in (run, cache) for each in folder.rglob("*") if each.is_file()]
    assert not [each for each in stored if token.encode() in each.read_bytes()]

    hub.push("school/sums", repository("hij"))
    shutil.rmtree(cache)
    pinned = f"hf:school/sums@{hub.first}:main:train"
    with pytest.raises(InputError, match=f"(?s)other rows or tokens.*{pinned}"):
        launch.main([*keys, "train.steps=2"])
    assert launch.main([*keys, "train.steps=2", f"data.path={pinned}"]) == 0
    assert "Resuming from step 1" in capsys.readouterr().out


def save(folder, **splits):
    parts = {name: datasets.Dataset.from_list(sums(letters)) for name, letters in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(folder)
    return folder


def test_a_saved_data_set_gives_its_rows_in_order_and_is_read_again_when_it_changes(space):
    whole, folder = datasets.Dataset.from_list(sums("abcdef")), space.folder / "sums.v1"
    whole.select([4, 0, 2]).with_format("numpy", ["answer"]).save_to_disk(folder, num_shards=2)
    first = space.check("sft", folder).inputs.data
    assert (prompts(first), Rows(first).record(2).place) == ("eac", "sums.v1 row 3")
    datasets.load_from_disk(folder).map(lambda _: {"more": 1})
    assert space.check("sft", folder).inputs.data == first
    whole.save_to_disk(folder)
    assert prompts(space.check("sft", folder).inputs.data) == "abcdef"


def test_saved_splits_are_chosen_by_the_key_or_by_name(space):
    folder = save(space.folder / "sums", train="ab", test="c")
    inputs = space.check("sft", folder, eval__path=folder).inputs
    assert (prompts(inputs.data), prompts(inputs.eval_data)) == ("ab", "c")
    other = save(space.folder / "other", validation="d", test="e")
    held_out = [str(folder / "test"), str(other / "test")]
    rows = Rows(space.check("sft", folder, eval__path=held_out).inputs.eval_data)
    assert (rows.summary.parts, rows.record(1).place) == (
        {"sums": 1, "other": 1},
        "other/test row 1",
    )
    assert "has the splits test, validation. Name one" in refusal(space, folder, eval__path=other)
    assert "has the splits test, validation. Name one" in refusal(space, other)


def test_an_evaluation_alone_needs_no_train_split(space):
    folder = save(space.folder / "sums", test="cd")
    assert prompts(space.check("sft", eval__path=folder, train__steps=0).inputs.eval_data) == "cd"


def test_a_damaged_folder_is_refused_in_a_line(space):
    folder = save(space.folder / "sums", train="ab")
    [shard] = folder.glob("train/*.arrow")
    shard.write_bytes(shard.read_bytes()[:-60])
    assert "cannot be read by load_from_disk" in refusal(space, folder)


def test_the_commands_do_not_import_datasets():
    code = "import sys, toolkit.launch, toolkit.lifecycle.pipeline; exit('datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
