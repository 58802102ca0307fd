"""The price of reward functions: the busiest node's work, and what generation leaves of it."""

from math import ceil
from sys import float_info

import numpy as np

from conf.schema import Config
from search.costs import constants as const
from search.estimate.problem import Problem
from search.plan.graph import Call, Kind
from search.plan.scorers import ANSWER_CHECKERS, Scorers
from search.plan.workload import LEVELS


def call_samples(config: Config, call: Call) -> int:
    """The samples in one call of a function: the most, if the functions differ."""
    reward = config.reward
    functions = reward.fn if isinstance(reward.fn, list) else [reward.fn]
    if all(each in ANSWER_CHECKERS for each in functions):
        return 1
    return min(reward.prompts_per_call, config.rows_per_step) * call.samples_per_row


def busy_workers(config: Config, call: Call) -> int:
    """The processes that would work side by side if one node scored the whole step."""
    calls = ceil(config.rows_per_step * call.samples_per_row / call_samples(config, call))
    return min(config.reward.workers, calls)


class ScoringPrice:
    """One score call. Its action lasts as long as the work that is left when generation ends."""

    def __init__(self, problem: Problem, call: Call) -> None:
        config, overheads = problem.config, problem.profile.overheads
        scorers, size = Scorers.of(config), call_samples(config, call)
        each = problem.calibration.sample_seconds.get(call.name, const.HOST_TEXT_SECONDS)
        if (given := config.workload.reward_seconds) is not None:
            each = const.HOST_TEXT_SECONDS + given
        rows = np.bincount(scorers.places(range(config.rows_per_step))).max()
        calls, workers = int(rows) * call.samples_per_row / size, config.reward.workers
        self._one_call = size * each * busy_workers(config, call)
        # The pool's time. Calls go in waves, and a last one that is not full ends sooner.
        self.work = self._one_call * min(ceil(calls / workers), (calls - 1) / workers + 1)
        # To the pool's processes is one more trip, and so is from other nodes to the last rank.
        trips = 2 + (len(scorers.ranks) > 1)
        count = problem.samples(call).count
        self._overhead = trips * overheads.action_seconds + count * overheads.sample_seconds
        writer = problem.graph.calls.get(problem.graph.writers.get(call.response, ""))
        early = writer and writer.kind is Kind.GENERATE and config.reward.start_early
        # The generate call beside which it starts.
        self.beside = writer.name if writer and early else None
        self._backlog, self._time_left = _arrivals(problem, call, size)

    def seconds(self, round_seconds: float) -> float:
        """If the pool has `round_seconds` of the round that ends the step's answers."""
        if not self.beside:
            return self._overhead + self.work
        left = (self.work * self._backlog - round_seconds * self._time_left).max()
        # Calls come whole and at uneven times, which costs about one more.
        return self._overhead + min(self.work, float(left) + self._one_call)

    @property
    def least_seconds(self) -> float:
        """After however long a round."""
        return self.seconds(float_info.max)


def _arrivals(problem: Problem, call: Call, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each quantile of the answers' lengths: the share of calls that wait for an answer so
    long, and the share of the round that is still to run when it ends.

    It errs on the late side. A round's time is taken to follow its tokens, with all prefill first
    and as dear as decoding, though a tail of few answers takes longer than that. An answer that
    ended in an earlier round counts as ending at this one's start.
    """
    samples, staleness = problem.samples(call), problem.graph.staleness
    lengths = samples.responses.quantiles
    backlog = 1 - (np.searchsorted(lengths, lengths) / len(LEVELS)) ** size
    limit = max(problem.config.generation.max_new_tokens, int(lengths[-1]))
    each = staleness.slice_tokens(limit)
    starts = np.arange(0, limit, each)
    # [slices, quantiles]: the tokens that an answer gets in each round.
    decoded = np.clip(lengths - starts[:, None], 0, each)
    prefilled = (decoded > 0) * (starts[:, None] + samples.prompts.mean / samples.per_row)
    in_last = lengths - starts[-1]
    later = np.maximum(decoded[..., None] - in_last, 0).sum(axis=(0, 1))
    time_left = np.where(in_last > 0, later / max(1, (decoded + prefilled).sum()), 1)
    # The last answer to end may always be one of this step.
    return np.append(backlog, 0), np.append(time_left, 0)
