"""A call's micro-batches, as `search.plan.batching` makes them from a run's lengths."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from search.estimate.batches import SampleStats
from search.estimate.lengths import Lengths
from search.estimate.problem import Problem
from search.plan import batching
from search.plan.graph import Call, Kind
from search.plan.lockstep import in_lockstep
from search.plan.sample_cost import SampleCost

# Time is the mean over this many steps, or over the fewer that have this many samples.
_TIMED_STEPS, _TIMED_SAMPLES = 32, 4096
# Memory follows every step of a run that has no more steps and samples than this.
_FOLLOWED_STEPS, _FOLLOWED_SAMPLES = 2000, 100_000


class RowTokens(NamedTuple):
    """The tokens of a prompt, and of those of its answers that are in one micro-batch."""

    prompt: int
    answers: tuple[int, ...]


MicroBatch = tuple[RowTokens, ...]


class Totals(NamedTuple):
    """What a micro-batch's time and memory grow with."""

    rows: int
    samples: int
    tokens: int
    response_tokens: int
    longest_answer: int
    # Each answer to a shared prompt gathers that prompt's keys once more.
    gathered: int
    # Query-key pairs, doubled: a plain causal sequence has the square of its length.
    pairs: int

    @staticmethod
    def of(batch: MicroBatch) -> "Totals":
        answers = [answer for row in batch for answer in row.answers]
        return Totals(
            rows=len(batch),
            samples=len(answers),
            tokens=tokens_in(batch),
            response_tokens=sum(answers),
            longest_answer=max(answers, default=0),
            gathered=sum(prompt * len(own) for prompt, own in batch if len(own) > 1),
            pairs=sum(p * p + sum(a * (2 * p + a) for a in own) for p, own in batch),
        )


class Step(NamedTuple):
    """One step's lengths: prompts by row, and responses by sample."""

    prompts: np.ndarray
    responses: np.ndarray

    def first(self, samples: SampleStats, count: int) -> "Step":
        """Its first `count` samples."""
        return Step(self.prompts[: -(-count // samples.per_row)], self.responses[:count])

    def batched(
        self,
        samples: SampleStats,
        minibatches: int,
        dp: int,
        limit: int,
        cost: SampleCost | None = None,
        fullest: int | None = None,
        ep: int = 1,
    ) -> Iterator[list[list[MicroBatch]]]:
        """For each minibatch, the micro-batches of each dp replica, or of the `fullest` few
        by cost and by tokens.

        With ep, it gives whole groups, whose replicas are in lockstep. An idle pass has no rows.
        """
        per_row, whole = samples.per_row, samples.together > 1
        places = batching.divide(
            *self, per_row, whole_rows=whole, minibatch_count=minibatches, dp=dp, cost=cost
        )
        prompts, answers = self.prompts.repeat(per_row)[: len(places)], self.responses.tolist()
        loads = np.array(
            [
                np.bincount(
                    places,
                    each.response(prompts, self.responses) + each.prompt(prompts) / per_row,
                    dp * minibatches,
                )
                for each in (cost or SampleCost(), SampleCost())
            ]
        )

        def alone(place: int) -> list[list[batching.Unit]]:
            own = np.flatnonzero(places == place)
            lists = own.tolist(), prompts[own].tolist(), self.responses[own].tolist()
            units = batching.make_units(*lists, per_row, whole_rows=whole)
            return batching.micro_batches(units, limit) if units else []

        def rows_of(batch: Sequence[batching.Unit]) -> MicroBatch:
            return tuple(
                RowTokens(prompt, tuple(answers[n] for unit in members for n in unit.samples))
                for (_, prompt), members in groupby(batch, lambda u: (u.row, u.prompt_tokens))
            )

        for minibatch in range(minibatches):
            by_group = loads[:, minibatch::minibatches].reshape(len(loads), -1, ep).max(axis=2)
            ranked = np.argsort(-by_group, kind="stable")[:, :fullest].ravel().tolist()
            groups = (
                [alone((group * ep + n) * minibatches + minibatch) for n in range(ep)]
                for group in dict.fromkeys(ranked)
            )
            replicas = (own for group in groups if any(group) for own in in_lockstep(group))
            yield [[rows_of(each.units) for each in own] for own in replicas]


def by_pass(replicas: list[list[MicroBatch]], ep: int) -> list[list[tuple[MicroBatch, ...]]]:
    """For each ep group among `Step.batched`'s replicas, the micro-batches of each pass."""
    return [list(zip(*replicas[n : n + ep], strict=True)) for n in range(0, len(replicas), ep)]


def tokens_in(batch: MicroBatch) -> int:
    return sum(prompt + sum(answers) for prompt, answers in batch)


def typical_steps(problem: Problem, call: Call) -> list[Step]:
    """Steps from all over the run. Lengths that are not known in advance are drawn, seeded."""
    samples, random = problem.samples(call), np.random.default_rng(0)
    count = min(_TIMED_STEPS, -(-_TIMED_SAMPLES // samples.count)) if samples.varies else 1
    prompts, responses = problem.known_lengths(call)
    if prompts is not None or responses is not None:
        count = min(count, problem.config.train.steps)

    def some(known: np.ndarray | None, lengths: Lengths, each: int) -> np.ndarray:
        if known is None:
            return lengths.sample(random, count * each).reshape(count, each)
        return known[np.arange(count) * len(known) // count]

    prompts = some(prompts, samples.prompts, samples.count // samples.per_row)
    return list(map(Step, prompts, some(responses, samples.responses, samples.count)))


def longest_steps(problem: Problem, call: Call) -> tuple[list[Step], bool]:
    """The run's steps, and whether they are certain to be as given.

    If not, there is one, longest row first, whose nth row is the longest nth row of any step.
    An answer that is yet to be generated is as long as it may be.
    """
    samples, known = problem.samples(call), problem.known_lengths(call)
    rows, lengths = samples.count // samples.per_row, (samples.prompts, samples.responses)
    steps = max((len(each) for each in known if each is not None), default=1)
    prompts, responses = (
        np.full((steps, count), own.max) if each is None else each
        for each, own, count in zip(known, lengths, (rows, samples.count), strict=True)
    )
    # Generation is divided over replicas before its answers' lengths are known.
    sure = [each is not None or not s.varies for each, s in zip(known, lengths, strict=True)]
    all_worked = not (call.skips_by or call.drops_samples)
    if sure[0] and (sure[1] or call.kind is Kind.GENERATE) and all_worked:
        if not samples.varies:
            return [Step(prompts[0], responses[0])], True
        if steps <= _FOLLOWED_STEPS and responses.size <= max(_FOLLOWED_SAMPLES, samples.count):
            return list(map(Step, prompts, responses)), True
    responses = responses.reshape(steps, rows, -1)
    tokens = prompts + responses.sum(axis=2)
    order = np.argsort(-tokens, axis=1)
    step = np.take_along_axis(tokens, order, axis=1).argmax(axis=0)
    row = order[step, np.arange(rows)]
    return [Step(prompts[step, row], responses[step, row].ravel())], False
