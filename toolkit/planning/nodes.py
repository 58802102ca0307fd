"""What the job's nodes have, for the planner: as Slurm or this machine says, or as is usual."""

import os

from conf.cluster_keys import Cluster
from conf.schema import Config
from profiler import cache
from search.costs import constants
from search.costs.datasheet import machine_memory_gb
from search.estimate.problem import ASSUMED_HOST, GB, HostLimit, NodeSize
from slurm import discovery, request

_USUAL = NodeSize(memory=ASSUMED_HOST, devices=constants.NODE_DEVICES)


def node_size(config: Config, *, launching: bool) -> NodeSize:
    """`toolkit.plan` may ask about hardware that is not here, whose nodes are then the usual."""
    if not launching and _is_elsewhere(config):
        return _USUAL
    if config.cluster.launcher == "slurm":
        return _from_slurm(config.cluster)
    memory = HostLimit(machine_memory_gb(), "this machine")
    if held := granted_gb():
        memory = min(memory, HostLimit(held, "the Slurm job that this runs in"))
    return NodeSize(memory=memory, one_machine=True, devices=_USUAL.devices)


def _is_elsewhere(config: Config) -> bool:
    cuda = config.cluster.device == "cuda"
    if config.profile != "auto":
        return cuda or config.profile != "datasheet"
    return cuda and config.cluster.launcher == "local" and not cache.known(config)


def _from_slurm(cluster: Cluster) -> NodeSize:
    """Of unlike nodes, the job can have the largest."""
    nodes = discovery.nodes_for(cluster)
    sizes = sorted(filter(None, (_gb(node.memory_mb) for node in nodes)), reverse=True)
    memory, kind = _USUAL.memory, request.gpu_type(cluster)
    if (held := granted_gb()) and (job := discovery.current_allocation(cluster)):
        memory = HostLimit(held, f"job {job}")
    elif sizes:
        memory = HostLimit(sizes[: cluster.nodes][-1], "Slurm")
    gpus = [discovery.gpus_of(node, kind) for node in nodes if cluster.device == "cuda"]
    return NodeSize(memory=memory, devices=max(gpus, default=0) or _USUAL.devices)


def granted_gb() -> float:
    """A node's memory in the Slurm job that this runs in; 0 where Slurm does not say."""
    return _gb(int(os.environ.get("SLURM_MEM_PER_NODE") or 0))


def _gb(megabytes: int) -> float:
    """0 for Slurm's default of 1 MB, which a site leaves if it does not account for memory."""
    return megabytes * 2**20 / GB if megabytes > 1 else 0.0
