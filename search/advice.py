"""When a plan does not fit: what is too large, and what would fit."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from math import ceil, inf
from typing import Any

from conf.schema import MAX_DEVICES
from search import baselines
from search.costs.shard_sizes import parameters, trained_parameters
from search.estimate.estimator import Estimator
from search.estimate.host_memory import takes_snapshots
from search.estimate.prediction import fullest, fullest_host
from search.estimate.problem import ASSUMED_HOST, GB, Problem
from search.plan.graph import Kind
from search.plan.graph_config import build_graph
from search.plan.model.lora import Lora
from search.planner import Planner, Priced
from search.space import layouts_of

_MAX_NODES = 512
# Larger clusters are only tried with one layout for all calls.
_SEARCHED_DEVICES = 64
_PROPOSALS = 2000
_LENGTH_STEPS = 32
# The largest that is usual in RL.
_LORA_RANK = 32
# A plan that the closed forms put further over the memory, as a share of it, is not traced.
_NEAR_MISS = 0.35
# The least host memory is sought in steps of at least this share.
_HOST_STEP = 0.05
# Most nodes have this share of an assumed host. Advice that needs more says so.
_SAFE_HOST_SHARE = 0.25

# A plan of the problem that fits, if one is found.
Fits = Callable[[Problem], Priced | None]


def too_large(priced: Priced) -> str:
    """The fullest device, or the fullest host, or both: whichever is over its memory."""
    problem, found = priced.estimator.problem, []
    if _device_is_over(priced):
        peak = fullest(priced.estimator, priced.estimate)
        found.append(
            f"device {peak.device} would need {gigabytes(peak.total)} during {peak.action} "
            f"({_listed(peak.parts)}), and has {gigabytes(problem.memory_bytes / GB)}"
        )
    if _host_is_over(priced):
        parts, limit = fullest_host(priced.estimator, priced.estimate), problem.host_limit
        found.append(
            f"a node would need {gigabytes(sum(parts.values()))} of host memory "
            f"({_listed(parts)}), and has {gigabytes(limit.gb)} ({limit.source})"
        )
    return "; and ".join(found)


def _listed(parts: dict[str, float]) -> str:
    names = sorted(parts, key=parts.__getitem__, reverse=True)
    return ", ".join(f"{name} {gigabytes(parts[name])}" for name in names)


def gigabytes(size: float) -> str:
    if size < 1e-3:
        return f"{size * 1e6:.0f} kB"
    if size < 0.9995:
        return f"{size * 1e3:.3g} MB"
    return f"{size:,.1f} GB" if size >= 10 else f"{size:.3g} GB"


def is_hopeless(problem: Problem) -> bool:
    """Whether the least that any plan holds outweighs all the devices, or the hosts, or both.

    The devices need the trained models' weights, and one's gradients. The optimizers' state may
    live on the hosts, beside the processes. If it does not, a checkpoint's snapshot is there.
    """
    size, cuda = problem.profile.element_bytes, problem.profile.device == "cuda"
    specs = [problem.specs[model] for model in problem.graph.trained]
    trained = [trained_parameters(spec) for spec in specs]
    on_devices = size * sum(map(parameters, specs)) + 4 * max(trained, default=0)
    spare = problem.devices * problem.memory_bytes - on_devices
    state = problem.profile.state_bytes * sum(trained)
    on_hosts = problem.devices * problem.profile.overheads.process_gb * GB
    snapshot = 12 * sum(trained) * takes_snapshots(problem.config)
    on_hosts += max(snapshot, state - spare) if cuda else on_devices + max(snapshot, state)
    return spare < 0 or on_hosts > problem.config.cluster.nodes * problem.host_limit.gb * GB


def remedies(problem: Problem, fits: Fits, nearest: Priced | None = None) -> str:
    """Changes with which some plan fits. Of those to the cluster, the fewest devices come first."""
    larger = _larger_clusters(problem, fits)
    found = []
    if not nearest or _host_is_over(nearest) or _could_fill_host(problem):
        found += [*_more_host_memory(problem, fits, nearest), *_no_snapshots(problem, fits)]
    found += [f"{keys} ({n} devices in all){_host_needed(plan, fits)}" for n, keys, plan in larger]
    found += [] if is_hopeless(problem) else _shorter(problem, fits)
    if nearest and problem.config.cluster.device_memory_gb and not _host_is_over(nearest):
        needed = fullest(nearest.estimator, nearest.estimate).total
        found.append(f"cluster.device_memory_gb={needed * 1.01:.3g}, if the devices have that")
    sentences = [f"It fits with {', or with '.join(found)}."] if found else []
    if lora := _with_lora(problem, fits, fewer_than=larger[0][0] if larger else MAX_DEVICES + 1):
        sentences.append(f"With LoRA, which changes the result, it fits {lora}.")
    return " ".join(sentences) or "Use devices or nodes with more memory, or a smaller model."


def fitting_plan(problem: Problem, exact: Callable[[Priced], Priced]) -> Priced | None:
    """By a quick search. As in planning, a near miss is judged by its `exact` price."""
    if is_hopeless(problem):
        return None
    estimator, misses = Estimator(problem), []
    for layout in reversed(list(layouts_of(problem, problem.devices, *problem.specs.values()))):
        misses.append(baselines.colocated(estimator, layout))
        if misses[-1].fits:
            return Priced(estimator, misses[-1])
    if problem.devices <= _SEARCHED_DEVICES:
        misses.append(quick_search(problem).estimate)
    best = min(misses, key=baselines.sort_key, default=None)
    if best is None or best.excess > _NEAR_MISS:
        return None
    priced = Priced(estimator, best) if best.fits else exact(Priced(estimator, best))
    return priced if priced.estimate.fits else None


def quick_search(problem: Problem) -> Priced:
    """A plan that fits, or the nearest to it, after few proposals."""
    planner = Planner(changed(problem, "search", proposals=_PROPOSALS))
    return Priced(planner.estimator, planner.search().best)


def changed(problem: Problem, section: str, **values: Any) -> Problem:
    edited: dict[str, Any] = {section: replace(getattr(problem.config, section), **values)}
    return replace(problem, config=replace(problem.config, **edited))


def _host_is_over(priced: Priced) -> bool:
    return priced.estimate.host_bytes > priced.estimator.problem.host_limit.gb * GB


def _device_is_over(priced: Priced) -> bool:
    return bool(priced.estimate.used.max() > priced.estimator.resident.usable)


def _more_host_memory(problem: Problem, fits: Fits, nearest: Priced | None) -> Iterator[str]:
    """A larger request, if the nodes have that much. Else the size of node that would do."""
    unlimited = changed(problem, "cluster", memory_gb=None, host_memory_gb=inf)
    if found := nearest if nearest and not _device_is_over(nearest) else fits(unlimited):
        found = _least_host(found, fits, above=problem.host_limit.gb)
        needed = _host_gb(found)
        had, keys = changed(problem, "cluster", memory_gb=None).host_limit.gb, []
        if problem.config.cluster.launcher == "slurm" and problem.config.cluster.memory_gb:
            keys += [f"cluster.memory_gb={needed}"] * (problem.config.cluster.memory_gb < needed)
        if needed > had:
            keys.append(f"cluster.host_memory_gb={needed}, if a node gives the job that")
        waits = found.estimator.host.saves_in_place(found.estimate.candidate, found.estimate.used)
        if keys:
            yield " ".join(keys) + " (training then waits for each checkpoint)" * waits


def _least_host(found: Priced, fits: Fits, *, above: float) -> Priced:
    """A plan of the same job that needs about the least host memory, or no more than `above`.

    A roomy host is used for speed: for a snapshot of a host optimizer's state, and for offload.
    """
    problem = found.estimator.problem
    while (needed := found.estimate.host_bytes / GB) > above:
        less = max(above, needed * (1 - _HOST_STEP))
        if not (leaner := fits(changed(problem, "cluster", memory_gb=None, host_memory_gb=less))):
            break
        found = leaner
    return found


def _host_gb(found: Priced) -> int:
    """On CPUs it includes the ranks' tensors, which a trace may find a little larger."""
    margin = 1.01 if found.estimator.problem.profile.device == "cpu" else 1
    return ceil(found.estimate.host_bytes / GB * margin)


