"""The charts that compare what groups of runs learned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from toolkit.campaign.ranking import Ranking, SeedGroup
from toolkit.report.canvas import COLORS, Series, chart, new_figure, short, thinned

_GREY = "#c3c9d3"
_COLUMNS = 3
_MAX_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class GroupCurves:
    """One metric in the runs of one group."""

    group: SeedGroup
    finished: list[Series]
    # Of the runs that are not in the mean.
    others: list[Series]

    @property
    def all(self) -> list[Series]:
        return [*self.finished, *self.others]


def colors(ranking: Ranking) -> dict[SeedGroup, str]:
    """The best groups each have a colour, and the rest are grey."""
    own = dict(zip(ranking.groups, COLORS, strict=False))
    return {group: own.get(group, _GREY) for group in ranking.groups}


def mean_and_std(curves: Sequence[Series]) -> tuple[Series, Series]:
    """Over the runs, at the steps that all of them have: a mean never changes its runs."""
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return {}, {}
    values = np.array([[curve[step] for step in steps] for curve in curves])
    std = values.std(axis=0, ddof=1) if len(curves) > 1 else np.zeros(len(steps))
    return dict(zip(steps, values.mean(axis=0), strict=True)), dict(zip(steps, std, strict=True))


@chart
def scores(ranking: Ranking, curves: Sequence[GroupCurves]) -> Figure:
    """The score over the steps, and beside it every run's final score."""
    shown, color = ranking.ranked[:_MAX_ROWS], colors(ranking)
    # Runs that only evaluate have no curve.
    if shown and all(len(curve) < 2 for each in curves for curve in each.all):
        figure = new_figure(0.3 * len(shown) + 0.9)
        _draw_finals(figure.add_subplot(xlabel=ranking.score.title), shown, color, 60)
        return figure
    figure = new_figure(max(3.6, 0.24 * len(shown) + 1.2))
    grid = figure.add_gridspec(1, 2 if shown else 1, width_ratios=[2, 1] if shown else None)
    _draw(figure.add_subplot(grid[0], xlabel="step"), ranking.score.title, curves, color)
    if shown:
        _draw_finals(figure.add_subplot(grid[1]), shown, color, 36)
    named = ranking.groups[: len(COLORS)]
    lines = [Line2D([], [], color=color[group], lw=2.5) for group in named]
    labels = [short(group.label, 60) for group in named]
    columns = max(1, min(4, 130 // (max(map(len, labels)) + 8)))
    figure.legend(lines, labels, loc="outside lower left", ncols=columns)
    return figure


@chart
def metrics(ranking: Ranking, panels: dict[str, list[GroupCurves]]) -> Figure:
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(2 * rows + 0.2)
    for position, (title, curves) in enumerate(panels.items(), 1):
        _draw(axes := figure.add_subplot(rows, columns, position), title, curves, colors(ranking))
        axes.locator_params("y", nbins=4)
        if position > len(panels) - columns:
            axes.set_xlabel("step")
    return figure


def _draw(
    axes: Axes, title: str, curves: Sequence[GroupCurves], colors: dict[SeedGroup, str]
) -> None:
    for each in reversed(curves):  # The best group is drawn last, on top.
        color, (mean, std) = colors[each.group], mean_and_std(each.finished)
        if mean:
            (steps, middle), (_, width) = thinned(mean), thinned(std)
            if color != _GREY:
                axes.fill_between(steps, middle - width, middle + width, fc=color, alpha=0.16)
            axes.plot(steps, middle, color=color, lw=1.7, marker="o" * (len(mean) < 25), ms=3)
        for curve in each.others:
            axes.plot(*thinned(curve), ":", color=color, lw=1.1, marker="." * (len(curve) == 1))
    axes.set_title(short(title, 40))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def _draw_finals(
    axes: Axes, groups: Sequence[SeedGroup], colors: dict[SeedGroup, str], label_width: int
) -> None:
    for row, group in enumerate(groups):
        color, finals = colors[group], group.finals
        axes.plot(finals, [row] * len(finals), "o", color=color, ms=6, alpha=0.6, mew=0)
        axes.plot(np.mean(finals), row, "|", color=color, ms=16, mew=2.5)
    axes.set_yticks(range(len(groups)), [short(group.label, label_width) for group in groups])
    axes.set(title="final, each run and their mean", ylim=(len(groups) - 0.4, -0.6))
    axes.locator_params("x", nbins=5)
    axes.margins(x=0.1)
    axes.grid(axis="x")
