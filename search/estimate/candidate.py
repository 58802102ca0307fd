"""The part of a plan that is searched. The rest follows from the memory that it leaves free."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from search.estimate.options import Pinned
from search.plan.graph import Graph
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan


class Candidate(NamedTuple):
    """The first three go with the graph's placed calls."""

    layouts: tuple[Layout, ...]
    offload: tuple[bool, ...]
    prefetch: tuple[int, ...]
    order: tuple[str, ...]
    # The train calls whose optimizer's state lives on the host. They have nothing to offload.
    host_optimizer: frozenset[int] = frozenset()

    @staticmethod
    def plain(graph: Graph, layouts: Sequence[Layout]) -> "Candidate":
        return Candidate(tuple(layouts), (False,) * len(layouts), (0,) * len(layouts), graph.placed)

    @staticmethod
    def of(graph: Graph, plan: Plan) -> "Candidate":
        placements = [plan.calls[name] for name in graph.placed]
        trains = map(graph.placed.index, graph.trained.values())
        on_host = frozenset(call for call in trains if placements[call].host_optimizer)
        return Candidate(
            tuple(each.layout for each in placements),
            tuple(each.offload and n not in on_host for n, each in enumerate(placements)),
            tuple(each.prefetch for each in placements),
            plan.order or graph.placed,
            on_host,
        )

    def with_call(self, call: int, **values: object) -> "Candidate":
        """With that call's entry changed in each of the named fields."""
        changed: dict[str, Any] = {
            name: (*getattr(self, name)[:call], value, *getattr(self, name)[call + 1 :])
            for name, value in values.items()
        }
        return self._replace(**changed)

    def with_host_optimizer(self, call: int, on: bool) -> "Candidate":
        if not on:
            return self._replace(host_optimizer=self.host_optimizer - {call})
        changed = self.with_call(call, offload=False)
        return changed._replace(host_optimizer=self.host_optimizer | {call})

    def with_offload_toggled(self, call: int, prefetch: int) -> "Candidate":
        changed = self.with_call(call, offload=not self.offload[call], prefetch=prefetch)
        return changed.with_host_optimizer(call, False)

    def plan(self, graph: Graph, settings: dict[str, Pinned] | None = None) -> Plan:
        calls = {
            name: Placement(
                layout=self.layouts[index],
                offload=self.offload[index],
                prefetch=self.prefetch[index],
                host_optimizer=index in self.host_optimizer,
                **(settings[name] if settings else {}),
            )
            for index, name in enumerate(graph.placed)
        }
        return Plan(calls=calls, order=self.order)
