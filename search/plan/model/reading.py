"""Turns a config.json into a spec, through the file in `families/` that its model_type names."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from conf.errors import InputError
from search.plan.model import families
from search.plan.model.config import ModelConfig, read_json
from search.plan.model.spec import ModelSpec

FAMILIES = {
    each.name: importlib.import_module(f"{families.__name__}.{each.name}")
    for each in pkgutil.iter_modules(families.__path__)
}


def read_spec(folder: Path, *, scores: bool = False) -> ModelSpec:
    path = folder / "config.json"
    try:
        return parse_spec(read_json(path), scores=scores)
    except KeyError as error:
        raise InputError(f"{path} lacks {error.args[0]}.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None


def parse_spec(config: dict[str, Any], *, scores: bool = False) -> ModelSpec:
    family = _family(config)
    if config.get("quantization_config"):
        raise ValueError("quantized weights (quantization_config) are not supported.")
    return family.spec(ModelConfig(family.DEFAULTS | config, family.NAME, scores))


def with_family_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json's values, with those that transformers assumes where it is silent."""
    return _family(config).DEFAULTS | config


def _family(config: dict[str, Any]) -> ModuleType:
    model_type = config.get("model_type")
    architecture = (config.get("architectures") or [""])[0]
    if model_type in FAMILIES:
        family = FAMILIES[model_type]
        plain = [f"{family.NAME}For{head}" for head in ("CausalLM", "SequenceClassification")]
        if architecture.lower() in ("", *map(str.lower, plain)):
            return family
        only = " and ".join(plain)
        raise ValueError(f"{architecture} (model_type {model_type}) is not supported, only {only}.")
    keys = _expert_keys(config)
    shared = " with shared experts" * any("shared" in key for key in keys)
    kind = f"a mixture of experts{shared}, of a family that is " * bool(keys)
    *names, last = (family.NAME for family in FAMILIES.values())
    raise ValueError(
        f"{architecture or 'the model'} (model_type {model_type}) is {kind}not supported. "
        f"Reshard runs only {', '.join(names)} and {last} models. docs/architecture.md tells "
        "how to add a family."
    )


def _expert_keys(config: dict[str, Any]) -> list[str]:
    """The keys that are set and speak of experts, also in parts such as `text_config`."""
    parts = [config, *(each for each in config.values() if isinstance(each, dict))]
    return [key for part in parts for key, value in part.items() if "expert" in key and value]
