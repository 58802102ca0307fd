"""Writes job scripts and submits them, through submitit."""

import math
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from conf.cluster_keys import Cluster, slurm_seconds
from conf.errors import InputError
from slurm import discovery, environment
from slurm.commands import SlurmError, ask

# Slurm looks at time limits twice a minute, and so may warn this much early.
_EARLY_SECONDS = 30
# A site's own option on the left replaces ours on the right, which sbatch would refuse beside it.
_RIVALS = {
    "gres": "gpus-per-node",
    "gpus": "gpus-per-node",
    "gpus-per-task": "gpus-per-node",
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "cpus-per-gpu": "cpus-per-task",
    "no-requeue": "requeue",
}
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE", "array": "SBATCH_ARRAY_INX"}


@dataclass(frozen=True, kw_only=True)
class Job:
    """A command that runs once, on the first node of an allocation of the cluster's devices."""

    name: str
    cluster: Cluster
    command: Sequence[str]
    # Gets slurm-JOB.out.
    logs: Path
    # As Slurm spells it.
    time: str
    memory_gb: float | None = None
    # The command gets SIGUSR2 no sooner than this long before the limit.
    warning_seconds: float = 0
    # Jobs that must succeed first, and jobs that must only have ended.
    after_success: Sequence[str] = ()
    after_end: Sequence[str] = ()
    # An array's indices, and the most of them that run at once.
    tasks: int | None = None
    at_once: int | None = None
    # Shown above the command.
    comment: str = ""


def time_for(cluster: Cluster, seconds: float) -> str:
    """A limit of this length, within the site's bounds."""
    if cluster.least_time:
        seconds = max(seconds, slurm_seconds(cluster.least_time))
    seconds = min([seconds, *(each.max_seconds for each in discovery.partitions_of(cluster))])
    if math.isinf(seconds):
        return "UNLIMITED"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}:{minutes:02}:00"


def memory_for(cluster: Cluster, wanted_gb: float, least_gb: float = 0) -> float:
    """What is wanted for a node, or as much of it as a node has."""
    sizes = [(node.memory_mb - 1) * 2**20 / 1e9 for node in discovery.nodes_for(cluster)]
    return max(least_gb, min(wanted_gb, max(sizes, default=wanted_gb)))


def with_cpus(cluster: Cluster) -> Cluster:
    """The cluster with `cpus_per_device` as a new job asks for it."""
    cpus = cluster.cpus_per_device
    if not cpus and cluster.device == "cuda":
        cpus = max(discovery.cpus_per_gpu(cluster) or 4, cluster.threads or 1)
    return replace(cluster, cpus_per_device=cpus or cluster.threads or 1)


def script(job: Job) -> str:
    with TemporaryDirectory() as folder:
        return _Executor(job, folder).script()


def check(job: Job) -> None:
    """Have Slurm judge the request, and queue nothing."""
    longest = max((p.max_seconds for p in discovery.partitions_of(job.cluster)), default=math.inf)
    # Slurm would queue this job for ever. Only a QOS can lift a partition's limit.
    if slurm_seconds(job.time) > longest and not job.cluster.qos:
        raise InputError(
            f"cluster.time={job.time} is over the partition's limit of "
            f"{time_for(job.cluster, longest)}. Use that: the run requeues until it is done."
        )
    with TemporaryDirectory() as folder:
        executor = _Executor(replace(job, logs=Path(folder)), folder)
        (path := Path(folder, "job.sh")).write_text(executor.script(), "utf-8", "surrogateescape")
        try:
            ask(*executor.sbatch("--test-only", str(path)))
        except SlurmError as error:
            if not ("not available" in str(error) and _may_wait_for_nodes(job.cluster)):
                raise _refusal(job, str(error)) from None


def submit(job: Job) -> str:
    """The new job's id."""
    job.logs.mkdir(parents=True, exist_ok=True)
    # sbatch keeps its own copy of the script, and submitit would read `%j` in a folder's name.
    with TemporaryDirectory() as folder:
        try:
            return _Executor(job, folder).submit_script()
        except FailedJobError as error:
            raise _refusal(job, str(error)) from None


def output_file(logs: Path, job: str) -> Path:
    """Slurm fills no id into a path that holds a backslash, so there the jobs share a file."""
    return logs / ("slurm.out" if "\\" in str(logs) else f"slurm-{job}.out")


def largest_array() -> int:
    return int(discovery.settings().get("MaxArraySize", 1001))


