"""Stored files: written atomically, and marked with a format version."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import yaml

from conf.errors import InputError

FORMAT = 1
# libyaml is ten times as fast, and crashes on nesting that only a long file can hold.
_FastLoader, _FAST_UP_TO = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 10_000


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_document(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or YAML, by the file's suffix."""
    document = {"format": FORMAT, **content}
    if path.suffix == ".json":
        write_atomically(path, json.dumps(document, indent=1) + "\n")
    else:
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100)
        write_atomically(path, text)


def read_document(path: Path) -> dict[str, Any]:
    """The content of a file that `write_document`, or a user, wrote; without its `format`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        loader = _FastLoader if len(text) < _FAST_UP_TO else yaml.SafeLoader
        document = json.loads(text) if path.suffix == ".json" else yaml.load(text, loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {error}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise InputError(f"{path} must be a mapping that holds `format: {FORMAT}`.")
    if (version := document.pop("format")) != FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this release reads format {FORMAT}. "
            "If a newer Reshard wrote it, upgrade."
        )
    return document
