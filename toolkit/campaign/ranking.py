"""Compares what a campaign's runs learned. Runs that differ only in their seed are one group."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from toolkit.campaign.table import GROUP_COLUMNS, GroupFigures, Row, in_order, label_of
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.scores import Score
from toolkit.terminal.text import amount, listed, spell_value

_SPEED_AXIS = re.compile(r"plan|profile|(cluster|search|workload)(\..*)?")
# Axes that may change what a score measures. In training, so may the data and the sampling.
_SCALE_AXIS = re.compile(r"reward\.(fn|weights|kwargs|model_weight).*|models\.reward\.path")
_HELD_OUT_AXIS = re.compile(r"eval\.(?!every_steps).*")
_TRAINING_AXIS = re.compile(r"data\..*|generation\.temperature|train\.oversample")
# Groups have few seeds, and with three each, Student's t needs 2.8 for 95%.
_CLEAR_STANDARD_ERRORS = 3
_TIES_NAMED = 4


@dataclass(frozen=True)
class MeanStd:
    """A figure over a group's runs. One run has no standard deviation."""

    mean: float
    std: float | None

    @staticmethod
    def of(values: Sequence[float]) -> "MeanStd | None":
        if not values:
            return None
        return MeanStd(fmean(values), stdev(values) if len(values) > 1 else None)

    def __str__(self) -> str:
        return amount(self.mean) + ("" if self.std is None else f" ± {self.std:.2g}")


