import errno
import json
import os
import shutil

import pytest

from conf.errors import InputError
from conf.schema import Config
from runtime.checkpoint.manifest import prune
from tests.support.campaigns import Trial
from tests.support.checkpoints import (
    EVERY_STEP,
    files_in,
    overrides,
    ppo_keys,
    serve,
    trained,
    write,
)
from tests.support.launches import stand_in
from tests.support.models import save_tiny
from tests.support.runs import at, difference, lines
from tests.support.shared import ROOT
from toolkit import export
from toolkit.launch import main
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return ppo_keys(tmp_path_factory.mktemp("inputs")) | {"train.steps": 4}


@pytest.fixture(scope="module")
def source(ranks, keys, tmp_path_factory):
    return trained(ranks, tmp_path_factory.mktemp("source"), keys | EVERY_STEP)


def from_step(run, step):
    return {"from_checkpoint": run.folder.checkpoints / f"step-{step}"}


def assert_goes_on_as(fork, source, step, tolerance=0):
    assert fork.column("step") == source.column("step")[step:]
    assert fork.samples == [each for each in source.samples if each["step"] > step]
    assert fork.column("kl_coef") == source.column("kl_coef")[step:]
    for model in ("actor", "critic", "ref"):
        assert difference(fork.saved(model), source.saved(model)) <= tolerance


@pytest.mark.parametrize("links", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_an_unchanged_fork_is_the_unbroken_run_and_outlives_its_source(
    ranks, keys, source, tmp_path, monkeypatch, links
):
    def no_link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    shutil.copytree(source.folder.path, copy := tmp_path / "source")
    keys = keys | {"from_checkpoint": copy / "checkpoints/step-2", "models.actor.path": None}
    write(tmp_path / "fork", keys | {"train.batch_size": 2})
    shutil.rmtree(copy)
    # Until it has saved, a fork takes any keys. Then it resumes as any run does.
    run, devices = write(tmp_path / "fork", keys | {"train.steps": 3})
    assert RunState(run).step == 2
    serve(ranks, run, devices)
    fork = trained(ranks, run.path, keys)
    assert_goes_on_as(fork, source, 2)
    assert files_in(run.export) == files_in(source.folder.export)
    assert sorted(os.listdir(run.checkpoints)) == ["step-3", "step-4"]


@pytest.mark.soak
def test_a_fork_takes_another_plan_and_leaves_its_source_alone(ranks, keys, source, tmp_path):
    before = files_in(source.folder.path)
    fork = trained(ranks, tmp_path, keys | from_step(source, 1), {"rest": at(dp=2, pp=2)})
    assert_goes_on_as(fork, source, 1, 1e-5)
    assert files_in(source.folder.path) == before


def test_a_fork_takes_other_data_rows_rate_and_algorithm(ranks, keys, source, tmp_path):
    (tmp_path / "other.txt").write_text("kl\nlk\nkk\n")
    other = {"data.path": tmp_path / "other.txt", "train.batch_size": 3, "train.lr": 0}
    other |= {"algorithm": "grpo", "algorithm.kl_target": None, "algorithm.kl_horizon": None}
    fork = trained(ranks, tmp_path / "fork", keys | other | from_step(source, 3))
    assert fork.column("step") == [4]
    assert {each["prompt"] for each in fork.samples} == {"kl", "lk", "kk"}
    assert difference(fork.saved("actor"), source.saved("actor", step=3)) == 0


@pytest.mark.soak
def test_a_fork_with_another_seed_keeps_a_random_reference(ranks, tmp_path):
    keys = {"algorithm": "grpo", "train.batch_size": 2, "generation.max_new_tokens": 4}
    keys |= {"train.lr": 0, "train.steps": 1}
    run = trained(ranks, tmp_path / "0", keys)
    for step in (1, 2):  # The second is a fork of a fork.
        more = {"seed": step, "train.steps": step + 1}
        run = trained(ranks, tmp_path / str(step), keys | more | from_step(run, step))
        assert run.column("kl") == [pytest.approx(0, abs=1e-9)]


@pytest.mark.soak
def test_a_fork_keeps_begun_answers_only_for_the_same_rows(ranks, keys, tmp_path):
    keys = keys | {"generation.slices": 2, "train.steps": 2}
    source = trained(ranks, tmp_path / "source", keys | EVERY_STEP)
    keys |= from_step(source, 1)
    assert_goes_on_as(trained(ranks, tmp_path / "same", keys), source, 1)
    other = trained(ranks, tmp_path / "other", keys | {"train.batch_size": 3})
    assert other.column("staleness") == [0] != source.column("staleness")[1:]


def test_a_fork_with_no_steps_evaluates_its_checkpoint(ranks, keys, tmp_path):
    keys = keys | {"eval.path": keys["data.path"], "eval.every_steps": 1, "generation.slices": 2}
    source = trained(ranks, tmp_path / "source", keys | EVERY_STEP | {"train.steps": 2})
    alone = from_step(source, 1) | {"train.steps": 0, "data.path": None, "models.actor.path": None}
    fork = trained(ranks, tmp_path / "fork", keys | alone)
    assert fork.evaluations == [source.evaluations[1]] and not fork.metrics
    assert RunState(fork.folder).finished and not fork.folder.checkpoints.exists()


def test_pruning_spares_a_users_own_checkpoint_named_start(source, tmp_path):
    shutil.copytree(source.folder.checkpoints / "step-1", tmp_path / "start")
    prune(tmp_path, 1, None)
    assert (tmp_path / "start/manifest.json").exists()


@pytest.mark.soak
def test_a_campaigns_forks_have_their_sources_models(keys, source, tmp_path):
    trial = Trial(tmp_path).write({"train.steps": [2, 3]})
    own = {"algorithm": "ppo", "models.actor.path": None, "train.steps": None}
    trial.run(*overrides(keys | own | from_step(source, 2)))
    assert trial.column("state") == ["invalid", "finished"]
    config = RunState(Run(trial.path / trial.column("folder")[1])).config
    assert config.models["actor"].path == str(keys["models.actor.path"])


@pytest.mark.soak
def test_a_released_checkpoint_is_forked(ranks, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    keys = dict(each.split("=") for each in (tmp_path / "keys.txt").read_text().split())
    keys |= {"from_checkpoint": "run/checkpoints/step-2/", "train.steps": 4, "plan": None}
    fork, unbroken = trained(ranks, tmp_path / "fork", keys), lines(tmp_path / "unbroken.jsonl")
    for name in ("step", "reward", "kl", "kl_coef", "grad_norm", "critic_loss"):
        expected = [line[name] for line in unbroken[2:]]
        assert fork.column(name) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("from_checkpoint={source}/checkpoints/step-7", "no checkpoint step-7.*steps 1, 2, 3, 4."),
        ("from_checkpoint={source}", "must be RUN_DIR/checkpoints/step-N.*steps 1, 2, 3, 4."),
        ("train.steps=2", "train.steps=2 is not beyond"),
        ("models.actor.path={other}", "models.actor.path: .*other is another model"),
        ("models.ref.path={other}", "models.ref.path: .*other is another model"),
        ("run_dir={source}", "needs a new run_dir"),
    ],
)
def test_a_fork_that_does_not_fit_is_refused_in_a_line(keys, source, tmp_path, key, message):
    if "{other}" in key:
        save_tiny(tmp_path / "other", tie_word_embeddings=True, seed=1)
    keys = overrides(keys | from_step(source, 2) | {"run_dir": tmp_path / "fork"})
    with pytest.raises(InputError, match=message) as refusal:
        main([*keys, key.format(source=source.folder.path, other=tmp_path / "other")])
    assert "\n" not in str(refusal.value) and not (tmp_path / "fork").exists()


