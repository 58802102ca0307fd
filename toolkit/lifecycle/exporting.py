"""Exports any kept checkpoint of a run, in this process, by the code that a job exports with."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from conf.convert import convert
from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from runtime.checkpoint.contents import CheckpointReader
from runtime.checkpoint.export import Export
from runtime.checkpoint.manifest import Manifest, describe, published, write_manifest
from runtime.data.chat import template_text
from runtime.data.tokenizer import TEMPLATE
from runtime.model.peft_files import ADAPTER_SUFFIX
from search.plan.graph_config import build_graph
from toolkit.inputs.hub import Need, is_hub_name
from toolkit.inputs.models import SHAPES, is_shape_name, locate
from toolkit.lifecycle.sources import is_model, lost_base
from toolkit.run_folder.best import best_step
from toolkit.run_folder.checkpoints import kept_steps, link_files, open_checkpoint
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.terminal.output import working


def export_checkpoint(
    run: Run,
    step: str | None,
    to: str | None,
    *,
    dtype: str | None,
    moved_models: Mapping[str, str],
) -> tuple[int, list[Path]]:
    """Returns the step, and each model's folder. They appear only once all are written."""
    manifest = open_checkpoint(folder := _choose_checkpoint(run, step))
    target = Path(to).expanduser().resolve() if to else run.path / "exports" / folder.name
    config = convert(manifest.config, Config) if manifest.config else Config.load(run.config)
    names = [*manifest.updates]
    names += [model + ADAPTER_SUFFIX for model in names if config.models[model].lora_rank]
    _check_target(run, target, names)
    if unknown := sorted(moved_models.keys() - manifest.updates.keys()):
        raise InputError(f"models.{unknown[0]}.path: the run trains no {unknown[0]}.")
    try:
        with _draft_in(target) as draft, working(f"Exporting {folder}"):
            # Beside a running job, the checkpoint may be pruned meanwhile.
            link_files(folder, manifest, held := draft / ".checkpoint", os.symlink)
            write_manifest(held, manifest)
            exports = _exports(run, manifest, config, draft, dtype, moved_models)
            for name, entry in manifest.files.items():
                if describe(held / name) != entry:
                    raise InputError(
                        f"{folder / name} fails its checksum. Choose another step: "
                        + kept_steps(run.checkpoints)
                    )
            saved = CheckpointReader(held)
            for model, export in exports.items():
                export.write_weights(saved.source(model), 0, 1)
                export.publish()
            return manifest.step, [(draft / name).rename(target / name) for name in names]
    except (OSError, InputError) as error:
        if not folder.exists():
            raise InputError(
                f"{folder} was pruned while it was read. Try again; with to= on the run's own "
                "file system, that does no harm."
            ) from None
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{folder} cannot be exported to {target}: {error.strerror}. Nothing was written."
        ) from None


def _choose_checkpoint(run: Run, step: str | None) -> Path:
    if step == "best":
        found, remark = best_step(RunState(run))
        if not found:
            raise InputError(f"step=best: {remark} {kept_steps(run.checkpoints)}")
        log.info(f"The best is {remark}")
        step = str(found.step)
    if step:
        return run.checkpoints / f"step-{int(step)}"
    if not (kept := published(run.checkpoints)):
        raise InputError(f"There is nothing to export: {kept_steps(run.checkpoints)}")
    return kept[0]


def _check_target(run: Run, target: Path, names: list[str]) -> None:
    places = [target / name for name in names]
    for own in (run.export, run.checkpoints):
        if target.is_relative_to(own.resolve()):
            raise InputError(f"{own} is written by the run itself. Choose another to=DIR.")
    for place in filter(os.path.lexists, places):
        if place.is_symlink() or not place.is_dir() or any(place.iterdir()):
            raise InputError(f"{place} exists, and is left as it is. Choose another to=DIR.")


@contextmanager
def _draft_in(target: Path) -> Iterator[Path]:
    """A hidden folder in `target`. At the end it goes, with any new folder that is still empty."""
    new = [folder for folder in (target, *target.parents) if not folder.exists()]
    try:
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".exporting-", dir=target) as draft:
            yield Path(draft)
    finally:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()


def _exports(
    run: Run,
    manifest: Manifest,
    config: Config,
    draft: Path,
    dtype: str | None,
    moved: Mapping[str, str],
) -> dict[str, Export]:
    if dtype:
        config = replace(config, checkpoint=replace(config.checkpoint, export_dtype=dtype))
    origins = {m: _origin(run, manifest, config, m, moved.get(m)) for m in manifest.updates}
    inputs, graph = replace(run.load_inputs(), models=origins), build_graph(config)
    for model in moved:  # An adapter names its base.
        path = moved[model] if is_hub_name(moved[model]) else origins[model]
        now = {model: replace(config.models[model], path=path)}
        config = replace(config, models=config.models | now)
    if config.data.chat_template and not Path(inputs.data, TEMPLATE).exists():
        # The cache, which has the template as the run used it, may be deleted at any time.
        copies = (str(path) for path in run.export.glob(f"[!.]*/{TEMPLATE}"))
        text = template_text(next(copies, config.data.chat_template))
        (draft / TEMPLATE).write_text(text, "utf-8")
        inputs = replace(inputs, data=str(draft))
    specs = {model: inputs.spec(model, scores=graph.scores(model)) for model in origins}
    return {model: Export.of(model, spec, config, inputs, draft) for model, spec in specs.items()}


def _origin(run: Run, manifest: Manifest, config: Config, model: str, moved: str | None) -> str:
    """A folder with the model's config and tokenizer: where it began, or else the run's export."""
    key, inputs = f"models.{model}.path", run.load_inputs()
    named = config.models[model].path or config.models["actor"].path or ""
    folder = SHAPES / named if is_shape_name(named) else Path(inputs.models[model])
    folder = locate(key, moved, Need.WEIGHTS) if moved else folder
    known = manifest.sources or run.load_sources()
    if is_model(known, model, folder, with_weights=model not in inputs.random_weights):
        return str(folder)
    if moved:
        raise InputError(f"{key}={moved} is another model than the run began with.")
    if config.models[model].lora_rank:
        raise lost_base(model, folder, key)
    if (run.export / model / "config.json").exists():
        return str(run.export / model)
    raise InputError(
        f"The {model}'s config and tokenizer come from {folder}, which is gone or has changed. "
        f"Put it back, or say where it is now with {key}=DIR."
    )
