"""Writes a model's adapter as PEFT stores one."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.checkpoint.merge import read_whole
from runtime.checkpoint.tensor_file import write_tensors
from runtime.model.loading import Source
from runtime.model.peft_files import ADAPTER_WEIGHTS, is_lora_b, peft_forms, trained_slices
from search.plan.model.ends import SCORE_HEAD
from search.plan.model.lora import shortest_targets
from search.plan.model.spec import ModelSpec, in_layer
from search.plan.shards import Slice


def write_adapter(folder: Path, spec: ModelSpec, source: Source) -> None:
    """In fp32, as PEFT keeps adapters, so that a run that starts from it loses nothing."""
    pieces = trained_slices(spec)
    shapes = {name: shape for piece in pieces for name, shape in next(peft_forms(piece)).items()}
    tensors = (_as_stored(piece, read_whole(source, piece)) for piece in pieces)
    write_tensors(folder / ADAPTER_WEIGHTS, shapes, torch.float32, tensors)


def _as_stored(piece: Slice, whole: Tensor) -> Tensor:
    """PEFT holds the experts' B as [outputs, rank, experts]."""
    return whole.permute(1, 2, 0) if whole.dim() == 3 and is_lora_b(piece) else whole


def adapter_config(spec: ModelSpec, base: str) -> dict[str, Any]:
    """Only options that PEFT has long had. `base` is a folder, or NAME[@REVISION] on the hub."""
    name, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    alpha = spec.adapters.alpha
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.scores else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": spec.adapters.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        **_targets(spec),
        "modules_to_save": [SCORE_HEAD.removesuffix(".weight")] if spec.scores else None,
        "inference_mode": True,
    }


def _targets(spec: ModelSpec) -> dict[str, Any]:
    """Routers and experts are no linear modules in transformers, so PEFT takes their parameters."""
    parameters, doubled = {}, []
    for n, mlp in spec.routed.items():
        if mlp.lora:
            for module in mlp.lora.modules:
                parameters[in_layer(n, module)] = in_layer(n, mlp.projections[module].name)
            doubled += [re.escape(in_layer(n, module)) for module in mlp.lora.doubled]
    modules = [each for each in spec.adapted_modules if each not in parameters]
    of_experts = {
        "target_parameters": list(parameters.values()),
        "rank_pattern": dict.fromkeys(doubled, 2 * spec.adapters.rank),
        "alpha_pattern": dict.fromkeys(doubled, 2 * spec.adapters.alpha),
    }
    targets = {"target_modules": shortest_targets(modules, spec.modules)}
    return targets | of_experts if parameters else targets
