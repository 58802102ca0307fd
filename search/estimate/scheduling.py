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
from search.plan.sizes import Sizes, headroom_tokens

_TINY = 1e-6


class Phases(NamedTuple):
    """An average replica's round. The arrays are [cache sizes, phases]."""

    steps: np.ndarray
    # The batch of a decode step; and the tokens generated so far, by its mean and longest sequence.
    sequences: np.ndarray
    generated: np.ndarray
    longest: np.ndarray
    # The tokens that preemption drops from the cache, and how often waiting sequences join.
    preempted: np.ndarray
    admissions: np.ndarray


class Prefills(NamedTuple):
    """What is prefilled if nothing is preempted: the prompts, and begun answers' tokens."""

    sequences: float
    tokens: float
    # The length of the sequence that an average token is in.
    length: float


class _Cohorts(NamedTuple):
    """Each one's samples, its first and last position, and what admission leaves each to grow."""

    members: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    headroom: np.ndarray


class _Integrals(NamedTuple):
    """For one sample, sums over its decode steps up to each of `positions`, in expectation."""

    positions: np.ndarray
    steps: np.ndarray
    generated: np.ndarray
    held: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ReplicaRound:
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
        sequences = float(np.sum(np.where(self.starts > 0, alive, self._rows(alive))))
        return Prefills(
            self.count * sequences, self.count * tokens.sum(), pairs.sum() / tokens.sum()
        )

    @cached_property
    def peak_tokens(self) -> float:
        """The KV cache in which, as a rule, no sequence of any replica waits."""
        steps = np.linspace(0, self._depth, const.DECODE_PHASES + 1).clip(0, self._depth - 0.5)
        held = self.count * self._held(self.starts + steps[:, None]).sum(axis=1)
        members, starts, _, headroom = self._cohorts
        admitted = held[0] + members @ (self._alive(starts) * headroom)
        return float(max(held.max(), admitted)) * self._skew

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
        integrals, (members, starts, ends, headroom) = self._integrals, self._cohorts
        # The slices of a round add up to one step's whole answers.
        tokens, area = self.count * integrals.steps[-1], self.count * integrals.held[-1]
        # An average replica waits as long in this room as the fullest does in the whole cache.
        room = np.maximum(caches - const.IDLE_SEQUENCES * area / tokens, caches / 2) / self._skew
        room = room[:, None]
        # No round is longer than its longest slice, plus the time in which something waits.
        waiting = (room < self.peak_tokens) * (area + tokens * headroom.max()) / room
        waiting += (self.sequences > max_running) * tokens / max_running
        span = (self._depth + waiting) / const.DECODE_PHASES

        def share(wanted: np.ndarray, capacity: Numbers) -> np.ndarray:
            """Of what each cohort wants, the share that the cohorts before it leave."""
            wanted = members * wanted + _TINY
            return ((capacity - wanted.cumsum(axis=1)) / wanted + 1).clip(0, 1)

        at = np.tile(starts, (len(caches), 1))
        running = share(self._held(at) + self._alive(at) * headroom, room)
        path, shares = [at], [running]
        for _ in range(const.DECODE_PHASES):
            to, before = np.minimum(at + span, ends), self._at(integrals.steps, at)
            steps = self._at(integrals.steps, to) - before
            held = self._at(integrals.held, to) - self._at(integrals.held, at)
            # What runs goes on while it has room. What waits needs headroom too.
            admitted = share(held + steps * np.minimum(headroom, ends - at), room * span)
            running = np.maximum(admitted, np.minimum(running, share(held, room * span)))
            running = np.minimum(running, share(steps, max_running * span))
            reached = np.interp(before + running * steps, integrals.steps, integrals.positions)
            path.append(at := np.where(running < 1, reached, to))
            shares.append(running)
        return self._along(np.stack(path, axis=1), np.stack(shares, axis=1), span)

    def _along(self, path: np.ndarray, shares: np.ndarray, span: np.ndarray) -> Phases:
        """From the cohorts' positions and running shares, [cache sizes, phases + 1, cohorts]."""
        integrals, cohorts = self._integrals, self._cohorts
        before, moved = path[:, :-1], np.diff(path, axis=1)
        steps, generated = (
            np.diff(self._at(sums, path), axis=1) for sums in (integrals.steps, integrals.generated)
        )
        tokens = np.maximum(steps @ cohorts.members, _TINY)
        left = self._alive(path) * (path < cohorts.ends)
        waits = ((shares < 1) & (left > 0)).any(axis=2)
        alive = np.where(moved > _TINY, steps / np.maximum(moved, _TINY), left[:, :-1])
        # The chance that no sequence is left in a cohort, nor in any before it.
        none = np.cumprod((1 - alive).clip(0) ** cohorts.members, axis=2)
        busy = np.maximum(1 - none[..., -1], _TINY)
        count = (busy * np.where(waits[:, 1:], span, moved.max(axis=2))).clip(_TINY, tokens)
        evicted = (-np.diff(shares, axis=1)).clip(0) * left[:, :-1]
        ending = -np.diff(left, axis=1) @ cohorts.members
        return Phases(
            steps=count,
            sequences=tokens / count,
            generated=generated @ cohorts.members / tokens,
            longest=(-np.diff(none, axis=2, prepend=1) * (before + moved / 2)).sum(axis=2) / busy,
            preempted=evicted * (before + self.prompts.mean / self.per_row) @ cohorts.members,
            admissions=waits[:, :-1] * np.minimum(ending, count / self.sizes.round_steps),
        )

    @cached_property
    def _skew(self) -> float:
        """The fullest replica's use of the cache, over an average one's."""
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
    def _cohorts(self) -> _Cohorts:
        """The last ones, which wait the longest, are small."""
        each = -(-const.COHORTS // len(self.starts))
        members = np.tile(np.full(each, self.count / each), len(self.starts))
        members[-each:] = -self.count * np.diff(np.linspace(1, 0, each + 1) ** 2)
        starts = self.starts.repeat(each)
        limits = np.minimum(starts + self.slice_tokens, self.responses.max)
        headroom = [headroom_tokens(limit, self.sizes.round_steps) for limit in limits.tolist()]
        return _Cohorts(members, starts, np.minimum(limits, self._lengths[-1]), np.array(headroom))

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


@lru_cache(maxsize=1024)
def shared(round_: ReplicaRound) -> ReplicaRound:
    """An equal round that has kept its results, as all layouts of one dp have the same."""
    return round_


@lru_cache(maxsize=1024)
def phases(round_: ReplicaRound, caches: tuple[float, ...], max_running: int) -> Phases:
    return round_.phases(np.array(caches), max_running)
