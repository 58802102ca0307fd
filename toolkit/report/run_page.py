"""Gathers what a run's page shows. Any of the run's files may be missing or cut short."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from conf.errors import InputError
from conf.log import for_terminal
from conf.schema import Config
from conf.secrets import redact, secrets
from runtime.stored import read_intact
from search.costs.profile import Profile
from search.plan.graph_config import build_graph
from search.plan.plan import Plan, Prediction
from toolkit.planning.timeline import Span, predicted_spans, traced_spans
from toolkit.report import run_charts, samples, step
from toolkit.report.page import write_page
from toolkit.report.run_charts import Panel
from toolkit.report.run_learning import TOOL_TIMES, learning
from toolkit.run_folder.health import learning_warnings
from toolkit.run_folder.metrics import Line, highest, read_journal, series, since, typical
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.run_folder.status import RunStatus, reachable_status
from toolkit.run_folder.summary import notes_on

_LOGGED_WARNINGS = 30


def write_run_report(run: Run, output: Path | None = None) -> Path:
    return write_page("run.html", _page(run), run.path, output)


def _page(run: Run) -> dict[str, Any]:
    state = RunState(run)
    lines, config = run.read_metrics(), state.config
    evaluations, comparable = list(read_journal(run.evaluations)), run.comparable_evaluations()
    page = {
        "status": _status(run),
        "warnings": learning_warnings(config, lines, comparable),
        "notes": [*run.kernel_warnings(), *notes_on(run, lines)],
        "logged_warnings": _logged_warnings(run),
        "config": None,
    }
    if not (config and (run.plan.exists() or lines or evaluations)):
        return page
    plan, profile = run.stored_plan() or Plan(calls={}), read_intact(run.profile, Profile.load)
    tools = config.generation.has_tools
    return {
        **page,
        "config": config,
        "config_text": yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True),
        "hardware": profile.hardware if profile else config.cluster.device,
        "steps_done": state.step,
        **learning(config, lines, evaluations, comparable),
        "samples": samples.training_samples(run.samples, lines, tools=tools),
        "held_out_samples": samples.held_out_samples(run.eval_samples, evaluations, tools=tools),
        "trains": config.train.steps > 0,
        **(_speed(run, config, plan, profile, lines) if config.train.steps else {}),
    }


def _speed(
    run: Run, config: Config, plan: Plan, profile: Profile | None, lines: Sequence[Line]
) -> dict[str, Any]:
    # The prediction is compared only with the steps that it was made for.
    seconds, planned = plan.predicted.step_seconds, since(lines, plan.predicted.after_step)
    measured = typical(planned, "step_seconds")
    return {
        "predicted": plan.predicted,
        "step_seconds": measured,
        "error": relative_error(seconds, measured),
        "tokens_per_second": typical(planned, "tokens_per_second"),
        "peak_memory_gb": highest(planned, "peak_memory_gb"),
        "realloc_bytes": typical(planned, "realloc_bytes"),
        **_time(run, config, plan, planned),
        "actions": _actions(plan, planned),
        "memory": _memory(config, plan, profile, planned),
        "pace": _pace(lines, plan.predicted),
    }


def relative_error(predicted: float | None, measured: float | None) -> float | None:
    return predicted / measured - 1 if predicted and measured else None


def _status(run: Run) -> RunStatus:
    try:
        return reachable_status(run)
    except InputError as error:
        return RunStatus(run_dir=str(run.path), state="running", message=str(error))


def _time(run: Run, config: Config, plan: Plan, lines: Sequence[Line]) -> dict[str, Any]:
    panels: dict[str, list[Span]] = {}
    seconds = plan.predicted.step_seconds
    with suppress(InputError, KeyError):  # A plan that was cut short lacks some times.
        graph = build_graph(config, retokenize=run.load_inputs().retokenize)
        if set(plan.calls) == set(graph.placed):
            panels["Predicted"] = predicted_spans(graph, plan)
    number, traced = _typical_traced_step(run, lines)
    if traced:
        panels[f"Measured: step {number}"] = traced
        seconds = series(lines, "step_seconds")[number]
    if not (panels := {title: spans for title, spans in panels.items() if spans}):
        return {"timelines": None, "usage": None, "verdict": None, "traced": False}
    spans = traced or panels["Predicted"]
    return {
        "timelines": run_charts.timelines(panels, config.cluster.devices),
        "usage": step.usage(spans, config.cluster.devices, seconds),
        "verdict": step.verdict(spans),
        "traced": bool(traced),
    }


def _typical_traced_step(run: Run, lines: Sequence[Line]) -> tuple[int, list[Span]]:
    """Of the steps that the trace holds, the one nearest to the median time."""
    seconds, middle = series(lines, "step_seconds"), typical(lines, "step_seconds") or 0
    with suppress(OSError, ValueError, KeyError):
        events = json.loads(run.trace.read_bytes())["traceEvents"]
        if held := seconds.keys() & {event["args"].get("step") for event in events}:
            number = min(held, key=lambda each: abs(seconds[each] - middle))
            return number, traced_spans(events, number)
    return 0, []


def _actions(plan: Plan, lines: Sequence[Line]) -> list[dict[str, Any]]:
    starts, actions = plan.predicted.starts, []
    for name in sorted({**plan.calls, **starts}, key=lambda each: starts.get(each, 0)):
        predicted, measured = plan.predicted.seconds.get(name), typical(lines, f"seconds/{name}")
        times = {"predicted": predicted, "measured": measured}
        error = relative_error(predicted, measured)
        actions.append({"name": name, "placement": plan.calls.get(name), "error": error, **times})
    return actions


def _memory(
    config: Config, plan: Plan, profile: Profile | None, lines: Sequence[Line]
) -> str | None:
    # A run that went on with other devices is shown as it is now.
    devices, on_gpu = config.cluster.devices, profile and profile.device == "cuda"
    steps = [sizes for line in lines if len(sizes := line.get("memory_gb") or ()) == devices]
    measured = [max(sizes) for sizes in zip(*steps, strict=True)]
    limit = config.cluster.device_memory_gb or (profile.memory_gb if profile and on_gpu else None)
    if not (measured or plan.predicted.peak_memory_gb):
        return None
    return run_charts.memory(plan.predicted.peak_memory_gb, measured, limit)


def _pace(lines: Sequence[Line], predicted: Prediction) -> str | None:
    if len(pace := series(lines[1:], "step_seconds")) < 2:
        return None
    steps = [each for each in pace if each > predicted.after_step]
    ends = dict.fromkeys([*steps[:1], *steps[-1:]], predicted.step_seconds)
    rate = series(lines[1:], "tokens_per_second")
    panels = [Panel(title="step_seconds", lines={"measured": pace, "predicted": ends})]
    panels += [Panel(title="tokens_per_second", lines={"measured": rate})] * bool(rate)
    in_tools = {label: series(lines[1:], name) for label, name in TOOL_TIMES.items()}
    panels += [Panel(title="tool_seconds", lines=in_tools)] * any(in_tools.values())
    return run_charts.curves(panels)


def _logged_warnings(run: Run) -> list[str]:
    """The first distinct warnings of the ranks and the supervisor."""
    found: dict[str, None] = {}
    with suppress(OSError), run.train_log.open(errors="replace") as log:
        for line in log:
            text = for_terminal(line.rstrip()) or ""
            if text.startswith("warning: ") and len(found) < _LOGGED_WARNINGS:
                found[redact(text.removeprefix("warning: "), secrets())] = None
    return list(found)
