"""A run folder's files, and what a job and its supervisor tell each other through them."""

import shlex
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from conf.errors import InputError
from conf.files import read_document, write_document
from runtime.stored import read_record
from search.plan.model.lora import Lora
from search.plan.model.reading import read_spec
from search.plan.model.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class ToolInputs:
    # The tools' JSON schemas, as the prompts have them.
    schemas: list[dict[str, Any]]
    # The most tokens in a prompt with its observation, and what `reset` added in a trial.
    prompt_room: int
    observation_tokens: int = 0
    # The environment's name, if it has `get_reward`.
    reward: str | None = None


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the launch found on the login node, so that the job needs no network."""

    # Each model's folder.
    models: dict[str, str]
    # The models whose weights are random, not read.
    random_weights: list[str] = field(default_factory=list)
    # Folders of tokenized rows.
    data: str
    eval_data: str | None = None
    # For each entry on the Hub, the one that names the commit that was fetched.
    hub_data: dict[str, str] = field(default_factory=dict)
    # The reward model's tokenizer is not the actor's.
    retokenize: bool = False
    end_tokens: list[int] = field(default_factory=list)
    # The tokenizer's size, where a run samples and a model's vocabulary is padded beyond it.
    used_vocab: int | None = None
    # The models whose config ties the head to the embedding, and whose files hold another head.
    untied: list[str] = field(default_factory=list)
    # The seed of random weights, where it is not the run's: a fork keeps its source's.
    weights_seed: int | None = None
    # The models with LoRA, and the folders of the PEFT adapters that some of them start from.
    lora: dict[str, Lora] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    tools: ToolInputs | None = None

    @property
    def environment_reward(self) -> str | None:
        return self.tools.reward if self.tools else None

    def spec(self, model: str, *, scores: bool) -> ModelSpec:
        spec = read_spec(Path(self.models[model]), scores=scores)
        tied = spec.tied and model not in self.untied
        spec = spec.with_head(tied=tied, used_vocab=self.used_vocab)
        return spec.with_lora(self.lora[model]) if model in self.lora else spec


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a rank gave up. A restart may cure every kind but `error`."""

    kind: Literal["error", "crash", "hang", "lost_peer"]
    rank: int
    message: str
    traceback: str = ""
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The master's latest state. `stopped` follows a request or a signal, and a checkpoint."""

    state: Literal["running", "stopped", "finished"]
    step: int
    step_seconds: float | None = None
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class SaveRecord:
    """What the run has saved, so that a loss is not taken for work that is yet to be done."""

    checkpoint_step: int = 0
    finished_step: int = 0
    # A run of no steps has ended its evaluation.
    evaluated: bool = False
    # 0 where the files under `export/` are not known to be replaceable.
    export_step: int = 0
    # Each file's `bytes` and `crc32`, by its path under `export/`.
    export_files: dict[str, dict[str, int]] = field(default_factory=dict)
    # From each of these steps on, the run is evaluated otherwise: other rows, sampling or rewards.
    evaluation_changes: list[int] = field(default_factory=list)


class RunFolder:
    """The paths of a run's files, and typed access to the small ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.plan = path / "plan.yaml"
        self.profile = path / "profile.json"
        self.inputs = path / "inputs.json"
        self.sources = path / "sources.json"
        self.save_record = path / "saved.json"
        self.kernels = path / "kernels.json"
        self.metrics = path / "metrics.jsonl"
        self.evaluations = path / "eval.jsonl"
        self.samples = path / "samples.jsonl"
        self.eval_samples = path / "eval_samples.jsonl"
        self.trace = path / "trace.json"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.export = path / "export"
        # What a resumed run would otherwise have overwritten.
        self.superseded = path / "superseded"
        self.logs = path / "logs"
        self.progress = self.logs / "progress.json"
        # The master touches it every few seconds.
        self.heartbeat = self.logs / "heartbeat"
        # While this file exists, the master saves at the nearest step and ends the job.
        self.stop_request = self.logs / "stop-request"

    @property
    def resume_command(self) -> str:
        return f"python -m toolkit.launch --resume {shlex.quote(str(self.path))}"

    def save_inputs(self, inputs: Inputs) -> None:
        write_document(self.inputs, asdict(inputs))

    def load_inputs(self) -> Inputs:
        if inputs := read_record(self.inputs, Inputs):
            return inputs
        raise InputError(
            f"{self.inputs} is missing or damaged. `{self.resume_command}` writes it again."
        )

    def load_sources(self) -> dict[str, str]:
        """Fingerprints of what the run reads; none if the file is missing or damaged."""
        return read_record(self.sources, dict[str, str]) or {}

    def load_save_record(self) -> SaveRecord | None:
        return read_record(self.save_record, SaveRecord)

    def note_saved(self, **news: Any) -> None:
        write_document(self.save_record, asdict(self.load_save_record() or SaveRecord()) | news)

    def comparable_from(self, step: int) -> int:
        """The first step whose held-out scores compare with this step's."""
        changes = (self.load_save_record() or SaveRecord()).evaluation_changes
        return max((each for each in changes if each <= step), default=0)

    def export_sizes(self) -> dict[str, int]:
        """The sizes of the exported models' files, by their paths under `export/`."""
        files = sorted(path for path in self.export.glob("[!.]*/**/*") if path.is_file())
        return {str(path.relative_to(self.export)): path.stat().st_size for path in files}

    def kernel_warnings(self) -> list[str]:
        """What the latest job said about kernels that it could not use."""
        with suppress(InputError):
            return read_document(self.kernels).get("warnings", [])
        return []

    def save_progress(self, progress: Progress) -> None:
        write_document(self.progress, asdict(progress))

    def load_progress(self) -> Progress | None:
        return read_log_record(self.progress, Progress)

    def save_failure(self, failure: Failure) -> None:
        write_document(self.logs / f"failure-{failure.rank}.json", asdict(failure))

    def first_failure(self) -> Failure | None:
        """The cause, rather than the ranks that then lost their peer."""
        paths = []
        with suppress(OSError):
            paths = list(self.logs.glob("failure-*.json"))
        failures = [each for path in paths if (each := read_log_record(path, Failure))]
        return min(failures, key=lambda each: (each.kind == "lost_peer", each.time), default=None)

    def clear_failures(self) -> None:
        for path in self.logs.glob("failure-*.json"):
            path.unlink()


def read_log_record(path: Path, kind: Any) -> Any:
    """A record from `logs/`. Nothing there is needed, so an unreadable file counts as absent."""
    with suppress(InputError):
        return read_record(path, kind)
    return None
