"""Finds each of a graph's models: a folder, a hub name or a built-in shape."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import conf
from conf.errors import InputError, suggestion, warn
from conf.schema import Config
from conf.sections import Model
from runtime.data.tokenizer import Tokenizer, has_tokenizer
from runtime.model.peft_files import ADAPTER_CONFIG, AdapterFile
from runtime.model.weight_check import check_weights, has_own_head
from search.plan.graph import Graph, Kind
from search.plan.graph_config import build_graph
from search.plan.model.lora import ALL_LINEAR, DEFAULT_ALPHA, Lora
from search.plan.model.reading import read_spec
from search.plan.model.spec import ModelSpec
from search.plan.shards import shard
from toolkit.inputs.hub import Need, fetch, is_hub_name
from toolkit.inputs.peft_config import PeftConfig

SHAPES = Path(conf.__file__).parent / "shapes"
TINY = "tiny"
# The shapes that have a tokenizer, and run as they are, with random weights.
TINY_MODELS = (TINY, "tiny-moe")


@dataclass(frozen=True, kw_only=True)
class FoundModel:
    # The config key that named it, for messages.
    key: str
    folder: Path
    spec: ModelSpec
    random_weights: bool
    # Its config ties the head to the embedding, but its files hold another head.
    untied: bool = False
    lora: Lora | None = None
    # The folder of a PEFT adapter that it starts from.
    adapter: Path | None = None


def shape_names() -> list[str]:
    return sorted(path.parent.name for path in SHAPES.glob("*/config.json"))


def is_shape_name(path: str) -> bool:
    return path in shape_names() and not (Path(path) / "config.json").exists()


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """On a shared file system, a path is often in a folder that the user may not enter."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        ) from None


@explaining_os_errors()
def find_specs(config: Config) -> dict[str, ModelSpec]:
    """Reads only each model's config.json."""
    graph = build_graph(config)
    specs = {name: find_model(config, name, Need.CONFIG).spec for name in graph.models}
    _check_routing(config, graph, specs)
    return specs


def _check_routing(config: Config, graph: Graph, specs: dict[str, ModelSpec]) -> None:
    for call in graph.calls.values():
        if call.records and call.model and not specs[call.model].experts:
            raise InputError(
                f"generation.routing_replay needs a mixture of experts, and the {call.model} is "
                "dense. Set it to false."
            )
    trained = [specs[model] for model in graph.trained]
    if config.train.router_aux_loss_coef and trained and not any(each.experts for each in trained):
        raise InputError(
            "train.router_aux_loss_coef needs a mixture of experts, and the "
            f"{' and the '.join(graph.trained)} {'is' if len(trained) == 1 else 'are'} dense. "
            "Set it to 0."
        )


def find_model(config: Config, name: str, need: Need) -> FoundModel:
    """A model that has no path of its own starts from the actor's, without any adapter."""
    own = config.models[name]
    source = name if own.path else "actor"
    model = config.models[source]
    key, path = f"models.{source}.path", model.path or TINY
    random_weights = own.random_weights or model.random_weights
    if is_shape_name(path):
        folder = SHAPES / path
        random_weights |= path in TINY_MODELS
        if need is Need.WEIGHTS and not random_weights:
            raise InputError(
                f"{key}={path} is a built-in shape, with no weights. Name a folder or a hub "
                f"model, or set models.{source}.random_weights=true for a benchmark."
            )
    else:
        folder = locate(key, path, min(need, Need.TOKENIZER) if random_weights else need)
    spec = read_spec(folder, scores=build_graph(config).scores(name))
    lora, adapter = lora_of(own), None
    if own.lora_path:
        adapter = locate_adapter(f"models.{name}.lora_path", own.lora_path, need)
    return FoundModel(
        key=key,
        folder=folder,
        spec=with_lora(spec, name, lora),
        random_weights=random_weights,
        lora=lora,
        adapter=adapter,
    )


def lora_of(model: Model) -> Lora | None:
    if not model.lora_rank:
        return None
    targets = model.lora_targets or ALL_LINEAR
    return Lora(
        rank=model.lora_rank,
        alpha=model.lora_alpha or DEFAULT_ALPHA,
        targets=(targets,) if isinstance(targets, str) else tuple(targets),
    )


def with_lora(spec: ModelSpec, role: str, lora: Lora | None) -> ModelSpec:
    try:
        return spec.with_lora(lora) if lora else spec
    except ValueError as error:
        raise InputError(f"models.{role}.lora_targets: {error}") from None


def locate_adapter(key: str, path: str, need: Need) -> Path:
    """A folder in PEFT's format, fetched if `path` is a hub name."""
    on_hub = is_hub_name(path)
    folder = fetch(key, path, need, adapter=True) if on_hub else Path(path).expanduser().absolute()
    if not (folder / ADAPTER_CONFIG).exists():
        raise InputError(f"{key}={path} is no PEFT adapter: it has no {ADAPTER_CONFIG}.")
    return folder


