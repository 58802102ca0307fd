"""Adds up an evaluation's batches: over all held-out rows, for each set, and for each source."""

from collections import defaultdict
from math import comb
from typing import Any

import numpy as np

from runtime.control.metrics import Metrics
from runtime.control.step_state import StepState
from runtime.data.held_out import HeldOut
from search.plan.held_out import pass_sizes

# A sample with at least this reward has passed.
PASS_REWARD = 1.0
_ONLY_OF_TRAINING = ("realloc_bytes", "no_spread_share")


class Evaluation:
    def __init__(self, held_out: HeldOut) -> None:
        self._held_out, self._overall = held_out, Metrics()
        self._by_group: dict[str, Metrics] = defaultdict(Metrics)
        # By metric, [listings, samples]. NaN where a function gave no such number.
        self._samples: dict[str, np.ndarray] = {}

    def add(self, batch: StepState) -> None:
        held_out, number = self._held_out, -batch.step - 1
        _, lengths = batch.lengths()
        batch.metrics.means["response_length"] += (lengths.sum(), len(lengths))
        batch.tally_answers()
        self._overall.add(batch.metrics)
        if batch.scores:
            columns = {**batch.scores, "response_length": lengths, "cut_off_share": batch.cut_off}
            for name, values in columns.items():
                found = np.array(values, float).reshape(len(held_out.listings[number]), -1)
                if name not in self._samples:
                    self._samples[name] = np.full((held_out.count, found.shape[1]), np.nan)
                self._samples[name][held_out.listings[number]] = found
        if not held_out.mixes_groups:
            for group in held_out.groups[held_out.batches[number][0]]:
                self._by_group[group].add(batch.metrics)

    @property
    def groups(self) -> list[str]:
        """Sets first, and then sources."""
        named = {(n, each) for own in set(self._held_out.groups) for n, each in enumerate(own)}
        return [group for _, group in sorted(named)]

    def values(self) -> dict[str, Any]:
        """The line of eval.jsonl. A group's metrics are named `GROUP/METRIC`."""
        line, groups = self._overall.values(), self._held_out.groups
        by_group = {group: each.values() for group, each in self._by_group.items()}
        if self._samples:
            by_row = {name: each.reshape(len(groups), -1) for name, each in self._samples.items()}
            line |= _pass_rates(by_row["reward"])
            members = defaultdict(list)
            for row, own in enumerate(groups):
                for group in own:
                    members[group].append(row)
            for group, rows in members.items():
                means = {name: _mean(values[rows]) for name, values in by_row.items()}
                by_group[group] = by_group.get(group, {}) | means
                by_group[group] |= _pass_rates(by_row["reward"][rows])
        by_group = {"": line, **dict(sorted(by_group.items()))}
        named = {
            f"{group}/{name}" if group else name: value
            for group, own in by_group.items()
            for name, value in own.items()
            if name not in _ONLY_OF_TRAINING
        }
        # A source named `reward` must not hide a function's mean.
        return named | {name: line[name] for name in line.keys() & named.keys()}


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that any of k answers passes, without bias (Chen et al., 2021)."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _pass_rates(rewards: np.ndarray) -> dict[str, float]:
    """From [rows, samples]. An invalid reward has not passed."""
    samples, rows_with = rewards.shape[1], np.bincount((rewards >= PASS_REWARD).sum(1)).tolist()
    return {
        f"pass@{k}": sum(n * pass_at(k, c, samples) for c, n in enumerate(rows_with)) / len(rewards)
        for k in pass_sizes(samples)
    }


def _mean(values: np.ndarray) -> float | None:
    valid = values[np.isfinite(values)]
    return float(valid.mean()) if len(valid) else None
