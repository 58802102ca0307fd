"""A plan, and the file that holds one."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from conf.convert import Bounds, check_names, convert
from conf.errors import InputError
from conf.files import read_document, write_document
from search.plan.graph import Graph
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout, Placement

# The values of `plan=` that name no file.
BASELINES = ("heuristic", "uniform", "split")
NAMED_PLANS = ("search", *BASELINES)
# What a plan file may say about a call.
_TYPES = {
    each.name: each.type for each in fields(Layout) + fields(Placement) if each.type != Layout
}
_SETTINGS = _TYPES.keys() - {each.name for each in fields(Layout)}


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the estimator expects. The runtime records it, and times its watchdog by it."""

    step_seconds: float = 0.0
    save_seconds: float = 0.0
    # With LoRA it takes far longer than a checkpoint, as it merges all the weights.
    export_seconds: float = 0.0
    host_memory_gb_per_node: float = 0.0
    # A checkpoint writes a host optimizer's state from where it lies, as the host has no room for
    # a snapshot. The next update waits for the write.
    saves_in_place: bool = False
    # That wait, as a mean over all steps.
    save_wait_seconds: float = 0.0
    # By device.
    peak_memory_gb: list[float] = field(default_factory=list)
    # By action name: its start within a step, its duration, its fullest device's memory.
    starts: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    memory_gb: dict[str, float] = field(default_factory=dict)
    # `measured` or `datasheet`.
    profile: str = ""
    # The implementation of each operation that was priced.
    kernels: dict[str, str] = field(default_factory=dict)
    # With staleness: the most that the first step takes beyond others, to begin later answers.
    catch_up_seconds: float = 0.0
    # The generated answers' mean length that was priced; 0 if there are none.
    response_tokens: float = 0.0
    # It is for the run's steps after this one. Those up to it had another plan, or other lengths.
    after_step: int = 0
    # One evaluation on all held-out rows, and the steps between two.
    eval_seconds: float = 0.0
    eval_every_steps: int = 1

    def run_seconds(self, steps: int, *, from_start: bool = True) -> float:
        """The time of so many steps, with their evaluations."""
        evaluating = self.evaluations(steps, from_start=from_start) * self.eval_seconds
        return self.training_seconds(steps) + from_start * self.catch_up_seconds + evaluating

    def training_seconds(self, steps: int) -> float:
        return steps * (self.step_seconds + self.save_wait_seconds)

    def evaluations(self, steps: int, *, from_start: bool = True) -> int:
        return -(-steps // self.eval_every_steps) + from_start if self.eval_seconds else 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    calls: dict[str, Placement]
    # The order of the placed calls; empty is the graph's own.
    order: tuple[str, ...] = ()
    predicted: Prediction = field(default_factory=Prediction)

    def entries(self) -> dict[str, dict[str, Any]]:
        """The calls as a plan file spells them."""
        entries = {}
        for name, placement in self.calls.items():
            settings = asdict(placement)
            entry = {**settings.pop("layout"), **settings}
            entries[name] = {key: value for key, value in entry.items() if value is not None}
        return entries

    def save(self, path: Path) -> None:
        content = {"calls": self.entries(), "order": list(self.order)}
        write_document(path, {**content, "predicted": asdict(self.predicted)})


def load_plan(path: Path) -> Plan:
    """A plan that Reshard saved, with its prediction."""
    document = read_document(path)
    predicted = convert(document.get("predicted") or {}, Prediction, file=path, key="predicted")
    return replace(_parse_plan(document, path), predicted=predicted)


def load_user_plan(path: Path, graph: Graph | None = None) -> tuple[Plan, dict[str, set[str]]]:
    """The plan in a user's file, and for each call the settings that it leaves to the planner."""
    plan = _parse_plan(document := read_document(path), path)
    plan = fit_plan(plan, graph) if graph else plan
    open_ = _SETTINGS | {"ep"}
    return plan, {name: open_ - document["calls"].get(name, {}).keys() for name in plan.calls}


def fit_plan(plan: Plan, graph: Graph) -> Plan:
    """The plan without the calls that this run leaves out, and with the anchor calls that it adds.

    So one plan file serves with or without a reference, and at any staleness.
    """
    idle = {*graph.left_out, *graph.anchors} - graph.calls.keys()
    calls = {name: placement for name, placement in plan.calls.items() if name not in idle}
    order = [name for name in plan.order if name not in idle]
    for name, train in graph.anchors.items():
        if name in idle or train not in calls:
            continue
        home = calls[train]
        calls.setdefault(
            name, Placement(layout=home.layout, micro_batch_tokens=home.micro_batch_tokens)
        )
        if order and name not in order:
            waiting = (n for n, each in enumerate(order) if name in graph.ancestors.get(each, ()))
            order.insert(next(waiting, len(order)), name)
    return replace(plan, calls=calls, order=tuple(order))


def _parse_plan(document: dict[str, Any], path: Path) -> Plan:
    try:
        check_names(document, ("calls", "order", "predicted"))
        entries = convert(document.get("calls"), dict[str, dict[str, Any]], key="calls")
        order = convert(document.get("order") or [], tuple[str, ...], key="order")
        calls = {name: _parse_placement(entry, f"calls.{name}") for name, entry in entries.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Plan(calls=calls, order=order)


def _parse_placement(entry: dict[str, Any], key: str) -> Placement:
    """A plan file spells the layout and the other settings in one flat mapping."""
    # `toolkit.plan json=true` prints `seconds` too, and its output can be pasted in.
    entry = {name: value for name, value in entry.items() if name != "seconds"}
    check_names(entry, _TYPES, key)
    for name, value in entry.items():
        bounds = Bounds(min=0 if name in ("first_device", "prefetch") else 1)
        convert(value, _TYPES[name], key=f"{key}.{name}", bounds=bounds)
    if entry.get("recompute_above") and not entry.setdefault("recompute", True):
        raise InputError(
            f"{key} has recompute_above={entry['recompute_above']}, and recompute: false. "
            "Remove recompute_above to recompute nothing, or set recompute: true."
        )
    layout = Layout(**{name: entry[name] for name in entry.keys() - _SETTINGS})
    return Placement(layout=layout, **{name: entry[name] for name in entry.keys() & _SETTINGS})


def check_plan(plan: Plan, graph: Graph, specs: dict[str, ModelSpec], devices: int) -> None:
    """Refuse a plan that cannot run, with values that would."""
    needed = f"{graph.name} places {', '.join(graph.placed)}."
    for name in plan.calls.keys() - set(graph.placed):
        raise InputError(f"The plan places an unknown call, {name}: {needed}")
    for name in graph.placed:
        if name not in plan.calls:
            raise InputError(f"The plan does not place {name}: {needed}")
        _check_layout(name, plan.calls[name].layout, specs[graph.calls[name].model or ""], devices)
    if plan.order and sorted(plan.order) != sorted(graph.placed):
        raise InputError(f"The plan's order must list each call once: {needed}")
    for position, name in enumerate(plan.order):
        for later in graph.ancestors[name].intersection(plan.order[position:]):
            raise InputError(f"The plan's order has {name} before {later}, which it waits for.")


def _check_layout(name: str, layout: Layout, spec: ModelSpec, devices: int) -> None:
    if layout.pp > (layers := len(spec.layers)):
        raise InputError(
            f"The plan gives {name} pp={layout.pp}, more stages than its {layers} layers. "
            f"Use pp from 1 to {layers}."
        )
    if layout.tp > spec.max_tp:
        heads = min(layer.attention.heads for layer in spec.layers)
        raise InputError(
            f"The plan gives {name} tp={layout.tp}, and its model has {heads} heads. "
            f"Use tp from 1 to {spec.max_tp}."
        )
    if layout.ep > 1 and not spec.experts:
        raise InputError(
            f"The plan gives {name} ep={layout.ep}, and its model has no experts. Use ep=1."
        )
    if layout.dp % layout.ep:
        divisors = ", ".join(str(n) for n in range(1, layout.dp + 1) if layout.dp % n == 0)
        raise InputError(
            f"The plan gives {name} ep={layout.ep}, which does not divide its dp={layout.dp}. "
            f"ep adds no devices: it splits the experts over dp replicas. Use dp: {layout.ep} or "
            f"a multiple of it, or an ep among: {divisors}."
        )
    if layout.devices.stop > devices:
        raise InputError(
            f"The plan puts {name} on devices {layout.first_device} to {layout.devices.stop - 1}, "
            f"and the cluster has devices 0 to {devices - 1}. Keep first_device + dp × tp × pp at "
            f"most {devices}, or raise cluster.nodes or cluster.devices_per_node. Or set "
            "plan=search, which plans for the devices that there are."
        )
