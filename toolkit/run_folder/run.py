"""A run folder as the commands see it: whose it is, its jobs, and how they ended."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from conf.errors import InputError
from conf.files import FORMAT, write_atomically, write_document
from conf.secrets import redact, secrets
from runtime.checkpoint.manifest import latest_step
from runtime.checkpoint.start import START
from runtime.folder import Inputs, RunFolder, read_log_record
from runtime.stored import read_intact, read_record
from search.plan.plan import Plan, load_plan
from toolkit.run_folder.metrics import Line, read_journal

JobStage = Literal["profile", "search", "train"]
OutcomeState = Literal["running", "requeued", "stopped", "finished", "failed"]
# What the supervisor writes in a stop request of its own. Any other content is the user's wish.
_PAUSE = "pause\n"


class RunError(Exception):
    """A job failed. Commands print the message and exit with 1."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """The run's latest job. It is written before sbatch is called, and again with the id."""

    stage: JobStage
    # So that a copy of the folder does not take the job for its own.
    run_dir: str
    # Neither is set where the ranks run under the launch itself.
    name: str | None = None
    job: str | None = None
    # Slurm's name for the job's cluster.
    cluster: str | None = None
    # The profiling job that a search job waits for.
    after: str | None = None
    # The folder of the job's own output, where it is not the run's: an array's.
    logs: str | None = None
    workdir: str = field(default_factory=os.getcwd)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How the supervisor last left the run, in logs/supervisor.json."""

    state: OutcomeState
    message: str = ""
    details: str = ""
    # Starts of the ranks from the checkpoint of `step`.
    tries: int = 0
    step: int = 0

    @property
    def final(self) -> bool:
        return self.state not in ("running", "requeued")


class Run(RunFolder):
    """A run's folder, with the files that only the commands and the supervisor use."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(Path(path).expanduser().resolve())
        self.changes = self.path / "changes.jsonl"
        self.report = self.path / "report.html"
        self.train_log = self.logs / "train.log"
        self.profile_log = self.logs / "profile.log"
        self.launch_lock = self.logs / "launch.lock"
        self.supervisor_lock = self.logs / "supervisor.lock"
        self._submission = self.logs / "job.json"
        self._outcome = self.logs / "supervisor.json"

    @property
    def saved_step(self) -> int:
        return latest_step(self.checkpoints)

    def job_name(self, stage: str) -> str:
        return f"reshard-{stage}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:8]}"

    def is_written(self) -> bool:
        """Whether a launch has made this a run folder. Any one of its own files shows that."""
        return bool(self.stored_inputs() or "data.path" in self.load_sources() or self.saved_step)

    def is_launched(self) -> bool:
        return self.launch_lock.exists() or self.is_written()

    def check_is_ours(self) -> None:
        """Refuses a folder where a run would overwrite other files. They may lie beside its own."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"run_dir={self.path}: {nearest} is not a folder that you can write.")
        files = (self.config, self.plan, self.profile, self.inputs, self.sources, self.metrics)
        more = (self.evaluations, self.samples, self.eval_samples, self.trace, self.report)
        own = (self.save_record, self.kernels, self.changes)
        folders = (self.checkpoints, self.export, self.tensorboard)
        taken = [path for path in (*files, *more, *own) if path.exists()]
        taken += [path for path in folders if path.is_file() or any(path.glob("*"))]
        taken += [self.logs] if self.logs.is_file() else []
        # A fork gets its start, or a draft of that, before any other file.
        starts = (self.checkpoints / name for name in (START, f".draft-{START}"))
        is_fork = any(any(start.glob("rank-*.safetensors")) for start in starts)
        if taken and not (self.is_written() or is_fork):
            raise InputError(
                f"run_dir={self.path} is not a run's folder, and holds "
                f"{', '.join(path.name for path in taken)}, which a run would overwrite. "
                "Choose a new or empty folder."
            )

    def record(self, stage: JobStage, **details: Any) -> None:
        submission = Submission(stage=stage, run_dir=str(self.path), **details)
        write_document(self._submission, asdict(submission))

    def submission(self) -> Submission | None:
        saved = read_log_record(self._submission, Submission)
        return saved if saved and saved.run_dir == str(self.path) else None

    def workdir(self) -> str | None:
        """Where the run was last launched from, also if its folder has moved since."""
        saved = read_log_record(self._submission, Submission)
        return saved.workdir if saved else None

    def save_outcome(self, outcome: Outcome) -> None:
        message, details = (redact(text, secrets()) for text in (outcome.message, outcome.details))
        write_document(self._outcome, asdict(replace(outcome, message=message, details=details)))

    def outcome(self) -> Outcome | None:
        return read_log_record(self._outcome, Outcome)

    def has_ended(self) -> bool:
        """Whether the supervisor has left a final outcome. Its job may still be in the queue."""
        return bool((outcome := self.outcome()) and outcome.final)

    def forget_ending(self) -> None:
        """Deletes how the last training ended, which must not pass for the end of the next."""
        if (submission := self.submission()) and submission.stage == "train":
            self._submission.unlink()
        self._outcome.unlink(missing_ok=True)
        self.stop_request.unlink(missing_ok=True)

    def request_stop(self) -> None:
        write_atomically(self.stop_request, "stop\n")

    def request_pause(self) -> None:
        """Have the ranks save and end, without taking back the user's own request."""
        with suppress(OSError), self.stop_request.open("x") as file:
            file.write(_PAUSE)

    def user_wants_stop(self) -> bool:
        try:
            return self.stop_request.read_text(errors="replace") != _PAUSE
        except OSError:  # It is asked again and again.
            return False

    def read_metrics(self) -> list[dict[str, Any]]:
        return list(read_journal(self.metrics))

    def stored_inputs(self) -> Inputs | None:
        return read_record(self.inputs, Inputs)

    def stored_plan(self) -> Plan | None:
        return read_intact(self.plan, load_plan)

    def comparable_evaluations(self) -> list[Line]:
        """The latest evaluation, and those before it with the same rows, sampling and rewards."""
        lines = list(read_journal(self.evaluations))
        first = self.comparable_from(lines[-1]["step"]) if lines else 0
        return [line for line in lines if line["step"] >= first]

    def note_changes(self, step: int, changes: Sequence[str]) -> None:
        """Records what differs after `step`, for status and the report."""
        known = {(line["step"], line.get("change")) for line in read_journal(self.changes)}
        for text in (text for text in changes if (step, text) not in known):
            with self.changes.open("a", encoding="utf-8") as file:
                print(json.dumps({"step": step, "change": text, "format": FORMAT}), file=file)


def new_run_dir(label: str) -> str:
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def existing_run(path: str) -> Run:
    run = Run(path)
    if not run.is_launched():
        raise InputError(f"{path} is not a run's folder. Give the run_dir of a launch.")
    return run


def tail(log: Path, lines: int = 20) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16384))
            text = redact(file.read().decode(errors="replace"), secrets())
            return "\n".join(text.splitlines()[-lines:])
    except OSError:
        return ""
