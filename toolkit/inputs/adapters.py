"""Completes each model's LoRA keys, so that the config alone says what its adapter is."""

import re
from dataclasses import replace
from pathlib import Path

from conf.errors import InputError, warn
from conf.schema import Config
from conf.sections import Model
from runtime.data.tokenizer import TEMPLATE
from runtime.folder import Inputs
from runtime.model.peft_files import ADAPTER_CONFIG, RANDOM_BASE
from runtime.model.pretrained import has_weights
from search.plan.graph import Graph
from search.plan.model.config import read_json
from search.plan.model.lora import ALL_LINEAR, DEFAULT_ALPHA
from search.plan.model.reading import read_spec
from toolkit.inputs.hub import Need, fetch, is_hub_name
from toolkit.inputs.models import (
    SHAPES,
    FoundModel,
    is_shape_name,
    locate,
    locate_adapter,
    lora_of,
    with_lora,
)
from toolkit.inputs.peft_config import PeftConfig


def with_adapters(config: Config, graph: Graph) -> Config:
    """Where `path` named an adapter, it now names the base, and `lora_path` the adapter."""
    models = dict(config.models)
    # The actor comes first: a model without a path has the actor's base.
    borrowed = any(models[role].path in (None, models["actor"].path) for role in graph.roles)
    for role in dict.fromkeys([*["actor"] * borrowed, *graph.roles]):
        model = _with_plain_targets(role, models[role])
        if model.path and _is_adapter(f"models.{role}.path", model.path):
            if model.lora_path:
                raise InputError(
                    f"models.{role}.path={model.path} is an adapter, and so is lora_path. With "
                    "both keys, path names the base."
                )
            model = _with_peft_keys(role, replace(model, path=None, lora_path=model.path), "path")
        elif model.lora_path:
            model = _with_peft_keys(role, model, "lora_path")
        elif model.lora_rank and role in graph.roles and not _may_train(config, graph, role):
            raise InputError(
                f"models.{role}.lora_rank is set, and {graph.name} does not train that model. "
                "Leave it out. A frozen model gets an adapter by naming one as its path."
            )
        if model.lora_rank:
            model = replace(model, lora_alpha=model.lora_alpha or DEFAULT_ALPHA)
        models[role] = model
    return replace(config, models=models)


def warn_of_adapters(config: Config, graph: Graph, models: dict[str, FoundModel]) -> None:
    """Tells where a run that starts from a PEFT adapter differs from what made the adapter."""
    for role, model in models.items():
        if not model.adapter:
            if (model.folder / ADAPTER_CONFIG).exists():
                warn(
                    f"{model.key}: {model.folder} holds a whole model and an adapter, which is "
                    f"not used. To use it, also name that folder as models.{role}.lora_path."
                )
            continue
        # By no key: the user may have named it as `path`.
        name, trains = f"{role}'s adapter", role in graph.trained
        if trains and (dropout := PeftConfig.read(model.adapter).lora_dropout):
            warn(f"The {name} has lora_dropout={dropout}, and trains on without dropout.")
        if trains and any(c.base_only and c.model == role for c in graph.calls.values()):
            warn(
                "The reference is the base without the adapter. To stay near the adapter's "
                f"policy instead, set models.ref.path={config.models[role].lora_path}."
            )
        own, bases = _template(model.adapter), _template(model.folder)
        if role == graph.main_model and own and own != bases and not config.data.chat_template:
            warn(
                f"The tokenizer and the chat template are the base's, and the {name} has "
                f"another template. To use it, set data.chat_template={model.adapter / TEMPLATE}."
            )


def check_random_bases(config: Config, inputs: Inputs) -> None:
    """Refuses an adapter that was trained on other random weights than this run draws."""
    ours = config.seed if inputs.weights_seed is None else inputs.weights_seed
    for role, folder in inputs.adapters.items():
        if not (path := Path(folder, RANDOM_BASE)).exists():
            continue
        seed = read_json(path).get("seed")
        keys = [f"seed={seed}"] * (seed != ours)
        keys += [f"models.{role}.random_weights=true"] * (role not in inputs.random_weights)
        if keys:
            raise InputError(
                f"{folder} was trained on the random weights of seed {seed}, and this run would "
                f"give it another base. Set {' '.join(keys)}, or name the merged export instead."
            )


def _template(folder: Path) -> str | None:
    if (path := folder / TEMPLATE).exists():
        return path.read_text("utf-8")
    path = folder / "tokenizer_config.json"
    return read_json(path).get("chat_template") if path.exists() else None


def _may_train(config: Config, graph: Graph, role: str) -> bool:
    """Whether this run trains it, or another may have, whose checkpoint or command this has."""
    return role in graph.trained or not config.train.steps or bool(config.from_checkpoint)


def _with_plain_targets(role: str, model: Model) -> Model:
    """One spelling for each set of targets, so that a resume sees no change where none is."""
    if (given := model.lora_targets) is None:
        return model
    targets = given if isinstance(given, list) else [given]
    if isinstance(given, str) and re.fullmatch(r"[\w.]+(, *[\w.]+)+", given):
        targets = re.split(", *", given)  # A list without its brackets.
    if not targets or not all(isinstance(each, str) and each for each in targets):
        raise InputError(
            f"models.{role}.lora_targets={given} must be {ALL_LINEAR}, a regex, or a list of "
            "names such as [q_proj,v_proj]."
        )
    return replace(model, lora_targets=None if targets == [ALL_LINEAR] else sorted(set(targets)))


def _is_adapter(key: str, path: str) -> bool:
    if is_shape_name(path):
        return False
    on_hub = is_hub_name(path)
    try:
        folder = fetch(key, path, Need.CONFIG) if on_hub else Path(path).expanduser()
    except InputError:  # The check of the models tells of it, in its turn.
        return False
    whole = (folder / "config.json").exists() and (on_hub or has_weights(folder))
    return (folder / ADAPTER_CONFIG).exists() and not whole


def _with_peft_keys(role: str, model: Model, named_by: str) -> Model:
    """The model with the base, rank, alpha and targets of its `lora_path`."""
    prefix = f"models.{role}"
    given = f"{prefix}.{named_by}={model.lora_path}"
    peft = PeftConfig.read(
        locate_adapter(f"{prefix}.{named_by}", str(model.lora_path), Need.CONFIG)
    )
    advice = f"Name the base as {prefix}.path, and the adapter as {prefix}.lora_path."
    if not (path := model.path or peft.base):
        raise InputError(f"{given} is an adapter that does not name its base. {advice}")
    key = f"{prefix}.path" if model.path else "base_model_name_or_path"
    try:
        folder = SHAPES / path if is_shape_name(path) else locate(key, path, Need.CONFIG)
    except InputError as error:
        if model.path:
            raise
        raise InputError(f"{given} is an adapter, and its {error}\n{advice}") from None
    base = read_spec(folder)
    try:
        theirs = peft.lora(base)
    except ValueError as error:
        raise InputError(f"{given}: {error}{peft.other_base(path)}") from None
    found = replace(
        model,
        path=path,
        lora_rank=theirs.rank,
        lora_alpha=theirs.alpha,
        lora_targets=sorted(theirs.targets),
    )
    spec = base.with_lora(theirs)
    for name in ("lora_rank", "lora_alpha", "lora_targets"):
        own = getattr(model, name)
        if own and with_lora(base, role, lora_of(replace(found, **{name: own}))) != spec:
            raise InputError(
                f"{prefix}.{name}={own}, and {given} has {getattr(found, name)}. "
                "Leave the key out. For a new adapter, start from the merged model."
            )
    return found
