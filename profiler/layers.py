"""Measures a decoder layer: its forward and backward passes, its attention, and the optimizer."""

from collections.abc import Iterator
from typing import Any

import torch

from profiler.dummy_model import DummyModel
from profiler.grid import SEQUENCE_TOKENS, Grid
from profiler.meter import Experiment, Meter, curve
from runtime.model.stage import Stage
from runtime.training.gradients import Gradients
from search.costs.collectives import LayerTraffic
from search.costs.curve import Curve


def measure_layers(
    model: DummyModel, grid: Grid, meter: Meter, traffic: LayerTraffic
) -> dict[str, Any]:
    """Fields of `LayerCosts`. The model has `grid.layers`."""
    tokens = {length: max(length, grid.attention_tokens) for length in grid.lengths}
    empty = meter.lap_seconds(_attention(model, 2, 2))
    attention_laps = meter.seconds({n: _attention(model, n, tokens[n]) for n in tokens})

    def per_token(lap: str) -> Curve:
        # A GPU waits here for the host to launch the kernel. Within a layer it does not.
        launch = empty[lap] if model.device.backend == "nccl" else 0.0
        seconds = {n: each / tokens[n] for n, each in attention_laps[lap].items()}
        return curve(seconds, minus=lambda n: launch / tokens[n])

    attention, attention_backward = per_token("forward"), per_token("backward")
    return {
        "attention": attention,
        "attention_backward": attention_backward,
        "attention_call_seconds": (empty["forward"] + empty["backward"]) / 2,
        **measure_passes(model, grid, meter, traffic, attention, attention_backward),
        **_setup_and_update(model, meter),
        **_activation_bytes(model, grid.tokens[-1], meter),
    }


def measure_passes(
    model: DummyModel, grid: Grid, meter: Meter, traffic: LayerTraffic, *attentions: Curve
) -> dict[str, Curve]:
    """The curves by tokens. `attentions` are the forward and the backward one, to subtract."""
    laps = meter.seconds({n: _passes(model, n) for n in grid.tokens})

    def layer(lap: str, *, backward: bool = False) -> Curve:
        def priced_apart(n: int) -> float:
            attention = n * attentions[backward](min(n, SEQUENCE_TOKENS))
            return attention + traffic.tp.layer(n) + traffic.ep.layer(n, backward=backward)

        return curve(laps[lap], grid.layers, priced_apart)

    return {
        "prepare": curve(laps["prepare"]),
        "forward": layer("forward"),
        "forward_kept": layer("forward_kept"),
        "backward": layer("backward", backward=True),
    }


def _passes(model: DummyModel, tokens: int) -> Experiment:
    """As a training call makes them, layer by layer."""
    stage, inputs = model.training, model.hidden_states(tokens)

    def run() -> Iterator[str]:
        context = stage.context_of(model.pack(tokens, SEQUENCE_TOKENS))
        yield "prepare"
        hidden = inputs
        with torch.no_grad():
            for layer in model.frozen.blocks:
                hidden = layer(hidden, context)
        yield "forward"
        hidden, saved = inputs, []
        for layer in stage.blocks:
            hidden = layer(hidden.detach().requires_grad_(), context)
            saved.append(hidden)
        yield "forward_kept"
        while saved:
            saved.pop().backward(inputs)
        yield "backward"

    return run


def _attention(model: DummyModel, length: int, tokens: int) -> Experiment:
    attend, qkv = model.frozen.context_of(model.pack(tokens, length)).attend, model.qkv(tokens)

    def run() -> Iterator[str]:
        q, k, v = (each.detach().requires_grad_() for each in qkv)
        output = attend(q, k, v, None, model.scale)
        yield "forward"
        output.backward(qkv[0])
        yield "backward"

    return run


def _setup_and_update(model: DummyModel, meter: Meter) -> dict[str, float]:
    """What a call pays once for each layer, and an optimizer step for each weight."""
    optimizer, weights, mesh = model.optimizer(), model.weights, model.mesh

    def run() -> Iterator[str]:
        Stage(weights, mesh)
        yield "setup"
        gradients = Gradients(weights, mesh)
        gradients.reset()
        yield "clear"
        gradients.sum_of_squares()
        optimizer.update(gradients.flat, 1.0, 0.0)
        yield "update"

    laps = meter.lap_seconds(run, trials=5)
    [size] = meter.max_over_ranks([weights.arrangement.trained_size])
    return {
        "setup_seconds": laps["setup"] / len(model.frozen.blocks),
        "clear_seconds": laps["clear"] / size,
        "update_seconds": laps["update"] / size,
    }


def _activation_bytes(model: DummyModel, tokens: int, meter: Meter) -> dict[str, float]:
    """Of one layer, for a token. What does not grow with the tokens is divided among them."""
    stage, inputs = model.training, model.hidden_states(tokens)
    context = stage.context_of(model.pack(tokens, SEQUENCE_TOKENS))

    def run() -> Iterator[str]:
        with torch.no_grad():
            model.frozen.blocks[0](inputs, context)
        yield "forward"
        output = stage.blocks[0](inputs.detach().requires_grad_(), context)
        yield "kept"
        output.backward(inputs)
        yield "backward"

    peaks, held = meter.lap_bytes(run)
    return {
        "forward_bytes": peaks["forward"] / tokens,
        "kept_bytes": held["kept"] / tokens,
        "backward_bytes": (max(peaks["kept"], peaks["backward"]) - held["kept"]) / tokens,
    }
