"""Rewires a graph around its filter: the call that chooses which of a step's samples go on.

A step draws `Config.rows_per_step` rows. Generation, rewards and whatever the filter waits for work
on all of them. All other calls wait for the filter, and get the `train.batch_size` rows that it
ranks first. So their size is known before the run, and the planner can price them.
"""

from dataclasses import replace

from conf.errors import InputError
from conf.schema import Config
from search.plan.graph import Call, Graph, Kind

# The metric: the share of the drawn samples that the filter dropped.
DROPPED_SHARE = "dropped_share"
# The built-in filter, which has no `fn`.
DYNAMIC_SAMPLING = "dynamic_sampling"


def with_filter(graph: Graph, config: Config) -> Graph:
    filters = [call for call in graph.calls.values() if call.kind is Kind.FILTER]
    if len(filters) > 1:
        raise InputError(
            f"algorithm {graph.name} has two filters, {filters[0].name} and {filters[1].name}. "
            "Join them in one function."
        )
    if not filters:
        if config.rows_per_step == config.train.batch_size:
            return graph
        filters = [_dynamic_sampling(graph, config)]
        graph = replace(graph, calls=graph.calls | {DYNAMIC_SAMPLING: filters[0]})
    [chooser], calls = filters, dict(graph.calls)
    drawing = {n for n, call in calls.items() if call.kind in (Kind.GENERATE, Kind.REWARD)}
    on_all_rows = graph.with_ancestors({chooser.name, *drawing})
    # A function compares a row's samples, so it and the calls that it reads need them all.
    on_whole_rows = graph.with_ancestors({n for n, call in calls.items() if call.on_host})
    for name, call in graph.calls.items():
        if call.takes_samples and name not in on_all_rows:
            drops = bool(chooser.fn) and name not in on_whole_rows
            calls[name] = replace(call, filtered_by=chooser.name, drops_samples=drops)
    return replace(graph, calls=calls)


def _dynamic_sampling(graph: Graph, config: Config) -> Call:
    """DAPO's filter (Yu et al., 2025), which needs a group of rewards for each row."""
    setting = f"train.oversample={config.train.oversample:g} drops rows whose rewards are all equal"
    if not (rewards := [call for call in graph.main_rewards if not call.only_watches]):
        raise InputError(f"{setting}, and {graph.name} learns from no reward. Set it to 1.")
    if rewards[0].samples_per_row < 2:
        raise InputError(f"{setting}, so generation.samples_per_prompt must be at least 2.")
    if DYNAMIC_SAMPLING in graph.calls:
        raise InputError(
            f"algorithm {graph.name}: the call name {DYNAMIC_SAMPLING} is taken by a built-in call."
        )
    return Call(
        name=DYNAMIC_SAMPLING,
        kind=Kind.FILTER,
        reads=tuple(rewards[0].writes),
        samples_per_row=rewards[0].samples_per_row,
    )
