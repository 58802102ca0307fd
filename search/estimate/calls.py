"""The price of each action by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

import numpy as np

from search.costs import constants as const
from search.costs.shard_sizes import shard_elements
from search.estimate.generation import generation_options
from search.estimate.options import Options, Pinned
from search.estimate.passes import inference_options, training_options
from search.estimate.problem import Problem
from search.estimate.reallocation import ReallocationPrice, reallocation
from search.estimate.resident_memory import ResidentMemory
from search.estimate.routing import with_routing
from search.estimate.scoring import ScoringPrice
from search.estimate.stages import StageCosts
from search.estimate.streaming import streaming_seconds
from search.plan.graph import Call, Kind
from search.plan.placement import Layout
from search.plan.routing_replay import record_bytes

_OPTIONS = {
    Kind.GENERATE: generation_options,
    Kind.INFER: inference_options,
    Kind.TRAIN: training_options,
}


@dataclass(frozen=True, slots=True)
class CallPrice:
    options: Options
    # Its shortest time, if the call has its devices to itself; infinite if it does not fit even so.
    floor: float
    # What a host optimizer adds to each option's time, and whether the floor is reached with one.
    streaming_seconds: float = 0.0
    prefers_host: bool = False


class Prices:
    """The time and working memory of each action by itself, cached by layout."""

    def __init__(
        self, problem: Problem, resident: ResidentMemory, pinned: dict[str, Pinned]
    ) -> None:
        self._problem, self._resident, self._pinned = problem, resident, pinned
        self._calls: dict[tuple[object, ...], CallPrice] = {}
        # The calls for which a host optimizer is a choice. A profile's other runtime has none.
        trains = () if problem.profile.is_other_runtime else problem.graph.trained.values()
        self.may_stream = [name for name in trains if "host_optimizer" not in pinned.get(name, ())]
        self.host_move = lru_cache(maxsize=4096)(self._host_move)
        self.reallocation = lru_cache(maxsize=100_000)(self._reallocation)
        scoring = (c for c in problem.graph.calls.values() if c.kind is Kind.REWARD_FUNCTIONS)
        self._scoring = {call.name: ScoringPrice(problem, call) for call in scoring}
        # What the busiest node's pool works in a step. No step is shorter, however much overlaps.
        self.scoring_seconds = sum(each.work for each in self._scoring.values())

    def call(self, name: str, layout: Layout) -> CallPrice:
        per_node = self._problem.devices_per_node
        offset = layout.first_device % per_node
        inside = offset + layout.size <= per_node
        key = (name, layout.dp, layout.tp, layout.pp, layout.ep, 0 if inside else offset)
        if key not in self._calls:
            self._calls[key] = self._price(self._problem.graph.calls[name], layout)
        return self._calls[key]

    def on_host(self, call: Call) -> float:
        """Its shortest time in any plan. Only a score call's depends on the plan."""
        if call.name in self._scoring:
            return self._scoring[call.name].least_seconds
        problem = self._problem
        samples, overheads = problem.samples(call), problem.profile.overheads
        tokens = samples.responses.mean * len(call.reads)
        each = overheads.sample_seconds + const.HOST_TOKEN_SECONDS * tokens
        if call.kind is Kind.RETOKENIZE:
            each += const.HOST_TEXT_SECONDS
        each = problem.calibration.sample_seconds.get(call.name, each)
        return overheads.action_seconds + samples.count * each

    def scoring(self, name: str, rounds: Mapping[str, float]) -> float:
        """A score call, given each generate call's seconds. Score calls share the pools."""
        price = self._scoring[name]
        share = price.work / self.scoring_seconds if price.work else 0
        return price.seconds(share * rounds.get(price.beside or "", 0))

    def weight_update(self, call: Call, layout: Layout) -> float:
        """A call that takes no samples, such as the reference's EMA."""
        profile = self._problem.profile
        held = shard_elements(self._problem.spec(call), layout).total.max()
        moved = float(held) * const.WEIGHT_UPDATE_MOVED
        return profile.overheads.action_seconds + moved / profile.rates.memory

    def _host_move(self, model: str, home: Layout, *, outward: bool) -> float:
        """The host keeps a frozen model's weights, so offloading them only frees the device's."""
        problem = self._problem
        changes = model in problem.graph.updated
        size = self._resident.movable(model, home).max() if changes or not outward else 0
        return problem.profile.overheads.action_seconds + float(size) / problem.profile.rates.host

    def _reallocation(self, model: str, home: Layout, copy: Layout) -> ReallocationPrice:
        return reallocation(self._problem, self._problem.specs[model], home, copy)

    def _options(self, stages: StageCosts) -> Options:
        call = stages.call
        pinned = self._pinned.get(call.name, {})
        options = _OPTIONS[call.kind](stages, self._problem.samples(call), pinned)
        work = options.work * const.CLOSED_FORM_MARGIN + const.SMALL_BYTES
        return replace(options, work=work * self._problem.memory_factors.get(call.name, 1.0))

    def _price(self, call: Call, layout: Layout) -> CallPrice:
        parts = []
        for splits in self._sequence_parallel(call, layout):
            stages = StageCosts(self._problem, call, layout, sequence_parallel=splits)
            own = with_routing(stages, self._options(stages))
            parts.append(replace(own, sequence_parallel=np.full(len(own.seconds), splits)))
        options = Options.joined(parts)
        seconds = options.seconds + self._fetch_seconds(call, stages)
        factor = self._problem.calibration.factors.get(call.name, 1.0)
        options = replace(options, seconds=seconds * factor * self._problem.worked_share(call))
        streaming = factor * streaming_seconds(stages) if call.kind is Kind.TRAIN else 0.0

        def floor(on_host: bool) -> float:
            room = self._resident.room_alone(call, layout, host_optimizer=on_host)
            fastest = options.seconds.min(where=(options.work <= room).all(axis=1), initial=inf)
            return float(fastest) + on_host * streaming

        given = self._pinned.get(call.name, {}).get("host_optimizer", False)
        places = (False, True) if call.name in self.may_stream else (given,)
        least, on_host = min((floor(each), each) for each in places)
        return CallPrice(options.worthwhile(), least, streaming, on_host)

    def _sequence_parallel(self, call: Call, layout: Layout) -> tuple[bool, ...]:
        """The values to try. Inference saves no activations, so only a plan file gives it one."""
        if layout.tp == 1 or call.kind is Kind.GENERATE or self._problem.profile.is_other_runtime:
            return (False,)
        if (given := self._pinned.get(call.name, {}).get("sequence_parallel")) is not None:
            return (given,)
        return (False, True) if call.kind is Kind.TRAIN else (False,)

    def _fetch_seconds(self, call: Call, stages: StageCosts) -> float:
        """Issuing the call, and fetching each replica's samples from those that made them."""
        problem = self._problem
        samples, overheads = problem.samples(call), problem.profile.overheads
        own = samples.part(stages.layout.dp).count
        network = problem.profile.network
        link = network.across if problem.config.cluster.nodes > 1 else network.within
        size = 4 * own * samples.responses.mean * len(call.inputs)
        if call.replays:
            tokens = own * (samples.prompts.mean + samples.responses.mean)
            size += tokens * record_bytes(call, stages.spec) * stages.layout.tp * stages.layout.pp
        fetching = float(link.send(size)) if size and problem.devices > 1 else 0.0
        building = (stages.layers[0] + 1) * stages.costs.setup_seconds
        return overheads.action_seconds + own * overheads.sample_seconds + fetching + building
