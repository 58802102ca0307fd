"""From a checked config to a plan: finds the profile, then searches or prices."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from conf.errors import InputError, suggestion, warn
from conf.schema import Config
from profiler import cache
from profiler.request import ProfileRequest
from search import advice
from search.bounds import lower_bound
from search.costs.datasheet import datasheet, exact_card, find_card, nearest_datasheet
from search.costs.profile import Profile
from search.estimate.prediction import complete_plan, fullest
from search.estimate.problem import Calibration, DataLengths, Problem
from search.exact.memory import Untraceable
from search.exact.pricing import corrected, exactly
from search.plan.graph import Graph, Kind
from search.plan.model.spec import ModelSpec
from search.plan.plan import BASELINES, NAMED_PLANS, Plan, check_plan, load_user_plan
from search.planner import Found, Planner, Priced, price
from search.staleness_gain import staleness_gain
from slurm.environment import python_module
from toolkit.inputs.unused import unused_in_plan, unused_keys
from toolkit.planning import refusals, tracer
from toolkit.planning.chosen_plan import ChosenPlan
from toolkit.planning.history import recall
from toolkit.planning.nodes import node_size

Specs = dict[str, ModelSpec]
_PROFILES = ("auto", "datasheet")
_MAX_PROPOSALS = 6
# In place of the memory of devices that are neither named nor measured yet.
_ANY_GB = 1e6


def check_plan_input(
    config: Config, graph: Graph, specs: Specs, *, launching: bool = False
) -> None:
    """Refuse what no profiling job could mend, and report the settings that have no effect."""
    cluster = config.cluster
    if (cluster.launcher, cluster.device) == ("local", "cpu") and find_card(cluster.hardware):
        raise InputError(
            f"cluster.hardware={cluster.hardware} names a GPU, and cluster.device is cpu. "
            "Add cluster.device=cuda, or choose a preset such as cluster=h100."
        )
    unused = unused_keys(config, graph)
    if config.plan not in NAMED_PLANS:
        unused += unused_in_plan(_read_plan(config, graph, specs)[0], graph)
    for sentence in unused:
        warn(sentence)
    refusals.check_split(config, graph)
    profile = None if config.profile == "auto" else find_profile(config, graph, specs)
    if profile and (profile.device, profile.dtype) != (config.cluster.device, config.dtype):
        raise InputError(
            f"profile={config.profile} is for {profile.dtype} on {profile.device}, and this run "
            f"uses {config.dtype} on {config.cluster.device}. Use profile=auto."
        )
    if not (profile := profile or _assumed_profile(config)):  # Only the hosts' memory is known.
        profile = nearest_datasheet(config, cluster.hardware)
        profile = replace(profile, hardware=cluster.hardware or cluster.device, memory_gb=_ANY_GB)
    nodes = node_size(config, launching=launching)
    problem = Problem(config=config, graph=graph, specs=specs, profile=profile, node_size=nodes)
    if not advice.is_hopeless(problem):
        return
    nearest = advice.quick_search(problem)
    if profile.memory_gb == _ANY_GB and cluster.device == "cuda":
        raise refusals.hosts_too_small(nearest)
    raise refusals.nothing_fits(nearest, _fitting_plan)


def find_profile(config: Config, graph: Graph, specs: Specs) -> Profile | None:
    """None if it has yet to be measured."""
    if config.profile == "datasheet":
        return datasheet(config)
    if config.profile == "auto":
        profile = cache.known(config)
        return None if cache.missing(profile, specs.values()) else profile
    profile = read_profile(config)
    bases = {name: spec.base for name, spec in specs.items()}  # LoRA can be priced from them.
    if profile.layers and (lacking := cache.missing(profile, bases.values())):
        model = next(name for name, spec in bases.items() if spec in lacking)
        raise InputError(
            f"profile={config.profile} was measured for other layers than those of the {model} "
            "model. Use profile=auto to measure them, or profile=datasheet."
        )
    return profile


def read_profile(config: Config) -> Profile:
    return Profile.load(_existing("profile", config.profile, _PROFILES))


def profile_request(config: Config, specs: Specs) -> ProfileRequest:
    """The request to measure those of these models that the cached profile lacks."""
    small, lacking = cache.profiled(config), cache.missing(cache.known(config), specs.values())
    return ProfileRequest(config=small, specs=lacking, target=cache.own_file(config))


def profiler_program(request: ProfileRequest, folder: Path, python: str | None = None) -> list[str]:
    """Saves the request in `folder`, and returns what each of its devices runs."""
    request.save(path := folder / "request.json")
    return python_module("profiler.main", path, python=python)


def choose_plan(
    config: Config,
    graph: Graph,
    specs: Specs,
    profile: Profile,
    rows: DataLengths | None = None,
    progress: Callable[[str], None] | None = None,
    *,
    launching: bool = False,
) -> ChosenPlan:
    problem = build_problem(config, graph, specs, profile, rows, launching=launching)
    given = None if config.plan in NAMED_PLANS else _read_plan(config, graph, specs)
    return _choose(problem, config.plan, given, progress)


def plan_anew(problem: Problem) -> ChosenPlan:
    """The search's plan or a baseline, for a problem that the caller has made."""
    return _choose(problem, problem.config.plan, None)


