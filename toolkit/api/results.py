"""What `toolkit.run` and `toolkit.estimate` return. Fields are named as in `json=true`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CallEstimate:
    """Where one call of the algorithm runs, its parallel layout, and its predicted time."""

    first_device: int
    dp: int
    tp: int
    pp: int
    # Of the dp replicas, so many share the experts.
    ep: int = 1
    seconds: float


@dataclass(frozen=True, kw_only=True)
class PlanEstimate:
    """A plan with its predicted time and memory."""

    step_seconds: float
    steps: int
    hours: float
    gpu_hours: float
    nodes: int
    devices: int
    # Of the fullest device, and what a device has.
    peak_memory_gb: float
    device_memory_gb: float
    host_memory_gb_per_node: float
    # The most that checkpoints and exports take.
    disk_gb: float
    calls: Mapping[str, CallEstimate]
    # Step times of the baseline plans; None where one does not fit.
    heuristic_step_seconds: float | None = None
    uniform_step_seconds: float | None = None
    split_step_seconds: float | None = None
    lower_bound_seconds: float
    # `measured` or `datasheet`.
    profile: str
    # What the reader must know to trust the figures.
    notes: tuple[str, ...]
    # All that `toolkit.plan json=true` prints.
    summary: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """A run's state and metrics at the time that its launch returned."""

    run_dir: Path
    # As `toolkit.status` shows it, or `dry_run`.
    state: str
    step: int = 0
    steps: int | None = None
    checkpoint_step: int = 0
    # The step that `checkpoint.keep_best` has kept.
    best_step: int | None = None
    # The Slurm job's id.
    job: str | None = None
    # Why the run failed or stopped, and the traceback or the log's end.
    message: str = ""
    details: str = field(default="", repr=False)
    first_reward: float | None = None
    last_reward: float | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    # Each exported model's folder, once the run has finished.
    export: Mapping[str, Path] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The lines of metrics.jsonl and eval.jsonl.
    metrics: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)
    evaluations: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)
    # Of a dry run: the job script, and the plan if there is a profile to make one from.
    script: str | None = field(default=None, repr=False)
    plan: PlanEstimate | None = field(default=None, repr=False)
    # All that `toolkit.launch json=true` prints.
    summary: Mapping[str, Any] = field(repr=False)
