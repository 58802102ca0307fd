"""What `toolkit.plan` does."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from search.costs.datasheet import datasheet
from search.costs.profile import Profile
from search.plan.graph import Graph, Kind
from search.plan.graph_config import build_graph
from slurm.once import run_once
from toolkit.inputs.check import check_data_for_planning, reward_reads_text
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.models import find_specs
from toolkit.inputs.passes import with_planned_steps
from toolkit.planning import comparison, selection
from toolkit.planning.chosen_plan import ChosenPlan
from toolkit.planning.comparison import Setting
from toolkit.planning.display import show, title
from toolkit.planning.refusals import NoFit
from toolkit.planning.timeline import predicted_spans, save_picture, with_neighbours
from toolkit.run_folder.origin import with_inherited
from toolkit.terminal.text import duration


def advise(config: Config, plan_file: Path | None, picture: Path | None) -> None:
    choice = plan_for(config)
    if plan_file:
        try:
            choice.plan.save(plan_file)
        except OSError as error:
            raise InputError(f"{plan_file} cannot be written: {error.strerror}.") from None
    if picture:
        step = choice.plan.predicted.step_seconds
        spans = with_neighbours(predicted_spans(choice.problem.graph, choice.plan), step)
        pace = f"A step starts every {duration(step)}"
        pace += "; the steps before and after are faint" * any(span.faint for span in spans)
        save_picture(spans, f"{title(choice)}\n{pace}", picture)
    if config.json:
        print(json.dumps(choice.summary() | choice.advice_summary()))
    else:
        show(choice)


def compare(configs: Sequence[Config]) -> None:
    """Shows a plan for each config. Those that do not fit are listed, unless none does."""
    asked = [Setting.of(config) for config in configs]
    by_setting = dict(zip(asked, configs, strict=True))
    by_staleness = len({(each.slices, each.lag) for each in asked}) > 1
    # Building each graph refuses a bad value before any search.
    graphs = [build_graph(with_defaults(config)) for config in configs]
    if by_staleness and not graphs[0].has(Kind.GENERATE):
        raise InputError(
            f"{graphs[0].name} generates nothing, so lists of generation.slices and generation.lag "
            "have nothing to compare. Leave them out."
        )
    for setting, config in zip(asked, configs, strict=True) if by_staleness else ():
        generation = replace(config.generation, slices=1, lag=0)
        by_setting.setdefault(setting.synchronous, replace(config, generation=generation))
    choices = _plans_for(dict(sorted(by_setting.items())))
    if not configs[0].json:
        (comparison.show_staleness if by_staleness else comparison.show_sizes)(choices)
    elif by_staleness:
        print(json.dumps({"sizes": comparison.staleness_summaries(choices, asked)}))
    else:
        print(json.dumps({"sizes": comparison.size_summaries(choices)}))


def _plans_for(configs: dict[Setting, Config]) -> comparison.Choices:
    choices: dict[Setting, ChosenPlan | None] = {}
    for setting, config in configs.items():
        try:
            choices[setting] = plan_for(config)
        except NoFit:
            choices[setting] = None
            if len(choices) == len(configs) and not any(choices.values()):
                raise
    return choices


def plan_for(config: Config) -> ChosenPlan:
    config = _on_the_profiles_device(with_defaults(with_inherited(config)))
    graph, specs = build_graph(config, retokenize=reward_reads_text(config)), find_specs(config)
    selection.check_plan_input(config, graph, specs)
    lengths = config.workload.prompt_tokens, config.workload.response_tokens
    given = lengths[0] and (lengths[1] or graph.data == "prompts")
    rows = check_data_for_planning(config) if config.train.passes or not given else None
    config, rows = with_planned_steps(config, rows), None if given else rows
    profile = selection.find_profile(config, graph, specs) or _first_profile(config, graph, specs)
    return selection.choose_plan(config, graph, specs, profile, rows)


def _on_the_profiles_device(config: Config) -> Config:
    """The config on a profile file's device: nothing will run, so it need not be the cluster's."""
    if config.profile in ("auto", "datasheet"):
        return config
    profile = selection.read_profile(config)
    return replace(
        config,
        cluster=replace(config.cluster, device=profile.device),
        runtime=replace(config.runtime, dtype=config.runtime.dtype or profile.dtype),
    )


def _first_profile(config: Config, graph: Graph, specs: selection.Specs) -> Profile:
    """A profile where none is cached: measured for this machine's CPUs, else the datasheet's."""
    if config.cluster.launcher != "local" or config.cluster.device != "cpu":
        note = "No measured profile is cached for this hardware; the first launch makes one."
        return replace(datasheet(config), notes=(note,))
    log.info("Profiling this machine; profile=datasheet would skip that.")
    with TemporaryDirectory() as folder:
        request = selection.profile_request(config, specs)
        program = selection.profiler_program(request, Path(folder))
        run_once(request.config.cluster, program, Path(folder) / "profile.log", log.info)
    if profile := selection.find_profile(config, graph, specs):
        return profile
    raise InputError("Profiling failed, as shown above. profile=datasheet plans without it.")
