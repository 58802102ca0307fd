"""The process groups of a plan, and how few splits of the world can make them."""

from collections.abc import Iterable

from search.plan.graph import Graph, Kind
from search.plan.placement import Collective
from search.plan.plan import Plan
from search.plan.schedule import homes


def call_groups(graph: Graph, plan: Plan) -> set[range]:
    """The groups in which the calls run collectives."""
    return {
        group
        for name, placement in plan.calls.items()
        for group in placement.layout.collective_groups(trains=graph.calls[name].kind is Kind.TRAIN)
    }


def loading_groups(graph: Graph, plan: Plan) -> set[range]:
    """Each model's replica groups at its home. Their ranks share the reading of its weights."""
    return {group for home in homes(graph, plan).values() for group in home.replica_groups()}


def large_collectives(graph: Graph, plan: Plan) -> set[tuple[range, Collective]]:
    """What each group runs on more than a few numbers."""
    layouts = {name: placement.layout for name, placement in plan.calls.items()}
    tp = {group for layout in layouts.values() for group in layout.groups("tp")}
    ep = {group for layout in layouts.values() for group in layout.groups("ep")}
    generating = (layouts[name] for name in layouts if graph.calls[name].kind is Kind.GENERATE)
    decoding = {group for layout in generating for group in layout.groups("ep")}
    trained = {each for name in graph.trained.values() for each in layouts[name].replica_groups()}
    loading = loading_groups(graph, plan)
    splitting = (each.layout for each in plan.calls.values() if each.sequence_parallel)
    sequences = {group for layout in splitting for group in layout.groups("tp")}
    users = {
        Collective.ALL_REDUCE: tp,
        Collective.ALL_GATHER: tp | loading | decoding,
        Collective.REDUCE_SCATTER: trained | decoding | sequences,
        Collective.BROADCAST: loading,
        Collective.ALL_TO_ALL: ep,
    }
    return {(group, collective) for collective, groups in users.items() for group in groups}


def disjoint_sets(groups: Iterable[range]) -> list[list[range]]:
    """Packs groups, first fit, into sets of disjoint groups. One ncclCommSplit makes a set.

    Groups of one size and stride come in a row, so a layout's tp groups, or its dp groups, tend to
    stay together. The result does not depend on the order of `groups`.
    """
    packed: list[tuple[list[range], set[int]]] = []
    for group in sorted(set(groups), key=lambda each: (-len(each), each.step, each.start)):
        room = next((each for each in packed if each[1].isdisjoint(group)), None)
        if room is None:
            packed.append(room := ([], set()))
        members, taken = room
        members.append(group)
        taken.update(group)
    return [members for members, _ in packed]
