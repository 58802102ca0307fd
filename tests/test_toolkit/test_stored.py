"""Run folders that earlier releases stored. Never change one: add a folder for a new format."""

import json
import os
import re
import shutil
import time
from datetime import date, datetime
from pathlib import Path

import pytest

from conf.errors import InputError
from conf.files import FORMAT
from conf.schema import Config
from runtime.data.rows import Rows
from tests.support.data import Workspace, chat, save_rows
from tests.support.launches import document, launch, stand_in, toolkit
from tests.support.runs import lines
from tests.support.shared import ROOT
from toolkit import export
from toolkit.launch import main
from toolkit.lifecycle.supervisor import supervise
from toolkit.run_folder.run import Run

STORED = sorted((ROOT / "tests/stored").iterdir())


def test_every_format_up_to_todays_has_a_stored_run():
    written = {each.name: document(each / "run/inputs.json").get("format") for each in STORED}
    assert written == {f"format-{number}": number for number in range(1, FORMAT + 1)}


@pytest.mark.parametrize("stored", STORED, ids=lambda p: p.name)
def test_a_stored_run_opens_and_goes_on_as_it_would_have(tmp_path, stored):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    keys = [*(tmp_path / "keys.txt").read_text().split(), "profile=run/profile.json"]
    assert "finished at step 2 of 2" in toolkit("status", "run", cwd=tmp_path).stdout
    toolkit("report", "run", cwd=tmp_path)
    sections = re.findall("<h2>(.*)</h2>", (tmp_path / "run/report.html").read_text())
    assert {"Learning", "Held-out evaluation", "Training samples", "Speed"} <= set(sections)
    assert export.main([str(tmp_path / "run")]) == 0
    exported, own = (tmp_path / "run" / each / "actor" for each in ("exports/step-2", "export"))
    assert (exported / "model.safetensors").read_bytes() == (own / "model.safetensors").read_bytes()
    priced = toolkit("plan", *keys, "plan=run/plan.yaml", "json=true", cwd=tmp_path)
    assert json.loads(priced.stdout)["calls"]["actor_train"]["pp"] == 2

    assert (
        "Resuming from step 2" in launch(*keys, "run_dir=run", "train.steps=4", cwd=tmp_path).said
    )
    resumed, unbroken = lines(tmp_path / "run/metrics.jsonl"), lines(tmp_path / "unbroken.jsonl")
    for ours, theirs in zip(resumed, unbroken, strict=True):
        for name in ("step", "reward", "kl", "kl_coef", "grad_norm", "critic_loss"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("stored", STORED, ids=lambda p: p.name)
def test_a_stored_run_is_resumed_without_its_keys(tmp_path, stored, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path, dirs_exist_ok=True))
    keys = [*standing_in(tmp_path), "profile=datasheet", "train.steps=3"]
    assert main(["--resume", "run", *keys]) == 0
    assert "Resuming from step 2" in capsys.readouterr().out


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    """A run that left out its rows' `context`, and took any function's None for invalid."""
    shutil.copytree(Path(__file__).with_name("first_release"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/format-1/model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return [*Path("keys.txt").read_text().split(), "run_dir=run"]


def standing_in(tmp_path):
    return stand_in(tmp_path, "finish")[-2:]


def test_an_earlier_run_goes_on_with_corrected_tokens_says_so_and_keeps_its_rule_for_none(
    first_release, tmp_path, capsys
):
    export = Path("run/export/actor/model.safetensors").read_bytes()
    assert main([*first_release, "train.steps=2"]) == 0
    said = capsys.readouterr().out
    assert "Resuming from step 1" in said and "goes on with the corrected tokens" in said
    assert "still makes a sample invalid" in said
    samples = [each for each in lines(Path("run/samples.jsonl")) if each["step"] == 2]
    assert {("cd" in s["prompt"], s["reward"] is None) for s in samples} == {(1, 0), (0, 1)}
    assert "corrected tokens" in Path("run/report.html").read_text()
    assert [p.read_bytes() for p in Path("run/superseded").rglob("*.safetensors")] == [export]

    assert main([*first_release, *standing_in(tmp_path), "train.steps=3"]) == 0
    assert Config.load(Path("run/config.yaml")).reward.on_none == "invalid"


def test_an_earlier_run_is_still_refused_other_rows(first_release):
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("gh", "gi"))
    with pytest.raises(InputError, match="other rows"):
        main([*first_release, "train.steps=2"])


@pytest.mark.parametrize("name", ["config.yaml", "sources.json"])
def test_an_earlier_run_that_cannot_be_compared_is_refused(first_release, name):
    Path("run", name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing.*Restore the file"):
        main([*first_release, "train.steps=2", "seed=1"])


def test_a_run_keeps_its_day_and_a_new_one_gets_today_and_the_new_rule(first_release, tmp_path):
    def stored(run):
        assert main([*first_release, *standing_in(tmp_path), *run]) == 0
        config = Config.load(Path(run[0].removeprefix("run_dir="), "config.yaml"))
        return config.data.template_date, config.reward.on_none

    os.utime("run/config.yaml", (then := datetime(2025, 3, 4, 12).timestamp(), then))
    assert stored(["run_dir=run", "train.steps=2"]) == ("2025-03-04", "invalid")
    changed = ["run_dir=run", "train.steps=3", "reward.on_none=leave_out"]
    assert stored(changed) == ("2025-03-04", "leave_out")
    today = date.today().isoformat()
    day, rule = stored(["run_dir=new"])
    assert today <= day <= date.today().isoformat() and rule == "leave_out"


@pytest.fixture
def move_to_zone():
    """Zones 26 hours apart never share a day, so no clock has to be faked."""
    with pytest.MonkeyPatch.context() as patch:
        yield lambda zone: (patch.setenv("TZ", zone), time.tzset())
    time.tzset()


@pytest.mark.parametrize("date_is_stored", [True, False])
def test_a_run_whose_template_prints_the_date_resumes_on_another_day_without_its_cache(
    tmp_path, move_to_zone, capsys, date_is_stored
):
    template = "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    space, run = Workspace(tmp_path, tokenizer={"template": template}), Run(tmp_path / "run")
    keys = [
        *(*stand_in(tmp_path, "finish"), "algorithm=sft", f"models.actor.path={space.model}"),
        f"data.path={save_rows(tmp_path / 'rows.jsonl', [chat('Q', 'A')] * 4)}",
        *(f"cache_dir={tmp_path}/cache", f"run_dir={run.path}"),
    ]
    move_to_zone("WEST+12")
    assert main([*keys, "train.steps=1"]) == 0
    first_day = Config.load(run.config).data.template_date
    move_to_zone("EAST-14")
    assert date.today().isoformat() != first_day
    shutil.rmtree(tmp_path / "cache")
    if not date_is_stored:
        run.config.write_text(re.sub(r".*template_date.*\n", "", run.config.read_text()))
        os.utime(run.config, (noon := datetime.fromisoformat(f"{first_day}T12").timestamp(), noon))
    assert main([*keys, "train.steps=2"]) == 0
    assert "Resuming from step 1" in capsys.readouterr().out
    assert space.decode(Rows(Path(run.load_inputs().data)).prompt(0)).startswith(first_day)


def test_a_job_that_an_earlier_release_queued_keeps_the_rule_too(first_release, tmp_path):
    assert main([*first_release, *standing_in(tmp_path), "run_dir=queued", "train.steps=1"]) == 0
    text = (path := Path("queued/config.yaml")).read_text()
    path.write_text(
        text.replace("  on_none: leave_out\n", "").replace("  steps: 1\n", "  steps: 2\n")
    )
    assert supervise(Run("queued")).state == "finished"
    assert Config.load(path).reward.on_none == "invalid"
    assert "still makes a sample invalid" in Path("queued/logs/train.log").read_text()
