"""Fingerprints of what a run reads from outside its folder: data, models and the user's code."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from conf.algorithm_files import function_files
from conf.errors import InputError
from conf.schema import Config
from runtime.data.rows import Rows
from runtime.folder import Inputs
from runtime.model.peft_files import ADAPTER_CONFIG
from runtime.rewards.specs import read_specs
from runtime.tools.specs import tool_files

Sources = dict[str, str]

# These prefix the path of a file that may change. A change is reported.
_FILE = "file:"
_HELD_OUT = "eval.path"
# Of a fork: the seed of any random weights, which is that of the run that it came from.
WEIGHTS_SEED = "weights_seed"
_BESIDE_WEIGHTS = ("tokenizer*.json", "chat_template.*", "generation_config.json")
_TENSOR_OFFSETS = re.compile(rb'"data_offsets":\s*\[\s*(\d+),\s*(\d+)')
_LONGEST_HEADER = 100_000_000


def sources_of(config: Config, inputs: Inputs) -> Sources:
    sources = {"data.path": str(Rows(Path(inputs.data)).fingerprint)}
    if inputs.eval_data:
        sources[_HELD_OUT] = str(Rows(Path(inputs.eval_data)).fingerprint)
    if inputs.weights_seed is not None:
        sources[WEIGHTS_SEED] = str(inputs.weights_seed)
    of_model = cache(_model_fingerprints)
    for name, folder in inputs.models.items():
        whole, tensors = of_model(Path(folder), name not in inputs.random_weights)
        sources |= {f"models.{name}.path": whole, f"models.{name}.tensors": tensors}
    for name, folder in inputs.adapters.items():
        sources[f"models.{name}.lora_path"] = _fingerprints(Path(folder), ADAPTER_CONFIG, True)[1]
    files = _code_files(config)
    for folder in inputs.models.values():
        files |= {path for pattern in _BESIDE_WEIGHTS for path in Path(folder).glob(pattern)}
    for path in sorted(files):
        sources[f"{_FILE}{path}"] = hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    for spec in read_specs(config.reward):
        if spec.kind == "classifier" and Path(spec.source, "config.json").exists():
            sources[f"{_FILE}{spec.source}"] = of_model(Path(spec.source), True)[1]
    return sources


def replaced(before: Sources, now: Sources) -> list[str]:
    """The keys of the data and the models that are not the run's. They may move, not change."""
    found: dict[str, None] = {}
    for name in before | now:
        if name.startswith(("data.", "models.")) and before.get(name) != now.get(name):
            owner, _, kind = name.rpartition(".")
            # Earlier releases stored only the fingerprints named `path`. A model may also come and
            # go with an optional call, but the reward model changes the task.
            always = kind == "path" and owner in ("data", "models.reward")
            if kind == "lora_path":
                if f"{owner}.path" in before.keys() & now.keys():
                    found[name] = None
            elif always or (name in before and name in now):
                found[f"{owner}.path"] = None
    return list(found)


def is_model(known: Sources, name: str, folder: Path, *, with_weights: bool) -> bool:
    """Whether a folder holds the model that a run has under this name."""
    if not os.path.isfile(folder / "config.json"):
        return False
    keys = (f"models.{name}.path", f"models.{name}.tensors")
    found = zip(keys, _model_fingerprints(folder, with_weights), strict=True)
    return all(known.get(key, fingerprint) == fingerprint for key, fingerprint in found)


def lost_base(model: str, folder: Path | str, key: str) -> InputError:
    return InputError(
        f"The checkpoint has only the {model}'s adapter. Its base, {folder}, is gone or has "
        f"changed. Put it back, or say where it is now with {key}=DIR."
    )


def edited(before: Sources, now: Sources) -> list[str]:
    """A sentence on each other source that has changed."""
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    files = [name.removeprefix(_FILE) for name in changed if name.startswith(_FILE)]
    held_out = ["The held-out rows or their tokens have changed."] * (_HELD_OUT in changed)
    return [f"{path} has changed, and is used as it is now." for path in files] + held_out


def _model_fingerprints(folder: Path, with_weights: bool) -> tuple[str, str]:
    return _fingerprints(folder, "config.json", with_weights)


def _fingerprints(folder: Path, config: str, with_weights: bool) -> tuple[str, str]:
    """Two hashes: of 16 samples a file, and of one a tensor. Weights are too large to read."""
    by_file = hashlib.sha256((folder / config).read_bytes())
    by_tensor = by_file.copy()
    for path in sorted(folder.glob("*.safetensors")) if with_weights else []:
        size = path.stat().st_size
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
            for begin, end in _TENSOR_OFFSETS.findall(header):
                middle = 8 + len(header) + (int(begin) + int(end)) // 2
                by_tensor.update(os.pread(file.fileno(), 1 << 13, max(0, middle - (1 << 12))))
            for sample in range(16):
                by_file.update(os.pread(file.fileno(), 1 << 16, size * sample // 16))
    return by_file.hexdigest()[:32], by_tensor.hexdigest()[:32]


def _code_files(config: Config) -> set[Path]:
    """The files of rewards, tools and the algorithm, with those that they import beside them."""
    names = [spec.source for spec in read_specs(config.reward) if spec.kind in ("file", "module")]
    names += tool_files(config.generation)
    roots, waiting = [Path.cwd(), *map(Path, sys.path)], []
    for name in [*names, str(config.algorithm["module"]), *function_files(config.algorithm)]:
        found = (path for root in roots for path in _module_files(root.absolute(), name))
        waiting += [Path(name).absolute()] if name.endswith(".py") else list(found)[:1]
    files: set[Path] = set()
    beside = [(path, path.parent) for path in waiting]
    while beside:
        path, root = beside.pop()
        if path not in files and path.is_file():
            files.add(path)
            beside += [(each, root) for each in _imported_files(path, root)]
    return files


def _imported_files(path: Path, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # Loading the file reports those.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _module_files(root, alias.name)
            elif isinstance(node, ast.ImportFrom):
                start = path.parents[node.level - 1] if node.level else root
                for name in ["", *(alias.name for alias in node.names)]:
                    yield from _module_files(start, f"{node.module or ''}.{name}")


def _module_files(root: Path, module: str) -> list[Path]:
    stem = root.joinpath(*module.split("."))
    return [path for path in (Path(f"{stem}.py"), stem / "__init__.py") if os.path.isfile(path)]
