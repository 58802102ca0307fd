"""The `cluster` keys: the devices, and how to get them."""

import math
import re
from dataclasses import dataclass

from conf.errors import InputError
from conf.keys import Tag, key


@dataclass(frozen=True, kw_only=True)
class Cluster:
    launcher: str = key("local", Tag.PROFILE, choices=("local", "slurm"))
    """How ranks start."""
    nodes: int = key(1, Tag.REPLAN | Tag.PROFILE, min=1)
    """Nodes. A run has at most 16,384 devices."""
    devices_per_node: int = key(1, Tag.REPLAN | Tag.PROFILE, min=1)
    """Devices on each node; one rank each."""
    device: str = key("cpu", Tag.REPLAN | Tag.PROFILE, choices=("cpu", "cuda"))
    """The kind of device."""
    hardware: str | None = key(None, Tag.REPLAN | Tag.PROFILE)
    """The GPU's model, for `profile=datasheet` and the cache."""
    device_memory_gb: float | None = key(None, Tag.REPLAN, above=0)
    """Memory of one device, in GB of 10^9 bytes. Unset: the profile's."""
    host_memory_gb: float | None = key(None, Tag.REPLAN, above=0)
    """Host memory of one node, which plans must fit in. Unset: as Slurm or this machine says, or
    2,000 for GPUs that are only named."""
    threads: int | None = key(None, Tag.REPLAN | Tag.PROFILE, min=1)
    """Compute threads of a rank. Unset: its share of the cores."""
    allocation: str = key("auto", Tag.JOB | Tag.SLURM, choices=("auto", "new", "current"))
    """Submit new jobs, or run as steps of the current one."""
    partition: str | None = key(None, Tag.PROFILE | Tag.SLURM)
    """Slurm's partition."""
    account: str | None = key(None, Tag.JOB | Tag.SLURM)
    """Slurm's account."""
    qos: str | None = key(None, Tag.JOB | Tag.SLURM)
    """Slurm's quality of service."""
    constraint: str | None = key(None, Tag.PROFILE | Tag.SLURM)
    """Slurm's constraint on node features."""
    gpu_type: str | None = key(None, Tag.PROFILE | Tag.SLURM | Tag.CUDA)
    """Slurm's name for the GPUs, where a site wants it."""
    gpu_gres: bool | None = key(None, Tag.SLURM)
    """Whether Slurm hands out GPUs; if not, jobs take whole nodes. Unset: as Slurm says."""
    time: str | None = key(None, Tag.JOB | Tag.SLURM)
    """The time limit of one job, as Slurm spells it. Unset: predicted, and at most a day."""
    least_time: str | None = key(None, Tag.JOB | Tag.SLURM)
    """No job asks for less time than this."""
    cpus_per_device: int | None = key(None, Tag.PROFILE, min=1)
    """CPUs asked for each rank. Unset: its threads, or a GPU's share of a node."""
    memory_gb: float | None = key(None, Tag.JOB | Tag.SLURM, min=0)
    """Host memory asked for each node, which plans must fit in; 0 sends no request. Unset:
    predicted."""
    mpi: str | None = key(None, Tag.JOB | Tag.SLURM)
    """The plugin for `srun --mpi`. Unset: to suit the MPI library."""
    sbatch_args: list[str] = key([], Tag.SLURM)
    """Further options for sbatch, each as `--name=value`."""
    srun_args: list[str] = key([], Tag.SLURM)
    """Further arguments for srun, such as pyxis's."""
    setup: list[str] = key([], Tag.SLURM)
    """Shell lines at the top of each job script, such as `module load`."""
    prefix: list[str] = key([], Tag.PROFILE)
    """A command that wraps each rank, such as `apptainer exec IMAGE`."""
    python: str | None = key(None, Tag.FREE)
    """The ranks' interpreter, as in a container. Unset: the job's."""
    job_python: str | None = key(None, Tag.SLURM)
    """The jobs' interpreter, where the nodes cannot run this one. Unset: this one."""
    env: dict[str, str] = key({}, Tag.PROFILE)
    """Variables for the ranks, such as NCCL's. Never secrets."""
    host_suffix: str = key("", Tag.FREE)
    """Appended to rank 0's hostname to reach it on the fast network."""
    gpu_index: int | None = key(None, Tag.CUDA)
    """The CUDA device of every rank, where Slurm binds one a task. Unset: its local rank."""
    search_job: bool = key(False, Tag.JOB | Tag.SLURM)
    """Search in a small job that follows the profiling job, so that you can log out."""
    search_partition: str | None = key(None, Tag.JOB | Tag.SLURM)
    """That job's partition. Unset: `cluster.partition`."""
    warning_seconds: int | None = key(None, Tag.JOB, min=1)
    """Save and requeue this long before the time limit. Unset: predicted."""
    max_tries: int = key(4, Tag.JOB, min=1)
    """Starts in a row with no new checkpoint before a run fails."""
    poll_seconds: float = key(60.0, Tag.JOB, above=0)
    """The longest pause between questions to Slurm."""

    def __post_init__(self) -> None:
        for name in ("time", "least_time"):
            if (text := getattr(self, name)) is not None:
                slurm_seconds(text, f"cluster.{name}")
        for option in self.sbatch_args:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option):
                raise InputError(
                    f"cluster.sbatch_args holds {option!r}. Write each as --name or --name=value."
                )

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def rank_python(self) -> str | None:
        """The ranks' interpreter; None for the one that runs this."""
        return self.python or (self.job_python if self.launcher == "slurm" else None)


def slurm_seconds(text: str, name: str = "time") -> float:
    """A time as Slurm reads it, rounded up to minutes as Slurm does. No limit is infinity."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return math.inf
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)):
        raise InputError(
            f"{name}={text} is not a time for Slurm. Write minutes (90), minutes:seconds (30:00), "
            "hours:minutes:seconds (12:00:00), days-hours (2-12) or days-hours:minutes[:seconds]."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(math.prod, zip(parts, units, strict=False)))
    return math.ceil(seconds / 60) * 60 or math.inf