def _host_needed(found: Priced | None, fits: Fits) -> str:
    """The condition of a piece of advice, if its plan needs much of a host that is only assumed."""
    if not found or found.estimator.problem.host_limit != ASSUMED_HOST:
        return ""
    safe = _SAFE_HOST_SHARE * ASSUMED_HOST.gb
    needed = _host_gb(_least_host(found, fits, above=safe))
    return f" if a node has {needed:,} GB of host memory" if needed > safe else ""


def _no_snapshots(problem: Problem, fits: Fits) -> Iterator[str]:
    """A run that saves only when it ends or is stopped needs no room for a snapshot."""
    off = {"every_minutes": 0, "every_steps": 0, "keep_best": None}
    if takes_snapshots(problem.config) and (plan := fits(changed(problem, "checkpoint", **off))):
        names = (name for name in off if getattr(problem.config.checkpoint, name))
        keys = " ".join(f"checkpoint.{name}={json.dumps(off[name])}" for name in names)
        yield f"{keys} (a crash then loses the whole run){_host_needed(plan, fits)}"


def _could_fill_host(problem: Problem) -> bool:
    """Whether a node's memory is less than all that could wait there, generously counted."""
    return 32 * sum(map(parameters, problem.specs.values())) > problem.host_limit.gb * GB / 2


