"""Divides samples into minibatches, dp replicas and micro-batches.

Sample `n` of a call with `k` samples a row answers row `n // k`. A prompt is computed once in each
part that has any of its answers.
"""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from search.plan.sample_cost import SampleCost
from search.plan.shards import split

Items = TypeVar("Items", list["Unit"], np.ndarray)
# No prompt is computed twice for a part that is at most so much over the mean.
_LEVEL = 1.01


@dataclass(frozen=True, slots=True, kw_only=True)
class Unit:
    """Samples of one row that must stay together."""

    samples: tuple[int, ...]
    row: int
    prompt_tokens: int
    response_tokens: int


def make_units(
    samples: Sequence[int],
    prompt_tokens: Sequence[int],
    response_tokens: Sequence[int],
    per_row: int,
    *,
    whole_rows: bool,
) -> list[Unit]:
    """A unit for each sample, or each row. The lengths go with `samples`, which ascend."""
    units = []
    together = per_row if whole_rows else 1
    for start in range(0, len(samples), together):
        units.append(
            Unit(
                samples=tuple(samples[start : start + together]),
                row=samples[start] // per_row,
                prompt_tokens=prompt_tokens[start],
                response_tokens=sum(response_tokens[start : start + together]),
            )
        )
    return units


def samples_of(units: Sequence[Unit]) -> list[int]:
    return [sample for unit in units for sample in unit.samples]


def tokens_of(units: Sequence[Unit]) -> int:
    prompts = {unit.row: unit.prompt_tokens for unit in units}
    return sum(prompts.values()) + sum(unit.response_tokens for unit in units)


def minibatches(units: Items, count: int) -> list[Items]:
    """Consecutive runs, so that membership never depends on the plan."""
    runs = (split(len(units), count, index) for index in range(count))
    return [units[run.start : run.stop] for run in runs]


def divide(
    prompt_tokens: np.ndarray,
    response_tokens: np.ndarray,
    per_row: int,
    *,
    whole_rows: bool,
    minibatch_count: int,
    dp: int,
    cost: SampleCost | None = None,
) -> np.ndarray:
    """`minibatches` and then `balance` for a whole step, with no object for each sample.

    From the lengths by row and by sample, it gives each sample's dp replica and minibatch as one
    number, `replica * minibatch_count + minibatch`. With `cost`, it evens out that, not the tokens.
    """
    together = per_row if whole_rows else 1
    responses = response_tokens.reshape(-1, together)
    rows = np.arange(len(responses)) * together // per_row
    prompts = prompt_tokens[rows]
    tokens = np.array([rows, prompts, responses.sum(1)])
    if cost:
        own = cost.response(prompts[:, None], responses).sum(1)
        costs = np.array([rows, cost.prompt(prompts), own]).round().astype(np.int64)
    places = np.empty(len(responses), np.int64)
    for number, members in enumerate(minibatches(np.arange(len(responses)), minibatch_count)):
        sizes = _PrefixSums(*tokens[:, members])
        parts = _PrefixSums(*costs[:, members]).level(dp) if cost else None
        # Memory is priced for at most an even share of the longest units.
        if parts is None or sizes.loads(parts, dp).max() > sizes.longest_share(dp):
            parts = sizes.balance(dp)
        places[members] = parts * minibatch_count + number
    return places.repeat(together)


def balance_answers(
    rows: np.ndarray, prompt_tokens: np.ndarray, response_tokens: np.ndarray, parts: int
) -> np.ndarray:
    """Each answer's part, for any answers of ascending `rows`. All arrays are [answers]."""
    return _PrefixSums(rows, prompt_tokens, response_tokens).balance(parts)


def balance(units: list[Unit], parts: int) -> list[list[Unit]]:
    """`parts` lists, some perhaps empty, the largest with as few tokens as we can find."""
    balanced: list[list[Unit]] = [[] for _ in range(parts)]
    for unit, part in zip(units, _PrefixSums.of(units).balance(parts).tolist(), strict=True):
        balanced[part].append(unit)
    return balanced


def micro_batches(units: list[Unit], max_tokens: int) -> list[list[Unit]]:
    """As few micro-batches as fit, of even size. A unit over the limit goes alone.

    The shortest is first. Neighbours in a pipeline then take about as long as each other, so
    none stalls; and the longest backward pass is the one that hides the gradients' reduction.
    """
    filled = [units[start:stop] for start, stop in pairwise(_PrefixSums.of(units).fill(max_tokens))]
    if len(filled) < 2:
        return filled
    even = [part for part in balance(units, len(filled)) if part]
    fits = all(len(part) == 1 or tokens_of(part) <= max_tokens for part in even)
    return sorted(even if fits else filled, key=tokens_of)


