"""Measures a layer's decode step, and what each token in the KV cache adds to it."""

from itertools import chain
from typing import Any

from torch import Tensor

from profiler.dummy_model import DummyModel
from profiler.grid import SHORT_CONTEXT, Grid
from profiler.meter import Experiment, Meter, curve
from search.costs.collectives import LayerTraffic
from search.costs.curve import Curve


def measure_decoding(
    model: DummyModel, grid: Grid, meter: Meter, traffic: LayerTraffic
) -> dict[str, Any]:
    """Fields of `LayerCosts`. The model has `grid.decode_layers`."""
    count, extra_tokens = grid.decode_layers * grid.replays, grid.long_context - SHORT_CONTEXT
    contexts = {n: _paged_attention(model, grid, n) for n in (SHORT_CONTEXT, grid.long_context)}
    short, long = meter.seconds(contexts, trials=5)["attend"].values()
    del contexts
    cached = max(0, long - short) / (count * grid.cached_sequences * extra_tokens)
    return {**measure_steps(model, grid, meter, traffic, cached), "cached_token_seconds": cached}


def measure_steps(
    model: DummyModel, grid: Grid, meter: Meter, traffic: LayerTraffic, cached_seconds: float
) -> dict[str, Curve]:
    """The curves by sequences, without what each token in their caches costs."""

    def priced_apart(n: int) -> float:
        return n * SHORT_CONTEXT * cached_seconds + traffic.tp.layer(n) + traffic.ep.decode(n)

    laps = meter.seconds({n: _step(model, grid, n) for n in grid.sequences})
    return {
        "prepare_decode": curve(laps["prepare"], grid.replays),
        "decode": curve(laps["layers"], grid.decode_layers * grid.replays, priced_apart),
    }


def _paged_attention(model: DummyModel, grid: Grid, context: int) -> Experiment:
    cache, block_tables, positions = model.decoding(grid.cached_sequences, context)
    attend = cache.decode_context(block_tables, positions).attend

    def layers(q: Tensor) -> tuple[Tensor, ...]:
        return tuple(attend(q, *kv, None, model.scale) for kv in cache.layers.values())

    return model.replaying("attend", grid.replays, layers, model.qkv(grid.cached_sequences)[0])


def _step(model: DummyModel, grid: Grid, sequences: int) -> Experiment:
    cache, block_tables, positions = model.decoding(sequences, SHORT_CONTEXT)
    context = cache.decode_context(block_tables, positions)

    def prepare(block_tables: Tensor) -> tuple[Tensor, ...]:
        cache.decode_context(block_tables, positions)
        return ()

    def layers(hidden: Tensor) -> tuple[Tensor, ...]:
        return (model.frozen.decode(hidden, context),)

    laps = (
        model.replaying("prepare", grid.replays, prepare, block_tables),
        model.replaying("layers", grid.replays, layers, model.hidden_states(sequences)),
    )
    return lambda: chain.from_iterable(lap() for lap in laps)
