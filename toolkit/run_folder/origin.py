"""The checkpoint that `from_checkpoint` names, and the settings that a fork takes from it."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from conf.convert import convert
from conf.errors import InputError
from conf.schema import Config
from conf.sections import Model
from runtime.checkpoint.manifest import DamagedError, Manifest, read_manifest
from runtime.checkpoint.start import CAME_FROM, START
from search.plan.graph_config import build_graph
from toolkit.run_folder.checkpoints import kept_steps, open_checkpoint
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState


@dataclass(frozen=True, kw_only=True)
class Origin:
    # Where the files are: in the source, or in the fork's own folder once it has them.
    folder: Path
    # With the source's `config` and `sources`, which the first release did not put there.
    manifest: Manifest
    config: Config


def find_origin(config: Config, run: Run | None) -> Origin | None:
    """What the run will start from. None if it is no fork, or has saved steps of its own."""
    if not config.from_checkpoint or (run and RunState(run).saved_step):
        return None
    origin = _read_origin(Path(config.from_checkpoint).expanduser().resolve(), run)
    # Passes are checked once they have become steps.
    if 0 < config.train.steps <= (step := origin.manifest.step) and not config.train.passes:
        raise InputError(
            f"train.steps={config.train.steps} is not beyond the {step} of from_checkpoint. Steps "
            "count from the source's first, so set more, or 0 to evaluate the checkpoint."
        )
    return origin


def _read_origin(path: Path, run: Run | None) -> Origin:
    with suppress(DamagedError):
        own = run and read_manifest(run.checkpoints / START)
        if run and own and Path(own.sources.get(CAME_FROM, "")).resolve() == path:
            source = convert(own.config, Config)
            return Origin(folder=run.checkpoints / START, manifest=own, config=source)
    if not re.fullmatch(r"step-\d+", path.name):
        near = (path / "checkpoints", path, path.parent)
        found = next((kept_steps(each) for each in near if any(each.glob("step-*"))), "")
        raise InputError(f"from_checkpoint={path} must be RUN_DIR/checkpoints/step-N. {found}")
    manifest, state = open_checkpoint(path), RunState(Run(path.parent.parent))
    trained = convert(manifest.config, Config) if manifest.config else state.launch_config
    sources = manifest.sources or state.run.load_sources()
    if not (trained and sources):
        raise InputError(
            f"{path} does not say which models it is of, and {state.run.path} lacks a whole "
            "config.yaml or sources.json. Restore them."
        )
    sources |= {CAME_FROM: str(path)}
    manifest = replace(manifest, config=asdict(trained), sources=sources, best=None)
    return Origin(folder=path, manifest=manifest, config=trained)


def with_inherited(config: Config, run: Run | None = None) -> Config:
    """A fork's config. Where it names no model, reference or template date, it has its source's."""
    if origin := find_origin(config, run):
        source = origin.config
    elif run and (state := RunState(run)).saved_step and state.config:
        source = state.config
        if not source.from_checkpoint:
            return config
    else:
        return config
    models, graph = dict(config.models), build_graph(config)
    for role in {"actor"} | {"ref", *build_graph(source).updated} & {*graph.roles}:
        own, theirs = models[role], source.models.get(role, Model())
        follows_actor = role != "actor" and theirs.path == source.models["actor"].path
        if not own.path and not follows_actor:
            models[role] = replace(own, path=theirs.path, random_weights=theirs.random_weights)
        if not own.path and role == graph.main_model:  # It takes the actor's keys.
            models[role] = models[role].with_lora_of(config.models["actor"])
        if not own.path:
            models[role] = models[role].with_lora_of(theirs)
    day = config.data.template_date or source.data.template_date
    return replace(
        config,
        models=models,
        data=replace(config.data, template_date=day),
        reward=replace(config.reward, on_none=config.reward.on_none or source.reward.on_none),
    )
