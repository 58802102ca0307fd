"""The launch's check of a model's files against its spec, and of whether a tied head is tied."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np

from conf.errors import InputError
from runtime.model.peft_files import ADAPTER_CONFIG
from runtime.model.pretrained import WEIGHTS, WEIGHTS_INDEX, Pretrained, has_weights
from runtime.model.tensor_reader import FLOATS, StoredTensor
from search.plan.model.ends import LM_HEAD, SCORE_HEAD
from search.plan.model.spec import ModelSpec, affects_results
from search.plan.shards import shard

_COMPARED_AT_ONCE = 1 << 22


def check_weights(key: str, folder: Path, spec: ModelSpec, *, may_lack_head: bool) -> None:
    """`may_lack_head` is for a model that learns its scores, and starts from a head of zeros."""
    with _checking(key, folder) as files:
        _check_head(files, spec, may_lack_head)
        stored, pieces = set(files.weight_map), shard(spec)
        if spec.tied and spec.embedding.table.stored_as.alias in stored:
            stored.add(spec.embedding.table.name)
        placed = {name: piece for piece in pieces for name in files.form(piece)}
        needed = [name for name, piece in placed.items() if not piece.param.stored_as.optional]
        if missing := [name for name in needed if name not in stored]:
            more = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
            raise InputError(f"{folder} lacks {missing[0]}{more}, which config.json implies.")
        for piece in pieces:
            files.find(piece)
        for name in filter(affects_results, sorted(stored - placed.keys())):
            raise InputError(
                f"{folder} holds {name}, for which config.json has no place. "
                "Running without it would give wrong results."
            )


def has_own_head(key: str, folder: Path, spec: ModelSpec) -> bool:
    """Whether the files hold both a head and an embedding, and these differ."""
    with _checking(key, folder) as files:
        names = LM_HEAD, spec.embedding.table.name
        if not all(name in files.weight_map for name in names):
            return False
        head, table = map(files.tensor, names)
        if head.shape != table.shape or not {head.dtype, table.dtype} <= FLOATS.keys():
            return True
        return not all(map(np.array_equal, _flat_chunks(head), _flat_chunks(table)))


def _flat_chunks(stored: StoredTensor) -> Iterator[np.ndarray]:
    size = prod(stored.shape)
    for start in range(0, size, _COMPARED_AT_ONCE):
        chunk = np.empty(min(_COMPARED_AT_ONCE, size - start), FLOATS[stored.dtype])
        stored.read_into(chunk, start)
        yield (chunk.astype("<u4") << 16).view("<f4") if stored.dtype == "BF16" else chunk


def _check_head(files: Pretrained, spec: ModelSpec, may_lack: bool) -> None:
    if not spec.scores:
        if SCORE_HEAD in files.weight_map and LM_HEAD not in files.weight_map:
            raise InputError(
                f"{files.folder} is a classifier: it has {SCORE_HEAD} and gives scores, not text. "
                "Use it as models.reward.path or models.critic.path."
            )
    elif SCORE_HEAD not in files.weight_map:
        if not may_lack:
            raise InputError(
                f"{files.folder} has no {SCORE_HEAD}, so its scores would mean nothing. Name a "
                "sequence classifier with one label, or train one from it with algorithm=rm."
            )
    elif (labels := files.tensor(SCORE_HEAD).shape[0]) != 1:
        raise InputError(
            f"{files.folder} has {labels} labels, and a score needs one. To reward one label's "
            "probability, use reward.fn=classifier:MODEL:LABEL."
        )


@contextmanager
def _checking(key: str, folder: Path) -> Iterator[Pretrained]:
    """The folder's files, all there and sound. Any fault in the block is laid to the config key."""
    try:
        if not has_weights(folder):
            advice = _advice(key, folder)
            raise InputError(f"{folder} has no {WEIGHTS} or {WEIGHTS_INDEX}. {advice}")
        files = Pretrained(folder)
        for name, file in files.weight_map.items():
            if not (folder / file).exists():
                raise InputError(f"{WEIGHTS_INDEX} names {file}, which is not in {folder}.")
            files.tensor(name)
        yield files
    except OSError as error:
        raise InputError(f"{key}: {folder} cannot be read: {error}") from None
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _advice(key: str, folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        role = key.removesuffix("path")
        return f"It is a LoRA adapter: name it as {role}lora_path, and its base as {key}."
    if any(any(folder.glob(pattern)) for pattern in ("*.bin", "*.pt", "*.pth")):
        return (
            "Its .bin or .pt files are pickles, which can run code and are never opened. "
            "If you trust them, load the model in transformers and call save_pretrained."
        )
    return f"For a benchmark, set {key.removesuffix('path')}random_weights=true."
