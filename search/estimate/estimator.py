"""Prices a whole plan: follows memory along its schedule, and simulates a few steps."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import combinations
from math import inf

import numpy as np

from search.costs.curve import Curve
from search.estimate.calls import Prices
from search.estimate.candidate import Candidate
from search.estimate.host_memory import HostMemory
from search.estimate.options import Pinned
from search.estimate.problem import GB, Problem
from search.estimate.resident_memory import ResidentMemory, span
from search.estimate.timeline import Timeline, Timing
from search.plan.bases import Base, bases_of
from search.plan.graph import Kind
from search.plan.placement import Layout
from search.plan.schedule import Action, Lane, Verb, compile_schedule

# A timeline's size grows with the devices, so this bounds timelines times devices.
_TIMELINE_DEVICES_KEPT = 2**18


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    candidate: Candidate
    timeline: Timeline
    timing: Timing
    # For each placed call, which of its options runs.
    picks: dict[str, int]
    # Bytes by action and device, before and with a call's working memory; 0 on other devices.
    held: np.ndarray
    used: np.ndarray
    # Bytes by device that decode graphs keep; `held` has them for all but the generate calls.
    graph_pools: np.ndarray
    # What the fullest node's host needs.
    host_bytes: float
    # By how much the fullest device and the fullest host are over their memory, as shares of it.
    excess: float
    # The same, with the devices' summed over the actions.
    overflow: float

    @property
    def step_seconds(self) -> float:
        return self.timing.step_seconds

    @property
    def fits(self) -> bool:
        return self.excess == 0


class Estimator:
    """Each call runs with the fastest of its options that fits, apart from `pinned` settings."""

    def __init__(
        self,
        problem: Problem,
        pinned: dict[str, Pinned] | None = None,
        prices: Callable[..., Prices] = Prices,
    ) -> None:
        self.problem, self.graph = problem, problem.graph
        self.resident = ResidentMemory(problem)
        self.prices = prices(problem, self.resident, pinned or {})
        self.host = HostMemory(problem, self.resident)
        graph = self.graph
        self.index = {name: number for number, name in enumerate(graph.placed)}
        self.models = [graph.calls[name].model or "" for name in graph.placed]
        # The placed call that is each model's home.
        self.home = {model: self.index[graph.home_call(model)] for model in graph.models}
        # The calls that may be given a host optimizer.
        self.may_stream = [self.index[name] for name in self.prices.may_stream]
        self.contention = _contention(problem)
        self._trains = [graph.calls[name].kind is Kind.TRAIN for name in graph.placed]
        self._generating = {n for n, call in graph.calls.items() if call.kind is Kind.GENERATE}
        self._sources = [(c.source, c.model) for c in graph.calls.values() if c.source and c.model]
        self._on_host = {n: self.prices.on_host(c) for n, c in graph.calls.items() if c.on_host}
        self._timelines: dict[Hashable, Timeline] = {}

    def estimate(self, candidate: Candidate, byte_seconds: float = inf) -> Estimate:
        """With `byte_seconds`, a call overflows its memory where a byte saves more than that."""
        timeline = self._timeline(candidate)
        around = self._always_held(candidate) + timeline.held @ self._fillings(candidate, timeline)
        held, used = np.zeros_like(around), np.zeros_like(around)
        picks, seconds, busy = {}, [0.0] * len(around), [1.0] * len(around)
        pools = np.zeros(self.problem.devices)
        rounds: dict[str, float] = {}
        # Generation goes first: its options decide the graphs' pools, which all the others bear.
        for row, action in sorted(
            enumerate(timeline.actions), key=lambda a: not self.decodes(a[1])
        ):
            if Lane.REWARDS in action.lanes:
                seconds[row] = self.prices.scoring(action.call, rounds)
                continue
            if action.model is None:
                seconds[row] = self._on_host[action.call]
                continue
            layout = self.layout_of(action, candidate)
            own = span(layout)
            before = around[row, own] + (0 if self.decodes(action) else pools[own])
            held[row, own] = used[row, own] = before
            if action.verb is Verb.CALL and action.call in self.index:
                priced = self.prices.call(action.call, layout)
                options = priced.options
                streams = self.index[action.call] in candidate.host_optimizer
                by_stage = used[row, own].reshape(layout.pp, -1)
                room = self.resident.usable - by_stage.max(axis=1)
                pick = picks[action.call] = options.pick(room, byte_seconds)
                by_stage += options.work[pick, :, None]
                if options.pool is not None:
                    pool = options.pool[pick].repeat(by_stage.shape[1])
                    pools[own] = np.maximum(pools[own], pool)
                own_seconds = float(options.seconds[pick]) + streams * priced.streaming_seconds
                price = own_seconds, float(options.busy[pick]) * by_stage.size
            else:
                price = self._move(action, candidate, layout)
            seconds[row], busy[row] = price
            if self.decodes(action):
                if action.call in timeline.double_buffered:
                    seconds[row] += self._swap_seconds(action.model, candidate, layout)
                rounds[action.call] = seconds[row]
        over = np.maximum(0, used.max(axis=1) - self.resident.usable) / self.problem.memory_bytes
        host = float(np.sum(list(self.host.parts(candidate, used).values()), axis=0).max())
        host_over = max(0.0, host / (self.problem.host_limit.gb * GB) - 1)
        timing = timeline.run(seconds, busy, self.contention)
        if timing.step_seconds < self.prices.scoring_seconds:
            timing = replace(timing, step_seconds=self.prices.scoring_seconds)
        return Estimate(
            candidate=candidate,
            timeline=timeline,
            timing=timing,
            picks=picks,
            held=held,
            used=used,
            graph_pools=pools,
            host_bytes=host,
            excess=float(over.max()) + host_over,
            overflow=float(over.sum()) + host_over,
        )

    def settings(self, estimate: Estimate) -> dict[str, Pinned]:
        """The settings of the option that each call was given."""
        layouts = zip(self.graph.placed, estimate.candidate.layouts, strict=True)
        return {
            name: self.prices.call(name, layout).options.settings(estimate.picks[name])
            for name, layout in layouts
        }

    def bases(self, candidate: Candidate) -> tuple[Base, ...]:
        return bases_of(self.graph, candidate.layouts, candidate.offload)

    def offloadable(self, candidate: Candidate) -> list[int]:
        """The calls whose `offload` is read: the homes, and the first on each LoRA base."""
        return [*self.home.values(), *(self.index[base.call] for base in self.bases(candidate))]

    def decodes(self, action: Action) -> bool:
        return action.call in self._generating and action.verb is Verb.CALL

    def layout_of(self, action: Action, candidate: Candidate) -> Layout:
        """A timeline serves many candidates, so its own actions' layouts may be another's."""
        moves_home = action.verb in (Verb.OFFLOAD, Verb.RELOAD) and not action.moves_base
        if moves_home or action.call not in self.index:
            return candidate.layouts[self.home[self.graph.calls[action.call].model or ""]]
        return candidate.layouts[self.index[action.call]]

    def _move(self, action: Action, candidate: Candidate, layout: Layout) -> tuple[float, float]:
        """The seconds and the busy devices of an action that only moves weights."""
        assert action.model
        if action.verb is Verb.REALLOCATE:
            home = candidate.layouts[self.home[action.model]]
            transfer = self.prices.reallocation(action.model, home, layout)
            seconds = transfer.seconds
            maps = self.problem.profile.captures and not action.double_buffered
            if maps and action.call in self._generating:
                copy = self.resident.copy(action.model, home, layout)
                seconds += self.problem.mapping_seconds(float(copy.max()))
            return seconds, transfer.busy
        if action.verb is Verb.CALL:
            seconds = self.prices.weight_update(self.graph.calls[action.call], layout)
        elif action.moves_base:
            size = float(self._base(action, candidate).max()) * (action.verb is Verb.RELOAD)
            seconds = self.problem.profile.overheads.action_seconds
            seconds += size / self.problem.profile.rates.host
            seconds += self.problem.mapping_seconds(size) * (action.call in self._generating)
        else:
            outward = action.verb is Verb.OFFLOAD
            seconds = self.prices.host_move(action.model, layout, outward=outward)
        return seconds, len(layout.devices)

    def _base(self, action: Action, candidate: Candidate) -> np.ndarray:
        """By device: the frozen weights that an action moves to or from the host."""
        bases, place = self.bases(candidate), (action.model, self.layout_of(action, candidate))
        base = next(each for each in bases if (each.model, each.layout) == place)
        return self.resident.base(base, candidate.layouts[self.home[base.model]], bases)

    def _swap_seconds(self, model: str, candidate: Candidate, layout: Layout) -> float:
        """A round first moves a second copy to the address that its CUDA graphs know."""
        problem, home = self.problem, candidate.layouts[self.home[model]]
        size = float(self.resident.copy(model, home, layout).max()) * problem.profile.captures
        return problem.mapping_seconds(size) + 2 * size / problem.profile.rates.memory

    def _always_held(self, candidate: Candidate) -> np.ndarray:
        resident = self.resident
        total = resident.communicators(candidate.layouts)
        for model, home in self.home.items():
            layout = candidate.layouts[home]
            state = resident.on_device(
                model, layout, host_optimizer=home in candidate.host_optimizer
            )
            total = total + resident.weights(model, layout) + state
            if candidate.offload[home]:
                total -= resident.movable(model, layout)
        for base in (bases := self.bases(candidate)):
            if not base.offload:
                total += resident.base(base, candidate.layouts[self.home[base.model]], bases)
        return total

    def _fillings(self, candidate: Candidate, timeline: Timeline) -> np.ndarray:
        fillings = np.empty((len(timeline.fillers), self.problem.devices))
        for row, number in enumerate(timeline.fillers):
            action = timeline.actions[number]
            assert action.model
            home = candidate.layouts[self.home[action.model]]
            if action.moves_base:
                fillings[row] = self._base(action, candidate)
            elif action.verb is Verb.RELOAD:
                fillings[row] = self.resident.movable(action.model, home)
            else:
                fillings[row] = self.resident.copy(
                    action.model, home, self.layout_of(action, candidate)
                )
        return fillings

    def _timeline(self, candidate: Candidate) -> Timeline:
        key = self._outline(candidate)
        if key not in self._timelines:
            if len(self._timelines) * max(64, self.problem.devices) >= _TIMELINE_DEVICES_KEPT:
                self._timelines.clear()
            self._timelines[key] = Timeline(
                compile_schedule(self.graph, candidate.plan(self.graph))
            )
        return self._timelines[key]

    def _outline(self, candidate: Candidate) -> Hashable:
        """All that a schedule's actions, and their conflicts, depend on."""
        layouts, crosses = candidate.layouts, bool(self._sources)
        spans = [span(layout) for layout in layouts]
        relations = tuple(
            (spans[a].start < spans[b].stop and spans[b].start < spans[a].stop)
            + ((crosses or self.models[a] == self.models[b]) and layouts[a] == layouts[b])
            for a, b in combinations(range(len(layouts)), 2)
        )
        communicates = tuple(
            each.communicates(trains=trains)
            for each, trains in zip(layouts, self._trains, strict=True)
        )
        copies = list(zip(self.models, layouts, strict=True))
        copies += [(source, layouts[self.home[model]]) for source, model in self._sources]
        in_place = tuple(self._in_place(model, candidate, layout) for model, layout in copies)
        return (
            relations,
            communicates,
            in_place,
            candidate.offload,
            candidate.prefetch,
            candidate.order,
        )

    def _in_place(self, model: str, candidate: Candidate, copy: Layout) -> bool:
        home = candidate.layouts[self.home[model]]
        if not home.splits_like(copy):
            return False
        return home is copy or not self.resident.copy(model, home, copy).any()


def _contention(problem: Problem) -> Curve | None:
    """By the busy ranks of the whole cluster."""
    curve, hosts = problem.profile.crowding, problem.config.cluster.nodes
    if curve is None or problem.profile.one_host:
        return curve
    return Curve(tuple(size * hosts for size in curve.sizes), curve.values)