@pytest.mark.parametrize("step", ["step-2", "step-7"])
def test_a_checkpoint_given_as_a_model_points_to_export_and_fork(source, step):
    with pytest.raises(InputError, match=rf"toolkit.export .* step={step[-1]}.*from_checkpoint="):
        main([f"models.actor.path={source.folder.checkpoints / step}", "dry_run=true"])


@pytest.mark.soak
def test_forks_are_swept_with_their_sources_settings(source, tmp_path):
    forks, stored = tmp_path / "forks", Config.load(source.folder.config)
    keys = overrides(from_step(source, 2) | {"train.lr": "1e-4,1e-2", "run_dir": forks})
    keys += [*stand_in(tmp_path, "finish"), "train.steps=3"]
    assert main(["--multirun", "--resume", str(source.folder.path), *keys]) == 0
    for name, lr in (("0", 1e-4), ("1", 1e-2)):
        config = Config.load(forks / name / "config.yaml")
        assert (config.train.lr, config.data, config.reward) == (lr, stored.data, stored.reward)

    for command, flags in ((main, ["--resume"]), (export.main, [])):
        with pytest.raises(InputError, match=r"sweep's folder.*forks/0, .*forks/1\..*--multirun"):
            command([*flags, str(forks)])


def test_the_printed_time_is_that_of_the_steps_that_are_left(keys, source, tmp_path, capsys):
    more = {"train.steps": 12, "eval.path": keys["data.path"], "plan": "heuristic"}
    more |= {"profile": "datasheet", "dry_run": True, "json": True}
    fork = from_step(source, 4) | {"run_dir": tmp_path}
    for own, evaluations in (({}, 2), (fork, 3)):  # After steps 10 and 12, and a fork's first.
        assert main(["--resume", str(source.folder.path), *overrides(more | own)]) == 0
        printed = capsys.readouterr()
        assert "The 8 steps left of 12 take" in printed.err
        plan = json.loads(printed.out.splitlines()[-1])["plan"]
        seconds = 8 * plan["step_seconds"] + evaluations * plan["eval_seconds"]
        assert plan["hours_left"] * 3600 == pytest.approx(seconds) and plan["eval_seconds"]
