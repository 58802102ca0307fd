"""Reads PEFT's adapter_config.json, and refuses the options that would change the maths."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from conf.convert import convert
from conf.errors import InputError
from runtime.model.peft_files import ADAPTER_CONFIG
from search.plan.model.config import read_json
from search.plan.model.experts import DOWN, GATE_UP
from search.plan.model.lora import Lora, matches, shortest_targets
from search.plan.model.spec import ModelSpec, in_layer

# These describe the file, or how its values were once drawn.
_HARMLESS = {
    *("auto_mapping", "peft_type", "peft_version", "runtime_config", "task_type"),
    *("ensure_weight_tying", "fan_in_fan_out", "layers_pattern", "megatron_core"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("inference_mode", "qalora_group_size"),
}
# Any option that is not listed must be off, so that one of a later PEFT is refused too. The other
# ways to initialize, such as PiSSA, change the base.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_MERGE = "Merge it into its base with PEFT's merge_and_unload, and name the merged model."
# PEFT lists all three for any classifier.
_SCORE_HEADS = {"score", "classifier", "pre_classifier"}


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    """The options that are read, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    lora_dropout: float = 0
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    modules_to_save: list[str] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    @staticmethod
    def read(folder: Path) -> "PeftConfig":
        values = read_json(path := folder / ADAPTER_CONFIG)
        if values.get("peft_type") != "LORA":
            raise _unsupported(path, "peft_type", values.get("peft_type"))
        known = {
            each.name: values.pop(each.name) for each in fields(PeftConfig) if each.name in values
        }
        for name in sorted(values.keys() - _HARMLESS):
            if values[name] and values[name] not in _SUPPORTED.get(name, ()):
                raise _unsupported(path, name, values[name])
        config: PeftConfig = convert(known, PeftConfig, file=path)
        if not _SCORE_HEADS.issuperset(config.modules_to_save or ()):
            raise _unsupported(path, "modules_to_save", config.modules_to_save)
        if config.r < 1 or not 0 < config.lora_alpha < math.inf:
            raise InputError(f"{path}: r and lora_alpha must be above 0.")
        return config

    @property
    def base(self) -> str | None:
        name = self.base_model_name_or_path
        pinned = name and self.revision and not Path(name).exists()
        return f"{name}@{self.revision}" if pinned else name

    def other_base(self, path: str) -> str:
        """A sentence for an adapter that does not fit, if it names another base than `path`."""
        if not self.base or Path(self.base).resolve() == Path(path).resolve():
            return ""
        return f"\nThe adapter was made for {self.base}, and its base here is {path}."

    def lora(self, base: ModelSpec) -> Lora:
        """The same adapter in this project's terms. Targets that name nothing raise ValueError."""
        given = _as_list(self.target_modules)
        layers = _as_list(self.layers_to_transform)
        chosen = {
            module
            for module in set(base.modules) - _only_parameters(base)
            if any(matches(each, module) for each in given)
            and not any(matches(each, module) for each in _as_list(self.exclude_modules))
            and (not layers or int(re.findall(r"\d+", module)[0]) in layers)
        }
        chosen |= self._parameters(base)
        if not chosen:
            raise ValueError(f"target_modules={given} names no linear layer of the base.")
        chosen |= self._doubled(base, chosen)
        # rsLoRA divides alpha by the square root of the rank.
        alpha = self.lora_alpha * (math.sqrt(self.r) if self.use_rslora else 1)
        return Lora(rank=self.r, alpha=alpha, targets=shortest_targets(chosen, base.modules))

    def _parameters(self, base: ModelSpec) -> set[str]:
        """The modules whose weights `target_parameters` names. No other option narrows these."""
        endings = tuple(f".{each}" for each in self.target_parameters or ())
        return {
            in_layer(n, module)
            for n, layer in enumerate(base.layers)
            for sublayer in layer
            for module, weight in sublayer.projections.items()
            if f".{in_layer(n, weight.name)}".endswith(endings)
        }

    def _doubled(self, base: ModelSpec, chosen: set[str]) -> set[str]:
        """The experts' gate and up projections, where their fused weight has twice the rank.

        PEFT writes that by `rank_pattern` and `alpha_pattern`. Any other use of them is refused.
        """
        halves = {
            in_layer(n, GATE_UP): {in_layer(n, each) for each in mlp.unfused_targets[:2]}
            for n, mlp in base.routed.items()
        }
        found: set[str] = set()
        for module in sorted(chosen):
            rank = _by_pattern(self.rank_pattern, module, self.r)
            alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
            shares = rank / self.r, alpha / self.lora_alpha
            if shares == (2, 2) and module in halves and not self.use_rslora:
                found |= halves[module]
            elif shares != (1, 1):
                raise ValueError(
                    f"rank_pattern and alpha_pattern give {module} a rank or a scale of its own, "
                    f"which is not supported. {_MERGE}"
                )
        return found


def _only_parameters(base: ModelSpec) -> set[str]:
    """The fused weights that `target_modules` misses: it knows experts by their unfused names."""
    return {
        in_layer(n, module)
        for n, experts in base.routed.items()
        for module in {GATE_UP, DOWN}.difference(experts.unfused_targets)
    }


def _by_pattern(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """The value of the first regex that matches the end of the module's name."""
    for pattern, value in (patterns or {}).items():
        if matches(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _unsupported(path: Path, name: str, value: object) -> InputError:
    return InputError(
        f"{path}: {name}={value} is not supported, only a plain LoRA adapter. {_MERGE}"
    )
