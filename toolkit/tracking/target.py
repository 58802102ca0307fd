"""Which W&B run a run folder belongs to. The folder's wandb.json remembers it."""

import os
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from conf.files import write_document
from runtime.folder import read_log_record
from runtime.stored import read_record
from toolkit.run_folder.run import Run

_FILE = "wandb.json"


@dataclass(frozen=True, kw_only=True)
class WandbTarget:
    """The settings of `wandb.init` that must be the same in every job and on the login node."""

    # Random, so that a folder that is deleted and made anew is a new run.
    id: str
    name: str
    project: str
    entity: str | None = None
    group: str | None = None
    run_dir: str


def target_of(run: Run, project: str | None, *, new: bool = False) -> WandbTarget:
    """The folder's W&B run, in `[ENTITY/]PROJECT` if that is given. `new` takes another id."""
    stored = read_record(run.path / _FILE, WandbTarget)
    target = stored if stored and not _is_copy(run, stored) else _first_target(run)
    target = replace(target, id=_new_id() if new else target.id, run_dir=str(run.path))
    if project:
        entity, _, name = project.rpartition("/")
        target = replace(target, project=name, entity=entity or target.entity)
    if target != stored:
        write_document(run.path / _FILE, asdict(target))
    return target


def is_tracked(run: Run) -> bool:
    return (run.path / _FILE).exists()


def _first_target(run: Run) -> WandbTarget:
    path, group = run.path, None
    if path.parent.name == "cells":  # Of a campaign.
        group = path.parent.parent.name
    elif path.name.isdigit():  # Of a --multirun.
        group = path.parent.name
    name = f"{group}/{path.name}" if group else path.name
    return WandbTarget(
        id=_new_id(),
        name=os.environ.get("WANDB_NAME") or name,
        project=os.environ.get("WANDB_PROJECT") or "reshard",
        entity=os.environ.get("WANDB_ENTITY"),
        group=os.environ.get("WANDB_RUN_GROUP") or group,
        run_dir=str(path),
    )


def _is_copy(run: Run, stored: WandbTarget) -> bool:
    """Whether the folder that wrote the record is another, and still has it. Else it was moved."""
    original = Path(stored.run_dir)
    return original != run.path and read_log_record(original / _FILE, WandbTarget) == stored


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