@dataclass(frozen=True, kw_only=True, eq=False)
class SeedGroup:
    """The runs of one setting, by their folders' names. Its figures are of the finished ones."""

    values: dict[str, Any]
    runs: dict[str, Row]

    @property
    def label(self) -> str:
        return label_of(self.values) or "all runs"

    @cached_property
    def counted(self) -> dict[str, Row]:
        return {name: row for name, row in self.runs.items() if row.final_score is not None}

    @cached_property
    def finals(self) -> list[float]:
        return [row.final_score for row in self.runs.values() if row.final_score is not None]

    @cached_property
    def final(self) -> MeanStd | None:
        return MeanStd.of(self.finals)

    @cached_property
    def best(self) -> MeanStd | None:
        return MeanStd.of([r.best_score for r in self.counted.values() if r.best_score is not None])

    @property
    def seeds(self) -> int:
        """The counted runs with a seed of their own. A repeat has its cell's."""
        return len({row.cell for row in self.counted.values()})

    @property
    def left_out(self) -> str:
        """The runs that are not in the figures, as in `1 failed, 2 running`."""
        others = (row for name, row in self.runs.items() if name not in self.counted)
        counts = Counter("with no score" if r.state == "finished" else r.state for r in others)
        return ", ".join(f"{count:,} {state}" for state, count in counts.items())


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The groups that have the same score, the best final one first."""

    score: Score
    groups: list[SeedGroup]

    @property
    def ranked(self) -> list[SeedGroup]:
        return [group for group in self.groups if group.final]

    @property
    def winner(self) -> SeedGroup | None:
        """The group that is ahead of all others, if there are others."""
        top = self.ranked[:2]
        return top[0] if len(top) == 2 and self.rank(top[1]) == 2 else None

    def rank(self, group: SeedGroup) -> int | None:
        """From 1. Groups with equal means share a rank."""
        return self._ranks[group.final.mean] if group.final else None

    @cached_property
    def _ranks(self) -> dict[float, int]:
        means = [group.final.mean for group in self.groups if group.final]
        return {mean: rank for rank, mean in reversed(list(enumerate(means, 1)))}

    def verdict(self) -> tuple[str, str]:
        """The result in a few words, and the figures behind it."""
        if not (ranked := self.ranked):
            return "No result", "No run has finished with a score."
        first, count = ranked[0], len(ranked[0].counted)
        runs = f"{count:,} run{'s' * (count > 1)}"
        figure = f"The final {self.score.title} is {first.final} in {runs}."
        if len(ranked) == 1:
            return f"The only result: {first.label}", figure
        if not self.winner:
            tied = [group.label for group in ranked if self.rank(group) == 1]
            return f"A tie: {listed(tied, _TIES_NAMED)}", figure
        early = any(row.unfinished for group in self.groups for row in group.runs.values())
        rival = f"Next is {ranked[1].label}, with {ranked[1].final}."
        certainty = _certainty(first, ranked[1])
        return f"Best{' so far' * early}: {first.label}", f"{figure} {rival} {certainty}"

    def caveats(self) -> Iterator[str]:
        """What a reader must know to trust the ranking."""
        if not self.score.held_out:
            yield (
                "These runs have no held-out data, so they are compared by their "
                f"{self.score.title} over the last tenth of the steps. eval.path adds some."
            )
        if left_out := sum(len(group.runs) - len(group.counted) for group in self.groups):
            total = sum(len(group.runs) for group in self.groups)
            own = self.winner and self.winner.left_out
            among = f" In the best group: {own}." if own else ""
            yield f"{left_out:,} of {total:,} runs have no final score, and are in no mean.{among}"
        if any(group.seeds < len(group.counted) for group in self.groups):
            yield (
                "Repeats share a seed, so the std is smaller than between seeds. "
                "Put `seed` in the grid."
            )
        data = _HELD_OUT_AXIS if self.score.held_out else _TRAINING_AXIS
        for axis in self.groups[0].values:
            losses = self.score.metric == "loss" and axis.partition(".")[0] == "algorithm"
            varies = len({spell_value(group.values[axis]) for group in self.groups}) > 1
            if varies and (losses or _SCALE_AXIS.fullmatch(axis) or data.fullmatch(axis)):
                yield f"{axis} changes what the score measures, so its values may not compare."


def rankings(rows: Mapping[str, Row], seed_axes: Collection[str]) -> list[Ranking]:
    """One ranking for each kind of score. A campaign that only compares speed has none."""
    names = list(dict.fromkeys(row.score_metric for row in rows.values() if row.score_metric))
    axes = next(iter(rows.values())).values if rows else {}
    held_out = any(Score.named(name).held_out for name in names)
    if not names or (not held_out and compares_speed(axes)):
        return []

    def setting(name: str) -> dict[str, Any]:
        return {axis: v for axis, v in rows[name].values.items() if axis not in seed_axes}

    by_score: dict[str, list[SeedGroup]] = {name: [] for name in names}
    for alike in grouped(in_order(rows), lambda name: spell_value(setting(name))).values():
        # A run that has logged nothing goes with the others of its setting.
        usual = next((metric for name in alike if (metric := rows[name].score_metric)), names[0])
        runs: dict[str, dict[str, Row]] = {}
        for name in alike:
            runs.setdefault(rows[name].score_metric or usual, {})[name] = rows[name]
        for metric, same in runs.items():
            by_score[metric].append(SeedGroup(values=setting(alike[0]), runs=same))
    return [_ranking(Score.named(name), groups) for name, groups in by_score.items()]


def compares_speed(axes: Collection[str]) -> bool:
    """Whether a grid varies what changes the speed and never the result."""
    return any(map(_SPEED_AXIS.fullmatch, axes))


def group_columns(found: Sequence[Ranking]) -> GroupFigures:
    return {
        name: figures
        for ranking in found
        for group in ranking.groups
        for figures in [_figures(ranking, group)]
        for name in group.runs
    }


def as_records(found: Sequence[Ranking]) -> list[dict[str, Any]]:
    """The groups as plain data, the best first."""
    return [
        {
            "values": group.values,
            "score_metric": ranking.score.name,
            **{k.removeprefix("group_"): v for k, v in _figures(ranking, group).items()},
            "left_out": len(group.runs) - len(group.counted),
        }
        for ranking in found
        for group in ranking.groups
    ]


def _figures(ranking: Ranking, group: SeedGroup) -> dict[str, Any]:
    final, best = (astuple(each) if each else (None, None) for each in (group.final, group.best))
    figures = (ranking.rank(group), len(group.counted), *final, *best)
    return dict(zip(GROUP_COLUMNS, figures, strict=True))


def _ranking(score: Score, groups: list[SeedGroup]) -> Ranking:
    def place(group: SeedGroup) -> float:
        return -score.sign * group.final.mean if group.final else math.inf

    return Ranking(score=score, groups=sorted(groups, key=place))


def _certainty(first: SeedGroup, second: SeedGroup) -> str:
    """How the lead compares with the noise between seeds."""
    seeds = [_seed_means(group) for group in (first, second)]
    if min(map(len, seeds)) < 2:
        return "It takes two seeds of each to tell that lead from noise."
    error = math.sqrt(sum(stdev(means) ** 2 / len(means) for means in seeds))
    if not error:
        return "Their seeds all agree."
    lead = abs(fmean(seeds[0]) - fmean(seeds[1])) / error
    doubt = ", which may be noise: add seeds" if lead < _CLEAR_STANDARD_ERRORS else ""
    return f"The lead is {lead:,.1f} standard errors{doubt}."


def _seed_means(group: SeedGroup) -> list[float]:
    """The final score of each seed: its repeats are not independent runs."""
    cells = grouped(group.counted.values(), lambda row: row.cell).values()
    return [fmean(row.final_score or 0 for row in repeats) for repeats in cells]
