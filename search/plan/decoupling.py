"""Rewires a graph for the decoupled loss (Hilton et al., 2021), in any algorithm that generates.

The sampler's log-probs serve two ends in PPO: they say where the tokens came from, and they anchor
the clip. With stale samples the two part. The *anchor* is the trainer's policy at the step's start,
and an importance weight, anchor / sampler, makes up for the sampler.
"""

from dataclasses import replace

from conf.algorithm_keys import CommonOptions
from conf.errors import InputError
from conf.schema import Config
from search.plan.graph import Call, Correction, Graph, Kind

_DEFAULT_CAPS = {"truncate": 2.0, "mask": 5.0}


def decouple(graph: Graph, config: Config) -> Graph:
    """Only a trained model has an anchor. A frozen one's log-probs are never stale."""
    for call in list(graph.calls.values()):
        if call.kind is Kind.GENERATE and call.model in graph.trained and not call.base_only:
            graph = _decouple_call(graph, call, config)
    return graph


def _decouple_call(graph: Graph, sampling: Call, config: Config) -> Graph:
    train = graph.calls[graph.trained[sampling.model or ""]]
    on_own_samples = train.response == sampling.response
    options, stale = CommonOptions.of(config.algorithm), graph.staleness.max_age > 0
    mode = options.correction
    if mode == "auto":
        mode = "truncate" if stale else "none"
    old = [key for key, output in sampling.writes.items() if output == "logprobs"]
    # The keys that mean the anchor. Synchronously, the sampler is the trainer up to rounding.
    recomputed = stale or mode != "none" or config.algorithm.get("recompute_old_logprobs")
    moved = old if recomputed else []
    # A greedy token was not drawn with the probability that is stored for it.
    if sampling.greedy or config.generation.temperature == 0 or not on_own_samples:
        mode = "none"

    readers = {call.name for call in graph.calls.values() if set(call.reads) & set(moved)}
    one_update = config.train.minibatches * config.train.epochs == 1
    free = {train.name} if one_update and on_own_samples else set()
    needs_call = bool((readers | ({train.name} if mode != "none" else set())) - free)

    sampler = f"{sampling.name}.logprobs" if moved or not old else old[0]
    writes = {key: output for key, output in sampling.writes.items() if key not in moved}
    if on_own_samples:
        writes[sampler] = "logprobs"
    changed = {sampling.name: [replace(sampling, writes=writes)]}

    name, anchor = f"{sampling.name}_anchor", None
    if needs_call:
        if name in graph.calls:
            raise InputError(
                f"algorithm {graph.name}: the call name {name} is taken by a built-in call."
            )
        anchors = moved or [f"{name}.logprobs"]
        anchor = anchors[0]
        infer = Call(
            name=name,
            kind=Kind.INFER,
            model=sampling.model,
            response=sampling.response,
            writes=dict.fromkeys(anchors, "logprobs"),
        )
        changed[sampling.name].append(infer)
    if on_own_samples:
        correction = Correction(
            sampler=sampler,
            anchor=anchor,
            detached=() if anchor else tuple(key for key in train.reads if key in moved),
            mode=mode,
            cap=options.correction_cap or _DEFAULT_CAPS.get(mode, 1.0),
            floor=options.correction_floor if mode == "mask" else 0.0,
        )
        wanted = dict.fromkeys((*train.reads, sampler, anchor))
        reads = tuple(key for key in wanted if key and key not in correction.detached)
        changed[train.name] = [replace(train, reads=reads, correction=correction)]
    calls = (each for call in graph.calls.values() for each in changed.get(call.name, [call]))
    return replace(
        graph,
        calls={call.name: call for call in calls},
        anchors=graph.anchors | {name: train.name},
    )
