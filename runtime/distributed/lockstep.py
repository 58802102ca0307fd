"""The replicas of an ep group agree on what to run, by the rule of `search/plan/lockstep.py`."""

from collections.abc import Sequence

from runtime.distributed.mesh import Mesh
from search.plan.batching import tokens_of
from search.plan.lockstep import LockstepPass, MicroBatches, spread


def largest(mesh: Mesh, counts: Sequence[int]) -> Sequence[int]:
    """Each count's largest value in the ep group. All its ranks must ask; at ep > 1 the host waits.

    All ranks of a replica have the same counts, so each of their ep groups finds the same.
    """
    if mesh.ep.size == 1 or not counts:
        return counts
    found = mesh.ep.all_gather(mesh.device.tensor(counts)).amax(0)
    # On meta tensors, one replica stands for all.
    return counts if found.is_meta else found.tolist()


def agree_on_passes(mesh: Mesh, batches: MicroBatches) -> list[LockstepPass]:
    """This replica's part of `in_lockstep`."""
    [passes] = largest(mesh, [len(batches)])
    batches = spread(batches, passes)
    return list(map(LockstepPass, batches, largest(mesh, list(map(tokens_of, batches)))))
