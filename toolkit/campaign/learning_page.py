"""The part of a campaign's page that compares learning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.campaign import learning_charts
from toolkit.campaign.learning_charts import GroupCurves
from toolkit.campaign.ranking import MeanStd, Ranking
from toolkit.report.canvas import Series
from toolkit.report.run_learning import held_out_sets, pass_names
from toolkit.run_folder.health import learning_warnings
from toolkit.run_folder.metrics import read_journal, series
from toolkit.run_folder.run import Run
from toolkit.run_folder.scores import Score, headline
from toolkit.run_folder.state import RunState
from toolkit.run_folder.summary import notes_on

_TRAINING = ("kl", "entropy", "response_length", "cut_off_share", "grad_norm")
_MAX_SETS = 9


@dataclass(frozen=True, kw_only=True)
class _RunCurves:
    """What the page needs of one run's journals."""

    curves: dict[Score, Series]
    # By their short names.
    warnings: dict[str, str]


def learning(rankings: Sequence[Ranking], run: Callable[[str], Run]) -> dict[str, Any]:
    runs = {
        name: _read(run(name), ranking.score)
        for ranking in rankings
        for group in ranking.groups
        for name in group.runs
    }
    return {
        "rankings": [_section(ranking, runs) for ranking in rankings],
        "warnings": {name: each.warnings for name, each in runs.items()},
    }


def _read(run: Run, score: Score) -> _RunCurves:
    metrics, evaluations = run.read_metrics(), list(read_journal(run.evaluations))
    shown = [score]
    if evaluations:
        last, metric = evaluations[-1], headline(evaluations)
        sets = [f"{name}/{metric}" for name in held_out_sets(last)[:_MAX_SETS]]
        shown += [Score(n, held_out=True) for n in (metric, *pass_names(last)[-1:], *sets) if n]
    shown += [Score(name, held_out=False) for name in (headline(metrics), *_TRAINING) if name]
    curves = {s: series(evaluations if s.held_out else metrics, s.metric) for s in shown}
    warnings = learning_warnings(RunState(run).config, metrics, run.comparable_evaluations())
    if notes := [*run.kernel_warnings(), *notes_on(run, metrics)]:
        warnings["other"] = " ".join(notes)
    return _RunCurves(
        curves={each: curve for each, curve in curves.items() if curve},
        warnings=warnings,
    )


def _section(ranking: Ranking, runs: dict[str, _RunCurves]) -> dict[str, Any]:
    def by_group(metric: Score) -> list[GroupCurves]:
        found = []
        for group in ranking.groups:
            own = {n: runs[n].curves[metric] for n in group.runs if metric in runs[n].curves}
            finished = [own.pop(name) for name in group.counted if name in own]
            found.append(GroupCurves(group=group, finished=finished, others=[*own.values()]))
        return found

    logged = (runs[name].curves for group in ranking.groups for name in group.runs)
    others = [m for m in dict.fromkeys(m for each in logged for m in each) if m != ranking.score]
    curves = {metric: by_group(metric) for metric in others}
    panels = {
        metric.title: groups
        for metric, groups in curves.items()
        if any(len({*curve.values()}) > 1 for group in groups for curve in group.all)
    }
    return {
        "ranking": ranking,
        "colors": learning_charts.colors(ranking),
        "scores": learning_charts.scores(ranking, by_group(ranking.score)),
        "metrics": panels and learning_charts.metrics(ranking, panels),
        # By metric and then by group, the other held-out scores at the last evaluation.
        "finals": {
            metric.metric: {g.group: MeanStd.of([c[max(c)] for c in g.finished]) for g in groups}
            for metric, groups in curves.items()
            if metric.held_out
        },
    }
