"""The installed package, away from the checkout."""

import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.runs import lines
from tests.support.shared import ROOT


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_only_pythons_that_megatron_core_has_wheels_for_are_admitted():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = [f"3.{minor}.0" for minor in range(9, 20)]
    admitted = SpecifierSet(project["requires-python"]).filter(versions)
    assert list(admitted) == ["3.11.0", "3.12.0", "3.13.0"]


@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_a_folder_with_packages_of_the_same_names(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-deps")
    run(*install, requirement, "mpich", cwd=tmp_path)
    # The other dependencies are borrowed. The checkout's editable install is not among them.
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    home = tmp_path / "home"
    for name in ("conf/__init__.py", "slurm/__init__.py", "search.py", "runtime.py", "profiler.py"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("raise SystemExit('the user\\'s own file was imported')")
    (home / "conf/config.yaml").write_text("another: program")
    found = run(python, "-c", "import toolkit, runtime; print(runtime.__file__)", cwd=home)
    assert Path(found).is_relative_to(site)
    keys = ["cluster.devices_per_node=2", "generation.max_new_tokens=6", "train.steps=2"]
    run(python, "-m", "toolkit.launch", *keys, "run_dir=run", cwd=home)
    run(python, "-m", "toolkit.report", "run", cwd=home)
    assert len(lines(home / "run/metrics.jsonl")) == 2
    assert (home / "run/export/actor/model.safetensors").exists()
