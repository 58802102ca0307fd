"""A rank's work outside the schedule: loading, saving and exporting."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from conf.errors import InputError
from conf.log import log
from runtime.checkpoint.answers import Answers, holds_answers, read_answers, write_answers
from runtime.checkpoint.contents import CheckpointReader, write_rank_file
from runtime.checkpoint.export import Export
from runtime.checkpoint.manifest import (
    Best,
    Manifest,
    describe,
    draft_folder,
    parse_manifest,
    publish,
)
from runtime.checkpoint.overwrite_guard import keep_unknown_export
from runtime.distributed.network import Network
from runtime.folder import RunFolder
from runtime.stored import DISK_FULL
from runtime.transport.mpi import MASTER
from runtime.transport.requests import RolloutId
from runtime.worker.model_registry import ModelRegistry
from runtime.worker.rollout_store import RolloutStore

Result = dict[str, Any]


class CheckpointIO:
    """A rank's side of each stage of a checkpoint. The master's `Checkpointer` names the method."""

    def __init__(
        self,
        folder: RunFolder,
        network: Network,
        models: ModelRegistry,
        rollouts: RolloutStore,
        exports: dict[str, Export],
        *,
        keep: int,
        stored_config: dict[str, Any],
    ) -> None:
        self._folder, self._network, self._models, self._exports = folder, network, models, exports
        self._checkpoints, self._keep, self._stored_config = folder.checkpoints, keep, stored_config
        self._rollouts = rollouts
        self._snapshot: dict[str, Tensor] = {}
        self._answers: dict[RolloutId, Answers] = {}
        self._sources: dict[str, str] = {}

    def verify(self, checkpoint: str) -> Result:
        """The files of this rank's share whose checksums are wrong."""
        folder = self._checkpoints / checkpoint
        files = list(parse_manifest(folder).files.items())[self._network.rank :: self._network.size]
        return {name: entry for name, entry in files if describe(folder / name) != entry}

    def load(self, checkpoint: str | None) -> Result:
        self._models.connect()
        self._models.load(self._saved(checkpoint) if checkpoint else None)
        self._network.device.take_peak_bytes()
        if self._network.rank == MASTER:
            self._sources = self._folder.load_sources()
        return {}

    def load_answers(self, checkpoint: str) -> Result:
        """Reads this rank's share of the begun answers, and tells how far they are."""
        folder, network = self._checkpoints / checkpoint, self._network
        files = sorted(filter(holds_answers, parse_manifest(folder).files))
        read = (read_answers(folder / name) for name in files[network.rank :: network.size])
        return {"advances": [self._rollouts.put(*item) for each in read for item in each.items()]}

    def snapshot(self, last: bool, answers: list[tuple[int, str, list[int]]]) -> Result:
        """Copies to the host, so that training goes on during the write. The `last` needs none.

        Nor does a host optimizer's state that is saved in place: its next update waits instead.
        `answers` are the begun ones that this rank holds, as step, call and samples.
        """
        rank = self._network.rank
        for step, call, samples in answers:
            key = RolloutId(step, call)
            self._answers[key] = self._rollouts.fetch(key, dict.fromkeys(samples, rank), [rank])
        self._snapshot = self._models.to_save()
        if not last:
            for name, view in self._snapshot.items():
                if not self._models.is_saved_in_place(view):
                    self._snapshot[name] = self._network.device.to_host(view)
        return {model: each.optimizer.updates for model, each in self._models.trainers.items()}

    def write(self, step: int) -> Result:
        snapshot, answers, rank = self._snapshot, self._answers, self._network.rank
        self._snapshot, self._answers = {}, {}
        with _writing(draft := draft_folder(self._checkpoints, step), "The checkpoint"):
            return write_rank_file(draft, rank, snapshot) | write_answers(draft, rank, answers)

    def publish(self, **manifest: Any) -> Result:
        homes = self._models.home_layouts
        manifest |= {
            "best": manifest["best"] and Best(**manifest["best"]),
            "layouts": {model: asdict(homes[model]) for model in self._models.saved_models},
            "config": self._stored_config,
            "sources": self._sources,
        }
        with _writing(draft_folder(self._checkpoints, manifest["step"]), "The checkpoint"):
            publish(self._checkpoints, Manifest(**manifest), self._keep)
            self._folder.note_saved(checkpoint_step=manifest["step"])
        return {}

    def export(self, checkpoint: str) -> Result:
        """Writes this rank's share of the exports, and returns its files' sizes and checksums."""
        saved, size = self._saved(checkpoint), self._network.size
        written: Result = {}
        for offset, (model, export) in enumerate(self._exports.items()):
            with _writing(export.draft, "The export"):
                writer = (self._network.rank + offset) % size
                files = export.write_weights(saved.source(model), writer, size)
            written |= {f"{model}/{name}": entry for name, entry in files.items()}
        return written

    def publish_export(self, step: int, written: Result) -> Result:
        if kept := keep_unknown_export(folder := self._folder):
            log.info(f"The earlier export is kept as {kept}.")
        for export in self._exports.values():
            with _writing(export.draft, "The export"):
                export.publish()
        names = folder.export_sizes()
        files = {name: written.get(name) or describe(folder.export / name) for name in names}
        folder.note_saved(export_step=step, export_files=files)
        return {}

    def _saved(self, checkpoint: str) -> CheckpointReader:
        return CheckpointReader(self._checkpoints / checkpoint, self._models.specs)


@contextmanager
def _writing(draft: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)  # On a full disk, leave room to say so.
        if error.errno not in (*DISK_FULL, errno.EACCES, errno.EROFS):
            raise  # A restart may cure it.
        raise InputError(
            f"{what} could not be written to {draft.parent}: {error.strerror}. Earlier checkpoints "
            "are whole. Once it can be, `toolkit.launch --resume RUN_DIR` goes on from the newest."
        ) from error
