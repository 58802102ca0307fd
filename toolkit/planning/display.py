"""Shows plans in the terminal."""

from collections.abc import Sequence
from itertools import groupby
from string import ascii_uppercase

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from search.advice import gigabytes
from search.estimate.evaluation import held_out_rows
from search.estimate.problem import GB, Problem
from search.plan.graph import Kind
from search.plan.placement import Axis
from search.plan.schedule import Verb
from search.staleness_gain import WORTHWHILE, StalenessGain, max_advised_age
from toolkit.planning.chosen_plan import ChosenPlan
from toolkit.planning.timeline import (
    Span,
    call_colors,
    on_devices,
    predicted_spans,
    with_neighbours,
)
from toolkit.planning.tool_notes import tool_lines
from toolkit.terminal.text import amount, duration

_TIMELINE_WIDTH = 56
_SOURCES = {
    "measured": "a measured profile",
    "datasheet": "the datasheet",
    "fitted": "a fitted profile",
}


def show(choice: ChosenPlan) -> None:
    """Prints a plan: its calls, its timeline, and its time and memory."""
    console, spans = Console(), on_devices(predicted_spans(choice.problem.graph, choice.plan))
    letters = dict(zip(call_colors(spans), ascii_uppercase, strict=False))
    console.print(Text(title(choice), "bold"), soft_wrap=True)
    console.print(_calls(choice, letters))
    console.print(_timeline(choice, spans, letters))
    for line in [
        *_verdict(choice, spans),
        *tool_lines(choice.problem),
        *_disk(choice),
        *_staleness(choice),
        *(f"Note: {note}" for note in choice.notes),
    ]:
        console.print(Text(line), soft_wrap=True)


def title(choice: ChosenPlan) -> str:
    problem, source = choice.problem, source_of(choice.problem)
    return (
        f"Plan ({choice.origin}) for {problem.graph.name} on {problem.config.cluster.nodes} × "
        f"{problem.devices_per_node} {problem.profile.hardware}, estimated from {source}"
    )


def source_of(problem: Problem) -> str:
    return _SOURCES.get(problem.profile.source, "a profile")


def new_table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _calls(choice: ChosenPlan, letters: dict[str, str]) -> Table:
    plan, graph = choice.plan, choice.problem.graph
    axes: list[Axis] = ["dp", "tp", "pp"]
    if any(spec.experts for spec in choice.problem.specs.values()):
        axes.append("ep")
    table = new_table("", "call", "devices", *axes, "tokens", "time", "memory", "")
    table.columns[1].no_wrap = True
    for name in plan.order:
        placement, layout = plan.calls[name], plan.calls[name].layout
        above = f" above {placement.recompute_above:,}" if placement.recompute_above else ""
        extras = {
            f"recompute{above}": placement.recompute and graph.calls[name].kind is Kind.TRAIN,
            "sequence parallel": placement.sequence_parallel,
            "host optimizer": placement.host_optimizer,
            "offload": placement.offload,
            "prefetch": placement.prefetch,
            f"cache {placement.cache_tokens or 0:,}": placement.cache_tokens,
        }
        table.add_row(
            letters.get(name, "#"),
            Text(name),
            _span_of(layout.devices),
            *(str(layout.degree(axis)) for axis in axes),
            f"{placement.micro_batch_tokens:,}",
            duration(plan.predicted.seconds[name]),
            gigabytes(plan.predicted.memory_gb[name]),
            ", ".join(extra for extra, used in extras.items() if used),
        )
    return table


def _timeline(choice: ChosenPlan, spans: Sequence[Span], letters: dict[str, str]) -> Table:
    """One row for each run of devices that take part in the same calls."""
    predicted, colors = choice.plan.predicted, call_colors(spans)
    spans = with_neighbours(spans, predicted.step_seconds)
    length = max(span.end for span in spans)
    moments = [(column + 0.5) * length / _TIMELINE_WIDTH for column in range(_TIMELINE_WIDTH)]
    meshes = [placement.layout.devices for placement in choice.plan.calls.values()]
    table = new_table("devices", f"0 to {duration(length)}; ~ is moving weights, . is idle", "peak")
    for _, members in groupby(range(choice.problem.devices), lambda d: [d in m for m in meshes]):
        devices = list(members)
        own = sorted(
            (s for s in spans if devices[0] in s.devices), key=lambda s: s.verb != Verb.CALL
        )
        row = Text(no_wrap=True)
        for moment in moments:
            now = next((s for s in own if s.start <= moment < s.end), None)
            if now and now.verb == Verb.CALL:
                letter = letters.get(now.name, "#")
                row.append(letter.lower() if now.faint else letter, colors[now.name])
            else:
                row.append("~" if now else ".", "dim")
        peak = max(predicted.peak_memory_gb[device] for device in devices)
        table.add_row(_span_of(devices), row, gigabytes(peak))
    return table


