"""A run's charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from toolkit.planning.timeline import Span, call_colors, draw_timeline
from toolkit.report.canvas import (
    ALARM,
    COLORS,
    MEASURED,
    MUTED,
    PREDICTED,
    Series,
    chart,
    new_figure,
    short,
    thinned,
)

_COLUMNS = 3
_STYLES: dict[str, dict[str, Any]] = {
    "held out": {"color": PREDICTED},
    "predicted": {"color": PREDICTED, "linestyle": "--"},
}


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One chart over the steps, with its lines by their labels."""

    title: str
    lines: dict[str, Series]


@chart
def timelines(panels: dict[str, list[Span]], devices: int) -> Figure:
    """A step's timelines, one above the other on one axis of time."""
    figure = new_figure(len(panels) * min(1.2 + 0.2 * devices, 3) + 0.4)
    colors = call_colors(span for spans in panels.values() for span in spans)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Artist] = {}
    for axes, (title, spans) in zip(column, panels.items(), strict=True):
        # A span of no length gives a row to devices that the plan leaves unused.
        legend |= draw_timeline(axes, [*spans, Span("", "call", (devices - 1,), 0, 0)], colors)
        axes.hlines(range(1, devices + 1) if devices <= 16 else [devices], 0, 1, "white", lw=1.5,
                    transform=axes.get_yaxis_transform())  # fmt: skip
        axes.set(title=title, facecolor="#f4f5f8")
        axes.label_outer()
    figure.legend(legend.values(), legend.keys(), loc="outside right upper")
    return figure


@chart
def memory(predicted: Sequence[float], measured: Sequence[float], limit: float | None) -> Figure:
    figure = new_figure(2.3)
    axes = figure.add_subplot()
    bars = [("predicted", predicted, PREDICTED, -0.19), ("measured", measured, MEASURED, 0.19)]
    peak = max([*predicted, *measured])
    unit, scale = ("GB", 1) if peak >= 1 else ("MB", 1000)
    for name, sizes, color, shift in bars:
        if sizes:
            places, heights = np.arange(len(sizes)) + shift, np.multiply(sizes, scale)
            drawn = axes.bar(places, heights, 0.36, color=color, label=name)
            if len(sizes) <= 8:
                axes.bar_label(drawn, fmt="%.3g", padding=2)
    if limit and limit < 4 * peak:
        axes.axhline(limit * scale, color=ALARM, linestyle="--", lw=1, label="a device's memory")
    devices = max(len(predicted), len(measured))
    axes.set_xticks(range(0, devices, math.ceil(devices / 16)))
    axes.set(xlabel="device", ylabel=f"peak, {unit}")
    axes.margins(y=0.12)
    axes.grid(axis="y")
    figure.legend(loc="outside right upper")
    return figure


@chart
def main_curve(panel: Panel) -> Figure:
    figure = new_figure(2.8)
    _draw(axes := figure.add_subplot(xlabel="step"), panel)
    axes.locator_params(nbins=8)
    return figure


@chart
def curves(panels: Sequence[Panel]) -> Figure:
    figure, grid = _grid(len(panels))
    for axes, panel in zip(grid, panels, strict=True):
        _draw(axes, panel)
    return figure


@chart
def held_out(panels: Sequence[Panel], passes: dict[str, Series]) -> Figure:
    """Panels over the steps, after one of pass@k over k for each evaluation in `passes`."""
    figure, grid = _grid(len(panels) + bool(passes))
    if passes:
        axes = grid.pop(0)
        for (label, curve), color in zip(
            passes.items(), (MUTED, PREDICTED)[-len(passes) :], strict=True
        ):
            axes.plot(list(curve), list(curve.values()), "o-", color=color, ms=4, label=label)
        ks = sorted({k for curve in passes.values() for k in curve})
        axes.set(title="pass@k by k", xlabel="k", xscale="log", ylim=(-0.04, 1.04))
        axes.set_xticks(ks, map(str, ks))
        axes.set_xticks([], minor=True)
        axes.grid(axis="y")
        axes.legend()
    for axes, panel in zip(grid, panels, strict=True):
        _draw(axes, panel)
    return figure


def _grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = new_figure(1.9 * rows + 0.2)
    grid = [figure.add_subplot(rows, columns, position + 1) for position in range(count)]
    for axes in grid[-columns:]:
        axes.set_xlabel("step")
    return figure, grid


def _draw(axes: Axes, panel: Panel) -> None:
    lines = {label: curve for label, curve in panel.lines.items() if curve}
    for number, (label, curve) in enumerate(lines.items()):
        style = _STYLES.get(label, {"color": COLORS[number % len(COLORS)]})
        marker = "o" if len(curve) < 25 and label != "predicted" else ""
        axes.plot(*thinned(curve), lw=1.3, marker=marker, ms=3, label=short(label, 24), **style)
    if lines.keys() - {"training", "measured"}:
        axes.legend()
    if min(min(curve.values()) for curve in lines.values()) >= 0:
        axes.set_ylim(bottom=0, top=1.08 * axes.get_ylim()[1])
    axes.set_title(short(panel.title, 36))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.locator_params("y", nbins=4)
    axes.grid(axis="y")
