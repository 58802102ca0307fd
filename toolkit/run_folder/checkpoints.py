"""Finds the checkpoint that a user means, and holds on to it while its run goes on."""

import os
from collections.abc import Callable
from pathlib import Path

from conf.errors import InputError
from runtime.checkpoint.manifest import DamagedError, Manifest, published, read_manifest, step_of
from toolkit.terminal.text import listed


def kept_steps(checkpoints: Path) -> str:
    """A sentence on the steps that a folder of checkpoints has."""
    steps = sorted(map(step_of, published(checkpoints)))
    kept = f"step{'s' * (len(steps) > 1)} {listed(steps, 20)}" if steps else "no checkpoint"
    return f"{checkpoints} has {kept}."


def open_checkpoint(folder: Path) -> Manifest:
    """The manifest of `step-N`, whose files all have their size."""
    if not folder.is_dir():
        raise InputError(f"There is no checkpoint {folder.name}: {kept_steps(folder.parent)}")
    try:
        manifest = read_manifest(folder)
    except DamagedError as error:
        raise InputError(f"{error} Choose another step: {kept_steps(folder.parent)}") from None
    if manifest.step != step_of(folder):
        raise InputError(f"{folder} holds step {manifest.step}. Name it step-{manifest.step}.")
    return manifest


def link_files(
    folder: Path, manifest: Manifest, target: Path, otherwise: Callable[[Path, Path], object]
) -> None:
    """Hard-links a checkpoint's tensors into `target`, where they outlive its pruning.

    `otherwise(file, link)` is for where that is not possible, as on another file system.
    """
    target.mkdir(parents=True)
    for name in manifest.files:
        if Path(name).name != name:
            raise InputError(f"{folder} lists {name}, which is no file of a checkpoint.")
        try:
            os.link((folder / name).resolve(), target / name)
        except OSError:
            otherwise(folder / name, target / name)
