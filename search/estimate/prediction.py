"""Turns an estimate into a whole plan with its prediction, and says where the memory goes."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from conf.schema import ELEMENT_BYTES
from search.costs import constants as const
from search.costs.shard_sizes import parameters
from search.estimate.estimator import Estimate, Estimator
from search.estimate.evaluation import evaluation_seconds
from search.estimate.problem import GB, Problem
from search.plan.plan import Plan, Prediction
from search.plan.schedule import STEPS_IN_FLIGHT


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
            streams = home in candidate.host_optimizer
            own = resident.on_device(model, candidate.layouts[home], host_optimizer=streams)
            state += own[device]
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


def fullest_host(estimator: Estimator, estimate: Estimate) -> dict[str, float]:
    """GB by what it holds, on the node that needs the most."""
    parts = estimator.host.parts(estimate.candidate, estimate.used)
    node = np.sum(list(parts.values()), axis=0).argmax()
    return {name: float(each[node]) / GB for name, each in parts.items() if each[node] > 1}


def _predict(estimator: Estimator, estimate: Estimate) -> Prediction:
    actions, timing = estimate.timeline.actions, estimate.timing
    used = estimator.resident.with_reserve(estimate.used) / GB
    begin = min(s for action, s in zip(actions, timing.starts, strict=True) if not action.ahead)
    times = list(zip(actions, timing.starts, timing.ends, strict=True))
    rounds = [end - start for action, start, end in times if estimator.decodes(action)]
    saved = estimator.host.saved(estimate.candidate.layouts)
    save_seconds = 1 + float(saved.max()) / const.STORAGE_RATE
    in_place = estimator.host.saves_in_place(estimate.candidate, estimate.used)
    saves = _saves_per_step(estimator.problem, timing.step_seconds) if in_place else 0.0
    return Prediction(
        step_seconds=timing.step_seconds,
        save_seconds=save_seconds,
        export_seconds=_export_seconds(estimator.problem),
        host_memory_gb_per_node=estimate.host_bytes / GB,
        saves_in_place=in_place,
        save_wait_seconds=saves * save_seconds,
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


def _saves_per_step(problem: Problem, step_seconds: float) -> float:
    """If training waits for each. The clock then starts anew when any checkpoint is written."""
    every = problem.config.checkpoint
    if not every.every_minutes:
        return 1 / every.every_steps if every.every_steps else 0.0
    # The steps that are in flight when the time is up come first.
    steps = ceil(60 * every.every_minutes / step_seconds) + STEPS_IN_FLIGHT
    return ceil(every.every_steps / steps) / every.every_steps if every.every_steps else 1 / steps


def _export_seconds(problem: Problem) -> float:
    """All nodes share the reading of each trained model's weights, and the writing."""
    config = problem.config
    count = sum(parameters(problem.specs[model]) for model in problem.graph.trained)
    size = 2 * count * ELEMENT_BYTES[config.checkpoint.export_dtype or config.dtype]
    exports = config.checkpoint.final and config.train.steps > 0
    return exports * size / (config.cluster.nodes * const.STORAGE_RATE)
