"""Turns a checkpoint into a folder that transformers loads. The ranks share out its files."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conf.errors import InputError
from conf.schema import Config
from runtime.checkpoint.manifest import FileEntries
from runtime.checkpoint.merge import Merger, file_blocks
from runtime.checkpoint.peft_export import adapter_config, write_adapter
from runtime.checkpoint.tensor_file import write_tensors
from runtime.data.tokenizer import TEMPLATE
from runtime.devices.device import host_empty
from runtime.folder import Inputs
from runtime.model.loading import CHUNK_BYTES, Source
from runtime.model.peft_files import ADAPTER_CONFIG, ADAPTER_SUFFIX, RANDOM_BASE
from runtime.model.pretrained import Pretrained, has_weights
from runtime.model.random_weights import RandomWeights
from search.plan.model.config import read_json
from search.plan.model.reading import with_family_defaults
from search.plan.model.spec import ModelSpec
from search.plan.shards import Shapes, Slice, shard, stored_forms

_FILE_BYTES = 4e9
# The most of one tensor that is held at a time, in fp32.
_BLOCK_BYTES = 256 << 20
# What a model's folder holds for inference, besides its weights and config.json.
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.*",
)


@dataclass(frozen=True, kw_only=True)
class Export:
    """One model's export. It is written as a draft, and published by a rename.

    Under LoRA it is the merged model, and the adapter has a folder of its own beside it.
    """

    spec: ModelSpec
    # The folder that the model started from, and the one to make.
    origin: Path
    target: Path
    dtype: str
    end_tokens: tuple[int, ...] = ()
    # Where it exists, the chat template that the run used in place of the model's own.
    template: Path | None = None
    # Under LoRA: the base as PEFT should look for it, and its seed if it has random weights.
    base_name: str = ""
    base_seed: int | None = None

    @staticmethod
    def of(model: str, spec: ModelSpec, config: Config, inputs: Inputs, to: Path) -> "Export":
        """The export of one of a run's models, as `to/MODEL`."""
        named, seed = config.models[model].path or config.models["actor"].path, inputs.weights_seed
        seed = config.seed if seed is None else seed
        return Export(
            spec=spec,
            origin=Path(inputs.models[model]),
            target=to / model,
            dtype=config.checkpoint.export_dtype or config.dtype,
            end_tokens=tuple(inputs.end_tokens),
            template=Path(inputs.data) / TEMPLATE,
            base_name=named or inputs.models[model],
            base_seed=seed if model in inputs.random_weights else None,
        )

    @property
    def draft(self) -> Path:
        return _draft_of(self.target)

    @property
    def folders(self) -> list[Path]:
        return [self.target, *[self._adapter] * self.spec.has_lora]

    def write_weights(self, source: Source, rank: int, ranks: int) -> FileEntries:
        """Writes this rank's share of the files."""
        written, merger = {}, Merger(self.spec, source) if self.spec.has_lora else None
        if merger and rank == ranks - 1:
            write_adapter(_draft_of(self._adapter), self.spec, source)
        for name, pieces in list(self._files.items())[rank::ranks]:
            shapes = self._tensors(pieces)
            blocks = (block for piece in pieces for block in self._blocks(source, merger, piece))
            dtype = getattr(torch, self.dtype)
            written[name] = write_tensors(self.draft / name, shapes, dtype, blocks)
        return written

    def publish(self) -> None:
        """Adds the config and the tokenizer, and renames. On one rank, once all have written."""
        _copy_companions(self.origin, self.draft)
        if self.template and self.template.exists():
            shutil.copyfile(self.template, self.draft / self.template.name)
        config = read_json(self.origin / "config.json")
        said_tied = with_family_defaults(config).get("tie_word_embeddings")
        config |= dict.fromkeys({"dtype", "torch_dtype"} & config.keys() or ["dtype"], self.dtype)
        if self.spec.scores and "Classification" not in str(config.get("architectures")):
            config |= self._as_classifier(config)
        if said_tied and not (self.spec.tied or self.spec.scores):
            config["tie_word_embeddings"] = False
        if "rope_parameters" in config and self.spec.rope:
            config |= _rope_for_version_4(dict(self.spec.rope.parameters))
        _write_json(self.draft / "config.json", config)
        if (path := self.draft / "tokenizer_config.json").exists():
            _write_json(path, _tokenizer_for_version_4(read_json(path)))
        if len(self._files) > 1:
            places = {
                each: name for name, own in self._files.items() for each in self._tensors(own)
            }
            total = sum(map(self._bytes, shard(self.spec.base)))
            index = {"metadata": {"total_size": total}, "weight_map": places}
            _write_json(self.draft / "model.safetensors.index.json", index)
        if self.spec.has_lora:
            _copy_companions(self.draft, draft := _draft_of(self._adapter))
            _write_json(draft / ADAPTER_CONFIG, adapter_config(self.spec, self.base_name))
            if self.base_seed is not None:
                _write_json(draft / RANDOM_BASE, {"seed": self.base_seed})
        for folder in self.folders:
            replaced = folder.with_name(f".draft-old-{folder.name}")
            if folder.exists():
                folder.rename(replaced)
            _draft_of(folder).rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)

    @property
    def _adapter(self) -> Path:
        return self.target.with_name(self.target.name + ADAPTER_SUFFIX)

    def _blocks(self, source: Source, merger: Merger | None, piece: Slice) -> Iterator[Tensor]:
        """A frozen weight comes from the clean base, since no checkpoint has it."""
        if not merger or piece.param.trainable:
            return _stored_blocks(source, piece)
        if self.base_seed is not None:
            return merger.merged(piece, _stored_blocks(RandomWeights(self.base_seed), piece))
        if not self._source_files:
            raise InputError(f"{self.origin} has lost its weights, which the merged export needs.")
        return merger.merged(piece, file_blocks(self._source_files, piece))

    @cached_property
    def _files(self) -> dict[str, list[Slice]]:
        groups: list[list[Slice]] = [[]]
        for piece in (piece for piece in shard(self.spec) if not piece.param.adapts):
            if groups[-1] and sum(map(self._bytes, [*groups[-1], piece])) > _FILE_BYTES:
                groups.append([])
            groups[-1].append(piece)
        if len(groups) == 1:
            return {"model.safetensors": groups[0]}
        return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}

    def _tensors(self, pieces: list[Slice]) -> Shapes:
        """The tensors that hold these parameters, in the form that the source has them in."""
        source = self._source_files
        forms = (source.form(each) if source else next(stored_forms(each)) for each in pieces)
        return {name: shape for form in forms for name, shape in form.items()}

    @cached_property
    def _source_files(self) -> Pretrained | None:
        """None where they decide nothing: with one form and no LoRA, or with no weights there."""
        has_forms = any(piece.param.stored_as.forms for piece in shard(self.spec))
        needed = has_forms or self.spec.has_lora
        return Pretrained(self.origin) if needed and has_weights(self.origin) else None

    def _bytes(self, piece: Slice) -> int:
        return int(piece.size * getattr(torch, self.dtype).itemsize)

    def _as_classifier(self, config: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {
            "architectures": [f"{self.spec.family}ForSequenceClassification"],
            "id2label": {"0": "LABEL_0"},
            "label2id": {"LABEL_0": 0},
        }
        if config.get("pad_token_id") in (None, *self.end_tokens):
            changes["pad_token_id"] = self._choose_pad_token()
        return changes

    def _choose_pad_token(self) -> int | None:
        """A pad that is no end token: transformers reads a score at the last non-pad token."""
        path = self.draft / "tokenizer.json"
        added = read_json(path).get("added_tokens", []) if path.exists() else []
        spare = [each for each in added if each["special"] and each["id"] not in self.end_tokens]
        pad = max(spare, key=lambda each: "pad" in each["content"].lower(), default=None)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if pad and (path := self.draft / name).exists():
                _write_json(path, read_json(path) | {"pad_token": pad["content"]})
        return pad["id"] if pad else None


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f".draft-{folder.name}")


