"""What may have changed when a run goes on: at a launch, and at each start of its ranks."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.files import write_document
from conf.keys import Tag, flatten
from conf.schema import Config, tags_of
from runtime.data.cache import is_whole
from runtime.folder import Inputs
from runtime.stored import with_retries
from search.plan.graph import Graph
from search.plan.graph_config import build_graph
from search.plan.plan import NAMED_PLANS, Plan, check_plan, fit_plan, load_user_plan
from toolkit.inputs.check import Checked
from toolkit.lifecycle import sources
from toolkit.lifecycle.evaluation_change import describe_evaluation_change
from toolkit.lifecycle.sources import Sources
from toolkit.run_folder.origin import find_origin
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.terminal.text import listed, spell_value

# A call's function may move to another file, as the module may.
_MOVED_FUNCTION = re.compile(r"algorithm\.calls\.[^.]+\.fn: (.*\.py:)?(\w+) -> (.*\.py:)?\2")
_LORA_CHANGE = re.compile(r"models\.(\w+)\.lora_(rank|alpha|targets): ")


@dataclass(frozen=True, kw_only=True)
class Resumption:
    # The step that training goes on from; 0 is a new run.
    step: int = 0
    finished: bool = False
    # As `key: old -> new`.
    changes: list[str] = field(default_factory=list)
    # Sentences on all else that is not as the run left it.
    notes: list[str] = field(default_factory=list)
    # The run's own plan, where it still applies. Only the same plan gives the same bits.
    plan: Plan | None = None

    @property
    def told(self) -> list[str]:
        return [*(f"changed {change}" for change in self.changes), *self.notes]


def with_kept_settings(config: Config, run: Run) -> Config:
    """Fills in the keys that a run keeps from its first launch, where they are unset."""
    on_none, day = "leave_out", date.today().isoformat()
    state = RunState(run)
    fork = config.from_checkpoint and _resolved(config.from_checkpoint)
    if stored := state.config:
        if (kept := stored.from_checkpoint) and state.saved_step:
            fork = kept if not fork or fork == _resolved(kept) else fork
        # A run of the first release has stored neither.
        on_none = stored.reward.on_none or "invalid"
        day = stored.data.template_date or _day_of_tokenizing(run) or day
    return replace(
        config,
        from_checkpoint=fork or None,
        reward=replace(config.reward, on_none=config.reward.on_none or on_none),
        data=replace(config.data, template_date=config.data.template_date or day),
    )


def check_bases_remain(config: Config, run: Run) -> None:
    """Refuses to go on from a checkpoint of adapters whose base is no longer where it was."""
    state, origin = RunState(run), find_origin(config, run)
    if not (before := origin.config if origin else state.config if state.saved_step else None):
        return
    for model in build_graph(config).trained.keys() & before.models.keys():
        owner = model if config.models[model].path else "actor"
        path = config.models[owner].path or ""
        gone = os.path.isabs(path) and not os.path.exists(path)
        if gone and before.models[model].lora_rank and path == before.models[owner].path:
            raise sources.lost_base(model, path, f"models.{owner}.path")


def kept_ties(run: Run) -> set[str]:
    """The models that a run has trained with as their configs tie them.

    Untied now, the reference would no longer be the model that the actor started from."""
    before = run.stored_inputs() if RunState(run).saved_step else None
    return {*before.models} - {*before.untied} if before else set()


def differences(run: Run, config: Config) -> dict[str, str]:
    """Each key that the run has otherwise, as `key: old -> new`."""
    stored = RunState(run).config
    return changed_keys(with_kept_settings(stored, run), config) if stored else {}


def changed_keys(before: Config, now: Config) -> dict[str, str]:
    old, new = dict(flatten(asdict(before))), dict(flatten(asdict(now)))
    return {
        name: f"{name}: {_show(old.get(name))} -> {_show(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name) and Tag.LAUNCH not in tags_of(name)
    }


def fixed_changes(changes: dict[str, str]) -> list[str]:
    # The same code and graph under another name are the same algorithm.
    renamed = () if "algorithm.module" in changes else ("algorithm.name",)
    fixed = (n for n in changes if Tag.FIXED in tags_of(n) and n not in renamed)
    return [changes[name] for name in fixed if not _MOVED_FUNCTION.fullmatch(changes[name])]


def check_resume(run: Run, checked: Checked) -> Resumption:
    """Refuse a launch that would make the run another one."""
    config, inputs, state = checked.config, checked.inputs, RunState(run)
    if not state.saved_step:
        kept = f"The run had saved nothing, and starts again. Its records move to {run.superseded}."
        return Resumption(notes=[kept] if state.recorded_steps else [])
    if not config.train.steps:
        raise InputError(
            f"train.steps=0 only evaluates, and {run.path} holds a training run. To evaluate one "
            f"of its checkpoints, set another run_dir and from_checkpoint={run.checkpoints}/step-N."
        )
    if not state.config:
        raise _cannot_compare(run, run.config)
    changes, step = differences(run, config), state.checkpoint_step
    edits = _check_same_run(state, checked, changes)
    losses = state.losses
    if state.finished and config.train.steps <= state.step:
        exports = state.config.checkpoint.final
        losses = state.export_fault(read_contents=True) if exports else ""
        wants_export = config.checkpoint.final and config.train.steps == state.step
        if not losses and (exports or not wants_export):
            return Resumption(step=state.step, finished=True, notes=_gaps(state, state.step))
    if not step:
        raise InputError(state.dead_end)
    if step > config.train.steps:
        raise InputError(
            f"train.steps={config.train.steps}, but {run.path} has already saved step {step}. "
            f"Set train.steps={step} to export it, or more to go on."
        )
    notes = [*edits]
    if state.config.reward.on_none is None:
        notes += _changes_of_release(config, inputs, run.stored_inputs())
    plan = run.stored_plan()
    notes += [*filter(None, [losses]), *_gaps(state, step)]
    if state.manifest and (dropped := state.manifest.dropped_answers(config)):
        notes.append(dropped)
    elif edits and state.manifest and state.manifest.begun and config.generation.has_tools:
        notes.append("The checkpoint holds answers for later steps. Their tools' results are kept.")
    notes += describe_evaluation_change(state, checked)
    notes += [] if plan else [f"{run.plan} is missing or damaged."]
    graph = checked.graph
    if state.manifest and "ref" in state.manifest.layouts and "ref" not in graph.models:
        notes.append("No reference runs any more, so later checkpoints lack its moving average.")
    same_task = not any(Tag.REPLAN in tags_of(name) for name in changes)
    # These keys can add or drop a call. Where only a newer release drops one, the plan is kept.
    if any(name.startswith(("algorithm.", "models.", "train.kl_coef")) for name in changes):
        same_task &= bool(plan and set(plan.calls) == set(graph.placed))
    plan = fit_plan(plan, graph) if plan and same_task else None
    keep = plan and _can_run(plan, checked) and _agrees_with_file(plan, config.plan, graph)
    return Resumption(
        step=step, changes=list(changes.values()), notes=notes, plan=plan if keep else None
    )


def launched(state: RunState) -> tuple[Config, Plan]:
    """The config and the plan that the ranks will read."""
    if (config := state.launch_config) and (plan := state.run.stored_plan()):
        return config, plan
    lacking = state.run.plan if config else state.run.config
    launch = f"`{state.run.resume_command}`" if state.config else "The same launch"
    raise InputError(f"{lacking} is missing or damaged. {launch} writes it again.")


def check_restart(state: RunState) -> list[str]:
    """Refuses what a launch would, hours after it. Returns a sentence on each accepted change."""
    run, config, inputs = state.run, launched(state)[0], state.run.load_inputs()
    for folder in filter(None, [inputs.data, inputs.eval_data]):
        if not is_whole(Path(folder)):
            raise InputError(
                f"The tokenized rows in {folder} are missing or damaged. `{run.resume_command}` "
                "builds them again, and goes on."
            )
    try:
        now = with_retries(lambda: sources.sources_of(config, inputs), run.sources)
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} is gone. Put it back, and launch again.") from None
    changes = changed_keys(state.checkpoint_config or config, config)
    folders = {f"models.{model}.path": folder for model, folder in inputs.models.items()}
    folders |= {f"models.{model}.lora_path": folder for model, folder in inputs.adapters.items()}
    refused = fixed_changes(changes) + [
        f"{name}: {folders.get(name, inputs.data)} has been replaced"
        for name in _replaced_sources(state, now)
    ]
    if refused:
        raise InputError(
            "The run is stopped, since this has changed after its launch:\n"
            + "".join(f"  {text}\n" for text in refused)
            + "Put it back and launch again, or choose another run_dir for a new run."
        )
    before = _stored_sources(state)[0]
    notes = sources.edited(before, now)
    if before | now != run.load_sources():
        write_document(run.sources, before | now)
    if config.reward.on_none is None:  # An earlier release queued this job.
        (config := with_kept_settings(config, run)).save(run.config)
        notes += _changes_of_release(config, inputs)
    return notes


def doubts_about_export(run: Run) -> list[str]:
    """A warning for each export whose source model, and so its tokenizer, has been replaced."""
    state, inputs = RunState(run), run.load_inputs()
    now = sources.sources_of(launched(state)[0], inputs)
    replaced = _replaced_sources(state, now)
    return [
        f"{folder} was replaced while the run trained, and {run.export / model} has its "
        f"{'frozen weights, ' * (model in inputs.lora)}config and tokenizer from there. If they "
        "differ, put it back, delete the export and launch again."
        for model, folder in inputs.models.items()
        if f"models.{model}.path" in replaced and (run.export / model).exists()
    ]


def _stored_sources(state: RunState) -> list[Sources]:
    """Those of the latest launch, and the checkpoint's copy."""
    copies = [state.run.load_sources(), state.manifest.sources if state.manifest else {}]
    if not (found := [each for each in copies if "data.path" in each]):
        raise _cannot_compare(state.run, state.run.sources)
    return found


