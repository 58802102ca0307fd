"""Compiles a plan into actions. The estimator prices them, and the master issues them.

Each device has two lanes, compute and link. An action starts when the actions that it waits for
have ended, its lanes are free on all its devices, and every earlier action on them has started.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from enum import StrEnum

from search.plan.bases import Base, bases_of
from search.plan.graph import Call, Graph, Kind
from search.plan.placement import Layout
from search.plan.plan import Plan
from search.plan.shards import shares_memory

# The next step's first calls may start while this step's last ones run.
STEPS_IN_FLIGHT = 2


class Verb(StrEnum):
    CALL = "call"
    REALLOCATE = "reallocate"
    OFFLOAD = "offload"
    RELOAD = "reload"


class Lane(StrEnum):
    COMPUTE = "compute"
    LINK = "link"
    # On the last rank's CPU, beside whatever its device does.
    FUNCTIONS = "functions"
    # The same on each node that scores (`scorers.py`).
    REWARDS = "rewards"


@dataclass(frozen=True, slots=True, kw_only=True)
class Action:
    name: str
    verb: Verb
    # The call that it is, or that it serves.
    call: str
    lanes: tuple[Lane, ...]
    # Empty for a call on the host.
    devices: tuple[int, ...] = ()
    # The model whose weights it uses or moves, and the layout in which it needs them.
    model: str | None = None
    layout: Layout | None = None
    # The last call to use a copy frees it.
    frees_copy: bool = False
    # A prefetch, issued in the step before the one that it serves.
    ahead: bool = False
    # A round of generation writes the keys of the step that is so many later.
    lag: int = 0
    # A reallocation that fills a second copy, while the round before still reads the first.
    double_buffered: bool = False
    # An offload or reload of a LoRA model's base in `layout`, which is not its home.
    moves_base: bool = False
    # What it uses and changes, by which `Hazards` orders actions. Each is a key's name, or
    # ("weights", model), ("optimizer", model), ("copy", model, layout), ("base", model, layout)
    # or ("state",).
    reads: tuple[Hashable, ...] = ()
    writes: tuple[Hashable, ...] = ()


def homes(graph: Graph, plan: Plan) -> dict[str, Layout]:
    """The layout that owns each model's weights."""
    return {model: plan.calls[graph.home_call(model)].layout for model in graph.models}


def bases(graph: Graph, plan: Plan) -> tuple[Base, ...]:
    """The frozen weights that LoRA models keep outside their homes."""
    placements = [plan.calls[name] for name in graph.placed]
    return bases_of(graph, [p.layout for p in placements], [p.offload for p in placements])


def compile_schedule(
    graph: Graph, plan: Plan, only: Collection[str] | None = None
) -> tuple[Action, ...]:
    """One step's actions in the order of issue. `only` keeps some calls, for an evaluation."""
    home = homes(graph, plan)
    order = [name for name in _full_order(graph, plan) if only is None or name in only]
    calls = [_call_action(graph.calls[name], graph, plan, home) for name in order]
    if only is None:
        generating = {name for name, call in graph.calls.items() if call.kind is Kind.GENERATE}
        calls = [replace(a, lag=graph.staleness.lag) if a.call in generating else a for a in calls]
    before: dict[int, list[Action]] = defaultdict(list)
    after: dict[int, list[Action]] = defaultdict(list)

    def fetch(action: Action, position: int) -> None:
        placement = plan.calls.get(action.call)
        early = placement.prefetch if placement and only is None else 0
        position = _prefetch_position(action, position, early, calls, after)
        before[position % len(calls)].append(replace(action, ahead=position < 0))

    for model, users in _offload_users(graph, plan, calls, trains=only is None).items():
        after[users[-1]].append(_host_move(Verb.OFFLOAD, calls[users[-1]], model, home, graph))
        fetch(_host_move(Verb.RELOAD, calls[users[0]], model, home, graph), users[0])
    for base in (each for each in bases(graph, plan) if each.offload):
        users = [n for n, action in enumerate(calls) if ("base", *base[:2]) in action.reads]
        if users:
            after[users[-1]].append(_base_move(Verb.OFFLOAD, calls[users[-1]], base))
            fetch(_base_move(Verb.RELOAD, calls[users[0]], base), users[0])
    for users in _copy_users(graph, calls):
        action = _reallocation(calls[users[0]], home)
        calls[users[-1]] = replace(calls[users[-1]], frees_copy=True)
        reloads = [a for each in before.values() for a in each if a.verb is Verb.RELOAD]
        if any(each.model == action.model and not each.moves_base for each in reloads):
            before[users[0]].append(action)  # Its source may be on the host until then.
        elif _beside_training(first := calls[users[0]], home) and plan.calls[first.call].prefetch:
            before[users[0]].append(replace(action, double_buffered=True))
        else:
            fetch(action, users[0])
    return tuple(action for n, call in enumerate(calls) for action in (*before[n], call, *after[n]))


