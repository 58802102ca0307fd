"""What a cluster has, and which allocation we are in. What Slurm hides is unknown: no entries."""

import os
from contextlib import suppress
from functools import cache

from conf.cluster_keys import Cluster
from conf.errors import InputError
from slurm import clusters, parsers, request
from slurm.commands import SlurmError, ask
from slurm.features import satisfies
from slurm.parsers import Allocation, Node, Partition


@cache
def partitions(on: str | None = None) -> list[Partition]:
    return parsers.parse_partitions(_unless_private("scontrol", "show", "partition", on=on))


@cache
def nodes(on: str | None = None) -> list[Node]:
    """One entry for each node and partition."""
    text = _unless_private("sinfo", "--Node", "--format=%N|%c|%m|%G|%P|%T|%f", on=on)
    return parsers.parse_sinfo(text)


def settings(cluster: Cluster) -> dict[str, str]:
    """The cluster's slurm.conf. No site hides it, so a SlurmError means Slurm is out of reach."""
    return clusters.settings(request.other_cluster(cluster))


def setting(cluster: Cluster, name: str) -> str | None:
    """One value of slurm.conf; None where Slurm does not answer, as in a dry run at home."""
    with suppress(SlurmError):
        return settings(cluster).get(name)
    return None


@cache
def mpi_plugins() -> list[str]:
    return parsers.parse_mpi_plugins(ask("srun", "--mpi=list"))


def partitions_of(cluster: Cluster) -> list[Partition]:
    """The partitions that a job may land in, as far as Slurm tells."""
    named = request.option(cluster, "partition").split(",")
    with suppress(SlurmError):
        known = partitions(request.other_cluster(cluster))
        return [each for each in known if each.name in named or (named == [""] and each.default)]
    return []


def nodes_for(cluster: Cluster) -> list[Node]:
    """The nodes that could take the job, as far as Slurm tells."""
    names = {each.name for each in partitions_of(cluster)}
    constraint = request.option(cluster, "constraint")
    found = {
        node.name: node
        for node in (_known_nodes(cluster) if names else [])
        if names.intersection(node.partitions) and satisfies(node.features, constraint)
    }
    if cluster.device != "cuda" or not has_gpu_gres(cluster):
        return list(found.values())
    kind = request.gpu_type(cluster)
    return [node for node in found.values() if gpus_of(node, kind) >= cluster.devices_per_node]


def has_gpu_gres(cluster: Cluster) -> bool:
    """Whether Slurm hands out GPUs. Some sites hand out whole nodes, and it knows of none."""
    if cluster.gpu_gres is not None:
        return cluster.gpu_gres
    if known := _known_nodes(cluster):
        return any(node.gpus for node in known) or _gpus_out_of_sight(cluster)
    return "gpu" in (setting(cluster, "GresTypes") or "gpu").split(",")


def cpus_per_gpu(cluster: Cluster) -> int | None:
    """A GPU's share of the leanest node that could take the job."""
    kind = request.gpu_type(cluster)

    def gpus(node: Node) -> int:
        return max(gpus_of(node, kind), gpus_of(node, ""), cluster.devices_per_node)

    if not (leanest := min(nodes_for(cluster), key=lambda n: n.cpus / gpus(n), default=None)):
        return None
    return (_usable_cpus(leanest.name, request.other_cluster(cluster)) // gpus(leanest)) or 1


def gpus_of(node: Node, kind: str) -> int:
    return node.gpus.get(kind, 0) if kind else sum(node.whole_gpus.values())


def _gpus_out_of_sight(cluster: Cluster) -> bool:
    """Whether GPUs may be where sinfo is blind: in hidden partitions, or on powered-down nodes."""
    names = {each.name for each in partitions_of(cluster)}
    seen = any(names.intersection(node.partitions) for node in _known_nodes(cluster))
    return not seen and "gpu" in (setting(cluster, "GresTypes") or "")


def _known_nodes(cluster: Cluster) -> list[Node]:
    with suppress(SlurmError):
        return nodes(request.other_cluster(cluster))
    return []


@cache
def _usable_cpus(node: str, on: str | None) -> int:
    """A node's CPUs for jobs. sinfo also counts the cores that a site keeps for the system."""
    return parsers.parse_usable_cpus(ask("scontrol", "show", "node", node, on=on))[0]


def _unless_private(*command: str, on: str | None) -> str:
    try:
        return ask(*command, on=on)
    except SlurmError as error:
        if "permission denied" in str(error):
            return ""
        raise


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
    text = ask("scontrol", "--details", "show", "job", job, on=clusters.of_job(None))
    # The last task of an array has the array's own id, and is listed with its siblings.
    return parsers.parse_allocation(text[max(0, text.find(f"JobId={job} ")) :])


def _why_not(job: str, cluster: Cluster) -> str | None:
    try:
        held = _allocation(job)
    except SlurmError as error:
        return f"Slurm says of job {job}: {error}"
    if not held.running:
        return f"job {job} is not running"
    if held.nodes < cluster.nodes:
        return f"job {job} has {held.nodes} nodes, and the run needs {cluster.nodes}"
    needs = {"CPUs": (held.cpus, cluster.cpus_per_device or cluster.threads or 1)}
    if cluster.device == "cuda" and has_gpu_gres(cluster):
        needs = {"GPUs": (held.gpus, 1)} | needs
    for unit, (count, each) in needs.items():
        if count // held.nodes < (needed := cluster.devices_per_node * each):
            return f"job {job} has {count // held.nodes} {unit} a node, and the run needs {needed}"
    return None
