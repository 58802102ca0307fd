"""The answers in a checkpoint that are begun, and that later steps will train on.

A rank saves those that it holds, as STEP/CALL/NAME: `samples`, `lengths` and `ended` by answer, and
`tokens` and `logprobs` with the answers end to end. With routing replay so are `experts`, whose
sizes by answer are `record_sizes`. With tools, `logprobs` are only of the sampled tokens, and there
are `sampled`, `episode` and perhaps `prompt`. Each of these has its own NAME_sizes.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from runtime.checkpoint.manifest import FileEntries, describe, sync
from runtime.transport.requests import RolloutId
from search.plan.graph import EPISODE, EXPERTS, PROMPT, SAMPLED

# By output (`Call.outputs`), and then by sample.
Answers = dict[str, dict[int, np.ndarray]]
_PREFIX = "answers-"
# By output, the tensor with each answer's size. Where it is missing, `lengths` stands for it.
_SIZES = {"tokens": "lengths", EXPERTS: "record_sizes"} | {
    output: f"{output}_sizes" for output in ("logprobs", SAMPLED, EPISODE, PROMPT)
}


def holds_answers(file: str) -> bool:
    return file.startswith(_PREFIX)


def write_answers(folder: Path, rank: int, rollouts: Mapping[RolloutId, Answers]) -> FileEntries:
    """Writes one rank's file, if it has any answers."""
    if not rollouts:
        return {}
    tensors = {}
    for key, answers in rollouts.items():
        tensors[f"{key}/samples"] = np.array(list(answers["tokens"]))
        for output, column in answers.items():
            tensors[f"{key}/{output}"] = np.concatenate([*column.values()])
            if output in _SIZES:
                tensors[f"{key}/{_SIZES[output]}"] = np.array([*map(len, column.values())])
    path = folder / f"{_PREFIX}{rank}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    # The library's own writer would turn a full disk into an error without its number.
    path.write_bytes(safetensors.numpy.save(tensors))
    sync(path)
    return {path.name: describe(path)}


def read_answers(path: Path) -> dict[RolloutId, Answers]:
    tensors, rollouts = safetensors.numpy.load(path.read_bytes()), {}
    for key in sorted({name.rpartition("/")[0] for name in tensors}):
        samples, lengths = tensors[f"{key}/samples"].tolist(), tensors[f"{key}/lengths"]
        parts = {"ended": list(tensors[f"{key}/ended"][:, None])}
        for output, sizes in _SIZES.items():
            if (values := tensors.get(f"{key}/{output}")) is not None:
                parts[output] = np.split(
                    values, tensors.get(f"{key}/{sizes}", lengths).cumsum()[:-1]
                )
        step, _, call = key.partition("/")
        rollouts[RolloutId(int(step), call)] = {
            name: dict(zip(samples, each, strict=True)) for name, each in parts.items()
        }
    return rollouts