def step_actions(
    schedule: tuple[Action, ...], step: int, *, first: bool, last: bool
) -> list[tuple[Action, int]]:
    """A step's actions, each with the step that it serves.

    The `first` step after a pause does its own prefetches; the `last` before one does none.
    """
    opening = [(action, step) for action in schedule if action.ahead and first]
    rest = [(action, step + action.ahead) for action in schedule if not (action.ahead and last)]
    return opening + rest


class Hazards:
    """Versions of keys, weights and state: a reader waits for the writer, a writer for readers."""

    def __init__(self) -> None:
        # The last writer, after those whose keys a lag has kept from their readers so far.
        self._writers: dict[Hashable, deque[int]] = {}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)

    def add(self, number: int, action: Action) -> set[int]:
        """The numbers of the earlier actions that must end before this one starts."""
        waits = {self._writers[each][0] for each in action.reads if each in self._writers}
        waits |= {self._writers[each][-1] for each in action.writes if each in self._writers}
        for each in action.reads:
            # An action ends before its own next turn, so a few steps' readers are enough.
            self._readers[each] = [*self._readers[each][-31:], number]
        for each in action.writes:
            readers = self._readers.pop(each, [])
            # A key is new in each step, so nothing is overwritten. Two copies are enough for the
            # two steps in flight.
            if not (isinstance(each, str) or action.double_buffered):
                waits.update(readers)
            self._writers.setdefault(each, deque(maxlen=action.lag + 1)).append(number)
        return waits - {number}


def _full_order(graph: Graph, plan: Plan) -> list[str]:
    """The plan's order, with each call that needs no place as early as it can run."""
    unplaced = [name for name in graph.order if not graph.calls[name].needs_placing]
    order: list[str] = []
    for placed in (*(plan.order or graph.placed), None):
        for name in unplaced:
            if name not in order and all(parent in order for parent in graph.parents[name]):
                order.append(name)
        if placed:
            order.append(placed)
    return order


def _call_action(call: Call, graph: Graph, plan: Plan, home: dict[str, Layout]) -> Action:
    reads: list[Hashable] = list(call.inputs)
    writes: list[Hashable] = list(call.writes)
    action = Action(name=call.name, verb=Verb.CALL, call=call.name, lanes=(Lane.COMPUTE,))
    if call.filtered_by:
        reads.append(f"{call.filtered_by}.kept")
    if call.kind is Kind.FILTER:
        writes.append(f"{call.name}.kept")
    if call.model is None:
        if call.uses_state:
            writes.append(("state",))
        lane = Lane.REWARDS if call.kind is Kind.REWARD_FUNCTIONS else Lane.FUNCTIONS
        return replace(action, lanes=(lane,), reads=tuple(reads), writes=tuple(writes))
    model = call.source or call.model
    layout = plan.calls[call.name].layout if call.needs_placing else home[call.model]
    # A copy on the home's devices may share its memory. Any other outlives its version.
    # Training leaves a base as it is, and where it is.
    settled = call.base_only and model in graph.trained
    if (_overlap(layout, home[model]) or call.source) and not settled:
        reads.append(("weights", model))
    if layout != home[model] and not call.base_only:
        reads.append(("copy", model, layout))
    if layout != home[model] and model in graph.adapted:
        reads.append(("base", model, layout))
    if call.updates:
        writes += [("weights", call.model), ("optimizer", call.model)]
    communicates = layout.communicates(trains=call.kind is Kind.TRAIN)
    return replace(
        action,
        lanes=(Lane.COMPUTE, Lane.LINK) if communicates and call.takes_samples else (Lane.COMPUTE,),
        devices=tuple(layout.devices),
        model=model,
        layout=layout,
        reads=tuple(reads),
        writes=tuple(writes),
    )


