"""The part of a run's page that shows learning: scores, held-out sets, and every metric's curve."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any

from conf.schema import Config
from toolkit.report import run_charts
from toolkit.report.run_charts import Panel
from toolkit.run_folder.metrics import Line, series
from toolkit.run_folder.scores import HEADLINES, Score, Scores, headline, scores_of

# These come first, and then whatever else the algorithm or a reward function logs.
_USUAL = (
    *("reward", "accuracy", "margin", "kl", "loss", "critic_loss", "grad_norm", "entropy"),
    *("clip_share", "response_length", "cut_off_share"),
    *("tool_turns", "tool_calls", "tool_errors", "tool_tokens", "tool_overflow_share"),
    *("expert_load_max", "idle_expert_share", "router_aux_loss"),
)
# The section on speed draws these, by their labels.
TOOL_TIMES = {"mean": "tool_seconds", "longest": "longest_tool_seconds"}
_NOT_LEARNING = re.compile(
    "step|format|(predicted_)?step_seconds|tokens_per_second|peak_memory_gb|realloc_bytes|seconds/.*"
    f"|{'|'.join(TOOL_TIMES.values())}"
)
# Counts of what went wrong, which say nothing while they are zero.
_FAULTS = re.compile(
    r"reward_(invalid|failed|none)_share|invalid_rewards|.*skipped_updates|preemptions|staleness"
    "|tool_errors|tool_overflow_share"
)
_PASS_AT = re.compile(r"pass@(\d+)")
_MAX_PANELS, _MAX_SETS_DRAWN, _MAX_COLUMNS = 60, 12, 7


@dataclass(frozen=True, kw_only=True)
class HeldOutTable:
    """The latest evaluation beside the first, by set and by metric."""

    first_step: int
    last_step: int
    columns: list[str]
    # For each column, the first and the latest value.
    rows: dict[str, list[tuple[Any, Any]]]


def learning(
    config: Config, metrics: Sequence[Line], evaluations: Sequence[Line], comparable: Sequence[Line]
) -> dict[str, Any]:
    """The curves show all evaluations. First, best and latest are among the `comparable` ones."""
    scores = scores_of(config, metrics, comparable)
    lead = scores.score.metric if scores else None
    panels, constants = _metric_panels(metrics, evaluations)
    main = next((panel for panel in panels if panel.title == lead), None)
    if lead and not main and len(curve := series(evaluations, lead)) > 1:
        main = Panel(title=lead, lines={"held out": curve})
    others = [panel for panel in panels if panel is not main]
    held_out = _held_out_panels(evaluations)
    passes = _passes(comparable)
    return {
        "scores": scores,
        "more_scores": _more_scores(scores, metrics, comparable),
        "main_curve": main and run_charts.main_curve(main),
        "curves": others and run_charts.curves(others[:_MAX_PANELS]),
        "not_drawn": [panel.title for panel in others[_MAX_PANELS:]],
        "constants": constants,
        "held_out": _held_out_table(comparable),
        "held_out_curves": (held_out or passes) and run_charts.held_out(held_out, passes),
    }


def held_out_sets(line: Line) -> list[str]:
    """The sets and data sources of an evaluation. `reward/NAME` is a function, and no set."""
    split = (name.rpartition("/") for name in line)
    found = (prefix for prefix, _, metric in split if prefix and metric in HEADLINES)
    return [prefix for prefix in dict.fromkeys(found) if "reward" not in prefix.split("/")]


def _metric_panels(
    metrics: Sequence[Line], evaluations: Sequence[Line]
) -> tuple[list[Panel], dict[str, float]]:
    """A panel for each training metric that changes, and the value of each that does not."""
    logged = dict.fromkeys(name for line in metrics for name in line)
    names = [*(n for n in _USUAL if n in logged), *sorted(logged.keys() - set(_USUAL))]
    reward, panels, constants = series(metrics, "reward"), [], {}
    for name in names:
        if _NOT_LEARNING.fullmatch(name) or not (curve := series(metrics, name)):
            continue
        if name.startswith("reward/") and _same(curve, reward):
            continue
        held_out, values = series(evaluations, name), {*curve.values()}
        if len(values | {*held_out.values()}) > 1 or name == headline(metrics):
            lines = {"training": curve} | ({"held out": held_out} if held_out else {})
            panels.append(Panel(title=name, lines=lines))
        elif any(values) or not _FAULTS.fullmatch(name):
            constants[name] = values.pop()
    return panels, constants


def _same(one: dict[int, float], other: dict[int, float]) -> bool:
    """Whether two curves agree to fp32's rounding, as the only function's and the reward do."""
    return one.keys() == other.keys() and all(isclose(one[s], other[s], rel_tol=1e-5) for s in one)


def _more_scores(
    scores: Scores | None, metrics: Sequence[Line], evaluations: Sequence[Line]
) -> list[Scores]:
    """Beside a held-out score: pass@k at the smallest and largest k, and the training score."""
    if not (scores and scores.score.held_out):
        return []
    names = pass_names(evaluations[-1])
    ends = dict.fromkeys(n for n in (*names[:1], *names[-1:]) if n != scores.score.metric)
    found = [Scores.of(Score(name, held_out=True), evaluations) for name in ends]
    if name := headline(metrics):
        found.append(Scores.of(Score(name, held_out=False), metrics))
    return found


def pass_names(line: Line) -> list[str]:
    """An evaluation's `pass@K` metrics, by K."""
    return sorted(filter(_PASS_AT.fullmatch, line), key=_k)


