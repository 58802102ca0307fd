"""The exact price of a plan whose settings the closed forms have picked."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from search.estimate.calls import Prices
from search.estimate.estimator import Estimator
from search.estimate.options import Options
from search.estimate.problem import Problem
from search.estimate.reallocation import ReallocationPrice
from search.estimate.stages import StageCosts
from search.exact.memory import Tracer, working_bytes
from search.exact.replay import call_seconds, reallocation_seconds
from search.plan.graph import Kind
from search.plan.placement import Layout, Placement
from search.planner import Priced


class ExactPrices(Prices):
    """Each call has one option, as all its settings are pinned."""

    def __init__(self, *arguments: Any, trace: Tracer | None) -> None:
        super().__init__(*arguments)
        self._trace = trace

    def _options(self, stages: StageCosts) -> Options:
        options, call = super()._options(stages), stages.call
        placement = Placement(layout=stages.layout, **self._pinned[call.name])
        if self._trace:
            work, pool = working_bytes(stages, placement, self._trace)
            options = replace(options, work=work[None], pool=pool if pool is None else pool[None])
        if call.kind is Kind.GENERATE:  # Decoding is an integral over the answers' lengths.
            return options
        return replace(options, seconds=np.array([call_seconds(stages, placement)]))

    def _reallocation(self, model: str, home: Layout, copy: Layout) -> ReallocationPrice:
        seconds = reallocation_seconds(self._problem, self._problem.specs[model], home, copy)
        return replace(super()._reallocation(model, home, copy), seconds=seconds)


def exactly(ranked: Priced, trace: Tracer | None = None) -> Priced:
    """The same plan, timed by the real batching and routes. With `trace`, the real layers give
    its memory.

    A profile of another runtime keeps the closed forms, as this code is not what that one runs.
    """
    problem = ranked.estimator.problem
    if problem.profile.is_other_runtime:
        return ranked
    pinned = ranked.estimator.settings(ranked.estimate)
    estimator = Estimator(problem, pinned, partial(ExactPrices, trace=trace))
    return Priced(estimator, estimator.estimate(ranked.estimate.candidate))


def corrected(ranked: Priced, exact: Priced) -> Problem:
    """The problem in which the closed forms give each of that plan's calls at least its exact
    memory. So a search cannot come back to the plan, if that did not fit.
    """
    problem = ranked.estimator.problem
    factors = dict(problem.memory_factors)
    for name, (options, pick) in ranked.options.items():
        ratio = (exact.options[name][0].work[0] / options.work[pick]).max()
        factors[name] = factors.get(name, 1.0) * max(1.0, float(ratio))
    return replace(problem, memory_factors=factors)
