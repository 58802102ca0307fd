"""What staleness would gain a synchronous job. This is only advice: staleness changes the result.

A search for each setting would take several times as long as the job's own. So these searches are
short, try only the layouts that did well in that one, and reuse its prices.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from search import baselines
from search.advice import changed
from search.estimate.calls import CallPrice, Prices
from search.estimate.candidate import Candidate
from search.estimate.estimator import Estimate, Estimator
from search.estimate.problem import Problem
from search.exact.pricing import exactly
from search.mcmc import Budget
from search.plan.graph import Graph, Kind
from search.plan.graph_config import build_graph
from search.plan.placement import Layout
from search.plan.plan import Plan, fit_plan
from search.plan.staleness import Staleness
from search.planner import Planner, Priced
from search.space import Space

_SLICES, _LAG = (2, 4), 1
# A smaller speed-up is not worth off-policy samples, or staler ones.
WORTHWHILE = 1.05
# Of `search.seconds`, for each setting.
_CLOCK_SHARE = 0.1
_PROPOSALS, _PATIENCE, _LAYOUTS_KEPT = 1200, 100, 2
# The calls that need a new price are not tried on a smaller share of the devices.
_LEAST_SHARE = 1 / 8

# A call's name, and the slices that it is priced for.
PriceKey = tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class StalenessGain:
    """The setting that pays best, and its step. Where none pays, that is the synchronous one."""

    staleness: Staleness
    step_seconds: float
    # The synchronous step over this one.
    gain: float
    # The clock ended a search, so more may be gained.
    timed_out: bool = False


def staleness_gain(
    space: Space, plan: Plan, price_file: Callable[[Problem], Priced] | None = None
) -> StalenessGain:
    """`plan` is the synchronous job's, and `space` its planner's. `price_file` prices a plan file.

    Each setting is planned as `plan=` asks, so that the figure is the one that the keys would give.
    """
    problem, step = space.problem, plan.predicted.step_seconds
    slices, best, timed_out = _best_slices(space, plan), None, False
    known = {_price_key(problem.graph, name): space.estimator.prices for name in plan.calls}
    settings = {Staleness(slices=k, lag=lag) for k in (1, slices) for lag in (0, _LAG)}
    for staleness in sorted(settings, key=lambda each: (each.max_age, each.lag))[1:]:
        stale = with_staleness(problem, staleness)
        to_beat = (best.estimate.step_seconds if best else step) / WORTHWHILE
        if price_file:
            found: Priced | None = price_file(stale)
        else:
            planner = _QuickPlanner(stale, space, plan, known)
            found = planner.faster_than(to_beat)
            timed_out |= planner.timed_out
        if found and found.estimate.fits and found.estimate.step_seconds < to_beat:
            best = found
    if best and (seconds := exactly(best).estimate.step_seconds) * WORTHWHILE <= step:
        staleness, step = best.estimator.graph.staleness, seconds
    else:
        staleness = Staleness()
    gain = plan.predicted.step_seconds / step
    return StalenessGain(staleness=staleness, step_seconds=step, gain=gain, timed_out=timed_out)


def max_advised_age(problem: Problem) -> int:
    return Staleness(slices=max(_slices(problem), default=1), lag=_LAG).max_age


def with_staleness(problem: Problem, staleness: Staleness) -> Problem:
    """The graph is built anew, as stale samples may need another call (`plan/decoupling.py`)."""
    config = changed(problem, "generation", slices=staleness.slices, lag=staleness.lag).config
    graph = build_graph(config, retokenize=problem.graph.has(Kind.RETOKENIZE))
    return replace(problem, config=config, graph=graph)


def _slices(problem: Problem) -> list[int]:
    """Those to try. An environment's answers cannot pause."""
    generation = problem.config.generation
    return [k for k in _SLICES if k <= generation.max_new_tokens and not generation.environment]


