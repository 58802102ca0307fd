"""A campaign's charts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from toolkit.campaign.comparison import Speedup, TimedCell
from toolkit.report.canvas import (
    MEASURED,
    MUTED,
    PREDICTED,
    chart,
    new_figure,
    plain_log_scale,
    short,
)

# Beyond these, cells are not named one by one.
_MAX_BARS, _MAX_LINES = 40, 10


@chart
def speedups(found: Sequence[Speedup]) -> Figure:
    named = len(found) <= _MAX_BARS
    figure = new_figure(0.9 + 0.28 * len(found) if named else 2.6)
    axes, measured = figure.add_subplot(), [each.measured for each in found]
    if named:
        rows = range(len(found))
        axes.barh(rows, measured, 0.66, color=MEASURED, label="measured")
        figures = axes.secondary_yaxis("right")
        figures.set_ticks(rows, [f"{each:.2f}×" for each in measured], weight="bold")
        figures.tick_params(length=0)
        figures.spines[:].set_visible(False)
        predicted = [each.predicted or np.nan for each in found]
        axes.plot(predicted, rows, "D", color=PREDICTED, mec="white", label="predicted")
        axes.set_yticks(rows, [short(each.label) for each in found])
        axes.invert_yaxis()
        figure.legend(loc="outside right upper")
    else:
        axes.hist(measured, 40, color=MEASURED)
        axes.set_ylabel("cells")
    axes.axvline(1, color=MUTED, linestyle="--", lw=1)
    axes.set_xlabel("the heuristic plan's step time over the cell's")
    axes.grid(axis="x")
    return figure


@chart
def scaling(lines: dict[str, list[TimedCell]]) -> Figure:
    figure, named = new_figure(3), len(lines) <= _MAX_LINES
    whole, each = figure.subplots(1, 2)
    counts: set[int] = set()
    for label, cells in lines.items():
        devices = [cell.first.device_count or 1 for cell in cells]
        rates = np.array([cell.tokens_per_second for cell in cells])
        style = {"marker": "o", "ms": 4} | ({} if named else {"color": MEASURED, "alpha": 0.3})
        whole.plot(devices, rates, label=short(label), **style)
        each.plot(devices, rates / devices, **style)
        counts.update(devices)
    for axes, title in ((whole, "Tokens a second"), (each, "Tokens a second on each device")):
        plain_log_scale(axes, "x")
        axes.set_xticks(sorted(counts), [str(count) for count in sorted(counts)])
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="devices", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(axis="y")
    if named and len(lines) > 1:
        figure.legend(loc="outside right upper")
    return figure


@chart
def accuracy(pairs: Sequence[tuple[float, float]]) -> Figure:
    """The planner's error, from `pairs` of predicted and measured step times."""
    figure = new_figure(3.2)
    against, errors = figure.subplots(1, 2)
    predicted, measured = np.array(pairs).T
    ends = np.array([np.min(pairs) / 1.5, np.max(pairs) * 1.5])
    against.fill_between(ends, 0.75 * ends, 1.25 * ends, color="#e9ecf1", label="within 25%")
    against.plot(ends, ends, color=MUTED, lw=1)
    against.plot(measured, predicted, "o", color=MEASURED, ms=5, alpha=0.75)
    for which in "xy":
        plain_log_scale(against, which)
    against.set(xlim=ends, ylim=ends, xlabel="measured, seconds", ylabel="predicted, seconds")
    against.legend(loc="upper left")
    shares = predicted / measured - 1
    reach = max(0.3, 1.05 * np.abs(shares).max())
    errors.hist(shares, 24, range=(-min(reach, 1), reach), color=MEASURED, rwidth=0.9)
    errors.axvline(0, color=MUTED, lw=1)
    errors.xaxis.set_major_formatter(PercentFormatter(1))
    errors.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    errors.set(xlabel="error; below zero, the step took longer than predicted", ylabel="cells")
    return figure


@chart
def spread(cells: Sequence[TimedCell]) -> Figure:
    cells = sorted(cells, key=lambda cell: -(cell.spread or 0))[:_MAX_BARS]
    figure = new_figure(0.8 + 0.22 * len(cells))
    axes = figure.add_subplot()
    for row, cell in enumerate(cells):
        shares = np.array(sorted(cell.repeats)) / cell.seconds - 1
        axes.plot(shares, [row] * len(shares), "o-", color=MEASURED, ms=4, lw=1)
    axes.set_yticks(range(len(cells)), [short(cell.label()) for cell in cells])
    axes.set(ylim=(len(cells) - 0.4, -0.6), xlabel="each repeat's step time, against their median")
    axes.axvline(0, color=MUTED, lw=1, zorder=1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")
    return figure
