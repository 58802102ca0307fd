"""How the replicas of an ep group keep in step, though each has its own samples.

Every pass through a layer of experts is an all-to-all among them. So all run as many passes as the
one with the most, and recompute the same layers in each. A replica with nothing left runs an idle
pass: it has no tokens, and only serves its experts to the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

from search.plan.batching import Unit, balance, tokens_of

MicroBatches = Sequence[Sequence[Unit]]


class LockstepPass(NamedTuple):
    """One replica's micro-batch. An idle pass has no units."""

    units: Sequence[Unit]
    # The tokens of the group's longest micro-batch in this pass, which decide what it recomputes.
    longest: int


def spread(batches: MicroBatches, passes: int) -> MicroBatches:
    """A replica's micro-batches, cut anew into `passes`, the shortest first. Some may be empty.

    A pass takes as long as its slowest replica, so a few full ones would hold the others up.
    """
    if len(batches) == passes:
        return batches
    units = sorted((unit for batch in batches for unit in batch), key=lambda unit: unit.samples)
    even = balance(units, passes)
    if max(map(tokens_of, even)) > max(map(tokens_of, batches), default=0):
        return [*[()] * (passes - len(batches)), *batches]
    return sorted(even, key=tokens_of)


def in_lockstep(replicas: Sequence[MicroBatches]) -> list[list[LockstepPass]]:
    """The passes of each replica of one ep group, from the micro-batches that it would run alone.

    Ranks know only their own samples, and reach the same by `runtime/distributed/lockstep.py`.
    """
    passes = max(map(len, replicas))
    spread_out = [spread(batches, passes) for batches in replicas]
    longest = [max(map(tokens_of, together)) for together in zip(*spread_out, strict=True)]
    return [list(map(LockstepPass, batches, longest)) for batches in spread_out]