def _copy_companions(origin: Path, folder: Path) -> None:
    for path in (path for pattern in _COMPANIONS for path in origin.glob(pattern)):
        if path.is_file():
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _rope_for_version_4(rope: dict[str, Any]) -> dict[str, Any]:
    """The older keys: transformers 4 ignores `rope_parameters`, and would take theta=10,000."""
    keys = {"rope_theta": rope.pop("rope_theta")}
    return keys if rope["rope_type"] == "default" else keys | {"rope_scaling": rope}


def _tokenizer_for_version_4(settings: dict[str, Any]) -> dict[str, Any]:
    """The older spellings of two settings, which transformers 4 needs and 5 also reads."""
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _stored_blocks(source: Source, piece: Slice) -> Iterator[Tensor]:
    """A whole parameter as transformers stores it, in consecutive blocks of rows."""
    if not piece.transposed:
        yield from _chunks(source, piece)
        return
    rows, width = piece.shape
    step = max(1, _BLOCK_BYTES // 4 // rows)
    # A stored row is a held column, so each block takes one pass over the parameter.
    for low in range(0, width, step):
        block, done = host_empty(min(step, width - low), rows), 0
        for chunk in _chunks(source, piece):
            block[:, done : done + len(chunk)] = chunk[:, low : low + step].t()
            done += len(chunk)
        yield block


def _chunks(source: Source, piece: Slice) -> Iterator[Tensor]:
    """A parameter as it is held, some rows at a time. Experts count as one tall matrix."""
    width = piece.shape[-1] if piece.shape[1:] else 1
    step = max(1, CHUNK_BYTES // 4 // width) * width
    for start in range(piece.start, piece.stop, step):
        yield source.read(piece, start, min(start + step, piece.stop)).view(-1, width)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
