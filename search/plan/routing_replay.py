"""Rewires a graph for routing replay (R3; Ma et al., 2025).

A router's near-ties fall one way in generation and another in training, and the two then compute
different functions. With replay, generation records each token's experts as one more key. The
model's other calls on those answers take these experts, and weight them by their own router.
"""

from dataclasses import replace

from conf.schema import Config
from search.plan.graph import EXPERTS, Call, Graph, Kind
from search.plan.model.spec import ModelSpec

# In place of a token's experts, where there is no record and the router decides.
NOT_RECORDED = -1


def with_routing_replay(graph: Graph, config: Config) -> Graph:
    """Only answers that some call will replay are recorded."""
    if not config.generation.routing_replay:
        return graph
    calls = dict(graph.calls)
    for sampling in (call for call in graph.calls.values() if call.kind is Kind.GENERATE):
        key = f"{sampling.name}.{EXPERTS}"
        readers = [call for call in graph.calls.values() if _replays(call, sampling)]
        calls |= {call.name: replace(call, replays=key) for call in readers}
        writes = {name: output for name, output in sampling.writes.items() if name != key}
        writes |= {key: EXPERTS} if readers else {}
        calls[sampling.name] = replace(sampling, writes=writes)
    return replace(graph, calls=calls)


def record_itemsize(spec: ModelSpec) -> int:
    """The bytes of the signed integer that a record names an expert by."""
    return 1 if all(each.count <= 128 for each in spec.routed.values()) else 2


def record_bytes(call: Call, spec: ModelSpec) -> int:
    """What a call records or replays of each token, prompts' included."""
    if not (call.records or call.replays):
        return 0
    return sum(each.top_k for each in spec.routed.values()) * record_itemsize(spec)


def _replays(call: Call, sampling: Call) -> bool:
    on_its_answers = call.response == sampling.response and call.uses_prompt
    return call.kind in (Kind.INFER, Kind.TRAIN) and call.follows(sampling) and on_its_answers