class _Executor(SlurmExecutor):
    """Runs a command line rather than a pickled function, so a job script says what it does."""

    _last_submission: ClassVar[float] = -math.inf

    def __init__(self, job: Job, folder: str) -> None:
        super().__init__(folder)
        self._job, self._options = job, _options(job)
        self.update_parameters(
            wckey=None,
            use_srun=False,
            stderr_to_stdout=True,
            setup=_setup(job),
            # Spelt as submitit spells its defaults, these replace them.
            additional_parameters={
                name.replace("-", "_"): value is True or _for_sbatch(value)
                for name, value in self._options.items()
            },
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run needs no Slurm.

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def submit_script(self) -> str:
        time.sleep(max(0, _Executor._last_submission + 1 - time.monotonic()))
        try:
            return self._submit_command(self._submitit_command_str).job_id
        finally:
            _Executor._last_submission = time.monotonic()

    def sbatch(self, *arguments: str) -> list[str]:
        """sbatch lets its variables win over a script's options, so those that clash are unset."""
        clashing = [
            _VARIABLES.get(name, "SBATCH_" + name.upper().replace("-", "_"))
            for name in self._options
        ]
        unset = [n for n in environment.inherited_from_a_job() + clashing if n in os.environ]
        added = [f"{name}={value}" for name, value in environment.checkout_path().items()]
        return ["env", *(f"--unset={name}" for name in unset), *added, "sbatch", *arguments]

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return self.sbatch(str(submission_file_path))

    @property
    def _submitit_command_str(self) -> str:
        comment = "".join(f"# {line}\n" for line in self._job.comment.splitlines())
        return f"{comment}exec {shlex.join(self._job.command)}"


def _may_wait_for_nodes(cluster: Cluster) -> bool:
    """`--test-only` refuses a job that needs nodes which are down, though sbatch would queue it."""
    nodes = discovery.nodes_for(cluster)
    return len(nodes) >= cluster.nodes and not all(node.usable for node in nodes)


def _options(job: Job) -> dict[str, Any]:
    cluster = with_cpus(job.cluster)
    memory_gb = job.memory_gb if cluster.memory_gb is None else cluster.memory_gb
    gpus = ":".join(filter(None, [cluster.gpu_type, str(cluster.devices_per_node)]))
    waits = {"afterok": job.after_success, "afterany": job.after_end}
    dependency = ",".join(":".join([kind, *jobs]) for kind, jobs in waits.items() if jobs)
    options = {
        "job-name": job.name,
        "nodes": cluster.nodes,
        "ntasks-per-node": cluster.devices_per_node,
        "cpus-per-task": cluster.cpus_per_device,
        "gpus-per-node": cluster.device == "cuda" and gpus,
        "mem": memory_gb and f"{math.ceil(memory_gb * 1e9 / 2**20)}M",
        "time": job.time,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "output": _output_pattern(job),
        "signal": f"B:USR2@{min(max(round(job.warning_seconds) - _EARLY_SECONDS, 5), 65535)}",
        "requeue": True,
        "export": "ALL",
        "dependency": dependency,
        # Otherwise a job whose parent failed stays in the queue for ever.
        "kill-on-invalid-dep": dependency and "yes",
        "array": job.tasks and f"0-{job.tasks - 1}%{job.at_once or job.tasks}",
    }
    for argument in cluster.sbatch_args:
        name, equals, value = argument[2:].partition("=")
        options.pop(_RIVALS.get(name, name), None)
        options[name] = value if equals else True
    for name, setting in options.items():
        if any(character in str(setting) for character in "\n\r\0"):
            raise InputError(f"sbatch's --{name} cannot hold a line break: {str(setting)!r}.")
    return {name: setting for name, setting in options.items() if setting}


def _output_pattern(job: Job) -> str:
    if "\\" in str(job.logs):
        return str(output_file(job.logs, "")).replace("\\", "\\\\")
    escaped = Path(str(job.logs).replace("%", "%%"))
    return str(output_file(escaped, "%A_%a" if job.tasks else "%j"))


def _for_sbatch(value: object) -> str:
    """submitit quotes as for a shell, and sbatch also reads a backslash inside quotes."""
    return str(value).replace("\\", "\\\\")


def _setup(job: Job) -> list[str]:
    # A warning that comes during the set-up must not end the shell.
    return ["trap '' USR2", *job.cluster.setup]


def _refusal(job: Job, message: str) -> InputError:
    shown = ("partition", "account", "qos", "constraint", "time", "nodes", "gpus-per-node", "mem")
    options = _options(job)
    asked = [
        f"--{n}={options[n]}" for n in (*shown, "ntasks-per-node", "cpus-per-task") if n in options
    ]
    return InputError(
        f"Slurm refuses the job: {' '.join(message.split())}\nIt asked for {' '.join(asked)}. "
        "Change the matching cluster.* keys; dry_run=true prints the whole script."
    )