def _best_slices(space: Space, plan: Plan) -> int:
    """The slices that make generation shortest where it runs now. More must be clearly better."""
    problem = space.problem
    names = [name for name in plan.calls if problem.graph.calls[name].kind is Kind.GENERATE]

    def seconds(estimator: Estimator) -> float:
        return sum(estimator.prices.call(name, plan.calls[name].layout).floor for name in names)

    best, shortest = 1, seconds(space.estimator)
    for slices in _slices(problem):
        own = seconds(Estimator(with_staleness(problem, Staleness(slices=slices))))
        if own * WORTHWHILE < shortest:
            best, shortest = slices, own
    return best


def _price_key(graph: Graph, name: str) -> PriceKey:
    """Only slices change a call's time, and only that of generation."""
    return name, graph.staleness.slices if graph.calls[name].kind is Kind.GENERATE else 1


class _SharedPrices(Prices):
    """Takes a call's prices from the first setting that had the same call."""

    def __init__(self, problem: Problem, *arguments: Any, known: dict[PriceKey, Prices]) -> None:
        super().__init__(problem, *arguments)
        graph = problem.graph
        self._owners = {n: known.setdefault(_price_key(graph, n), self) for n in graph.placed}

    def call(self, name: str, layout: Layout) -> CallPrice:
        owner = self._owners[name]
        return super().call(name, layout) if owner is self else owner.call(name, layout)


class _QuickPlanner(Planner):
    """Plans a stale job from what the synchronous job's planner found."""

    def __init__(
        self, problem: Problem, synchronous: Space, plan: Plan, known: dict[PriceKey, Prices]
    ) -> None:
        super().__init__(problem, seconds=_CLOCK_SHARE * problem.config.search.seconds)
        self.estimator = Estimator(problem, prices=partial(_SharedPrices, known=known))
        self._synchronous, self._plan, self.timed_out = synchronous, plan, False

    @cached_property
    def space(self) -> Space:
        return Space(self.estimator, lambda: self._spent(0.5), self._shortlist)

    @cached_property
    def baselines(self) -> dict[str, Estimate | None]:
        """Where the search starts: the synchronous plan, and generation beside the rest."""
        estimator, graph = self.estimator, self.problem.graph
        same = Candidate.of(graph, fit_plan(self._plan, graph))
        found: dict[str, Estimate | None] = {"same": baselines.best_offload(estimator, same)}
        if graph.staleness.lag:
            found["split"] = baselines.split(self.space)
        return found

    def budget(self) -> Budget:
        whole = super().budget()
        return replace(whole, proposals=min(whole.proposals, _PROPOSALS), patience=_PATIENCE)

    def faster_than(self, seconds: float) -> Priced | None:
        """The plan that `plan=` asks for; None if none can have a shorter step."""
        kind, estimate = self.problem.config.plan, None
        if kind == "heuristic":
            estimate = baselines.heuristic(self.estimator)
        else:
            if (promising := self.lower_bound < seconds) and kind == "search":
                found = self.search()
                estimate, self.timed_out = found.best, found.timed_out
            elif promising:
                estimate = (baselines.split if kind == "split" else baselines.uniform)(self.space)
            self.timed_out |= bool(self.space.left_out)
        # With its own prices, as a lag changes the memory of generation.
        own = Estimator(self.problem)
        return Priced(own, own.estimate(estimate.candidate)) if estimate else None

    def _shortlist(self, name: str, size: int) -> Iterable[Layout]:
        known, graph = self._synchronous, self.problem.graph
        index = known.estimator.index
        # A new call does well in its model's training layouts.
        ranked = known.layouts[index[name if name in index else graph.anchors[name]]].get(size, [])
        if _price_key(graph, name) == (name, 1) and name in index:  # It is priced already.
            return ranked
        if not ranked or size < _LEAST_SHARE * self.problem.devices:
            return []
        # A round is bound less by latency than whole answers are, and an inference needs less
        # memory than training. So both may do better with more replicas, or with pp for tp.
        best = ranked[0]
        wider = (each for each in ranked if each.dp >= best.dp and each.pp <= 2 * best.pp)
        return dict.fromkeys([*ranked[:_LAYOUTS_KEPT], *wider])
