"""A model's tokenizer as transformers would load it, without importing transformers or torch."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from conf.errors import InputError
from runtime.data.cache import cached, digest, file_digest
from runtime.data.source import RowError
from runtime.data.text import TOKENIZER
from search.plan.shape import read_json

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
VOCABULARIES = (TOKENIZER, "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    SETTINGS,
    TEMPLATE,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_PROBE = "a b: The 12 naïve cats,\n  sat."


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    # `bos_token`, `eos_token` and the like, which a chat template may use.
    special: dict[str, str]
    template: str | None
    fingerprint: str

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before a plain text."""
        size, special = self.backend.get_vocab_size(), self.backend.get_added_tokens_decoder()
        words = (self.backend.decode([number]) for number in range(size) if number not in special)
        encoding = self.backend.encode(next((word for word in words if word.isalnum()), ""))
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0)]) if 0 in added else []

    @property
    def end(self) -> int | None:
        name = self.special.get("eos_token")
        return self.backend.token_to_id(name) if name else None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With no tokens added."""
        try:
            return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # An unknown word, where there is no token for those.
            raise RowError(f"the tokenizer cannot read the text: {error}.") from None

    def started(self, tokens: list[int]) -> list[int]:
        """With the start token, unless the text itself wrote it."""
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

    def shorten(self, tokens: list[int], length: int) -> list[int]:
        """Keep the start token and the end of the text."""
        first = self.backend.id_to_token(tokens[0])
        head = int(length > 1 and first == self.special.get("bos_token"))
        return tokens if len(tokens) <= length else tokens[:head] + tokens[head - length :]

    def reads_like(self, other: "Tokenizer") -> bool:
        """Whether ordinary text becomes the same tokens. Spare special tokens may differ."""
        if self.fingerprint == other.fingerprint:
            return True
        mine, theirs = (each.backend.get_vocab(with_added_tokens=False) for each in (self, other))
        try:
            return mine == theirs and self.encode([_PROBE]) == other.encode([_PROBE])
        except RowError:
            return True  # A small word list lacks the probe's words, and the lists are equal.

    def understands(self, other: "Tokenizer") -> bool:
        """Whether all of the other's tokens, special ones too, mean the same here."""
        added = other.backend.get_added_tokens_decoder().items()
        known = all(self.backend.id_to_token(number) == token.content for number, token in added)
        return known and self.start == other.start and self.reads_like(other)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def load_tokenizer(folder: Path, cache: Path) -> Tokenizer:
    """transformers rebuilds most tokenizers by rules of their class, so tokenizer.json alone may
    split text differently. For those, it runs once in a child process and its result is kept."""
    files = {
        name: file_digest(folder / name) for name in TOKENIZER_FILES if (folder / name).exists()
    }
    settings = _settings(folder)
    if TOKENIZER in files and settings.get("tokenizer_class") in _GENERIC_CLASSES:
        tokenizer = _read(folder, settings, digest(files))
        if _needs_no_changes(tokenizer, settings):
            return tokenizer
    family = read_json(folder / "config.json").get("model_type")
    name = digest(files, family, version("transformers"))
    rebuilt = cached(cache / "tokenizers" / name, lambda draft: _rebuild(folder, draft))
    return _read(rebuilt, _settings(rebuilt), name)


def _needs_no_changes(tokenizer: Tokenizer, settings: dict[str, Any]) -> bool:
    """Whether tokenizer.json already holds all that the settings ask of transformers."""
    named = [
        *tokenizer.special.values(),
        *(settings.get("added_tokens_decoder") or {}).values(),
        *(settings.get("additional_special_tokens") or ()),
        *(settings.get("extra_special_tokens") or ()),
    ]
    added = {each.content for each in tokenizer.backend.get_added_tokens_decoder().values()}
    return added.issuperset(map(_content, named)) and all(
        settings.get(name) is None for name in ("add_bos_token", "add_eos_token")
    )


def _settings(folder: Path) -> dict[str, Any]:
    paths = (folder / "special_tokens_map.json", folder / SETTINGS)
    return {name: value for p in paths if p.exists() for name, value in read_json(p).items()}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read(folder: Path, settings: dict[str, Any], fingerprint: str) -> Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{folder / TOKENIZER} cannot be loaded: {error}.") from None
    backend.no_padding()
    backend.no_truncation()
    tokens = {name: _content(value) for name, value in settings.items() if name.endswith("_token")}
    template = settings.get("chat_template")
    if (folder / TEMPLATE).exists():
        template = (folder / TEMPLATE).read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return Tokenizer(
        backend=backend,
        special={name: text for name, text in tokens.items() if isinstance(text, str)},
        template=template,
        fingerprint=fingerprint,
    )


def _rebuild(folder: Path, target: Path) -> None:
    script = Path(__file__).with_name("rebuild_tokenizer.py")
    command = [sys.executable, "-P", str(script), str(folder), str(target)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"transformers cannot load the tokenizer in {folder}: {reason}")
