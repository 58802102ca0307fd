"""Writes a model's adapter as PEFT stores one."""

from pathlib import Path
from typing import Any

import torch

from runtime.checkpoint.merge import read_whole
from runtime.checkpoint.tensor_file import write_tensors
from runtime.model.loading import Source
from runtime.model.peft_files import ADAPTER_WEIGHTS, peft_name, trained_slices
from search.plan.model.ends import SCORE_HEAD
from search.plan.model.lora import shortest_targets
from search.plan.model.spec import ModelSpec


def write_adapter(folder: Path, spec: ModelSpec, source: Source) -> None:
    """In fp32, as PEFT keeps adapters, so that a run that starts from it loses nothing."""
    pieces = trained_slices(spec)
    shapes = {peft_name(piece): piece.param.stored_shape for piece in pieces}
    tensors = (read_whole(source, piece) for piece in pieces)
    write_tensors(folder / ADAPTER_WEIGHTS, shapes, torch.float32, tensors)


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
        "target_modules": shortest_targets(spec.adapted_modules, spec.modules),
        "modules_to_save": [SCORE_HEAD.removesuffix(".weight")] if spec.scores else None,
        "inference_mode": True,
    }
