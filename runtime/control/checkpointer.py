"""The master's side of checkpoints: which to resume from, when to save, and in what stages."""

import shutil
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from runtime.checkpoint.best import best_checkpoint, scores_of
from runtime.checkpoint.manifest import (
    Best,
    DamagedError,
    Manifest,
    prune,
    published,
    read_manifest,
    remove,
    sampling_keys,
)
from runtime.checkpoint.overwrite_guard import highest_saved_step, no_checkpoint_left
from runtime.checkpoint.start import START, start_step
from runtime.control.background import FileThread
from runtime.control.dispatch import Dispatcher, Requests, Task
from runtime.control.rollouts import Rollouts
from runtime.folder import RunFolder
from runtime.journal import Journal
from runtime.transport.mpi import MASTER
from runtime.transport.requests import Advance
from search.plan.schedule import Lane

# The stages that occupy the devices, and those of rank 0 alone. By default: all ranks' disks.
_ON_DEVICES, _ON_MASTER = ("load", "snapshot"), ("publish", "publish_export")
# File systems stall for minutes at times. The watchdog multiplies this.
MIN_EXPECTED_SECONDS = 300.0


class Checkpointer:
    """Asynchronous checkpoints. Each stage is a task, named after a method of `CheckpointIO`."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        save_seconds: float,
        dispatcher: Dispatcher,
        files: FileThread,
        *,
        in_place: bool,
    ) -> None:
        self._folder, self._config = folder, config
        self._dispatcher, self._files = dispatcher, files
        self._expected_seconds = max(save_seconds, MIN_EXPECTED_SECONDS)
        # The steps of the last checkpoint that was begun, and of the last that is whole.
        self._begun = self._published = 0
        # The interval runs from a checkpoint's start; or from its end, if training waits for it.
        self._in_place, self._interval_began = in_place, time.monotonic()
        # The last task that wrote the ranks' files. It may read an optimizer's own state.
        self.writing: Task | None = None

    def restore(self, rollouts: Rollouts) -> Generator[None, None, tuple[int, dict[str, Any]]]:
        """Loads the newest whole checkpoint, or a fork's start, or else the models.

        Returns the step and the algorithm's state."""
        damaged = {}
        yield from self._files.finish(self._clear_drafts)
        for folder in (yield from self._files.finish(published, self._folder.checkpoints)):
            try:
                manifest = yield from self._verify(folder)
            except DamagedError as error:
                damaged[folder] = str(error)
                continue
            yield from self._files.finish(_set_aside, damaged)
            return (yield from self._load(folder, manifest, rollouts, f"resumed from {folder}"))
        if step := (yield from self._files.finish(highest_saved_step, self._folder)):
            raise InputError(" ".join([*damaged.values(), no_checkpoint_left(self._folder, step)]))
        if source := self._config.from_checkpoint:
            try:
                manifest = yield from self._verify(folder := self._folder.checkpoints / START)
            except DamagedError as error:
                yield from self._files.finish(remove, folder)  # So that a launch fetches it anew.
                raise InputError(
                    f"{error} It came from {source}. Launch again if that is whole, or choose "
                    "another from_checkpoint."
                ) from None
            return (yield from self._load(folder, manifest, rollouts, f"started from {source}"))
        yield from self._finish("load", checkpoint=None)
        return 0, {}

    def is_due(self, step: int) -> bool:
        """The clock asks for none during a write, or slow writes would leave no time to train."""
        settings = self._config.checkpoint
        late = 0 < settings.every_minutes * 60 <= time.monotonic() - self._interval_began
        late &= self._published == self._begun
        return late or (settings.every_steps > 0 and step % settings.every_steps == 0)

    def save(
        self, step: int, state: dict[str, Any], rollouts: Rollouts, *, last: bool
    ) -> Iterator[None]:
        """Takes a snapshot on all ranks. Writing and publishing it go on behind the next steps."""
        while self._published != self._begun:
            yield
        if step == self._begun:
            return
        self._begun, self._interval_began = step, time.monotonic()
        best = yield from self._files.finish(self._find_best, step)
        ages: dict[str, int] = {}

        def snapshots() -> Requests:
            """Made when all devices rest: after a stop, a round may have run until then."""
            found, held = rollouts.to_save(step)
            ages.update(found)
            others = [rank for rank in self._dispatcher.all_ranks if rank not in held]
            groups = [([rank], own) for rank, own in held.items()] + [(others, [])]
            return [(ranks, {"last": last, "answers": own}) for ranks, own in groups if ranks]

        updates = _merged((yield from _done(self._start("snapshot", snapshots))))

        def publish(written: Task) -> None:
            manifest = Manifest(
                step=step,
                state=state,
                updates=updates,
                files=_merged(written),
                begun=ages,
                sampling=sampling_keys(self._config),
                best=best,
            )
            self._start("publish", asdict(manifest), announce)

        def announce(_: Task) -> None:
            self._published = step
            if self._in_place:
                self._interval_began = time.monotonic()
            self._files.start(log.info, f"saved checkpoints/step-{step}")

        self.writing = self._start("write", {"step": step}, publish)

    def is_best(self, step: int) -> Generator[None, None, bool]:
        """Whether `checkpoint.keep_best` wants a checkpoint of the step that was just evaluated."""
        if not (metric := self._config.checkpoint.keep_best) or step == start_step(self._config):
            return False
        if step not in (yield from self._files.finish(self._scores, metric, step)):
            self._files.start(
                log.warning,
                f"checkpoint.keep_best={metric}: the evaluation after step {step} has no value of "
                f"that name, so the step is not kept. {self._folder.evaluations} has the names.",
            )
        best = yield from self._files.finish(self._find_best, step)
        return bool(best and best.step == step)

    def drop_former_best(self, step: int) -> Iterator[None]:
        """Where the new best was saved before its evaluation, that save has spared the former."""
        if step == self._published:
            best = yield from self._files.finish(self._find_best, step)
            keep = self._config.checkpoint.keep
            yield from self._files.finish(prune, self._folder.checkpoints, keep, best)

    def drop_start(self) -> None:
        """For a finished fork: one that saves nothing still has the checkpoint it began with."""
        remove(self._folder.checkpoints / START)
        with suppress(OSError):
            self._folder.checkpoints.rmdir()

    def export(self, step: int) -> Iterator[None]:
        written = yield from self._finish("export", checkpoint=f"step-{step}")
        yield from self._finish("publish_export", step=step, written=written)

    def _clear_drafts(self) -> None:
        for folder in (self._folder.checkpoints, self._folder.export):
            for draft in folder.glob(".draft-*"):
                shutil.rmtree(draft)

    def _scores(self, metric: str, step: int) -> dict[int, float]:
        """The metric so far. The step that the run began with has no checkpoint to keep."""
        folder = self._folder
        evaluations = Journal(folder.evaluations, range(step + 1), folder.superseded).records()
        first = start_step(self._config)
        return scores_of(metric, (line for line in evaluations if line["step"] > first))

    def _find_best(self, step: int) -> Best | None:
        """Among the checkpoints, the one being written, and one of `step`."""
        if not (metric := self._config.checkpoint.keep_best):
            return None
        scores = self._scores(metric, step)
        return best_checkpoint(self._folder, metric, scores, (self._begun, step))

    def _load(
        self, folder: Path, manifest: Manifest, rollouts: Rollouts, news: str
    ) -> Generator[None, None, tuple[int, dict[str, Any]]]:
        yield from self._finish("load", checkpoint=folder.name)
        self._files.start(log.info, news)
        yield from self._restore_answers(folder, manifest, rollouts)
        self._begun = self._published = manifest.step
        return manifest.step, manifest.state

    def _verify(self, folder: Path) -> Generator[None, None, Manifest]:
        manifest = yield from self._files.finish(read_manifest, folder)
        for name in (yield from self._finish("verify", checkpoint=folder.name)):
            raise DamagedError(f"{folder / name} fails its checksum.")
        return manifest

    def _restore_answers(
        self, folder: Path, manifest: Manifest, rollouts: Rollouts
    ) -> Iterator[None]:
        if dropped := manifest.dropped_answers(self._config):
            self._files.start(log.warning, dropped)
        elif manifest.begun:
            task = yield from _done(self._start("load_answers", {"checkpoint": folder.name}))
            for rank, done in task.completions.items():
                rollouts.restore(manifest.begun, rank, map(Advance._make, done.reply["advances"]))

    def _finish(self, job: str, **arguments: Any) -> Generator[None, None, dict[str, Any]]:
        return _merged((yield from _done(self._start(job, arguments))))

    def _start(
        self,
        job: str,
        arguments: dict[str, Any] | Callable[[], Requests],
        on_done: Callable[[Task], None] | None = None,
    ) -> Task:
        ranks = [MASTER] if job in _ON_MASTER else self._dispatcher.all_ranks
        task = Task(
            name=job,
            ranks=ranks,
            lanes=(Lane.COMPUTE, Lane.LINK) if job in _ON_DEVICES else ("disk",),
            job=job,
            requests=arguments if callable(arguments) else lambda: [(ranks, arguments)],
            on_done=on_done,
            expected_seconds=self._expected_seconds,
        )
        return self._dispatcher.add(task)


def _done(task: Task) -> Generator[None, None, Task]:
    while not task.done:
        yield
    return task


def _merged(task: Task) -> dict[str, Any]:
    """All ranks' replies in one dict."""
    return {k: v for rank in task.ranks for k, v in task.completions[rank].reply.items()}


def _set_aside(damaged: dict[Path, str]) -> None:
    for folder, fault in damaged.items():
        aside = folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}"))
        log.warning(f"{fault} It is set aside as {aside.name}.")
