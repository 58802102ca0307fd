"""`--resume`: the config that a run has stored, as the start of a new launch."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from glob import glob
from pathlib import Path
from typing import Any

from conf.compose import compose
from conf.config_files import BUILT_IN
from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from conf.stored_config import compose_on
from search.plan.plan import NAMED_PLANS
from toolkit.inputs.defaults import with_defaults
from toolkit.lifecycle.resume import check_bases_remain
from toolkit.run_folder.run import Run, existing_run
from toolkit.run_folder.state import RunState

# The keys that may hold a path. A launch stores it as an absolute one.
_PATH_KEYS = re.compile(
    r".*\.(lora_)?path|data\.chat_template|(reward|algorithm\.calls\..*)\.fn"
    r"|generation\.(tools|environment)|algorithm\.module|plan|profile|cache_dir"
)


def resumed_config(run_dir: str, overrides: Sequence[str], config_dirs: Sequence[Path]) -> Config:
    """The run's config with these overrides."""
    run = existing_run(run_dir)
    if not (stored := RunState(run).config):
        raise InputError(
            f"{run.config} is missing or damaged, and no checkpoint has a copy. Repeat the "
            "command that launched the run, with this run_dir."
        )
    given = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
    if "run_dir" in given and "from_checkpoint" not in given:
        raise InputError(
            "--resume goes on in the run's own folder, so leave run_dir out. For a new run from "
            "one of its checkpoints, also set from_checkpoint."
        )
    if given.get("algorithm", name := stored.algorithm["name"]) != name:
        raise InputError(
            f"--resume keeps the algorithm, {name}. For another one, launch a new run with "
            "from_checkpoint."
        )
    old_place = stored.run_dir or str(run.path)
    values = _stored_values(stored, run, old_place)
    others = [each for each in overrides if each.lstrip("+") != f"algorithm={name}"]
    config = compose_on(values, others, config_dirs)
    # The launch checks this too, but `with_defaults` already reads the base of a `lora_path`.
    check_bases_remain(config, run)
    config = with_defaults(config)
    fork = config.from_checkpoint and os.path.abspath(os.path.expanduser(config.from_checkpoint))
    folder = str(Run(config.run_dir or run.path).path)
    return replace(config, run_dir=folder, from_checkpoint=fork)


def enter_workdir(run: Run) -> None:
    """Enters the folder of the run's last launch, as the user's code may open relative paths."""
    stored = RunState(run).config
    old_place = (stored and stored.run_dir) or str(run.path)
    if (workdir := run.workdir()) and os.path.isdir(workdir := _moved(workdir, old_place, run)):
        os.chdir(workdir)


def _stored_values(stored: Config, run: Run, old_place: str) -> dict[str, Any]:
    values = _with_moved_paths("", asdict(stored), old_place, run)
    values |= {"run_dir": str(run.path), "wait": False, "dry_run": False, "json": False}
    # The run has its own copies of these two files.
    for key, names, copy in (
        ("plan", NAMED_PLANS, run.plan),
        ("profile", ("auto", "datasheet"), run.profile),
    ):
        if values[key] not in names and not os.path.exists(values[key]) and copy.exists():
            values[key] = str(copy)
    name, module = stored.algorithm["name"], stored.algorithm["module"]
    if (BUILT_IN / f"algorithm/{name}.yaml").exists():
        # Options that were added since the run began take their defaults.
        built_in = compose([f"algorithm={name}"]).algorithm
        if built_in["module"] == module:
            values["algorithm"] = options = built_in | values["algorithm"]
            if "limits" in built_in:
                options["limits"] = built_in["limits"] | options["limits"]
    return values


def _with_moved_paths(key: str, value: Any, old_place: str, run: Run) -> Any:
    if isinstance(value, dict):
        return {
            name: _with_moved_paths(f"{key}.{name}".lstrip("."), each, old_place, run)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_with_moved_paths(key, each, old_place, run) for each in value]
    # A function is FILE.py:NAME, and a reward may be classifier:MODEL[:LABEL].
    is_code = key.endswith((".fn", ".tools", ".environment"))
    form = r"(classifier:)?(/.*?)(:[^:/]*)?" if is_code else r"()(/.*)()"
    if not (_PATH_KEYS.fullmatch(key) and (found := re.fullmatch(form, str(value)))):
        return value
    before, path, after = found.groups("")
    if (moved := _moved(path, old_place, run)) != path:
        log.info(f"{key}: {path} has moved with the run, to {moved}.")
    return before + moved + after


def _moved(path: str, old_place: str, run: Run) -> str:
    """Where a path is now, if it lay in the run's folder, or has moved along with that."""
    beside = os.path.normpath(run.path / os.path.relpath(path, old_place))
    left_behind = Path(path).is_relative_to(old_place) or not _exists(path)
    return beside if left_behind and _exists(beside) else path


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob(path, recursive=True))
