"""Cache entries: folders that are named by a hash of their sources, and appear whole."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.files import read_document, write_document

_SIZES = "entry.json"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def cached(entry: Path, fill: Callable[[Path], None]) -> Path:
    """Fill a draft and rename it. Launches that race write the same bytes, and the first wins."""
    if _is_whole(entry):
        return entry
    draft = entry.with_name(f".{entry.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.mkdir(parents=True)
        fill(draft)
        sizes = {path.name: _settle(path) for path in draft.iterdir()}
        write_document(draft / _SIZES, {"bytes": sizes})
        if entry.exists() and not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    except OSError as error:
        if not _is_whole(entry):
            raise InputError(
                f"The cache {entry.parent} cannot be written: {error.strerror}. "
                "Set cache_dir to a folder with room that the compute nodes can see."
            ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return entry


def _is_whole(entry: Path) -> bool:
    """Scratch file systems purge old files one by one."""
    try:
        sizes = read_document(entry / _SIZES)["bytes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (InputError, OSError):
        return False


def _settle(path: Path) -> int:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path.stat().st_size
