"""Which checkpoints exist, and whether they are whole."""

import json
import os
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from conf.convert import convert
from conf.files import read_document, write_document
from conf.schema import KEYS, Config
from runtime.checkpoint.start import CAME_FROM, START
from runtime.stored import read_intact, with_retries

MANIFEST = "manifest.json"
# A checkpoint that holds a file of this name is never pruned.
KEEP = "keep"
# By file, its `bytes` and `crc32`.
FileEntries = dict[str, dict[str, int]]


@dataclass(frozen=True, kw_only=True)
class Best:
    """The step with the best value of a held-out metric."""

    metric: str
    step: int
    value: float


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All of a checkpoint but its tensors. It is written last, with a checksum."""

    # Data order follows from the seed and the step, so this is the data position too.
    step: int
    # The algorithm's state.
    state: dict[str, Any]
    # Optimizer updates so far, by model.
    updates: dict[str, int]
    files: FileEntries
    # The layout that saved each model. Only a hint, of which files to open for an interval.
    layouts: dict[str, dict[str, int]] = field(default_factory=dict)
    # Copies of config.yaml and sources.json, so that a resume can be checked without those files.
    config: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    # The rollouts that are begun for later steps, as STEP/CALL, each with the sum of its tokens'
    # ages. `sampling` has the keys under which they were sampled.
    begun: dict[str, int] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    # The checkpoint that `checkpoint.keep_best` kept when this one was saved.
    best: Best | None = None

    def dropped_answers(self, config: Config) -> str:
        """Why a run with this config cannot go on with the begun answers; empty if it can."""
        # A key that is newer than the checkpoint had its default.
        changed = [
            name
            for name, value in sampling_keys(config).items()
            if self.sampling.get(name, KEYS[name].default) != value
        ]
        if not (self.begun and changed):
            return ""
        return (
            f"The answers that were begun for the steps after {self.step} are dropped and sampled "
            f"anew, as {', '.join(changed)} changed."
        )


class DamagedError(Exception):
    """A checkpoint that cannot be used; the one before it may be."""


def sampling_keys(config: Config) -> dict[str, Any]:
    """The keys that decide an answer's tokens, and that a resumed run may change."""
    forced = [
        "workload.response_tokens",
        "workload.response_spread",
    ] * config.workload.force_lengths
    return {
        name: value
        for name, value in config.by_key().items()
        if name.startswith("generation.") or name in ("workload.force_lengths", *forced)
        if name not in ("generation.tool_workers", "generation.tool_timeout_seconds")
    }


def draft_folder(checkpoints: Path, step: int) -> Path:
    return checkpoints / f".draft-{step}"


def published(checkpoints: Path) -> list[Path]:
    """The checkpoints' folders, newest first."""
    try:
        names = with_retries(lambda: os.listdir(checkpoints), checkpoints)
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [checkpoints / name for name in names if re.fullmatch(r"step-\d+", name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def latest_manifest(checkpoints: Path) -> Manifest | None:
    """The newest manifest whose files are neither missing nor cut. The job checks their CRCs."""
    for folder in published(checkpoints):
        with suppress(DamagedError):
            return read_manifest(folder)
    return None


def latest_step(checkpoints: Path) -> int:
    return manifest.step if (manifest := latest_manifest(checkpoints)) else 0


def parse_manifest(folder: Path) -> Manifest:
    """The manifest alone. `read_manifest` also checks the sizes of its files."""
    if (content := read_intact(folder / MANIFEST, read_document)) is None:
        raise DamagedError(f"{folder / MANIFEST} is missing or cannot be parsed.")
    if content.pop("crc32", None) != _checksum(content):
        raise DamagedError(f"{folder / MANIFEST} fails its checksum.")
    return convert(content, Manifest, file=folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose files all have their size."""
    manifest = parse_manifest(folder)
    for name, expected in manifest.files.items():
        try:
            size = with_retries((folder / name).stat, folder / name).st_size
        except FileNotFoundError:
            raise DamagedError(f"{folder / name} is missing.") from None
        if size != expected["bytes"]:
            raise DamagedError(f"{folder / name} has {size} bytes of {expected['bytes']}.")
    return manifest


def describe(path: Path) -> dict[str, int]:
    """A file's size and CRC-32, as a manifest lists them."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": crc}


def publish(checkpoints: Path, manifest: Manifest, keep: int) -> Path:
    """Turn a draft into a checkpoint by one rename. Only then do older ones go."""
    draft, final = draft_folder(checkpoints, manifest.step), checkpoints / f"step-{manifest.step}"
    write_manifest(draft, manifest)
    draft.rename(final)
    sync(checkpoints)
    prune(checkpoints, keep, manifest.best)
    return final


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # As it will be read: JSON turns numeric keys into text, which sorts otherwise.
    content = json.loads(json.dumps(asdict(manifest)))
    write_document(folder / MANIFEST, {**content, "crc32": _checksum(content)})
    sync(folder)


def prune(checkpoints: Path, keep: int, best: Best | None) -> None:
    """Removes all but the newest `keep` and the best, and the one that a fork started from."""
    for old in published(checkpoints)[keep:]:
        if not (best and step_of(old) == best.step) and not (old / KEEP).exists():
            remove(old)
    with suppress(DamagedError):  # A user may have given that name to a checkpoint, to keep it.
        if (start := checkpoints / START).exists() and CAME_FROM in read_manifest(start).sources:
            remove(start)


def remove(checkpoint: Path) -> None:
    """It is renamed first, so that a kill half-way leaves no broken checkpoint in view."""
    if checkpoint.exists():
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".draft-old-{checkpoint.name}")))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
