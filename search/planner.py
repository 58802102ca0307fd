"""Finds the plan that a config asks for, with the baselines and the bound beside it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf, log2
from random import Random

from search import baselines
from search.bounds import lower_bound
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimate, Estimator
from search.estimate.options import Options
from search.estimate.problem import Problem
from search.local_search import LocalSearch
from search.mcmc import TEMPERATURES, Budget, parallel_tempering
from search.objective import Objective
from search.plan.plan import Plan
from search.seeding import seeds
from search.space import Space

_PINNABLE = (
    *("micro_batch_tokens", "recompute", "recompute_above", "cache_tokens"),
    *("sequence_parallel", "host_optimizer"),
)
# The search ends this close to the lower bound.
_CLOSE = 1.002
# Successive halving then takes about a sixth of the proposals.
_PROPOSALS_PER_SEED = 600
# Of the clock. A mesh size that is left unpriced costs more than the search's last proposals.
_PRICING_SHARE = 0.7


@dataclass(frozen=True)
class Priced:
    """An estimate, and the estimator that can explain it."""

    estimator: Estimator
    estimate: Estimate

    @property
    def options(self) -> dict[str, tuple[Options, int]]:
        """Each call's options in its layout, and the one that it runs with."""
        layouts = zip(self.estimator.graph.placed, self.estimate.candidate.layouts, strict=True)
        prices, picks = self.estimator.prices, self.estimate.picks
        return {name: (prices.call(name, layout).options, picks[name]) for name, layout in layouts}

    @property
    def floors(self) -> dict[str, tuple[int, float]]:
        """Each call's number of devices, and its least time in its layout and fixed settings."""
        layouts = zip(self.estimator.graph.placed, self.estimate.candidate.layouts, strict=True)
        return {
            name: (len(layout.devices), self.estimator.prices.call(name, layout).floor)
            for name, layout in layouts
        }


@dataclass(frozen=True, kw_only=True)
class Found:
    best: Estimate
    proposals: int
    # The clock ended the search, so the same seed may give another plan.
    timed_out: bool


class Planner:
    """Its clock starts with it, and allows `seconds` of CPU time: by default, `search.seconds`."""

    def __init__(
        self,
        problem: Problem,
        progress: Callable[[str], None] | None = None,
        seconds: float | None = None,
    ) -> None:
        self.seconds = seconds or problem.config.search.seconds
        self.problem, self.estimator, self._progress = problem, Estimator(problem), progress
        self._start, self._reported = time.process_time(), 0

    @property
    def cpu_seconds(self) -> float:
        return time.process_time() - self._start

    @cached_property
    def space(self) -> Space:
        """The clock cuts short only a search: a baseline that is asked for is found whole."""
        asked = self.problem.config.plan in ("uniform", "split")
        return Space(self.estimator, lambda: self._spent(_PRICING_SHARE) and not asked)

    @cached_property
    def baselines(self) -> dict[str, Estimate | None]:
        """Where a baseline has no plan that fits, its nearest miss or None."""
        return {
            "heuristic": baselines.heuristic(self.estimator),
            "uniform": baselines.uniform(self.space),
            "split": baselines.split(self.space),
        }

    @cached_property
    def lower_bound(self) -> float:
        return lower_bound(self.space)

    def search(self, seed: int | None = None) -> Found:
        """The result is never worse than the baselines."""
        starts = sorted(filter(None, self.baselines.values()), key=baselines.sort_key)
        objective = Objective(self.estimator, starts[0], lambda: self._spent(1.0))
        # Where some call fits nowhere even by itself, there is nothing to look for.
        if self.lower_bound < inf:
            space, budget = self.space, self.budget()
            random = Random(self.problem.config.seed if seed is None else seed)
            seeded = seeds(space, random, budget.proposals // _PROPOSALS_PER_SEED)
            promising = [each for bound, each in seeded if not objective.has_reached(bound)]
            winners = LocalSearch(space, objective).successive_halving(
                promising, len(TEMPERATURES) - 2
            )
            parallel_tempering(
                space, objective, [*winners, *(each.candidate for each in starts)], budget, random
            )
        best = min(starts[0], objective.best, key=baselines.sort_key)
        return Found(best=best, proposals=objective.proposals, timed_out=objective.timed_out)

    def budget(self) -> Budget:
        settings, calls = self.problem.config.search, len(self.problem.graph.placed)
        patience = int(40 * calls**1.5 * (3 + log2(self.problem.devices)))
        proposals = settings.proposals or 4 * patience
        if not settings.early_stop:
            return Budget(proposals=proposals)
        return Budget(proposals=proposals, patience=patience, good_enough=self.lower_bound * _CLOSE)

    def _spent(self, share: float) -> bool:
        spent, allowed = self.cpu_seconds, self.seconds
        if self._progress and int(spent) > self._reported:
            self._reported = int(spent)
            self._progress(f"Planning: {self._reported} s of at most {allowed:g}")
        return spent > share * allowed


def price(problem: Problem, plan: Plan, left_open: dict[str, set[str]] | None = None) -> Priced:
    """A given plan, with the best values for the settings that it leaves open.

    Sequence parallelism that is left open stays off, unless the plan is short of memory.
    """
    left_open, given = left_open or {}, Candidate.of(problem.graph, plan)
    priced = _filled_in(problem, plan, {n: s - {"sequence_parallel"} for n, s in left_open.items()})
    estimate = priced.estimate
    short = not estimate.fits or estimate.candidate != given
    short = short or bool(baselines.cramped_devices(priced.estimator, estimate))
    if short and any(plan.calls[name].layout.tp > 1 for name in left_open):
        return _filled_in(problem, plan, left_open)
    return priced


def _filled_in(problem: Problem, plan: Plan, left_open: dict[str, set[str]]) -> Priced:
    graph = problem.graph
    pinned = {
        name: {key: getattr(each, key) for key in _PINNABLE if key not in left_open.get(name, ())}
        for name, each in plan.calls.items()
    }
    for name, each in plan.calls.items():
        if each.offload:  # A host optimizer would take the place of what the plan asks for.
            pinned[name]["host_optimizer"] = each.host_optimizer
    estimator = Estimator(problem, pinned)
    free = [n for name, n in estimator.index.items() if "offload" in left_open.get(name, ())]
    estimate = baselines.best_offload(estimator, given := Candidate.of(graph, plan), free)
    if not estimate.fits:  # Like any degree that is left out, ep is 1 as long as that will do.
        calls = [n for name, n in estimator.index.items() if "ep" in left_open.get(name, ())]
        estimate = baselines.best_ep(estimator, given, calls, free)
    return Priced(estimator, estimate)