def _replaced_sources(state: RunState, now: Sources) -> list[str]:
    """Either copy will do, as the other may be damaged."""
    return min((sources.replaced(each, now) for each in _stored_sources(state)), key=len)


def _changed_tools(before: Inputs, now: Inputs) -> list[str]:
    old, new = (
        {schema["function"]["name"]: schema for schema in each.tools.schemas} if each.tools else {}
        for each in (before, now)
    )
    return [f"the tool {name}" for name in old | new if old.get(name) != new.get(name)]


def _changes_of_release(config: Config, inputs: Inputs, before: Inputs | None = None) -> list[str]:
    """How a run of the first release goes on otherwise than it began."""
    from toolkit.inputs.first_release import scoring_changes  # Slow to import, and seldom needed.

    notes = scoring_changes(config, inputs)
    if before and inputs.used_vocab and not before.used_vocab:
        notes.append(
            f"Ids beyond the tokenizer's {inputs.used_vocab:,} tokens are no longer sampled, and "
            "log-probs leave them out."
        )
    return notes + [
        f"The {model}'s head is no longer tied to its embedding, as its files hold one of their "
        "own. If it is trained, it goes on from the checkpoint's embedding."
        for model in inputs.untied
        if not before  # Else `kept_ties` has kept it as it was.
    ]


