"""What a plan needs of each node's host memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from conf.schema import Config
from search.costs import constants as const
from search.costs.shard_sizes import by_device, shard_elements, trained_parameters
from search.estimate.candidate import Candidate
from search.estimate.problem import GB, Problem
from search.estimate.resident_memory import ResidentMemory, span
from search.plan.bases import bases_of
from search.plan.graph import Kind
from search.plan.placement import Layout
from search.plan.routing_replay import record_bytes

_SNAPSHOT = "a checkpoint's snapshot"


def takes_snapshots(config: Config) -> bool:
    """Whether training goes on during a save. The last one is written from where the state is."""
    settings = config.checkpoint
    periodic = settings.every_steps or settings.every_minutes or settings.keep_best
    return bool(config.train.steps and periodic)


class HostMemory:
    """Its arrays give bytes for every node, and must not be changed."""

    def __init__(self, problem: Problem, resident: ResidentMemory) -> None:
        self._problem, self._graph, self._resident = problem, problem.graph, resident
        graph = problem.graph
        self._home = {model: graph.placed.index(graph.home_call(model)) for model in graph.models}
        calls = [graph.calls[name] for name in graph.placed]
        self._generating = [n for n, call in enumerate(calls) if call.kind is Kind.GENERATE]
        self._replaying = [n for n, call in enumerate(calls) if call.records or call.replays]
        each = problem.devices_per_node * problem.profile.overheads.process_gb * GB
        self._processes = np.full(problem.config.cluster.nodes, each)
        self._samples = np.full(problem.config.cluster.nodes, float(self._sample_bytes()))
        self._snapshots = takes_snapshots(problem.config)
        remember = lru_cache(maxsize=2048)
        self._records, self._tools = remember(self._recorded), remember(self._tool_processes)
        self._saved_model, self._answers = remember(self._model_share), remember(self._round)

    def parts(self, candidate: Candidate, used: np.ndarray) -> dict[str, np.ndarray]:
        """By what it holds. `used` is the devices' memory, [actions, devices]."""
        parts = self._with_snapshot(candidate, used)
        if self._lacks_room(candidate, parts):
            # In fp32 the weights have no masters, and are a third of what is saved.
            share = self._problem.profile.state_bytes / 12
            spared = sum(self._saved_model(*each) for each in self._hosted(candidate))
            parts[_SNAPSHOT] = parts[_SNAPSHOT] - share * spared
        return parts

    def saves_in_place(self, candidate: Candidate, used: np.ndarray) -> bool:
        """Whether a host lacks the room to hold a host optimizer's state twice, for a snapshot."""
        return self._lacks_room(candidate, self._with_snapshot(candidate, used))

    def saved(self, layouts: Sequence[Layout]) -> np.ndarray:
        """A node's share of a checkpoint: fp32 weights and moments, and begun answers."""
        models = (self._saved_model(m, layouts[self._home[m]]) for m in self._graph.updated)
        answers = (self._answers(call, layouts[call])[0] for call in self._generating)
        return sum((*models, *answers), 0 * self._samples)

    def _lacks_room(self, candidate: Candidate, parts: dict[str, np.ndarray]) -> bool:
        if not (candidate.host_optimizer and self._snapshots):
            return False
        return bool(np.sum(list(parts.values()), axis=0).max() > self._problem.host_limit.gb * GB)

    def _with_snapshot(self, candidate: Candidate, used: np.ndarray) -> dict[str, np.ndarray]:
        layouts = candidate.layouts
        rounds = (self._answers(call, layouts[call])[1] for call in self._generating)
        states = (self._by_node(self._resident.state(*each)) for each in self._hosted(candidate))
        parts = {
            "processes": self._processes,
            "offloaded": self._by_node(np.sum(list(self._offloaded(candidate)), axis=0)),
            "optimizer state": sum(states, 0 * self._samples),
            _SNAPSHOT: self.saved(layouts) * self._snapshots,
            "samples": sum(rounds, self._samples),
        }
        if self._replaying:
            records = (self._records(call, layouts[call]) for call in self._replaying)
            parts["routing replay's records"] = sum(records, 0 * self._samples)
        if self._problem.tool_use:
            tools = (self._tools(call, layouts[call]) for call in self._generating)
            parts["the tools' processes"] = sum(tools, 0 * self._samples)
        if self._problem.profile.device == "cpu":
            parts["the ranks' tensors"] = self._by_node(used.max(axis=0))
        return parts

    def _hosted(self, candidate: Candidate) -> list[tuple[str, Layout]]:
        """The models that have a host optimizer, each with its home."""
        homes = self._home.items()
        return [
            (model, candidate.layouts[n]) for model, n in homes if n in candidate.host_optimizer
        ]

    def _offloaded(self, candidate: Candidate) -> Iterator[np.ndarray]:
        """By device. The host keeps its room also while the devices hold the contents."""
        layouts = candidate.layouts
        yield np.zeros(self._problem.devices)
        for model, home in self._home.items():
            if candidate.offload[home]:
                yield self._resident.movable(model, layouts[home])
        for base in (bases := bases_of(self._graph, layouts, candidate.offload)):
            if base.offload:
                yield self._resident.base(base, layouts[self._home[base.model]], bases)

    def _model_share(self, model: str, home: Layout) -> np.ndarray:
        spec, shares = self._problem.specs[model], np.zeros(self._problem.devices)
        shares[span(home)] = by_device(shard_elements(spec, home).owned, home)
        each = 12 if model in self._graph.trained else 4
        return self._by_node(each * trained_parameters(spec) * shares / shares.sum())

    def _round(self, call: int, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """A generate call's begun answers, as many as expected. And its round in the engine, which
        each rank has of its replica.
        """
        samples = self._problem.samples(self._graph.calls[self._graph.placed[call]])
        limits = self._graph.staleness.limits(samples.responses.max)
        tokens = sum(np.minimum(samples.responses.quantiles, each).mean() for each in limits[1:])
        ranks = np.zeros(self._problem.devices)
        ranks[span(layout)] = 1
        stored = const.STORED_TOKEN_BYTES * samples.count * tokens / layout.size
        engine = const.ENGINE_TOKEN_BYTES * samples.part(layout.dp).count * sum(limits)
        return stored * self._by_node(ranks), engine * self._by_node(ranks)

    def _recorded(self, number: int, layout: Layout) -> np.ndarray:
        """The experts that one call records or replays, for answers of the expected lengths."""
        call = self._graph.calls[self._graph.placed[number]]
        samples = self._problem.samples(call)
        tokens = samples.part(layout.dp).count * (samples.prompts.mean + samples.responses.mean)
        size = tokens * record_bytes(call, self._problem.spec(call))
        copies = np.zeros(self._problem.devices)
        if call.replays:  # Every rank fetches its replica's.
            copies[span(layout)] = 1
        else:
            # A replica's last stage stores them until their step is trained, and the next one's.
            steps = self._graph.staleness.max_age + 1
            for dp_rank in range(layout.dp):
                keeper = layout.device(dp_rank=dp_rank, pp_rank=layout.pp - 1)
                copies[keeper] = steps + 1 + const.RECORD_COPIES * steps
        return size * self._by_node(copies)

    def _tool_processes(self, number: int, layout: Layout) -> np.ndarray:
        """Beside each replica's last stage: a server, and a worker for each call at once."""
        samples = self._problem.samples(self._graph.calls[self._graph.placed[number]])
        answers = samples.part(layout.dp).count * (self._graph.staleness.max_age + 1)
        workers = min(answers, self._problem.tool_workers(layout))
        servers = np.zeros(self._problem.devices)
        servers[[layout.device(dp_rank=n, pp_rank=layout.pp - 1) for n in range(layout.dp)]] = 1
        return (const.TOOL_SERVER_BYTES + workers * const.TOOL_WORKER_BYTES) * self._by_node(
            servers
        )

    def _sample_bytes(self) -> int:
        """Two steps' samples, which one node may hold both as their maker and as their reader. And
        begun answers, which are stored, and copied to be sent or saved.
        """
        size = 0
        for call in (call for call in self._graph.calls.values() if call.writes):
            samples = self._problem.samples(call)
            size += 16 * len(call.writes) * samples.count * samples.responses.max
            if call.kind is Kind.GENERATE:
                begun = sum(self._graph.staleness.limits(samples.responses.max)[1:])
                size += 2 * const.STORED_TOKEN_BYTES * samples.count * begun
        return size

    def _by_node(self, held: np.ndarray) -> np.ndarray:
        return held.reshape(-1, self._problem.devices_per_node).sum(axis=1)
