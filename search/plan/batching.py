"""Divides samples into minibatches, dp replicas and micro-batches.

Sample `n` of a call with `k` samples a row answers row `n // k`. A prompt is computed once in each
part that has any of its answers.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from search.plan.shards import split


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
    """The two lists of lengths go with `samples`, which ascend."""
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


def minibatches(units: list[Unit], count: int) -> list[list[Unit]]:
    """Consecutive runs, so that membership never depends on the plan."""
    runs = (split(len(units), count, index) for index in range(count))
    return [units[run.start : run.stop] for run in runs]


def balance(units: list[Unit], parts: int) -> list[list[Unit]]:
    """`parts` lists, some perhaps empty, the largest with as few tokens as we can find."""
    if parts == 1 or not units:
        return [units, *([] for _ in range(parts - 1))]
    dealt = _deal_rows(units, parts)
    low, high = tokens_of(units) // parts, max(map(tokens_of, dealt)) - 1
    # Cutting through rows repeats a prompt, so it must pay by more than a little.
    if high <= low * 1.02 or len(_fill(units, high)) > parts:
        return dealt
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_fill(units, middle)) <= parts else (middle + 1, high)
    cut = _fill(units, high)
    if max(map(tokens_of, cut)) >= max(map(tokens_of, dealt)):
        return dealt
    return cut + [[] for _ in range(parts - len(cut))]


def micro_batches(units: list[Unit], most_tokens: int) -> list[list[Unit]]:
    """As few as fit, of even size. A unit over the limit goes alone."""
    filled = _fill(units, most_tokens)
    if len(filled) < 2:
        return filled
    even = [part for part in balance(units, len(filled)) if part]
    fits = all(len(part) == 1 or tokens_of(part) <= most_tokens for part in even)
    return even if fits else filled


def _fill(units: list[Unit], most_tokens: int) -> list[list[Unit]]:
    parts: list[list[Unit]] = []
    used = 0
    for unit in units:
        shared = bool(parts) and parts[-1][-1].row == unit.row
        used += unit.response_tokens + (0 if shared else unit.prompt_tokens)
        if not parts or used > most_tokens:
            parts.append([])
            used = unit.prompt_tokens + unit.response_tokens
        parts[-1].append(unit)
    return parts


def _deal_rows(units: list[Unit], parts: int) -> list[list[Unit]]:
    """The longest row first, to the emptiest part."""
    rows = [list(members) for _, members in groupby(units, lambda unit: unit.row)]
    loads = [(0, index) for index in range(parts)]
    dealt: list[list[Unit]] = [[] for _ in range(parts)]
    for row in sorted(rows, key=tokens_of, reverse=True):
        load, index = loads[0]
        dealt[index] += row
        heapq.heapreplace(loads, (load + tokens_of(row), index))
    return [sorted(part, key=lambda unit: unit.samples) for part in dealt]
