"""Reads which samples an algorithm's train calls may skip, as their advantage is zero."""

from dataclasses import dataclass, field, replace

from conf.convert import convert
from conf.errors import InputError
from conf.schema import Config
from conf.shared_options import holds_for
from search.plan.graph import Graph, Kind
from search.plan.optional_calls import any_is_set

# The metric: the share of response tokens that a train call skipped.
SKIPPED_SHARE = "skipped_share"
_WHERE = "algorithm.zero_advantage"


@dataclass(frozen=True, kw_only=True)
class ZeroAdvantage:
    """An entry of `algorithm.zero_advantage`: a sample has no gradient where `key` is 0."""

    key: str
    # With it, where the two keys are equal.
    baseline: str | None = None
    # Options or config keys that give every sample a gradient, such as a KL penalty.
    unless: list[str] = field(default_factory=list)
    # The entry holds only for this module: other code that inherits it may have another loss.
    for_module: str | None = None


def with_skipping(graph: Graph, config: Config) -> Graph:
    written, calls = config.algorithm.get("zero_advantage") or {}, dict(graph.calls)
    for name, entry in convert(written, dict[str, ZeroAdvantage | None], key=_WHERE).items():
        if not entry or not holds_for(entry.for_module, config.algorithm):
            continue
        if entry.for_module and name in calls and calls[name].has_own_file:
            continue
        keys = (entry.key, entry.baseline) if entry.baseline else (entry.key,)
        if problem := _problem(graph, name, keys):
            if entry.for_module:  # A graph that was built on a built-in one, and has changed it.
                continue
            raise InputError(f"{_WHERE}.{name}: {problem}.")
        has_gradient = any_is_set(entry.unless, config, f"{_WHERE}.{name}.unless")
        has_gradient |= config.train.router_aux_loss_coef > 0
        # A model's scores tie by the luck of rounding, so the plan would decide what is skipped.
        if config.train.skip_zero_advantages and not has_gradient and not graph.reward_models:
            calls[name] = replace(calls[name], skips_by=keys)
    return replace(graph, calls=calls)


def _problem(graph: Graph, name: str, keys: tuple[str, ...]) -> str | None:
    call = graph.calls.get(name)
    if not call or not call.correction or graph.keeps_rows_whole(call):
        return "it must name a train call whose model sampled its answers"
    for key in keys:
        writer = graph.calls.get(graph.writers.get(key, ""))
        if key not in call.reads or not writer or writer.kind not in (Kind.FUNCTION, Kind.REWARD):
            return f"{key} must be in the call's `reads`, and come from a function or a reward call"
    return None
