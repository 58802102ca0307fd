"""What `search.plan.batching` does to samples, in closed form."""

from dataclasses import dataclass, replace

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.estimate.lengths import Lengths

_LADDER = np.unique(np.concatenate([2 ** np.arange(21), 3 * 2 ** np.arange(19), [5, 7, 10]]))


def ladder(count: int) -> np.ndarray:
    """Roughly geometric numbers of parts, up to `count`: the only splits that are priced."""
    return _LADDER[: np.searchsorted(_LADDER, count) + 1]


@dataclass(frozen=True, slots=True, kw_only=True)
class MicroBatches:
    """One replica's micro-batches, under each of several limits."""

    of: "SampleStats"
    # Means over the micro-batches.
    rows: Numbers
    samples: Numbers
    tokens: Numbers
    response_tokens: Numbers
    # The length of the sequences whose attention would cost as much.
    length: Numbers
    limit: Numbers = None
    count: Numbers = 1
    # The largest micro-batch over the mean.
    skew: Numbers = 1
    # With ep: the mean tokens of the group's micro-batches that run with this one, over its own.
    group_fill: Numbers = 1
    # Upper bounds on their number, and on what one holds. Only memory needs them.
    max_count: Numbers = None
    max_tokens: Numbers = None
    max_response_tokens: Numbers = None
    # Each answer to a shared prompt gathers that prompt's keys once more.
    max_gathered_tokens: Numbers = None

    @property
    def shared(self) -> Numbers:
        """Whether several answers attend to one prompt."""
        return self.samples > self.rows * (1 + 1e-9)

    def at_most(self, tokens: Numbers) -> "MicroBatches":
        """With the upper bounds of those micro-batches that have no more than `tokens`."""
        tokens = np.clip(tokens, 1, self.max_tokens)
        return replace(
            self,
            max_tokens=tokens,
            max_response_tokens=np.minimum(self.max_response_tokens, tokens),
            max_gathered_tokens=np.minimum(self.max_gathered_tokens, self.of.per_row * tokens),
        )

    def max_in_flight(self, stages: int) -> np.ndarray:
        """What 1F1B holds as [limits, stages], in micro-batches of `max_tokens`."""
        samples, largest = self.of, self.max_tokens[:, None]
        sizes = largest * (np.arange(stages) < self.max_count[:, None])
        if samples.together == samples.per_row:  # Only a whole row is over the limit.
            rows = np.take(samples.longest_rows, np.arange(stages), mode="clip")
            sizes = np.minimum(sizes, np.maximum(self.limit[:, None], rows))
        return (sizes.cumsum(axis=1) / largest)[:, ::-1]

    def longest(self, key_cost: float, replicas: int = 1) -> Numbers:
        """The cost of the longest micro-batch, in mean ones. `key_cost` is `SampleCost.key`."""
        if not self.of.varies:
            return self.skew
        longest = self.of.longest_unit(self.of.units * replicas)
        units = self.samples / self.of.together
        # Its companions are of about half the usual length, and the limit leaves room for few.
        others = np.clip(self.limit - longest, 0, (units - 1) / units / 2 * self.tokens)
        mean = 1 + key_cost * self.length / 2
        attending = longest * (1 + key_cost * longest / self.of.together / 2) / mean
        return np.maximum(self.skew, (attending + others) / self.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleStats:
    """The number and lengths of the samples that a call, a minibatch or a replica works on."""

    count: int
    # Answers that share a prompt, and answers that are never parted.
    per_row: int
    together: int
    prompts: Lengths
    responses: Lengths
    # The share of the responses' tokens that go through the LM head: tools' results do not.
    sampled: float = 1.0
    # How much longer these are than average ones: the fullest replica gets the longest sample.
    stretch: float = 1.0
    # Balancing by tokens can hand a replica so many more samples, if they are short.
    spare: int = 0
    # The tokens of any step's longest row with its answers, of any second longest, and so on.
    longest_rows: tuple[float, ...] = (np.inf,)

    @property
    def units(self) -> int:
        return self.count // self.together

    def rows(self, count: Numbers) -> Numbers:
        """The prompts among so many samples in a row, on average over such runs."""
        return (count + self.per_row - np.gcd(count, self.per_row)) / self.per_row

    def tokens(self, count: Numbers) -> Numbers:
        return self.stretch * (self.rows(count) * self.prompts.mean + count * self.responses.mean)

    def longest_unit(self, count: Numbers) -> Numbers:
        """The expected longest of so many, for lengths with a tail like a log-normal one's."""
        prompts, responses = self.prompts, self.responses
        std = np.sqrt(prompts.variance + self.together * responses.variance)
        likely = self.tokens(self.together) + const.LONGEST_STDS * np.log2(count) * std
        return np.minimum(likely, self.max_in_unit)

    def part(self, parts: int) -> "SampleStats":
        """The largest share, when the samples are split into `parts`."""
        return replace(self, count=-(-self.units // parts) * self.together)

    def replica(self, dp: int) -> "SampleStats":
        """The share of the replica that has the most tokens."""
        share = self.part(dp)
        share = replace(share, spare=self.count - share.count)
        if dp == 1 or self.prompts.variance + self.responses.variance == 0:
            return share
        mean = self.tokens(self.together)
        excess = max(
            self.prompts.longest_of(int(self.rows(self.count))) - self.prompts.mean,
            self.responses.longest_of(self.count) - self.responses.mean,
        )
        # Balancing gives the longest sample the shortest companions.
        shortest = self.prompts.quantiles[0] + self.responses.quantiles[0]
        longest = (mean + excess + (share.units - 1) * shortest) / (share.units * mean)
        even = (self.units / dp + const.IMBALANCE * min(1, excess / mean)) / share.units
        return replace(share, stretch=max(longest, even))

    def limits(self, parts: np.ndarray) -> np.ndarray:
        """The values of micro_batch_tokens that, as a rule, make so many micro-batches."""
        counts = np.unique(-(-self.units // parts) * self.together)
        rows = np.ceil(self.rows(counts))
        mean = self.stretch * (rows * self.prompts.mean + counts * self.responses.mean)
        std = np.sqrt(rows * self.prompts.variance + counts * self.responses.variance)
        return np.ceil(mean + 2 * std - 1e-6).astype(int)

    def micro_batches(self, limit: np.ndarray) -> MicroBatches:
        prompt, response = self.stretch * self.prompts.mean, self.stretch * self.responses.mean
        whole, rest = np.divmod(limit, prompt + self.per_row * response)
        more = np.maximum(0, (rest - prompt) // max(response, 1e-9))
        fitting = np.maximum(1, (whole * self.per_row + more) // self.together)
        count = np.ceil(self.units / fitting)
        largest = np.ceil(self.units / count).astype(int) * self.together
        samples = self.count / count
        rows = self.rows(largest)
        if self.varies:  # A row that must be cut is cut anywhere.
            rows = np.where(largest < self.per_row, 1 + (largest - 1) / self.per_row, rows)
        rows = rows * samples / largest
        tokens = rows * prompt + samples * response
        pairs = rows * self.prompts.mean_square + samples * (
            2 * self.prompts.mean * self.responses.mean + self.responses.mean_square
        )
        # A replica with one unit fewer may need one micro-batch fewer, and so have larger ones.
        fullest = np.minimum(self.units, fitting).astype(int) * self.together
        max_tokens = self._max_tokens(limit, fullest)
        max_responses = max_tokens - self.prompts.min
        max_samples = self.count + self.spare if self.varies else fullest
        max_responses = np.minimum(max_responses, max_samples * self.responses.max)
        # A micro-batch over the limit is one unit, however long its answers are.
        gathered = np.maximum(self.per_row * limit, self.together * self.prompts.max)
        gathered = np.minimum(gathered, self.per_row * max_tokens)
        gathered = np.minimum(gathered, max_samples * self.prompts.max)
        return MicroBatches(
            of=self,
            limit=limit,
            count=count,
            rows=rows,
            samples=samples,
            tokens=tokens,
            response_tokens=samples * response,
            length=pairs * self.stretch / tokens,
            skew=largest / samples,
            max_count=self._max_count(limit) if self.varies else count,
            max_tokens=max_tokens,
            max_response_tokens=max_responses,
            max_gathered_tokens=gathered * (self.per_row > 1),
        )

    @property
    def varies(self) -> bool:
        return self.prompts.varies or self.responses.varies

    @property
    def max_in_unit(self) -> float:
        return min(self.prompts.max + self.together * self.responses.max, self.longest_rows[0])

    def _max_in(self, count: Numbers) -> Numbers:
        return np.ceil(self.rows(count)) * self.prompts.max + count * self.responses.max

    def _max_count(self, limit: np.ndarray) -> np.ndarray:
        units = (self.count + self.spare) // self.together
        parted = np.ceil(units / np.maximum(1, limit // self.max_in_unit))
        return np.where(self._max_in(self.count) <= limit, 1, parted)

    def _max_tokens(self, limit: np.ndarray, largest: np.ndarray) -> np.ndarray:
        everything = self._max_in(self.count if self.varies else largest)
        return np.minimum(everything, np.maximum(limit, self.max_in_unit))