def price_plan(
    config: Config,
    graph: Graph,
    specs: Specs,
    profile: Profile,
    plan: Plan,
    rows: DataLengths | None = None,
    *,
    launching: bool = False,
) -> ChosenPlan:
    check_plan(plan, graph, specs, config.cluster.devices)
    problem = build_problem(config, graph, specs, profile, rows, launching=launching)
    return _choose(problem, "the run's own", (plan, {}))


def build_problem(
    config: Config,
    graph: Graph,
    specs: Specs,
    profile: Profile,
    rows: DataLengths | None,
    *,
    launching: bool = False,
) -> Problem:
    calibration = recall(config) if profile.source == "measured" else Calibration()
    return Problem(
        config=config,
        graph=graph,
        specs=specs,
        profile=profile,
        data=rows,
        calibration=calibration,
        node_size=node_size(config, launching=launching),
    )


def traced(ranked: Priced) -> tuple[Priced, str | None]:
    """The exact price. Where the layers cannot be traced, it also says why."""
    try:
        return exactly(ranked, tracer.trace), None
    except Untraceable as error:
        return exactly(ranked), str(error)


def _choose(
    problem: Problem,
    origin: str,
    given: tuple[Plan, dict[str, set[str]]] | None,
    progress: Callable[[str], None] | None = None,
) -> ChosenPlan:
    """The closed forms propose a plan, and its exact price decides.

    Where only they found that it fits, they are corrected by its exact memory and propose again.
    """
    if origin == "search" and problem.profile.device == "cuda":  # Such a search takes seconds.
        tracer.child()
    allowed = left = problem.config.search.seconds
    for _ in range(_MAX_PROPOSALS):
        planner = Planner(problem, progress, max(left, allowed / 10))
        ranked, found = (price(problem, *given), None) if given else _propose(planner)
        exact, untraced = traced(ranked)
        if exact.estimate.fits or not ranked.estimate.fits:
            break
        problem, left = corrected(ranked, exact), left - planner.cpu_seconds
    if not exact.estimate.fits:
        if found:
            raise refusals.nothing_fits(exact, _fitting_plan)
        raise refusals.plan_too_large(origin, exact, _fitting_plan)
    baselines: dict[str, float | None] = dict.fromkeys(BASELINES)
    for name, estimate in planner.baselines.items():
        if name == origin:
            baselines[name] = exact.estimate.step_seconds
        elif estimate and estimate.fits:
            baseline = Priced(planner.estimator, estimate)
            baselines[name] = seconds = exactly(baseline).estimate.step_seconds
            if found and seconds < exact.estimate.step_seconds:  # The ranking was a little off.
                if (rival := traced(baseline)[0]).estimate.fits:
                    exact = rival
                else:
                    baselines[name] = None
    plan, graph = complete_plan(exact.estimator, exact.estimate), problem.graph
    price_file = None if problem.config.plan in NAMED_PLANS else _price_file
    advises = graph.has(Kind.GENERATE) and not graph.staleness.max_age
    advises = advises and problem.config.train.steps > 0
    gain = partial(staleness_gain, planner.space, plan, price_file) if advises else None
    return ChosenPlan(
        problem=problem,
        origin=origin,
        plan=plan,
        peak=fullest(exact.estimator, exact.estimate),
        baselines=baselines,
        lower_bound_seconds=lower_bound(planner.space, exact.floors),
        proposals=found.proposals if found else 0,
        timed_out=bool(planner.space.left_out or (found and found.timed_out)),
        all_priced=not planner.space.left_out,
        untraced=untraced,
        find_staleness_gain=gain,
    )


def _price_file(problem: Problem) -> Priced:
    return price(problem, *_read_plan(problem.config, problem.graph, problem.specs))


def _propose(planner: Planner) -> tuple[Priced, Found | None]:
    """The search's plan or a baseline, as `plan=` asks. It may be only the nearest to fitting."""
    config, graph = planner.problem.config, planner.problem.graph
    found = planner.search() if config.plan == "search" else None
    if estimate := found.best if found else planner.baselines[config.plan]:
        return Priced(planner.estimator, estimate), found
    refusals.check_split(config, graph)
    raise refusals.no_baseline(planner.problem, _fitting_plan)


def _read_plan(config: Config, graph: Graph, specs: Specs) -> tuple[Plan, dict[str, set[str]]]:
    plan, left_open = load_user_plan(_existing("plan", config.plan, NAMED_PLANS), graph)
    try:
        check_plan(plan, graph, specs, config.cluster.devices)
    except InputError as error:
        raise InputError(f"{config.plan}: {error}") from None
    return plan, left_open


def _existing(key: str, value: str, names: tuple[str, ...]) -> Path:
    if not (path := Path(value).expanduser()).is_file():
        raise InputError(
            f"{key}={value} is not a file, nor one of {', '.join(names)}."
            + suggestion(path.name, names)
        )
    return path


def _assumed_profile(config: Config) -> Profile | None:
    """One that knows the devices' memory, before anything has been measured."""
    cluster = config.cluster
    if known := cache.known(config):
        return known
    card = exact_card(cluster.hardware)
    sized = cluster.launcher == "local" if cluster.device == "cpu" else card
    if not sized and cluster.device_memory_gb is None:
        return None
    assumed = datasheet(replace(config, cluster=replace(cluster, hardware=card or "h100")))
    return assumed if sized else replace(assumed, hardware=cluster.hardware or cluster.device)


def _fitting_plan(problem: Problem) -> Priced | None:
    return advice.fitting_plan(problem, lambda ranked: traced(ranked)[0])