def locate(key: str, path: str, need: Need) -> Path:
    """A folder with a config.json, fetched if `path` is a hub name."""
    folder = fetch(key, path, need) if is_hub_name(path) else Path(path).expanduser().absolute()
    if folder.name == "config.json" and folder.is_file():
        folder = folder.parent
    inside = [*folder.glob("*/config.json"), *folder.glob("*/*/config.json")]
    step = re.fullmatch(r"(.*)/checkpoints/step-(\d+)(/\w+)?", str(folder))
    if step and not inside and not any(folder.glob("*config.json")):
        raise InputError(
            f"{key}={path} is a checkpoint's path, and no model's. For the model, run `python -m "
            f"toolkit.export {shlex.quote(step[1])} step={step[2]}` and name what it writes. To "
            f"train on with the optimizer's state, set from_checkpoint={step[1]}/checkpoints/"
            f"step-{step[2]} instead."
        )
    if not folder.is_dir():
        raise InputError(
            f"{key}={path} is not a folder, a hub name (OWNER/NAME) or a built-in shape."
            + suggestion(folder.name.lower(), shape_names())
        )
    if (folder / "config.json").exists():
        return folder
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{key}={path} is a LoRA adapter, where a whole model is needed. Name its base, or "
            "the two merged."
        )
    hint = f" Did you mean {inside[0].parent}?" if inside else ""
    raise InputError(f"{key}={path} has no config.json.{hint}")


def check_models(
    config: Config, graph: Graph, keep_tied: Collection[str] = ()
) -> dict[str, FoundModel]:
    """Fetch the models, and check their weights. A run has used those in `keep_tied` as tied."""
    specs = find_specs(config)  # A wrong architecture is refused before any large download.
    models = {name: find_model(config, name, Need.WEIGHTS) for name in specs}
    own_head = cache(has_own_head)  # The reference is often the actor's folder.
    for name, model in models.items():
        has_head = _check_adapter(name, model, config.models[name].path or TINY)
        if model.random_weights:
            continue
        if model.spec.tied and own_head(model.key, model.folder, model.spec):
            differ = "config.json ties the head to the embedding, but the two differ in its files"
            if name in keep_tied:
                warn(f"{model.key}: {differ}. This run began with them tied, and keeps that.")
            else:
                warn(f"{model.key}: {differ}. They stay apart, as in transformers.")
                spec = model.spec.with_head(tied=False)
                model = models[name] = replace(model, spec=spec, untied=True)
        may_lack_head = has_head or name in graph.trained
        check_weights(model.key, model.folder, model.spec.base, may_lack_head=may_lack_head)
    follows = config.train.ref_ema and "ref" in models
    if follows and _tensors(models["ref"]) != _tensors(models["actor"]):
        raise InputError(
            f"train.ref_ema averages the actor into the reference, and {models['ref'].key} has "
            "tensors of other sizes. Unset one of the two keys."
        )
    return models


def _check_adapter(name: str, model: FoundModel, base: str) -> bool:
    """Returns whether the model starts from an adapter that has a score head."""
    if not model.adapter:
        return False
    try:
        file = AdapterFile(model.adapter)
        file.check(model.spec)
    except InputError as error:
        other = PeftConfig.read(model.adapter).other_base(base)
        raise InputError(f"The {name}'s adapter: {error}{other}") from None
    return file.has_head(model.spec)


def _tensors(model: FoundModel) -> dict[str, tuple[int, ...]]:
    return {each.name: each.shape for each in shard(model.spec)}


def check_vocabularies(
    graph: Graph, models: dict[str, FoundModel], tokenizer: Tokenizer | None, end_tokens: list[int]
) -> int | None:
    """Each model needs a row for every token, and may have any padding beyond them.

    Returns the number of tokens, if the run samples and so must leave some padding out.
    """
    main = models[graph.main_model]
    used = main.spec.vocab
    if tokenizer:
        used = min(used, 1 + max([*tokenizer.backend.get_vocab().values(), *end_tokens]))
    for name, model in models.items():
        if tokenizer and has_tokenizer(model.folder):
            fits = model.spec.vocab >= used
        else:  # Only the sizes can tell that the tokens are the same.
            spare = model.spec.vocab - main.spec.vocab
            fits = spare == 0 or (spare > 0 and model.spec.scores)
        if not fits and name not in ("reward", *graph.reward_models.values()):
            raise vocabulary_error(model, main)
    padded = any(each.spec.vocab > used for each in models.values() if not each.spec.scores)
    return used if graph.has(Kind.GENERATE) and padded else None


def vocabulary_error(model: FoundModel, main: FoundModel) -> InputError:
    return InputError(
        f"{model.key} has a vocabulary of {model.spec.vocab:,} tokens and {main.key} has "
        f"{main.spec.vocab:,}. They read the same tokens, so choose models with one vocabulary."
    )
