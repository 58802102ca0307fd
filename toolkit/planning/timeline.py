"""A step's actions over devices and time, as predicted or as traced, and their picture."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conf.errors import InputError
from search.plan.graph import Graph
from search.plan.plan import Plan
from search.plan.schedule import Lane, Verb, compile_schedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart, and two more.
_PALETTE = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#d55e00", "#8da0cb", "#a6d854")
_MOVING, _ON_HOST = "#444444", "#bbbbbb"


@dataclass(frozen=True, slots=True)
class Span:
    """One action's stretch of time on some devices, in seconds from the step's start."""

    name: str
    verb: str
    # Empty for a call on the host.
    devices: tuple[int, ...]
    start: float
    seconds: float
    # It belongs to the step before or after.
    faint: bool = False

    @property
    def end(self) -> float:
        return self.start + self.seconds


def predicted_spans(graph: Graph, plan: Plan) -> list[Span]:
    starts, seconds = plan.predicted.starts, plan.predicted.seconds
    return [
        Span(action.name, action.verb, action.devices, starts[action.name], seconds[action.name])
        for action in compile_schedule(graph, plan)
        if action.name in starts
    ]


def on_devices(spans: Sequence[Span]) -> list[Span]:
    """The spans on devices, from the step's first. With a lag, the host begins long before."""
    own = [span for span in spans if span.devices]
    begin = min(span.start for span in own if span.start >= 0)
    return [replace(span, start=span.start - begin) for span in own]


def with_neighbours(spans: Sequence[Span], step_seconds: float) -> list[Span]:
    """Adds what the steps before and after do in the same stretch of time."""
    begin, end = min(s.start for s in spans), max(s.end for s in spans)
    # With a lag, a step's actions may lie more than a step apart.
    others, reach = [], max(1, int((end - begin) / step_seconds)) if step_seconds else 1
    shifts = [steps * step_seconds for steps in range(-reach, reach + 1) if steps]
    for span, shift in product(spans, shifts):
        start = max(begin, span.start + shift)
        if (seconds := min(end, span.start + shift + span.seconds) - start) > 1e-9 * end:
            others.append(replace(span, start=start, seconds=seconds, faint=True))
    return [*spans, *others]


def traced_spans(events: Iterable[dict[str, Any]], step: int) -> list[Span]:
    """One step of the events in a run's trace.json, device by device."""
    actions = (e for e in events if e.get("ph") == "X" and e.get("cat") in list(Verb))
    events = [event for event in actions if event["args"].get("step") == step]
    begin = min((event["ts"] for event in events), default=0)
    return [
        Span(
            event["name"],
            event["cat"],
            (event["pid"],) if event["args"]["lane"] in (Lane.COMPUTE, Lane.LINK) else (),
            (event["ts"] - begin) / 1e6,
            event["dur"] / 1e6,
        )
        for event in events
    ]


def call_colors(spans: Iterable[Span]) -> dict[str, str]:
    names = dict.fromkeys(span.name for span in spans if span.verb == Verb.CALL and span.devices)
    return dict(zip(names, cycle(_PALETTE), strict=False))


def draw_timeline(axes: "Axes", spans: Sequence[Span], colors: dict[str, str]) -> dict[str, Any]:
    """Draws devices downward and time to the right. Returns the legend's handles by label."""
    from matplotlib.patches import Patch

    devices = 1 + max((device for span in spans for device in span.devices), default=0)
    host_height = max(0.5, devices / 12)
    bars: dict[tuple[str, float], list[tuple[float, float, float, float]]] = defaultdict(list)
    for span in spans:
        moves = span.verb != Verb.CALL
        color = _MOVING if moves else colors.get(span.name, _ON_HOST)
        rows = _runs(span.devices) if span.devices else [(devices, host_height)]
        look = color, (0.6 if moves else 1) * (0.3 if span.faint else 1)
        bars[look] += [(top + size / 2, span.seconds, size, span.start) for top, size in rows]
    for color, alpha in sorted(bars, key=lambda look: look[0] == _MOVING):
        middles, seconds, heights, starts = zip(*bars[color, alpha], strict=True)
        axes.barh(middles, seconds, heights, starts, color=color, alpha=alpha, linewidth=0)
    ticks = range(0, devices, 1 << max(0, (devices - 1).bit_length() - 3))
    axes.set_yticks(
        [*(tick + 0.5 for tick in ticks), devices + host_height / 2], [*map(str, ticks), "host"]
    )
    axes.set(ylim=(devices + host_height, 0), xlabel="seconds", ylabel="device")
    axes.spines[["top", "right"]].set_visible(False)
    entries = {**colors, "moving weights": _MOVING, "on the host": _ON_HOST}
    used = {color for color, _ in bars}
    # A user's algorithm names its calls, and matplotlib reads dollar signs as maths.
    return {name.replace("$", r"\$"): Patch(color=c) for name, c in entries.items() if c in used}


def save_picture(spans: Sequence[Span], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    legend = draw_timeline(axes := figure.add_subplot(), spans, call_colors(spans))
    axes.legend(legend.values(), legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(title, loc="left", parse_math=False)
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise InputError(f"The picture {path} cannot be written: {error}") from None


def _runs(devices: Sequence[int]) -> Iterator[tuple[float, float]]:
    """Each run of consecutive devices: its first, and its length."""
    for _, members in groupby(enumerate(devices), lambda pair: pair[1] - pair[0]):
        run = [device for _, device in members]
        yield run[0], len(run)
