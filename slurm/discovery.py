"""What this cluster has, and which allocation we are in."""

import os
from functools import cache

from conf.cluster_keys import Cluster
from conf.errors import InputError
from slurm import parsing
from slurm.commands import SlurmError, ask
from slurm.parsing import Allocation, Node, Partition


@cache
def partitions() -> list[Partition]:
    return parsing.parse_partitions(ask("scontrol", "show", "partition"))


@cache
def nodes() -> list[Node]:
    """One entry for each node and partition."""
    return parsing.parse_sinfo(ask("sinfo", "--Node", "--format=%N|%c|%m|%G|%P|%T"))


@cache
def settings() -> dict[str, str]:
    return parsing.parse_settings(ask("scontrol", "show", "config"))


@cache
def mpi_plugins() -> list[str]:
    return parsing.parse_mpi_plugins(ask("srun", "--mpi=list"))


def partitions_of(cluster: Cluster) -> list[Partition]:
    """Those that a job may land in; none where Slurm does not answer, as in a dry run at home."""
    named = (cluster.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
    try:
        return [
            each for each in partitions() if each.name in named or (named == [""] and each.default)
        ]
    except SlurmError:
        return []


def nodes_for(cluster: Cluster) -> list[Node]:
    """Those that could take the job."""
    names = {each.name for each in partitions_of(cluster)}
    gpus = cluster.devices_per_node if cluster.device == "cuda" else 0
    return [
        node
        for node in (nodes() if names else [])
        if names.intersection(node.partitions) and sum(node.gpus.values()) >= gpus
    ]


def cpus_per_gpu(cluster: Cluster) -> int | None:
    """A GPU's share of the leanest node that could take the job."""
    leanest = min(nodes_for(cluster), key=lambda n: n.cpus / sum(n.gpus.values()), default=None)
    return _usable_cpus(leanest.name) // sum(leanest.gpus.values()) if leanest else None


@cache
def _usable_cpus(node: str) -> int:
    """sinfo also counts the cores that a site keeps for the system."""
    return parsing.parse_nodes(ask("scontrol", "show", "node", node))[0].cpus


def current_allocation(cluster: Cluster) -> str | None:
    """The id of the job whose steps the ranks should be, if `cluster.allocation` says so."""
    if cluster.launcher != "slurm" or cluster.allocation == "new":
        return None
    job = os.environ.get("SLURM_JOB_ID")
    problem = _why_not(job, cluster) if job else "this is not inside a Slurm job"
    if problem and cluster.allocation == "current":
        raise InputError(
            f"cluster.allocation=current, but {problem}. Ask sbatch or salloc for enough, lower "
            "cluster.nodes or cluster.devices_per_node, or set cluster.allocation=new."
        )
    return None if problem else job


@cache
def _allocation(job: str) -> Allocation:
    text = ask("scontrol", "--details", "show", "job", job)
    # The last task of an array has the array's own id, and is listed with its siblings.
    return parsing.parse_allocation(text[max(0, text.find(f"JobId={job} ")) :])


def _why_not(job: str, cluster: Cluster) -> str | None:
    try:
        held = _allocation(job)
    except SlurmError as error:
        return f"Slurm says of job {job}: {error}"
    if not held.running:
        return f"job {job} is not running"
    if held.nodes < cluster.nodes:
        return f"job {job} has {held.nodes} nodes, and the run needs {cluster.nodes}"
    count, unit, each = held.cpus, "CPUs", cluster.threads or 1
    if cluster.device == "cuda":
        count, unit, each = held.gpus, "GPUs", 1
    if count // held.nodes < (needed := cluster.devices_per_node * each):
        return f"job {job} has {count // held.nodes} {unit} a node, and the run needs {needed}"
    return None
