"""Turns an estimate into a whole plan with its prediction, and says where the memory goes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from search.costs import constants as const
from search.costs.shard_sizes import parameters
from search.estimate.estimator import Estimate, Estimator
from search.estimate.evaluation import evaluation_seconds
from search.estimate.problem import GB
from search.estimate.resident_memory import span
from search.plan.graph import Call, Kind
from search.plan.placement import Layout
from search.plan.plan import Plan, Prediction


@dataclass(frozen=True, kw_only=True)
class Peak:
    """The fullest device, at its fullest."""

    device: int
    action: str
    # GB by what it holds.
    parts: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def complete_plan(estimator: Estimator, estimate: Estimate) -> Plan:
    plan = estimate.candidate.plan(estimator.graph, estimator.settings(estimate))
    return replace(plan, predicted=_predict(estimator, estimate))


def fullest(estimator: Estimator, estimate: Estimate) -> Peak:
    row, device = map(int, np.unravel_index(estimate.used.argmax(), estimate.used.shape))
    resident, candidate = estimator.resident, estimate.candidate
    timeline = estimate.timeline
    moving = {
        timeline.actions[number].name
        for number, held in zip(timeline.fillers, timeline.held[row], strict=True)
        if held
    }
    weights = state = 0.0
    for model, home in estimator.home.items():
        away = candidate.offload[home] and f"reload {model}" not in moving
        trained = model in estimator.graph.trained
        if trained or not away:
            weights += resident.weights(model, candidate.layouts[home])[device]
        if not away:
            state += resident.state(model, candidate.layouts[home])[device]
    communicators = resident.communicators(candidate.layouts)[device]
    held, used = estimate.held[row, device], estimate.used[row, device]
    action = timeline.actions[row]
    pool = 0 if estimator.decodes(action) else estimate.graph_pools[device]
    working = {"generate": "cache and activations", "train": "gradients and activations"}
    parts = {
        "weights": weights,
        "optimizer state": state,
        "copies of weights": held - weights - state - communicators - pool,
        working.get(estimator.graph.calls[action.call].kind, "activations"): used - held,
        "decode graphs": pool,
        "communicators": communicators,
        "reserve": resident.with_reserve(used) - used,
    }
    return Peak(
        device=device,
        action=action.name,
        parts={name: float(size) / GB for name, size in parts.items() if size > 1},
    )


def _predict(estimator: Estimator, estimate: Estimate) -> Prediction:
    actions, timing = estimate.timeline.actions, estimate.timing
    used = estimator.resident.with_reserve(estimate.used) / GB
    begin = min(s for action, s in zip(actions, timing.starts, strict=True) if not action.ahead)
    times = list(zip(actions, timing.starts, timing.ends, strict=True))
    rounds = [end - start for action, start, end in times if estimator.decodes(action)]
    return Prediction(
        step_seconds=timing.step_seconds,
        save_seconds=_save_seconds(estimator, estimate),
        host_memory_gb_per_node=_host_memory_gb(estimator, estimate),
        peak_memory_gb=used.max(axis=0).tolist(),
        starts={action.name: start - begin for action, start, _ in times},
        seconds={action.name: end - start for action, start, end in times},
        memory_gb={
            a.name: float(row.max()) for a, row in zip(actions, used, strict=True) if a.model
        },
        profile=estimator.problem.profile.source,
        kernels=estimator.problem.profile.kernels,
        # The first round does at most one round's work for each step whose answers it begins.
        catch_up_seconds=estimator.graph.staleness.max_age * float(sum(rounds)),
        response_tokens=estimator.problem.generated.mean if rounds else 0.0,
        eval_seconds=evaluation_seconds(estimator, estimate),
        eval_every_steps=estimator.problem.config.eval.every_steps,
    )


def _saved_bytes(estimator: Estimator, estimate: Estimate) -> np.ndarray:
    """By device: its share of the fp32 weights and moments, and of the begun answers."""
    problem, saved = estimator.problem, np.zeros(estimator.problem.devices)
    for model in estimator.graph.updated:
        held = estimator.resident.weights(model, estimate.candidate.layouts[estimator.home[model]])
        each = 12 if model in estimator.graph.trained else 4
        saved += each * parameters(problem.specs[model]) * held / held.sum()
    # The begun answers, as many as expected, by the devices that sampled them.
    for call, layout in _generating(estimator, estimate):
        samples = problem.samples(call)
        limits = estimator.graph.staleness.limits(samples.responses.max)[1:]
        tokens = sum(np.minimum(samples.responses.quantiles, each).mean() for each in limits)
        saved[span(layout)] += const.STORED_TOKEN_BYTES * samples.count * tokens / layout.size
    return saved


def _generating(estimator: Estimator, estimate: Estimate) -> Iterator[tuple[Call, Layout]]:
    for name, layout in zip(estimator.graph.placed, estimate.candidate.layouts, strict=True):
        if (call := estimator.graph.calls[name]).kind is Kind.GENERATE:
            yield call, layout


def _save_seconds(estimator: Estimator, estimate: Estimate) -> float:
    by_node = _saved_bytes(estimator, estimate).reshape(-1, estimator.problem.devices_per_node)
    return 1 + float(by_node.sum(axis=1).max()) / const.STORAGE_RATE


def _host_memory_gb(estimator: Estimator, estimate: Estimate) -> float:
    problem, graph, candidate = estimator.problem, estimator.graph, estimate.candidate
    held = _saved_bytes(estimator, estimate) + problem.profile.overheads.process_gb * GB
    for model, home in estimator.home.items():
        if candidate.offload[home]:
            held += estimator.resident.movable(model, candidate.layouts[home])
    if problem.profile.device == "cpu":
        held += estimate.used.max(axis=0)
    # Two steps' samples, which one node may hold both as their maker and as their reader.
    samples = sum(
        4 * len(call.writes) * problem.samples(call).count * problem.samples(call).responses.max
        for call in graph.calls.values()
        if call.writes
    )
    begun = 0
    for call, layout in _generating(estimator, estimate):
        own = problem.samples(call).part(layout.dp)
        limits = graph.staleness.limits(own.responses.max)
        # Each rank has its replica's round in the engine. Begun answers are also stored, and are
        # copied to be sent or saved.
        held[span(layout)] += const.ENGINE_TOKEN_BYTES * own.count * sum(limits)
        begun += 2 * const.STORED_TOKEN_BYTES * problem.samples(call).count * sum(limits[1:])
    by_node = held.reshape(-1, problem.devices_per_node).sum(axis=1)
    return float(by_node.max() + 4 * samples + begun) / GB