def _larger_clusters(
    problem: Problem, fits: Fits, most: int = MAX_DEVICES
) -> list[tuple[int, str, Priced | None]]:
    """The least that fit, as devices, keys and plan: with fuller nodes, and with more nodes."""
    cluster, full = problem.config.cluster, problem.node_size.devices
    nodes, per_node = cluster.nodes, cluster.devices_per_node

    @cache
    def plan(nodes: int, per_node: int) -> Priced | None:
        return fits(changed(problem, "cluster", nodes=nodes, devices_per_node=per_node))

    def fewest_nodes(per_node: int) -> int | None:
        return _least(lambda n: plan(n, per_node), nodes, min(_MAX_NODES, most // per_node))

    found = []
    if fuller := _least(lambda n: plan(nodes, n), per_node, min(full, most // nodes)):
        found.append((nodes * fuller, f"cluster.devices_per_node={fuller}", plan(nodes, fuller)))
    if more := fewest_nodes(per_node):
        found.append((more * per_node, f"cluster.nodes={more}", plan(more, per_node)))
    if not fuller and per_node < full:
        # Both keys, if that takes no more devices than more nodes alone do.
        most = min(most, more * per_node) if more else most
        if more := fewest_nodes(full):
            keys = f"cluster.devices_per_node={full} cluster.nodes={more}"
            found.insert(0, (more * full, keys, plan(more, full)))
    return sorted(found, key=lambda each: each[0])


def _with_lora(problem: Problem, fits: Fits, *, fewer_than: int) -> str | None:
    """Where it fits with an adapter on each model that trains in full, and by which keys."""
    config, graph = problem.config, problem.graph
    models = [model for model in graph.trained if model not in graph.adapted]
    if not models or config.train.ref_ema:
        return None
    adapted = {model: replace(config.models[model], lora_rank=_LORA_RANK) for model in models}
    config = replace(config, models=config.models | adapted)
    graph = build_graph(config, retokenize=graph.has(Kind.RETOKENIZE))
    specs = {model: problem.specs[model] for model in graph.models}
    specs |= {model: specs[model].with_lora(Lora(rank=_LORA_RANK)) for model in models}
    problem = replace(problem, config=config, graph=graph, specs=specs)
    keys = " ".join(f"models.{model}.lora_rank={_LORA_RANK}" for model in models)
    if plan := fits(problem):
        return f"on these devices: {keys}{_host_needed(plan, fits)}"
    for devices, larger, plan in _larger_clusters(problem, fits, fewer_than - 1):
        return f"on {devices} devices: {keys} {larger}{_host_needed(plan, fits)}"
    return None


def _least(holds: Callable[[int], object], above: int, limit: int) -> int | None:
    """The least number for which it holds: by doubling, then by bisection."""
    low = high = above
    while (high := min(1 << high.bit_length(), limit)) > low:
        if holds(high):
            return _bisect(holds, good=high, bad=low)
        low = high
    return None


def _shorter(problem: Problem, fits: Fits) -> list[str]:
    workload = problem.config.workload
    if problem.config.generation.environment:  # Its prompts are bounded only by the limit.
        workload = replace(workload, prompt_tokens=None)
    lengths = [
        ("prompt_tokens", "data.max_prompt_tokens", problem.prompts.max),
        ("response_tokens", "generation.max_new_tokens", problem.generated.max),
    ]
    return [
        f"{f'workload.{name}' if getattr(workload, name) else otherwise}={longest[0]}"
        + _host_needed(longest[1], fits)
        for name, otherwise, limit in lengths
        if (longest := _longest(problem, fits, name, limit))
    ]


def _longest(
    problem: Problem, something_fits: Fits, name: str, longest: int
) -> tuple[int, Priced | None] | None:
    """The most tokens that fit, in steps of a share of `longest`, and their plan."""
    grain = max(1, longest // _LENGTH_STEPS)

    @cache
    def fits(steps: int) -> Priced | None:
        trial = changed(problem, "workload", **{name: steps * grain})
        if name == "prompt_tokens" and problem.config.generation.environment:
            trial = changed(trial, "data", max_prompt_tokens=steps * grain)
        if name == "response_tokens":
            limit = min(steps * grain, problem.config.generation.max_new_tokens)
            trial = changed(trial, "generation", max_new_tokens=limit, min_new_tokens=0)
        return something_fits(trial)

    if not fits(1):
        return None
    steps = _bisect(fits, good=1, bad=longest // grain)
    return grain * steps, fits(steps)


def _bisect(holds: Callable[[int], object], *, good: int, bad: int) -> int:
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
