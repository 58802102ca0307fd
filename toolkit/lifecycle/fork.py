"""Starts a run from another run's checkpoint: checks that it fits, and takes hold of its files."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from conf.errors import InputError
from conf.schema import Config
from conf.sections import LORA_KEYS
from runtime.checkpoint.manifest import remove, sync, write_manifest
from runtime.checkpoint.start import START
from runtime.data.builtin import LETTERS
from toolkit.inputs.check import Checked
from toolkit.inputs.models import lora_of, with_lora
from toolkit.lifecycle import sources
from toolkit.lifecycle.resume import changed_keys, fixed_changes
from toolkit.run_folder.checkpoints import link_files
from toolkit.run_folder.origin import Origin, find_origin
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.terminal.text import spell_value

_DEFAULT_ALGORITHM = "ppo"


def check_no_fallback(config: Config, *, names_algorithm: bool) -> None:
    """Refuses to train a fork by defaults that nobody chose, where its source had others."""
    run = Run(config.run_dir) if config.run_dir else None
    if not (config.train.steps and (origin := find_origin(config, run))):
        return
    source, lacking = origin.config, {}
    ours, theirs = config.algorithm["name"], source.algorithm["name"]
    if not names_algorithm and ours == _DEFAULT_ALGORITHM != theirs:
        lacking["algorithm"] = theirs
    if not config.data.path and source.data.path != LETTERS:
        lacking["data.path"] = spell_value(source.data.path)
    if lacking:
        folder = shlex.quote(str(Path(str(config.from_checkpoint)).expanduser().parent.parent))
        raise InputError(
            f"This fork sets no {' and no '.join(lacking)}, and its source had "
            f"{' and '.join(lacking.values())}. from_checkpoint brings the weights, not the "
            f"settings: add `--resume {folder}` to keep those, or set {' and '.join(lacking)}."
        )


def check_fork(checked: Checked, run: Run) -> Checked:
    """Refuses a fork that does not fit its checkpoint. One that fits keeps its random weights."""
    config, state = checked.config, RunState(run)
    if not config.from_checkpoint:
        return checked
    if origin := find_origin(config, run):
        _check_fits(checked, origin)
        seed = origin.manifest.sources.get(sources.WEIGHTS_SEED, origin.config.seed)
    elif state.config and state.config.from_checkpoint != config.from_checkpoint:
        raise InputError(
            f"{run.path} has trained to step {state.saved_step}, and did not start from "
            f"{config.from_checkpoint}. from_checkpoint needs a new run_dir."
        )
    else:
        stored = state.manifest.sources if state.manifest else run.load_sources()
        seed = stored.get(sources.WEIGHTS_SEED, config.seed)
    return replace(checked, inputs=replace(checked.inputs, weights_seed=int(seed)))


def describe_fork(checked: Checked, run: Run) -> list[str]:
    """The lines that tell where a fork starts, and how it differs from its source."""
    config, graph = checked.config, checked.graph
    if not (origin := find_origin(config, run)):
        return []
    if not config.train.steps:
        return [f"Evaluating {config.from_checkpoint}."]
    changes, manifest = _changes(checked, origin), origin.manifest
    if "algorithm.name" in changes:  # Its options and calls would fill the screen.
        changes = {n: text for n, text in changes.items() if n.split(".")[0] != "algorithm"}
        changes["algorithm"] = f"algorithm: {origin.config.algorithm['name']} -> {graph.name}"
    notes = [f"changed {text}" for text in changes.values()]
    notes += [
        f"The checkpoint has no {model}, which starts from {checked.inputs.models[model]}."
        for model in graph.roles
        if model in graph.trained.keys() - manifest.updates.keys()
        or (model == "ref" and "models.ref.path" not in manifest.sources)
    ]
    notes += [
        f"The {model} goes on with its source's LoRA adapter, of rank {lora.rank}. To train all "
        "its weights, start from the merged export instead."
        for model, lora in checked.inputs.lora.items()
        if model in graph.trained.keys() & manifest.updates.keys()
    ]
    if manifest.begun and not _has_same_rows(checked, origin):
        notes.append("The answers that were begun for later steps are dropped and sampled anew.")
    elif dropped := manifest.dropped_answers(config):
        notes.append(dropped)
    first = f"Starting at step {manifest.step + 1}, from {config.from_checkpoint}."
    return [first, *(f"  {note}" for note in notes)]


def take_start(checked: Checked, run: Run) -> None:
    """Gives a fork its own `checkpoints/start`, so that it no longer needs its source."""
    if not (origin := find_origin(checked.config, run)):
        return
    manifest = origin.manifest
    if not (checked.config.train.steps and _has_same_rows(checked, origin)):
        manifest = replace(manifest, begun={})
    if origin.folder == (start := run.checkpoints / START):
        write_manifest(start, manifest)
        return
    shutil.rmtree(draft := run.checkpoints / f".draft-{START}", ignore_errors=True)
    try:
        link_files(origin.folder, manifest, draft, _copy)
        write_manifest(draft, manifest)
        remove(start)
        draft.rename(start)
    except OSError as error:
        raise InputError(
            f"{origin.folder} cannot be copied to {run.checkpoints}: {error.strerror}."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check_fits(checked: Checked, origin: Origin) -> None:
    config, graph, manifest = checked.config, checked.graph, origin.manifest
    given = f"from_checkpoint={config.from_checkpoint}"
    if graph.main_model not in manifest.updates:
        raise InputError(
            f"{given} holds the {' and the '.join(manifest.updates)}, and {graph.name} trains the "
            f"{graph.main_model}. Choose the source's algorithm, {origin.config.algorithm['name']}."
        )
    other = sources.replaced(manifest.sources, sources.sources_of(config, checked.inputs))
    for model in (m for m in graph.roles if m in (*manifest.updates, *manifest.layouts, "ref")):
        key, theirs = f"models.{model}.path", origin.config.models
        if key in other or config.head(model) != origin.config.head(model):
            raise InputError(
                f"{key}: {checked.inputs.models[model]} is another model than {given} began with, "
                f"{theirs[model].path or theirs['actor'].path or 'tiny'}. Name that one."
            )
        if key in manifest.sources:
            _check_same_lora(checked, origin, model, f"models.{model}.lora_path" in other)


def _check_same_lora(checked: Checked, origin: Origin, model: str, other_start: bool) -> None:
    """A checkpoint holds either an adapter or all weights, and a run goes on with just those."""
    ours, theirs = checked.config.models[model], origin.config.models[model]
    # A reference that is another model's base has no spec of its own, and no adapter.
    spec, given = checked.specs.get(model), f"from_checkpoint={checked.config.from_checkpoint}"
    # The checkpoint's values take the place of a trained adapter's first ones.
    other_start &= model not in origin.manifest.updates
    if other_start or (spec and with_lora(spec.base, model, lora_of(theirs)) != spec):
        names = [n for n in LORA_KEYS if getattr(ours, n) != getattr(theirs, n)] or ["lora_path"]
        keys = " ".join(f"models.{model}.{n}={spell_value(getattr(theirs, n))}" for n in names)
        raise InputError(
            f"{given} was trained with {keys}, and this launch differs. Set that. To train other "
            "weights, export the checkpoint with toolkit.export, and name the result as "
            f"models.{model}.path."
        )


def _changes(checked: Checked, origin: Origin) -> dict[str, str]:
    changes = changed_keys(origin.config, checked.config)
    return {name: text for name, text in changes.items() if name != "from_checkpoint"}


def _has_same_rows(checked: Checked, origin: Origin) -> bool:
    """Whether later steps have the source's rows and graph, as its begun answers need."""
    now = sources.sources_of(checked.config, checked.inputs)
    same_data = now["data.path"] == origin.manifest.sources.get("data.path")
    return same_data and not fixed_changes(_changes(checked, origin))


def _copy(file: Path, copy: Path) -> None:
    sync(Path(shutil.copyfile(file, copy)))
