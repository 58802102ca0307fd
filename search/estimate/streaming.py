"""The time that a host optimizer adds to a train call."""

from search.costs import constants as const
from search.costs.shard_sizes import shard_elements
from search.estimate.stages import StageCosts
from search.plan.sizes import staged_weights


def streaming_seconds(stages: StageCosts) -> float:
    """In each update, the fullest rank's state goes to the device and back, a chunk at a time."""
    problem, rates, train = stages.problem, stages.profile.rates, stages.problem.config.train
    owned = float(shard_elements(stages.spec, stages.layout).owned.max())
    size = owned * stages.profile.state_bytes
    # Each layer's bucket ends in a short chunk.
    chunks = owned / staged_weights(owned, problem.sizes) + stages.layers[0]
    launching = chunks * const.STAGING_KERNELS * rates.kernel_seconds
    each = size / (rates.streaming or rates.host / 2) + launching
    return float(each * train.minibatches * train.epochs)
