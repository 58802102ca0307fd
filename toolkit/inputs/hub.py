"""Fetches a model's files from the Hugging Face hub, so that jobs need no network."""

import re
from enum import IntEnum
from pathlib import Path

from conf.errors import InputError
from conf.log import log
from runtime.data.tokenizer import NAMED_TEMPLATES, TEMPLATE, TOKENIZER_FILES, has_tokenizer
from runtime.model.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from runtime.model.pretrained import WEIGHTS, WEIGHTS_INDEX
from search.plan.model.config import read_json


class Need(IntEnum):
    """Which of a model's files are needed. Each level includes the ones before it."""

    CONFIG = 0
    TOKENIZER = 1
    WEIGHTS = 2


_PATTERNS = {
    Need.CONFIG: ["config.json", ADAPTER_CONFIG],
    Need.TOKENIZER: [*TOKENIZER_FILES, NAMED_TEMPLATES, "generation_config.json", "*.model"],
    Need.WEIGHTS: ["model*.safetensors", WEIGHTS_INDEX],
}
_ADAPTER_PATTERNS = {
    Need.CONFIG: [ADAPTER_CONFIG],
    Need.TOKENIZER: [TEMPLATE, "tokenizer_config.json"],
    Need.WEIGHTS: [ADAPTER_WEIGHTS],
}


def is_hub_name(path: str) -> bool:
    """Whether `path` is OWNER/NAME or OWNER/NAME@REVISION, and no folder here."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", path)) and not Path(path).exists()


def fetch(key: str, name: str, need: Need, *, adapter: bool = False) -> Path:
    """A hub model's folder. The cache comes first, for offline use and to keep a run's revision."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    revision = revision or "main"
    try:
        wanted, holds = (_ADAPTER_PATTERNS, _holds_adapter) if adapter else (_PATTERNS, _holds)
        for file in wanted[Need.CONFIG]:
            config = try_to_load_from_cache(repository, file, revision=revision)
            if isinstance(config, str) and holds(Path(config).parent, need):
                return Path(config).parent
        log.info(f"fetching {name}")
        # The small files come first, so that whole weights mean a whole download.
        for last in sorted({min(need, Need.TOKENIZER), need}):
            patterns = [each for level in Need if level <= last for each in wanted[level]]
            folder = snapshot_download(repository, revision=revision, allow_patterns=patterns)
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(
            f"{key}={name} is not a folder here, and the hub did not give it: {reason}\n"
            "Check the name, and HF_TOKEN if the model is gated. Without internet access, "
            "download it elsewhere and name its folder."
        ) from None
    return Path(folder)


def _holds_adapter(folder: Path, need: Need) -> bool:
    return need < Need.WEIGHTS or (folder / ADAPTER_WEIGHTS).exists()


def _holds(folder: Path, need: Need) -> bool:
    if need >= Need.TOKENIZER and not has_tokenizer(folder):
        return False
    if need < Need.WEIGHTS or (folder / WEIGHTS).exists():
        return True
    if not (folder / WEIGHTS_INDEX).exists():
        return False
    shards = set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())
    return all((folder / name).exists() for name in shards)
