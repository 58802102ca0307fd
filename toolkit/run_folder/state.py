"""How far a run has got, by what its folder holds. Every command asks here."""

import json
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from conf.convert import convert
from conf.errors import InputError
from conf.files import read_document
from conf.schema import Config
from runtime.checkpoint.manifest import Manifest, describe, latest_manifest
from runtime.checkpoint.overwrite_guard import highest_saved_step, no_checkpoint_left
from runtime.checkpoint.start import start_step
from runtime.folder import SaveRecord
from runtime.model.peft_files import ADAPTER_CONFIG, ADAPTER_SUFFIX, ADAPTER_WEIGHTS
from runtime.model.pretrained import WEIGHTS
from runtime.stored import read_intact, with_retries
from toolkit.run_folder.metrics import read_journal
from toolkit.run_folder.run import Run


class RunState:
    """A run's progress, read lazily from its folder. Any file may be missing or damaged."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def manifest(self) -> Manifest | None:
        return latest_manifest(self.run.checkpoints)

    @property
    def checkpoint_step(self) -> int:
        return self.manifest.step if self.manifest else 0

    @property
    def config(self) -> Config | None:
        return self.launch_config or self.checkpoint_config

    @cached_property
    def launch_config(self) -> Config | None:
        written = read_intact(self.run.config, read_document) or {}
        # A file that was cut short may still parse.
        cut = self.manifest and self.manifest.config.keys() - written.keys()
        return None if cut else _as_config(written)

    @cached_property
    def checkpoint_config(self) -> Config | None:
        return _as_config(self.manifest.config) if self.manifest else None

    @cached_property
    def recorded_steps(self) -> set[int]:
        path = self.run.metrics
        return with_retries(lambda: {line["step"] for line in read_journal(path)}, path)

    @property
    def step(self) -> int:
        """The last step that was trained. Training goes on from `checkpoint_step`."""
        if self.config and self.finished:
            return self.config.train.steps
        return max(self.recorded_steps | {self.checkpoint_step, self.start_step})

    @property
    def start_step(self) -> int:
        """0, or the step that a fork began with."""
        return start_step(self.config) if self.config else 0

    @cached_property
    def saved_step(self) -> int:
        """The highest step ever saved or finished. Only a run with none may start afresh."""
        known = max(highest_saved_step(self.run), self._record.finished_step)
        return known or (max(self.recorded_steps | {1}) if self.run.export_sizes() else 0)

    @property
    def export_step(self) -> int:
        return self._record.export_step

    @cached_property
    def finished(self) -> bool:
        """Whether all steps are done. Deleting all checkpoints keeps that; the later ones, not."""
        if not self.config:
            return False
        steps, record = self.config.train.steps, self._record
        if not steps:
            return record.evaluated
        if not self.config.checkpoint.final:
            return steps in (record.finished_step, record.export_step)
        exported = record.export_step == steps and not self.export_fault()
        return exported and self.checkpoint_step in (0, steps)

    @property
    def lost(self) -> bool:
        """Whether the run can neither go on nor start again."""
        return bool(self.saved_step and not self.checkpoint_step and not self.finished)

    @property
    def losses(self) -> str:
        """What the run had saved and no longer has, if that keeps it from being finished."""
        if self.finished:
            return ""
        if self.lost:
            return self.dead_end
        if self.saved_step > self.checkpoint_step:
            return (
                f"The checkpoint of step {self.saved_step} is missing or damaged; the newest whole "
                f"one is step {self.checkpoint_step}."
            )
        return self.export_fault() if self._record.export_step == self.checkpoint_step else ""

    @property
    def dead_end(self) -> str:
        """What to tell the user who would go on with a run that has no checkpoint left."""
        return f"{self.export_fault()} {no_checkpoint_left(self.run, self.saved_step)}".strip()

    def export_fault(self, *, read_contents: bool = False) -> str:
        """How the export differs from what the run wrote, by its files' sizes or checksums."""
        for name, entry in self._record.export_files.items():
            path = self.run.export / name
            try:
                same = with_retries(path.stat, path).st_size == entry.get("bytes")
            except (FileNotFoundError, NotADirectoryError):
                return f"{path} is missing."
            if same and read_contents and "crc32" in entry:
                same = with_retries(partial(describe, path), path) == entry
            if not same:
                return f"{path} is not as the run wrote it."
        return ""

    @cached_property
    def _record(self) -> SaveRecord:
        return self.run.load_save_record() or self._inferred_record()

    def _inferred_record(self) -> SaveRecord:
        """What saved.json would hold, for a run that lacks it as the first release's do."""
        step = max(self.recorded_steps | {self.checkpoint_step})
        progress = self.run.load_progress()
        # The export of a run that was extended and then interrupted is still the earlier one.
        interrupted = progress and progress.state != "finished"
        if interrupted or not self.config or step != self.config.train.steps:
            return SaveRecord()
        models = {name.partition("/")[0] for name in self.run.export_sizes()}
        models |= set(self.manifest.updates if self.manifest else ())
        exported = models and all(_opens(self.run.export / model) for model in models)
        final = self.config.checkpoint.final
        return SaveRecord(finished_step=step, export_step=step if final and exported else 0)


def _as_config(values: dict[str, Any]) -> Config | None:
    with suppress(InputError):
        return convert(values, Config) if values else None
    return None


def _opens(model: Path) -> bool:
    """Whether an exported model has a config and all its weights, and its files parse."""
    adapter = model.name.endswith(ADAPTER_SUFFIX)
    config, weights = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if adapter else ("config.json", WEIGHTS)
    try:
        parsed = {path.name: json.loads(path.read_bytes()) for path in model.glob("*.json")}
        places = parsed.get("model.safetensors.index.json", {}).get("weight_map", {})
        for name in set(places.values()) or {weights}:
            safe_open(model / name, framework="numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return config in parsed
