"""`toolkit.run` and `toolkit.estimate`, and what every command answers to --version and --help."""

import re
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from importlib import import_module

import hydra
import pytest

import toolkit
from conf.schema import KEYS
from search.plan.plan import load_plan
from tests.support.launches import QUICK, stand_in, starts, status_of, until
from tests.support.shared import ROOT
from toolkit import launch

COMMANDS = re.findall(r"^(\w+)  +\w", (ROOT / "toolkit/__main__.py").read_text(), re.MULTILINE)


def answer(main, capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(arguments))
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_tells_the_version(command, capsys):
    is_package = (ROOT / "toolkit" / command).is_dir()
    module = import_module(f"toolkit.{command}{'.__main__' * is_package}")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert answer(module.main, capsys, "--version") == f"reshard {version}\n"


def test_help_lists_each_key_once_under_its_topic(capsys):
    whole, slurm = (answer(launch.main, capsys, "--help", *topic) for topic in ([], ["slurm"]))
    assert {whole.count(f"\n  {name}=") for name in KEYS} == {1}
    assert slurm in whole
    assert "cluster.account=" in slurm
    assert "cluster.nodes=" not in slurm


def test_the_functions_are_imported_without_torch_or_hydra():
    code = "from toolkit import run, estimate; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert "toolkit.api.functions" in loaded
    assert not {"torch", "hydra", "numpy"}.intersection(loaded)


def test_an_estimate_is_the_saved_plans_also_inside_a_hydra_application(tmp_path, capsys):
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        found = toolkit.estimate(*QUICK, "cluster.nodes=2", "--save", tmp_path / "plan.yaml")
    plan = load_plan(tmp_path / "plan.yaml")
    assert (found.step_seconds, found.devices) == (plan.predicted.step_seconds, 2)
    assert found.calls["actor_train"].dp == plan.calls["actor_train"].layout.dp
    assert not capsys.readouterr().out
    with pytest.raises(FrozenInstanceError):
        found.hours = 0


@pytest.mark.soak
def test_a_failed_run_is_returned_and_a_later_call_from_a_thread_finishes_it(tmp_path, capsys):
    keys = (*stand_in(tmp_path, "error,finish"), f"run_dir={tmp_path}/run", "train.steps=3")
    failed = toolkit.run(*keys)
    assert (failed.state, failed.export) == ("failed", {})
    assert "the service refused" in failed.message
    assert "actor_gen" in capsys.readouterr().err
    with ThreadPoolExecutor() as pool:
        done = pool.submit(toolkit.run, *keys).result()
    assert (done.state, done.step, done.run_dir) == ("finished", 3, tmp_path / "run")
    assert done.export == {"actor": tmp_path / "run/export/actor"}


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("run", ["train.lrr=1"], "Did you mean train.lr"),
        ("run", [["train.lr=1"]], "each override as a string of its own"),
        ("run", ["--multirun", "seed=1,2"], "does not take --multirun"),
        ("run", ["--config-name"], "needs a value"),
        ("estimate", ["--help"], "does not take --help"),
        ("estimate", ["cluster.nodes=1,2"], "each value of cluster.nodes"),
    ],
)
def test_bad_input_is_raised(function, arguments, message):
    with pytest.raises(toolkit.InputError, match=message):
        getattr(toolkit, function)(*arguments)


@pytest.mark.soak
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_saves_when_its_caller_is_interrupted_or_dies(tmp_path, ending):
    run = tmp_path / "run"
    code = (
        "import signal, sys, toolkit; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "toolkit.run(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, *stand_in(tmp_path, "linger"), f"run_dir={run}"]
    with subprocess.Popen(command, cwd=ROOT) as caller:
        until(lambda: starts(run) and (run / "logs/progress.json").exists())
        caller.send_signal(ending)
    assert caller.returncode == -ending
    until(lambda: status_of(run)["state"] == "stopped", pause=1)
    assert status_of(run)["checkpoint_step"] == 1


@pytest.mark.soak
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1],
        seen := {},
    )
    assert [line["step"] for line in seen["result"].metrics] == [1, 2, 3]
    assert seen["result"].last_reward == seen["result"].metrics[-1]["reward"]
    assert toolkit.run("--resume", seen["result"].run_dir, "train.steps=4").step == 4
    alone = (*seen["keys"], "train.steps=0", "eval.path=letters")
    assert toolkit.estimate(*alone).steps == 0
    assert [line["step"] for line in toolkit.run(*alone).evaluations] == [0]
    dry = toolkit.run(*seen["keys"], "dry_run=true")
    assert dry.state == "dry_run"
    assert "runtime.main" in dry.script
    assert dry.plan.steps == 3