def _k(name: str) -> int:
    return int(name.removeprefix("pass@"))


def _passes(evaluations: Sequence[Line]) -> dict[str, dict[int, float]]:
    """pass@k by k, at the first and the latest evaluation, where there are several k."""
    curves = {
        f"step {line['step']}": {_k(n): line[n] for n in pass_names(line) if line[n] is not None}
        for line in (*evaluations[:1], *evaluations[-1:])
    }
    return {label: curve for label, curve in curves.items() if len(curve) > 1}


def _held_out_panels(evaluations: Sequence[Line]) -> list[Panel]:
    """pass@k over the steps, and then each set's score."""
    if len(evaluations) < 2:
        return []
    last, metric = evaluations[-1], headline(evaluations)
    panels = [Panel(title="pass@k", lines={n: series(evaluations, n) for n in pass_names(last)})]
    for name in held_out_sets(last)[:_MAX_SETS_DRAWN]:
        names = [metric, *pass_names(last)[-1:]]
        lines = {str(each): series(evaluations, f"{name}/{each}") for each in names}
        panels.append(Panel(title=name, lines={k: curve for k, curve in lines.items() if curve}))
    return [panel for panel in panels if any(panel.lines.values())]


def _held_out_table(evaluations: Sequence[Line]) -> HeldOutTable | None:
    if not evaluations:
        return None
    first, last = evaluations[0], evaluations[-1]
    sets = held_out_sets(last)
    own = [name for name in last if not name.startswith(tuple(f"{each}/" for each in sets))]
    leading = [*(name for name in HEADLINES if name in last), *pass_names(last)]
    reward = series(evaluations, "reward")
    metrics = leading + [
        name
        for name in own
        if (curve := series(evaluations, name))
        and not (name in leading or _NOT_LEARNING.fullmatch(name))
        and not (name.startswith("reward/") and _same(curve, reward))
        and (any(curve.values()) or not _FAULTS.fullmatch(name))
    ]
    prefixes = {"all rows": ""} | {name: f"{name}/" for name in sets}

    def values(name: str, metric: str) -> tuple[Any, Any]:
        return first.get(prefixes[name] + metric), last.get(prefixes[name] + metric)

    # A wide table is turned on its side.
    columns, rows = metrics, {name: [values(name, m) for m in metrics] for name in prefixes}
    if len(metrics) > max(len(prefixes), _MAX_COLUMNS):
        columns, rows = [*prefixes], {m: [values(name, m) for name in prefixes] for m in metrics}
    return HeldOutTable(
        first_step=first["step"], last_step=last["step"], columns=columns, rows=rows
    )
