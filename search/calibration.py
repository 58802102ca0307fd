"""Fits the estimator's corrections to the steps that a run measured."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import numpy as np

from search.advice import changed
from search.estimate.lengths import Lengths, rebuilt_lengths
from search.estimate.prediction import complete_plan
from search.estimate.problem import Calibration, Problem
from search.estimate.scoring import busy_workers
from search.estimate.tool_use import TOOL_FIGURES
from search.exact.pricing import exactly
from search.plan.filtering import DROPPED_SHARE
from search.plan.graph import Graph, Kind
from search.plan.plan import Plan
from search.plan.scorers import work_metric
from search.plan.skipping import SKIPPED_SHARE
from search.planner import price

_LARGEST_FACTOR = 4.0
# A short run may only have met a slow moment: one of this length is half believed.
_HALF_TRUSTED_SECONDS = 5.0
# The wait for tools is priced to about this share. So it hides the speed of work that is shorter.
_WAIT_ERROR = 0.1


def observed_lengths(
    problem: Problem, steps: Sequence[dict[str, Any]], plan: Plan | None = None
) -> Calibration:
    """The lengths and the use of tools of all these lines of metrics.jsonl, and nothing else."""
    if not (steps := [step for step in steps if step.get("response_length_deciles")]):
        return Calibration()
    count = max(problem.samples(call).count for call in problem.graph.calls.values())
    deciles = np.array([step["response_length_deciles"] for step in steps])
    means = [step["response_length"] for step in steps]
    pooled = [rebuilt_lengths(*each, count) for each in zip(deciles, means, strict=True)]
    figures = _means(steps, [*TOOL_FIGURES, "prompt_length"])
    prompt_tokens = figures.pop("prompt_length", 0.0) * bool(problem.config.generation.environment)
    return Calibration(
        tools=_without_queue(problem, plan, steps, figures) if plan else figures,
        prompt_tokens=prompt_tokens,
        response_deciles=tuple(deciles.mean(axis=0).tolist()),
        response_quantiles=tuple(Lengths.of(np.concatenate(pooled).round()).quantiles.tolist()),
    )


def calibrate(problem: Problem, plan: Plan, steps: Sequence[dict[str, Any]]) -> Calibration:
    """Response lengths and each call's time factor, from lines of metrics.jsonl under `plan`."""
    seen = replace(
        observed_lengths(problem, steps, plan),
        skipped_shares=_skipped(problem.graph, steps),
        dropped_share=median([step.get(DROPPED_SHARE, 0.0) for step in steps] or [0.0]),
    )
    problem = changed(replace(problem, calibration=seen), "workload", **dict.fromkeys(TOOL_FIGURES))
    if problem.graph.staleness.max_age:
        # A step with no stale token began the run anew, and its round caught up on all later ones.
        steps = [step for step in steps if step.get("staleness") != 0]
    # Priced with the lengths that occurred, so that the factors hold only what else was wrong.
    expected = _seconds(problem, plan)
    working = _working_seconds(problem, plan, expected)
    observed = sum(step["step_seconds"] for step in steps)
    trust = observed / (observed + _HALF_TRUSTED_SECONDS)
    factors, sample_seconds = {}, {}
    for name, call in problem.graph.calls.items():
        measured = [step[key] for step in steps if (key := f"seconds/{name}") in step]
        # A score action is only the end of its work, except in a run of an earlier release.
        if work := [step[key] for step in steps if (key := work_metric(name)) in step]:
            measured = [each / busy_workers(problem.config, call) for each in work]
        if measured and call.on_host:
            sample_seconds[name] = median(measured) / problem.samples(call).count
        elif measured and call.needs_placing:
            own = working.get(name, expected[name])
            waiting = expected[name] - own
            factor = (median(measured) - waiting) / own
            weight = trust / (1 + (_WAIT_ERROR * waiting / own) ** 2)
            factors[name] = min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR) ** weight
    return replace(problem.calibration, factors=factors, sample_seconds=sample_seconds)


def _seconds(problem: Problem, plan: Plan) -> dict[str, float]:
    priced = exactly(price(problem, plan))
    return complete_plan(priced.estimator, priced.estimate).predicted.seconds


def _working_seconds(problem: Problem, plan: Plan, expected: dict[str, float]) -> dict[str, float]:
    """By generate call with tools, the part of its time that a factor scales. The rest waits."""
    if not (problem.tool_use and problem.tool_use.seconds):
        return {}
    names = [name for name, call in problem.graph.calls.items() if call.kind is Kind.GENERATE]
    doubled = replace(problem.calibration, factors=dict.fromkeys(names, 2.0))
    slower = _seconds(replace(problem, calibration=doubled), plan)
    return {name: max(slower[name] - expected[name], 1e-9) for name in names}


def _without_queue(
    problem: Problem, plan: Plan, steps: Sequence[dict[str, Any]], figures: dict[str, float]
) -> dict[str, float]:
    """The tools' metrics include the wait for a free worker, which the estimator adds itself.

    So they are cut to what the workers could do while the generate calls lasted.
    """
    calls = [call for call in problem.graph.calls.values() if call.kind is Kind.GENERATE]
    most = 0.0
    for call in calls:
        layout, key = plan.calls[call.name].layout, f"seconds/{call.name}"
        workers = layout.dp * problem.tool_workers(layout) / problem.samples(call).count
        most = max(most, workers * _means(steps, [key]).get(key, np.inf))
    if figures.get("tool_seconds", 0) <= most:
        return figures
    share = most / figures["tool_seconds"]
    return {name: each * share if "seconds" in name else each for name, each in figures.items()}


def _means(steps: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, float]:
    values = {name: [s[name] for s in steps if s.get(name) is not None] for name in names}
    return {name: fmean(own) for name, own in values.items() if own}


def _skipped(graph: Graph, steps: Sequence[dict[str, Any]]) -> dict[str, float]:
    keys = {name: graph.metric_prefixes[m] + SKIPPED_SHARE for m, name in graph.trained.items()}
    # A step whose filter dropped every sample has no share.
    shares = {n: [s[key] for s in steps if s.get(key) is not None] for n, key in keys.items()}
    return {name: median(own) for name, own in shares.items() if own}