class _PrefixSums:
    """The tokens of units in ascending order, as prefix sums: any run's cost is one difference."""

    def __init__(self, rows: np.ndarray, prompts: np.ndarray, responses: np.ndarray) -> None:
        opens_row = np.diff(rows, prepend=-1) != 0
        self._count, self._prompts, self._responses = len(rows), prompts, responses
        self._rows = opens_row.cumsum() - 1
        self._row_bounds = np.append(np.flatnonzero(opens_row), self._count)
        # Units i to j - 1 cost `ends[j] - starts[i]`. A run from mid-row repeats the prompt.
        self._ends = np.append(0, (responses + prompts * opens_row).cumsum())
        self._starts = self._ends[:-1] - prompts * ~opens_row

    @staticmethod
    def of(units: Sequence[Unit]) -> "_PrefixSums":
        table = [(unit.row, unit.prompt_tokens, unit.response_tokens) for unit in units]
        return _PrefixSums(*np.array(table, np.int64).reshape(-1, 3).T)

    def balance(self, parts: int) -> np.ndarray:
        """Each unit's part: whole rows dealt out, or consecutive runs if those are more even."""
        if parts == 1 or not self._count:
            return np.zeros(self._count, np.int64)
        dealt, largest = self._deal_rows(parts)
        low, high = int(self._ends[-1]) // parts, largest - 1

        def fits(max_tokens: int) -> bool:
            return len(self.fill(max_tokens)) - 1 <= parts

        # Cutting through rows repeats a prompt, so it must pay by more than a little.
        if high <= low * 1.02 or not fits(high):
            return dealt
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle) else (middle + 1, high)
        bounds = np.array(self.fill(high))
        if (self._ends[bounds[1:]] - self._starts[bounds[:-1]]).max() >= largest:
            return dealt
        return np.arange(len(bounds) - 1).repeat(np.diff(bounds))

    def level(self, parts: int) -> np.ndarray:
        """As `balance`, and then each part over the mean sheds its shortest units to the emptiest.

        A few rows of long-tailed answers cannot be even, whether they stay whole or in order.
        """
        before = self.balance(parts)
        loads = self.loads(before, parts)
        if (largest := loads.max()) <= _LEVEL * loads.mean():
            return before
        order = np.lexsort((self._responses, before))
        owners, sizes = before[order], self._responses[order]
        shed = sizes.cumsum() - sizes
        shed -= shed[np.searchsorted(owners, owners)]
        keeps_longest = np.diff(owners, append=parts) == 0
        moved = order[keeps_longest & (loads[owners] - shed > loads.mean())]
        loads -= np.bincount(before[moved], self._responses[moved], parts).astype(np.int64)
        after = before.copy()
        after[moved] = _deal((self._prompts + self._responses)[moved], loads)[0]
        return after if self.loads(after, parts).max() < largest else before

    def loads(self, places: np.ndarray, parts: int) -> np.ndarray:
        """The tokens of each part, from each unit's part."""
        opening = np.unique(self._rows * parts + places, return_index=True)[1]
        prompts = np.bincount(places[opening], self._prompts[opening], parts)
        return (prompts + np.bincount(places, self._responses, parts)).astype(np.int64)

    def longest_share(self, parts: int) -> float:
        """The tokens of as many of the longest units as an even part has. They share prompts."""
        tokens = self._responses + self._prompts / np.diff(self._row_bounds).max(initial=1)
        return float(np.sort(tokens)[self._count // -parts :].sum())

    def fill(self, max_tokens: int) -> list[int]:
        """The bounds of consecutive runs, each as long as fits."""
        starts, ends, bounds = self._starts.data, self._ends.data, [0]
        while (start := bounds[-1]) < self._count:
            bounds.append(max(bisect_right(ends, starts[start] + max_tokens) - 1, start + 1))
        return bounds

    def _deal_rows(self, parts: int) -> tuple[np.ndarray, int]:
        """Each unit's part, with rows kept whole. Also gives the largest part's tokens."""
        by_row, largest = _deal(np.diff(self._ends[self._row_bounds]), np.zeros(parts, np.int64))
        return by_row.repeat(np.diff(self._row_bounds)), largest


def _deal(sizes: np.ndarray, loads: np.ndarray) -> tuple[np.ndarray, int]:
    """The longest first, each to the emptiest part (LPT). Gives their parts, and the top load."""
    order, parts = np.argsort(-sizes, kind="stable"), len(loads)
    # An entry is `load * parts + part`: integers compare much faster than pairs.
    heap = np.sort(loads * parts + np.arange(parts)).tolist()
    taken = [heapq.heapreplace(heap, heap[0] + n) for n in (sizes[order] * parts).tolist()]
    places = np.empty(len(order), np.int64)
    places[order] = np.array(taken) % parts
    return places, max(heap) // parts
