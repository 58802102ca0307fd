"""The answers in a checkpoint that are begun, and that later steps will train on.

A rank saves those that it holds, as STEP/CALL/NAME: `samples`, `lengths` and `ended` by answer, and
`tokens` and `logprobs` with the answers end to end. With routing replay so are `experts`, whose
sizes by answer are `record_sizes`.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from runtime.checkpoint.manifest import FileEntries, describe, sync
from runtime.transport.requests import RolloutId
from search.plan.graph import EXPERTS

# By output (`tokens`, `logprobs`, `ended`, and perhaps `experts`), and then by sample.
Answers = dict[str, dict[int, np.ndarray]]
_PREFIX = "answers-"
_BY_TOKEN = ("tokens", "logprobs")


def holds_answers(file: str) -> bool:
    return file.startswith(_PREFIX)


def write_answers(folder: Path, rank: int, rollouts: Mapping[RolloutId, Answers]) -> FileEntries:
    """Writes one rank's file, if it has any answers."""
    if not rollouts:
        return {}
    tensors = {}
    for key, answers in rollouts.items():
        tensors[f"{key}/samples"] = np.array(list(answers["tokens"]))
        tensors[f"{key}/lengths"] = np.array([len(each) for each in answers["tokens"].values()])
        tensors |= {f"{key}/{n}": np.concatenate([*each.values()]) for n, each in answers.items()}
        if records := answers.get(EXPERTS):
            tensors[f"{key}/record_sizes"] = np.array([len(each) for each in records.values()])
    path = folder / f"{_PREFIX}{rank}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    # The library's own writer would turn a full disk into an error without its number.
    path.write_bytes(safetensors.numpy.save(tensors))
    sync(path)
    return {path.name: describe(path)}


def read_answers(path: Path) -> dict[RolloutId, Answers]:
    tensors, rollouts = safetensors.numpy.load(path.read_bytes()), {}
    for key in sorted({name.rpartition("/")[0] for name in tensors}):
        samples, ends = tensors[f"{key}/samples"].tolist(), tensors[f"{key}/lengths"].cumsum()
        parts = {name: np.split(tensors[f"{key}/{name}"], ends[:-1]) for name in _BY_TOKEN}
        parts["ended"] = list(tensors[f"{key}/ended"][:, None])
        if (sizes := tensors.get(f"{key}/record_sizes")) is not None:
            parts[EXPERTS] = np.split(tensors[f"{key}/{EXPERTS}"], sizes.cumsum()[:-1])
        step, _, call = key.partition("/")
        rollouts[RolloutId(int(step), call)] = {
            name: dict(zip(samples, each, strict=True)) for name, each in parts.items()
        }
    return rollouts
