"""Fits the estimator's corrections to the steps that a run measured."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from search.estimate.lengths import Lengths, rebuilt_lengths
from search.estimate.prediction import complete_plan
from search.estimate.problem import Calibration, Problem
from search.estimate.scoring import busy_workers
from search.exact.pricing import exactly
from search.plan.filtering import DROPPED_SHARE
from search.plan.graph import Graph
from search.plan.plan import Plan
from search.plan.scorers import work_metric
from search.plan.skipping import SKIPPED_SHARE
from search.planner import price

_LARGEST_FACTOR = 4.0
# A short run may only have met a slow moment: one of this length is half believed.
_HALF_TRUSTED_SECONDS = 5.0


def observed_lengths(problem: Problem, steps: Sequence[dict[str, Any]]) -> Calibration:
    """The response lengths of all these lines of metrics.jsonl together, and nothing else."""
    if not (steps := [step for step in steps if step.get("response_length_deciles")]):
        return Calibration()
    count = max(problem.samples(call).count for call in problem.graph.calls.values())
    deciles = np.array([step["response_length_deciles"] for step in steps])
    means = [step["response_length"] for step in steps]
    pooled = [rebuilt_lengths(*each, count) for each in zip(deciles, means, strict=True)]
    return Calibration(
        response_deciles=tuple(deciles.mean(axis=0).tolist()),
        response_quantiles=tuple(Lengths.of(np.concatenate(pooled).round()).quantiles.tolist()),
    )


def calibrate(problem: Problem, plan: Plan, steps: Sequence[dict[str, Any]]) -> Calibration:
    """Response lengths and each call's time factor, from lines of metrics.jsonl under `plan`."""
    seen = replace(
        observed_lengths(problem, steps),
        skipped_shares=_skipped(problem.graph, steps),
        dropped_share=median([step.get(DROPPED_SHARE, 0.0) for step in steps] or [0.0]),
    )
    problem = replace(problem, calibration=seen)
    if problem.graph.staleness.max_age:
        # A step with no stale token began the run anew, and its round caught up on all later ones.
        steps = [step for step in steps if step.get("staleness") != 0]
    # Priced with the lengths that occurred, so that the factors hold only what else was wrong.
    priced = exactly(price(problem, plan))
    expected = complete_plan(priced.estimator, priced.estimate).predicted.seconds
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
            factor = median(measured) / expected[name]
            factors[name] = min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR) ** trust
    return replace(problem.calibration, factors=factors, sample_seconds=sample_seconds)


def _skipped(graph: Graph, steps: Sequence[dict[str, Any]]) -> dict[str, float]:
    keys = {name: graph.metric_prefixes[m] + SKIPPED_SHARE for m, name in graph.trained.items()}
    # A step whose filter dropped every sample has no share.
    shares = {n: [s[key] for s in steps if s.get(key) is not None] for n, key in keys.items()}
    return {name: median(own) for name, own in shares.items() if own}
