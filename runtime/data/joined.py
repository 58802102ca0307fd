"""Lays several tokenized data sets end to end, as one cache entry."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runtime.data.cache import cached, digest
from runtime.data.rows import INDEX, MASK, RECORDS, TOKENS, Rows, Summary
from runtime.data.text import TOKENIZER
from runtime.data.tokenizer import TEMPLATE


def join(parts: dict[str, Rows], weights: Sequence[float], cache: Path) -> Path:
    """The folder with the rows of all `parts`, which one recipe has tokenized."""
    sources = [(name, rows.folder.name) for name, rows in parts.items()]
    return cached(cache / "data" / digest(sources, weights), lambda to: _write(to, parts, weights))


def _write(folder: Path, parts: dict[str, Rows], weights: Sequence[float]) -> None:
    tokens = record_bytes = 0
    for rows in parts.values():
        index = np.fromfile(rows.folder / INDEX, "<i8").reshape(len(rows), -1)
        index[:, :2] += tokens, record_bytes
        tokens, record_bytes = tokens + int(index[:, 2:].sum()), int(index[-1, 1])
        with (folder / INDEX).open("ab") as file:
            file.write(index.tobytes())
        for name in (TOKENS, MASK, RECORDS):
            with (rows.folder / name).open("rb") as source, (folder / name).open("ab") as file:
                shutil.copyfileobj(source, file)
    first = next(iter(parts.values()))
    for name in (TOKENIZER, TEMPLATE):
        if (first.folder / name).exists():
            shutil.copyfile(first.folder / name, folder / name)
    summaries = [rows.summary for rows in parts.values()]
    Summary(
        count=sum(each.count for each in summaries),
        responses=first.summary.responses,
        fingerprint=digest([each.fingerprint for each in summaries]),
        columns=[*dict.fromkeys(name for each in summaries for name in each.columns)],
        chat=any(each.chat for each in summaries),
        end_tokens=first.summary.end_tokens,
        notes=[note for each in summaries for note in each.notes],
        parts={name: len(rows) for name, rows in parts.items()},
        weights=list(weights),
    ).save(folder)