def _check_same_run(state: RunState, checked: Checked, changes: dict[str, str]) -> list[str]:
    """Returns a sentence on each change of its sources that a run accepts."""
    from toolkit.inputs.first_release import tokenized_anew  # Slow to import, and seldom needed.

    config, inputs = checked.config, checked.inputs
    run, trained = state.run, state.checkpoint_config
    refused = fixed_changes(changed_keys(trained, config) if trained else changes)
    now = sources.sources_of(config, inputs)
    other, notes = _replaced_sources(state, now), []
    before = run.stored_inputs() if "data.path" in other else None
    if before and (sentence := tokenized_anew(before, inputs, config)):
        other.remove("data.path")
        notes.append(sentence)
    if before and not refused and (tools := _changed_tools(before, inputs)):
        refused = [
            f"the prompts describe {', '.join(tools)} otherwise (restore the name, signature and "
            "docstring; the code may differ)"
        ]
    if other and not refused:
        for name in other:
            what = "rows or tokens" if name == "data.path" else "weights or shape"
            refused.append(f"{changes.get(name, name + ':')} (other {what} than the run's)")
        refused += [
            text for n, text in changes.items() if n.startswith("data.") and n != "data.path"
        ]
        began = before.hub_data if before else {}
        refused += [
            f"{entry} was {pinned}, which gives the run's rows"
            for entry, pinned in began.items()
            if inputs.hub_data.get(entry, pinned) != pinned
        ]
    if refused:
        new_run = "With from_checkpoint, a new run goes on from it with other keys."
        if lora := next(filter(None, map(_LORA_CHANGE.match, refused)), None):
            new_run = (
                f"For other LoRA keys, run `python -m toolkit.export {shlex.quote(str(run.path))}`"
                f", and name the merged model as the new run's models.{lora[1]}.path."
            )
        raise InputError(
            f"{run.path} has trained to step {state.saved_step}, and this launch differs in "
            "what a run must keep:\n"
            + "".join(f"  {text}\n" for text in refused)
            + "Launch it with the keys and files that it had, as --resume does, or choose another "
            f"run_dir. {new_run}"
        )
    return notes + sources.edited(_stored_sources(state)[0], now)


def _cannot_compare(run: Run, path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged, so this launch cannot be compared with the run that has "
        f"trained in {run.path}. Restore the file, or choose another run_dir for a new run."
    )


def _gaps(state: RunState, step: int) -> list[str]:
    missing = sorted(set(range(state.start_step + 1, step + 1)) - state.recorded_steps)
    sentence = f"{state.run.metrics} has no whole line for step {listed(missing, 5)}."
    return [sentence] if missing else []


def _day_of_tokenizing(run: Run) -> str | None:
    inputs = run.stored_inputs()
    for path in [*([Path(inputs.data)] if inputs else []), run.config]:
        with suppress(OSError):
            return date.fromtimestamp(path.stat().st_mtime).isoformat()
    return None


def _can_run(plan: Plan, checked: Checked) -> bool:
    with suppress(InputError):
        check_plan(plan, checked.graph, checked.specs, checked.config.cluster.devices)
        return True
    return False


def _agrees_with_file(plan: Plan, setting: str, graph: Graph) -> bool:
    """A plan file may have been edited under its old name."""
    if setting in NAMED_PLANS:
        return True
    written, left_open = load_user_plan(Path(setting), graph)
    ours = plan.entries()
    return written.order in ((), plan.order) and all(
        ours.get(call, {}).get(name) == value
        for call, entry in written.entries().items()
        for name, value in entry.items()
        if name not in left_open[call]
    )


def _resolved(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _show(value: Any) -> str:
    return "unset" if value is None else spell_value(value)