def _verdict(choice: ChosenPlan, spans: Sequence[Span]) -> list[str]:
    predicted, problem, peak = choice.plan.predicted, choice.problem, choice.peak
    step, trains = predicted.step_seconds, problem.config.train.steps
    others = [
        f"{name} {duration(seconds)} ({seconds / step:.2f}×)"
        if seconds
        else f"{name} {choice.why_no(name)}"
        for name, seconds in choice.baselines.items()
    ]
    parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in peak.parts.items())
    host = problem.host_limit
    of_host = f" of {gigabytes(host.gb)} ({host.source})" if host.source else ""
    length = max(span.end for span in spans)
    unit = "A step" if trains else f"A batch of {_count(problem.config.rows_per_step, 'row')}"
    overlap = "Steps overlap: small letters are calls of the step before or after."
    return [
        *([overlap] if length > 1.02 * step else []),
        f"{unit} takes {duration(step)}; no plan can beat {duration(choice.lower_bound_seconds)}. "
        f"{_what_is_left(choice)} {duration(choice.hours * 3600)} and "
        f"{amount(choice.gpu_hours)} {hours_unit(choice)}.",
        *_evaluations(choice),
        f"Baselines: {', '.join(others)}.",
        f"Memory peaks at {gigabytes(peak.total)} of {gigabytes(problem.memory_bytes / GB)}, on "
        f"device {peak.device} in {peak.action}: {parts}. "
        f"A node's host needs {gigabytes(predicted.host_memory_gb_per_node)}{of_host}.",
    ]


def _what_is_left(choice: ChosenPlan) -> str:
    steps, total = choice.steps, choice.problem.config.train.steps
    if choice.done_steps and total:
        return f"The {_count(steps, 'step')} left of {total:,} take{'s' * (steps == 1)}"
    return f"{steps:,} steps take" if steps > 1 else "The run takes"


def _evaluations(choice: ChosenPlan) -> list[str]:
    predicted, problem = choice.plan.predicted, choice.problem
    if not (count := choice.evaluations):
        return []
    rows = held_out_rows(problem)
    size = _count(rows, "row") if rows else "one batch, as the held-out rows were not read"
    each = duration(predicted.eval_seconds)
    return [f"That includes {_count(count, 'evaluation')} of {size}, at {each} each."]


def _disk(choice: ChosenPlan) -> list[str]:
    if not (disk := choice.disk).total_bytes:
        return []
    shortage = disk.shortage(choice.problem.config.run_dir)
    return [disk.describe(), *([f"Warning: {shortage}"] if shortage else [])]


def _staleness(choice: ChosenPlan) -> list[str]:
    """What a stale job's keys mean, or what they would gain a synchronous one."""
    staleness, catch_up = choice.problem.graph.staleness, choice.plan.predicted.catch_up_seconds
    if not staleness.max_age:
        found = choice.staleness_gain
        return [_advice(found, max_advised_age(choice.problem))] if found else []
    own = choice.own_generation_devices
    where = f"has {_count(own, 'device')} of its own" if own else "shares its devices"
    ahead = f", and ends answers {_count(staleness.lag, 'step')} early" if staleness.lag else ""
    return [
        f"Staleness: with generation.slices={staleness.slices} generation.lag={staleness.lag}, "
        f"tokens are up to {_count(staleness.max_age, 'step')} stale. Generation {where}{ahead}. "
        f"The first step takes up to {duration(catch_up)} more, as it begins later steps' answers."
    ]


def _advice(found: StalenessGain, max_age: int) -> str:
    hurried = " A longer search may find more (search.seconds)." if found.timed_out else ""
    if not (staleness := found.staleness).max_age:
        return (
            f"Staleness would not pay: with up to {_count(max_age, 'step')} of it, no plan was "
            f"found that is {WORTHWHILE - 1:.0%} faster.{hurried}"
        )
    return (
        f"Staleness would gain {found.gain:.2f}×: with generation.slices={staleness.slices} "
        f"generation.lag={staleness.lag} a step takes about {duration(found.step_seconds)}, and "
        f"tokens are up to {_count(staleness.max_age, 'step')} stale.{hurried}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def hours_unit(choice: ChosenPlan) -> str:
    return "GPU-hours" if choice.problem.profile.device == "cuda" else "device-hours"


def _span_of(devices: Sequence[int]) -> str:
    return f"{devices[0]}-{devices[-1]}" if len(devices) > 1 else str(devices[0])
