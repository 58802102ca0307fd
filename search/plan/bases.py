"""LoRA's frozen weights, the *base*: the calls that run on it alone, and where it is kept.

Only adapters change, so only they are reallocated. A layout other than the home gets its base once,
and keeps it: on its devices, or between uses on their hosts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from conf.schema import Config
from search.plan.graph import Call, Graph
from search.plan.placement import Layout
from search.plan.shards import shares_memory


class Base(NamedTuple):
    """A model's frozen weights in a layout that is not its home."""

    model: str
    layout: Layout
    # The first call that uses it.
    call: str
    offload: bool


def with_base_as_reference(calls: list[Call], config: Config) -> list[Call]:
    """The calls, with the reference's on a LoRA model's base if that is the same weights."""

    def origin(role: str) -> tuple[object, ...]:
        own = config.models[role]
        source = own if own.path else config.models["actor"]
        return source.path, own.random_weights or source.random_weights, config.head(role)

    if config.models["ref"].lora_rank or any(c.updates and c.model == "ref" for c in calls):
        return calls
    adapted = (c.model for c in calls if c.model and config.models[c.model].lora_rank)
    if not (model := next((each for each in adapted if origin(each) == origin("ref")), None)):
        return calls
    return [replace(c, model=model, base_only=True) if c.model == "ref" else c for c in calls]


def bases_of(graph: Graph, layouts: Sequence[Layout], offload: Sequence[bool]) -> tuple[Base, ...]:
    """From the placed calls' layouts and `offload`. Those that stay on the devices come first."""
    if not graph.adapted:
        return ()
    found: dict[tuple[str, Layout], Base] = {}
    for name, layout, away in zip(graph.placed, layouts, offload, strict=True):
        model = graph.calls[name].model or ""
        if model in graph.adapted and layout != layouts[graph.placed.index(graph.home_call(model))]:
            first = found.get((model, layout), Base(model, layout, name, away))
            found[model, layout] = first._replace(offload=first.offload or away)
    return tuple(sorted(found.values(), key=lambda base: base.offload))


def holder(base: Base, home: Layout, bases: Iterable[Base], device: int) -> Layout:
    """The layout whose memory serves as `base` on a device: the first that keeps the same shard."""
    resident = (each.layout for each in bases if each.model == base.model and not each.offload)
    same = (each for each in (home, *resident) if shares_memory(each, base.layout, device))
    return next(same, base.layout)
