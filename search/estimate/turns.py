"""What turns with tools change in a round of generation, in closed form.

Results are prefilled and not decoded, so an answer needs fewer decode steps than it has tokens. But
a turn keeps its place in the batch until the scheduler next runs. It is then away while its tools
work, and the round ends with its slowest episode.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil

import numpy as np

from search.costs.curve import Numbers
from search.estimate.scheduling import Phases, ReplicaRound
from search.estimate.tool_use import ToolWorkload
from search.plan.sizes import PARKED_ROUNDS


@dataclass(frozen=True, kw_only=True)
class Turns:
    """A replica's round, whose lengths include the tools' results."""

    round_: ReplicaRound
    use: ToolWorkload
    # The most tool calls at once. With an environment, an episode holds its worker to its end.
    workers: int
    holds_worker: bool
    # The most sequences in a batch.
    max_running: int
    # Decoding waits for every call, as `runtime.deterministic` asks.
    stalls: bool

    @property
    def results(self) -> float:
        """The turns whose results the replica prefills."""
        return self.round_.count * self.use.turns

    @cached_property
    def result_tokens(self) -> float:
        """Those of one turn's results, with the turn's last token, which was never an input."""
        mean = self.round_.responses.mean
        return 1 + mean * (1 - self.use.sampled_share(mean)) / (self.use.turns or 1)

    @cached_property
    def context(self) -> float:
        """The cached tokens before an average result."""
        return self.round_.prompts.mean + self.round_.responses.mean / 2

    def steps(self, phases: Phases) -> np.ndarray:
        """By cache size, an average replica's decode steps."""
        return phases.steps.sum(axis=1) * self.step_share

    def arrivals(self, phases: Phases) -> np.ndarray:
        """By cache size, how often results are prefilled. Those of one moment share a pass."""
        together = self._turns * self._waves(phases)
        boundaries = self.steps(phases) / self.round_.sizes.round_steps + together
        apart = boundaries * -np.expm1(-self.results / boundaries)
        return np.minimum(self.results, together + self._apart * np.maximum(0, apart - together))

    def evicted_tokens(self, phases: Phases, decoding: np.ndarray) -> np.ndarray:
        """By cache size, what is prefilled again as slow tools' sequences gave up their blocks."""
        slow = self._waits > self._held_seconds(phases, decoding)[:, None]
        return self.results * self.context * slow.mean(axis=1) * (1 - 1 / self._waves(phases))

    def seconds(
        self,
        phases: Phases,
        decoding: np.ndarray,
        lone_step: float,
        *,
        working: np.ndarray,
        cache: np.ndarray,
    ) -> np.ndarray:
        """For each option, the time from the first decode step to the last episode's end.

        `working` is that time if no sequence were ever away, and `cache` its row of `phases` and
        `decoding`. `lone_step` is a decode step of one sequence: what others add is their *load*.
        """
        use, turns, waves = self.use, self._turns, self._waves(phases)[cache]
        # The workers begin once a first turn has ended.
        first_turn = working / waves / (turns + 1)
        pool = self.round_.count * use.seconds / self.workers
        if self.stalls:
            return working + np.maximum(pool, self._stalled_seconds(self.arrivals(phases))[cache])
        depths, waits = self._slow_episodes
        steps = self.steps(phases)[cache] * self.round_.spread[..., 0].max(axis=1).mean()
        load = np.maximum(0, working - steps * lone_step)[:, None]
        # An episode that starts late waits for the tools of those before it. [options, episodes]
        held = np.minimum(self._waits, self._held_seconds(phases, decoding)[:, None]).mean(axis=1)
        waits = waits + ((waves - 1) * held[cache])[:, None]
        # A result waits for the decode steps that others have begun meanwhile.
        late = self._apart * turns * self.round_.sizes.round_steps * lone_step
        alone = waits + late + depths * (steps * lone_step)[:, None]
        # While it is away the others go on, so it meets less of their load. It meets all that of
        # its first turn, and none is done while all are away at once.
        away = waits - (1 - self._apart) * np.minimum(waits, self._median_wait * waves[:, None])
        missed = np.minimum(away / (working[:, None] + away), turns / (turns + 1))
        ends = (alone + load * _load_until(phases, depths)[cache] * (1 - missed)).max(axis=1)
        # A slow call may also have queued for a worker. That counts where both times are alike.
        queue = max(0, pool - use.seconds)
        # Of what the slowest episode waits beyond the mean, about half follows the queue's end.
        drained = first_turn + pool + (self._waits[0] - self._mean_wait) / 2 * (queue > 0)
        return np.max([working, np.hypot(ends, queue), drained], axis=0)

    def _held_seconds(self, phases: Phases, decoding: np.ndarray) -> np.ndarray:
        """By cache size, the longest that an episode's tools keep others from its place."""
        if self.holds_worker:
            return np.full(len(decoding), np.inf)
        steps = self._turns * PARKED_ROUNDS * self.round_.sizes.round_steps
        return steps * decoding / self.steps(phases)

    def _stalled_seconds(self, arrivals: np.ndarray) -> np.ndarray:
        """By cache size, the sum of the slowest turn of each of the `arrivals`."""
        use, turns, arrivals = self.use, max(1, self.use.turns), np.maximum(1, arrivals)
        each = use.seconds / turns
        longest = max(use.longest_seconds / turns, (each + use.longest_seconds - use.seconds) / 2)
        count = ceil(self.round_.count * turns)
        seconds = replace(use, seconds=each, longest_seconds=longest).by_episode(count)
        chances = np.diff(np.linspace(0, 1, count + 1) ** (count / arrivals[:, None]))
        return arrivals * (chances @ seconds[::-1])

    @cached_property
    def step_share(self) -> float:
        """The decode steps, over those of answers that are as long and call no tools."""
        lengths, every = self.round_.responses.quantiles, self.round_.sizes.round_steps
        taken = (self.use.turns + 1) * _whole_rounds(self._turn_tokens, every).mean()
        plain = np.minimum(_whole_rounds(lengths, every), self.round_.responses.max).mean()
        return float(taken / plain)

    @cached_property
    def _turn_tokens(self) -> np.ndarray:
        """Quantiles of a turn's sampled tokens."""
        responses = self.round_.responses
        return responses.quantiles * self.use.sampled_share(responses.mean) / (self.use.turns + 1)

    @cached_property
    def _apart(self) -> float:
        """From 0 if all turns end at the same run of the scheduler, to 1 if they end at any."""
        uneven = self.use.longest_seconds / self.use.seconds - 1 if self.use.seconds else 0
        spread = float(self._turn_tokens.std()) / self.round_.sizes.round_steps
        return min(1.0, spread + uneven * (not self.stalls)) * (self.round_.sequences > 1)

    @cached_property
    def _turns(self) -> float:
        """Those of a long answer in one round. With slices that is a part of them, but whole."""
        share = self.round_.count / self.round_.sequences
        return min(self.use.turns, ceil(self.use.turns * share - 1e-9))

    @property
    def _mean_wait(self) -> float:
        return self.use.seconds * (self._turns / self.use.turns if self.use.turns else 1)

    @cached_property
    def _waits(self) -> np.ndarray:
        """Each episode's seconds in tools in one round, the slowest first.

        What one takes beyond the mean may be a single call, which no slice divides.
        """
        count = self.round_.count * self.round_.replicas
        return np.maximum(0, self.use.by_episode(count) - self.use.seconds + self._mean_wait)

    @cached_property
    def _median_wait(self) -> float:
        return float(np.median(self._waits))

    @cached_property
    def _slow_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that may end last: of the 1, 2, 4… with the slowest tools, the longest answer.

        Each has a share of the round's decode steps, and its seconds in tools.
        """
        round_, waits = self.round_, self._waits
        among = np.unique(np.minimum(2 ** np.arange(len(waits).bit_length() + 1), len(waits)))
        lengths = np.array([round_.responses.longest_of(n) for n in among.tolist()])
        lengths = np.minimum(lengths, round_.slice_tokens)
        # A long answer has more turns, as far as the slowest episode allows.
        longer = np.maximum(1, lengths / round_.responses.mean)
        seconds = np.minimum(waits.cumsum()[among - 1] / among * longer, waits[0])
        return lengths / lengths[-1], seconds

    def _waves(self, phases: Phases) -> np.ndarray:
        """By cache size, the episodes that follow each other in one place of the cache or pool."""
        fullest = phases.sequences.max(axis=1)
        # A sequence that is away keeps its KV blocks, but not its place in a full batch.
        waits = self.holds_worker | (fullest < 0.9 * self.max_running)
        return np.where(waits & phases.admissions.any(axis=1), self.round_.sequences / fullest, 1)


@lru_cache(maxsize=1024)
def shared(turns: Turns) -> Turns:
    """Equal turns that have kept their results."""
    return turns


def _load_until(phases: Phases, depths: np.ndarray) -> np.ndarray:
    """[cache sizes, depths]: the share of the tokens that these shares of the steps decode."""
    steps, tokens = (np.cumsum(each, 1) for each in (phases.steps, phases.steps * phases.sequences))
    curves = (
        (np.append(0, a / a[-1]), np.append(0, b / b[-1]))
        for a, b in zip(steps, tokens, strict=True)
    )
    return np.array([np.interp(depths, *curve) for curve in curves])


def _whole_rounds(tokens: Numbers, round_steps: int) -> np.ndarray:
    return np.ceil(np.maximum(1, tokens) / round_steps) * round_steps