def _overlap(one: Layout, other: Layout) -> bool:
    return one.devices.start < other.devices.stop and other.devices.start < one.devices.stop


def _beside_training(action: Action, home: dict[str, Layout]) -> bool:
    """Whether it is a round of generation that may still run when its model has been updated."""
    assert action.model and action.layout
    return action.lag > 0 and not _overlap(action.layout, home[action.model])


def _copy_users(graph: Graph, calls: list[Action]) -> list[list[int]]:
    """For each copy of one version of a model, the positions of the calls that share it."""
    users: dict[Hashable, list[int]] = defaultdict(list)
    for position, action in enumerate(calls):
        if action.model and ("copy", action.model, action.layout) in action.reads:
            after_update = graph.updated.get(action.model) in graph.ancestors[action.call]
            users[action.model, action.layout, after_update].append(position)
    return list(users.values())


def _offload_users(
    graph: Graph, plan: Plan, calls: list[Action], *, trains: bool
) -> dict[str, list[int]]:
    """For each model with something on the host, the positions of the calls that need it back."""
    users = {}
    for model in graph.models:
        if not plan.calls[graph.home_call(model)].offload:
            continue
        if model in graph.trained:
            names = [graph.trained[model]] if trains else []
        else:
            names = [call.name for call in graph.calls.values() if call.model == model]
        if positions := [n for n, action in enumerate(calls) if action.call in names]:
            users[model] = positions
    return users


def _host_move(
    verb: Verb, served: Action, model: str, home: dict[str, Layout], graph: Graph
) -> Action:
    return Action(
        name=f"{verb} {model}",
        verb=verb,
        call=served.call,
        lanes=(Lane.LINK,),
        devices=tuple(home[model].devices),
        model=model,
        layout=home[model],
        writes=(("optimizer" if model in graph.trained else "weights", model),),
    )


def _base_move(verb: Verb, served: Action, base: Base) -> Action:
    return Action(
        name=f"{verb} base of {base.call}",
        verb=verb,
        call=served.call,
        lanes=(Lane.LINK,),
        devices=tuple(base.layout.devices),
        model=base.model,
        layout=base.layout,
        moves_base=True,
        writes=(("base", base.model, base.layout),),
    )


def _reallocation(served: Action, home: dict[str, Layout]) -> Action:
    assert served.model and served.layout
    source, copy = home[served.model], served.layout
    devices = set(copy.devices)
    # The home's other devices take part only if some device of the copy lacks its shard.
    if not all(shares_memory(source, copy, device) for device in devices):
        devices.update(source.devices)
    return Action(
        name=f"reallocate {served.call}",
        verb=Verb.REALLOCATE,
        call=served.call,
        lanes=(Lane.LINK,),
        devices=tuple(sorted(devices)),
        model=served.model,
        layout=copy,
        reads=(("weights", served.model),),
        writes=(("copy", served.model, copy),),
    )


def _prefetch_position(
    action: Action, position: int, count: int, calls: list[Action], after: dict[int, list[Action]]
) -> int:
    """Move back over `count` calls on devices, into the step before, but over no conflict."""
    touched, start = {*action.reads, *action.writes}, position
    for earlier in range(start - 1, start - len(calls), -1):
        passed = [calls[earlier], *after[earlier % len(calls)]]
        if count == 0 or any(
            touched.intersection(other.writes) or set(action.writes).intersection(other.reads)
            for other in passed
        ):
            break
        if calls[earlier].devices:
            position, count = earlier, count - 1
    return position
