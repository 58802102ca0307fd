"""What the generation engine's scheduler does in one steady round, as a fluid model.

A replica's sequences are cut into *cohorts*, in their order of admission. A cohort is known by its
position, the tokens that its members have, as that tells how many of them are left. In each phase
the cohorts advance, first to last, for as long as the KV cache and the batch have room.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from search.costs import constants as const
from search.costs.curve import Numbers
from search.estimate.lengths import Lengths
from search.plan.sizes import Sizes


class Phases(NamedTuple):
    """An average replica's round. The arrays are [cache sizes, phases]."""

    steps: np.ndarray
    # The batch of a decode step; and the tokens generated so far, by its mean and longest sequence.
    sequences: np.ndarray
    generated: np.ndarray
    longest: np.ndarray
    # Tokens that are preempted, and so prefilled again; and the times that sequences join late.
    preempted: np.ndarray
    admissions: np.ndarray


class Prefills(NamedTuple):
    """What is prefilled if nothing is preempted: the prompts, and begun answers' tokens."""

    sequences: float
    tokens: float
    # The length of the sequence that an average token is in.
    length: float


class _Integrals(NamedTuple):
    """For one sample, sums over its decode steps up to each of `positions`, in expectation."""

    positions: np.ndarray
    steps: np.ndarray
    generated: np.ndarray
    held: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Round:
    """A replica's share of a round: slice j of the answers that are left of each of K steps."""

    # A replica's samples of one step, and those of them that share a prompt.
    count: int
    per_row: int
    replicas: int
    prompts: Lengths
    responses: Lengths
    slices: int
    slice_tokens: int
    sizes: Sizes

    @cached_property
    def starts(self) -> np.ndarray:
        """The positions at which slices begin, the oldest answers' first."""
        starts = np.arange(self.slices)[::-1] * self.slice_tokens
        return starts[starts < self._lengths[-1]]

    @cached_property
    def sequences(self) -> float:
        return self.count * float(self._alive(self.starts).sum())

    @cached_property
    def prefills(self) -> Prefills:
        alive, prompts = self._alive(self.starts), self.prompts
        tokens = self._rows(alive) * max(1, prompts.mean - 1) + alive * self.starts
        pairs = self._rows(alive) * prompts.mean_square
        pairs += alive * self.starts * (2 * prompts.mean + self.starts)
        sequences = np.where(self.starts > 0, alive, self._rows(alive))
        return Prefills(
            self.count * np.sum(sequences), self.count * tokens.sum(), pairs.sum() / tokens.sum()
        )

    @cached_property
    def peak_tokens(self) -> float:
        """The most that the fullest replica's KV cache holds, as a rule, if nothing waits."""
        steps = np.linspace(0, self._depth, const.DECODE_PHASES + 1).clip(0, self._depth - 0.5)
        held = self._held(self.starts + steps[:, None]).sum(axis=1)
        return self.count * float(held.max()) * self._skew

    @cached_property
    def mean_depth(self) -> float:
        """An average replica's decode steps, if nothing waits."""
        steps = (np.arange(const.DECODE_PHASES) + 0.5) / const.DECODE_PHASES * self._depth
        none = (1 - self._alive(self.starts + steps[:, None])).prod(axis=1) ** self.count
        return self._depth * float(1 - none.mean())

    @cached_property
    def spread(self) -> np.ndarray:
        """Seeded draws of the round, [draws, replicas, 3]: each replica's longest slice, its new
        tokens and the cached ones that it reads, each over that of an average replica.
        """
        if self.replicas == 1 or not self.responses.variance:
            return np.ones((1, 1, 3))
        starts = self.starts.repeat(self.count * self.replicas)
        draws = np.clip(const.DRAWN_ANSWERS // len(starts), *const.DRAWN_ROUNDS)
        lengths = np.random.default_rng(0).choice(self._lengths, (draws, len(starts)))
        steps = (lengths - starts).clip(0, self.slice_tokens)
        # The master deals out the answers that are left.
        order = np.argsort(steps == 0, axis=1, kind="stable")
        steps = np.take_along_axis(steps, order, 1).reshape(draws, -1, self.replicas)
        contexts = self.prompts.mean + starts[order].reshape(steps.shape) + steps / 2
        found = np.stack([steps.max(1), steps.sum(1), (steps * contexts).sum(1)], axis=2)
        return found / found.mean(axis=(0, 1))

    def phases(self, caches: np.ndarray, max_running: int) -> Phases:
        """`caches` are in tokens, and infinite where nothing ever waits for room."""
        integrals, (members, starts, ends) = self._integrals, self._cohorts
        room = self._usable(caches)[:, None]
        steps, held = self._between(integrals.steps), self._between(integrals.held)
        # No round is longer than its longest slice, plus the time in which something waits.
        waiting = np.where(room < self.peak_tokens, held / room, 0)
        waiting += (self.sequences > max_running) * steps / max_running
        span = (self._depth + waiting) / const.DECODE_PHASES

        def advance(at: np.ndarray, sums: np.ndarray, capacity: Numbers, to: Numbers) -> Numbers:
            before = self._at(sums, at)
            wanted = members * (self._at(sums, to) - before)
            left = np.maximum(0, capacity * span - (wanted.cumsum(axis=1) - wanted))
            reached = np.interp(before + left / members, sums, integrals.positions)
            return np.where(left < wanted, reached, to)

        path = [np.tile(starts, (len(caches), 1))]
        for _ in range(const.DECODE_PHASES):
            to = np.minimum(path[-1] + span, ends)
            to = advance(path[-1], integrals.steps, max_running, to)
            path.append(advance(path[-1], integrals.held, room, to))
        return self._along(np.stack(path, axis=1), span, room)

    def _along(self, path: np.ndarray, span: np.ndarray, room: np.ndarray) -> Phases:
        """From the cohorts' positions, [cache sizes, phases + 1, cohorts]."""
        (members, _, ends), before, after = self._cohorts, path[:, :-1], path[:, 1:]
        steps, generated, held = (np.diff(self._at(s, path), axis=1) for s in self._integrals[1:])
        tokens, moved = np.maximum(steps @ members, _TINY), after - before
        waits = after < np.minimum(before + span[..., None], ends) - _TINY
        left = self._alive(path) * (path < ends)
        alive = np.where(moved > _TINY, steps / np.maximum(moved, _TINY), left[:, :-1])
        # The chance that a cohort is the first that has any sequence left.
        none = np.cumprod((1 - alive).clip(0) ** members, axis=2)
        first = -np.diff(none, axis=2, prepend=1)
        busy = np.maximum(1 - none[..., -1], _TINY)
        count = np.minimum(tokens, busy * np.where(waits.any(axis=2), span, moved.max(axis=2)))
        count = np.maximum(count, _TINY)
        full = held @ members > (1 - _TINY) * room * span
        ending = -np.diff(left, axis=1) @ members
        queued = waits.any(axis=2) | np.roll(waits.any(axis=2), 1, axis=1)
        return Phases(
            steps=count,
            sequences=tokens / count,
            generated=generated @ members / tokens,
            longest=(first * (before + after) / 2).sum(axis=2) / busy,
            preempted=const.PREEMPTED_SHARE * full * tokens,
            admissions=queued * np.minimum(ending, count / self.sizes.round_steps),
        )

    def _usable(self, caches: np.ndarray) -> np.ndarray:
        """The cache in which an average replica waits as long as the fullest does in `caches`."""
        each = self._between(self._integrals.held) / self._between(self._integrals.steps)
        return np.maximum(caches - const.IDLE_SEQUENCES * each, caches / 2) / self._skew

    @cached_property
    def _skew(self) -> float:
        return float(self.spread[..., 2].max(axis=1).mean())

    @cached_property
    def _lengths(self) -> np.ndarray:
        """Ascending. A sequence keeps its place in the batch until the scheduler next runs."""
        lengths, every = np.maximum(1, self.responses.quantiles), self.sizes.round_steps
        starts = (np.ceil(lengths / self.slice_tokens) - 1) * self.slice_tokens
        steps = np.minimum(np.ceil((lengths - starts) / every) * every, self.slice_tokens)
        return np.minimum(starts + steps, self.responses.max)

    @property
    def _depth(self) -> float:
        return min(self.slice_tokens, self._lengths[-1])

    @cached_property
    def _cohorts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each one's samples, and its first and last position. The last, which wait, are small."""
        each = -(-const.COHORTS // len(self.starts))
        members = np.tile(np.full(each, self.count / each), len(self.starts))
        members[-each:] = -self.count * np.diff(np.linspace(1, 0, each + 1) ** 2)
        starts = self.starts.repeat(each).astype(float)
        return members, starts, np.minimum(starts + self.slice_tokens, self._lengths[-1])

    @cached_property
    def _integrals(self) -> _Integrals:
        positions = np.union1d(self._lengths, np.linspace(0, self._lengths[-1], 257))
        middles = (positions[1:] + positions[:-1]) / 2
        alive = self._alive(middles)
        rates = alive, alive * middles, self._held(middles)
        sums = (np.append(0, (rate * np.diff(positions)).cumsum()) for rate in rates)
        return _Integrals(positions, *sums)

    def _at(self, sums: np.ndarray, positions: Numbers) -> Numbers:
        return np.interp(positions, self._integrals.positions, sums)

    def _between(self, sums: np.ndarray) -> float:
        """A replica's total. The slices of a round add up to one step's whole answers."""
        return self.count * float(sums[-1])

    def _alive(self, positions: Numbers) -> Numbers:
        """The share of answers that go on past these positions."""
        return 1 - np.searchsorted(self._lengths, positions, side="right") / len(self._lengths)

    def _rows(self, alive: Numbers) -> Numbers:
        """The prompts that are in use, for each sample."""
        return (1 - (1 - alive) ** self.per_row) / self.per_row

    def _held(self, positions: Numbers) -> Numbers:
        """Tokens of cache for each sample, with a partial block and room for the next steps."""
        alive, spare = self._alive(positions), (self.sizes.block_size + self.sizes.round_steps) / 2
        return alive * (positions + spare) + self._rows(alive) * self.prompts.mean


_TINY = 1e-6


@lru_cache(maxsize=1024)
def shared(round_: Round) -> Round:
    """An equal round that has kept its results, as all layouts of one dp have the same."""
    return round_


@lru_cache(maxsize=1024)
def phases(round_: Round, caches: tuple[float, ...], max_running: int) -> Phases:
    return round_.phases(np.array(caches), max_running)
