"""Checks every row of a data set and tokenizes it into the cache, in bounded memory."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.keys import Tag
from conf.log import log
from conf.schema import tags_of
from conf.sections import Data
from runtime.data.builtin import LETTERS, letter_rows
from runtime.data.cache import cached, digest, file_digest
from runtime.data.chat import printed_date
from runtime.data.columns import plain_name
from runtime.data.encoding import Encoder, Rendered
from runtime.data.examples import ExampleReader, as_row
from runtime.data.files import find_files, read_rows
from runtime.data.limits import Limits, TooLongError
from runtime.data.rows import Record
from runtime.data.saved_rows import is_split, saved_digests
from runtime.data.source import Note, RowError
from runtime.data.text import TOKENIZER
from runtime.data.tokenizer import TEMPLATE, Tokenizer
from runtime.data.writer import Tokenized, write_rows
from search.plan.graph import RESPONSES_PER_ROW

# Raise it when the same file would give other tokens, so that old cache entries go unused.
_REVISION = 4
_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 20
_PROGRESS_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides a file's tokens."""

    form: str
    settings: Data
    tokenizer: Tokenizer
    end_tokens: list[int]
    limits: Limits
    # A reward model reads the rows.
    scored: bool = False
    # The schemas of the run's tools, which take the place of the rows' own.
    tools: list[dict[str, Any]] | None = None
    # An environment's observation is yet to be added, so a prompt may be empty or missing.
    observed: bool = False

    @property
    def fingerprint(self) -> str:
        date = printed_date(self.tokenizer, self.settings)
        # The file counts by its content, and the date only where the template prints it.
        tagged = (name for name in vars(self.settings) if Tag.TOKENS in tags_of(f"data.{name}"))
        settings = vars(Data()) | {name: getattr(self.settings, name) for name in tagged}
        del settings["weights"]  # Entries from before that key keep their names.
        tokens = (self.tokenizer.fingerprint, self.tokenizer.template, self.end_tokens)
        limits = self.limits
        # A change of generation.max_new_tokens matters only where it leaves a prompt less room.
        lengths = (limits.prompt_room, limits.positions, limits.vocab)
        tools = [] if self.tools is None else [self.tools, self.observed]
        return digest(_REVISION, self.form, self.scored, settings, date, tokens, lengths, *tools)


@dataclass(frozen=True, slots=True)
class _ReadRow:
    # The file's whole path and the place in it, for errors.
    where: str
    rendered: Rendered
    record: Record
    notes: tuple[Note, ...]

    @property
    def size(self) -> int:
        cells = self.record.columns.values()
        return self.rendered.size + sum(len(each) for each in cells if isinstance(each, str))


def prepare(
    key: str, path: str, recipe: Recipe, cache: Path, max_rows: int | None, label: str = ""
) -> Path:
    """The folder with the first `max_rows` rows of `path`, which the config key `key` names.

    `label` stands for the path in messages and in the rows' places, if that is only a copy's.
    """
    files, content = find_content(key, path)
    entry = (
        cache / "data" / digest([*content, *filter(None, [label])], recipe.fingerprint, max_rows)
    )
    preparation = partial(_DataPreparation, path, files, recipe, label)
    return cached(entry, lambda draft: preparation().write(draft, max_rows))


def find_content(key: str, path: str) -> tuple[list[Path], list[Any]]:
    """The files that `path` names, and what identifies their content."""
    if path == LETTERS:
        return [Path(path)], [*letter_rows()]
    files = find_files(key, path)
    return files, [
        (_short(each), saved_digests(each) if each.is_dir() else file_digest(each))
        for each in files
    ]


def _short(path: Path) -> str:
    """A file's name. A saved split also has that of its data set."""
    return f"{path.parent.name}/{path.name}" if is_split(path) else path.name


class _DataPreparation:
    def __init__(self, name: str, files: list[Path], recipe: Recipe, label: str) -> None:
        self._name, self._files, self._recipe, self._label = label or name, files, recipe, label
        self._encoder = Encoder(
            recipe.tokenizer, recipe.end_tokens, recipe.settings, scored=recipe.scored
        )
        self._read = 0
        # How many rows each note is about, and the first of them: a large file gives a few lines.
        self._notes: dict[Note, tuple[int, str]] = {}

    def write(self, folder: Path, max_rows: int | None) -> None:
        recipe, rows = self._recipe, self._tokenized(islice(self._rendered(), max_rows))
        summary = write_rows(folder, rows, RESPONSES_PER_ROW[recipe.form], recipe.end_tokens)
        notes = [
            f"{count:,} of {self._read:,} rows {what}; the first is {first}. {remedy}".rstrip()
            for (what, remedy), (count, first) in self._notes.items()
        ]
        if not summary.count:
            raise InputError(" ".join([f"{self._name} has no rows to use.", *notes]))
        replace(summary, notes=notes).save(folder)
        recipe.tokenizer.backend.save(str(folder / TOKENIZER), pretty=False)
        if recipe.settings.chat_template and isinstance(recipe.tokenizer.template, str):
            (folder / TEMPLATE).write_text(recipe.tokenizer.template, encoding="utf-8")

    def _rendered(self) -> Iterator[_ReadRow]:
        settings, has_template = self._recipe.settings, bool(self._recipe.tokenizer.template)
        form, tools, observed = self._recipe.form, self._recipe.tools, self._recipe.observed
        for path in self._files:
            reader = ExampleReader(form, settings, has_template=has_template, observed=observed)
            found = letter_rows() if self._name == LETTERS else read_rows(path, settings)
            whole, short = self._label or path, self._label or _short(path)
            for place, value in found:
                where = f"{whole} {place}"
                try:
                    row = as_row(value)
                    example = reader.read(row)
                    example = replace(example, tools=tools) if tools else example
                    rendered = self._encoder.render(example)
                except RowError as error:
                    raise InputError(f"{where}: {error}") from None
                columns = {name: each for name, each in row.items() if plain_name(name) != "prompt"}
                record = Record(f"{short} {place}", example.prompt, columns)
                yield _ReadRow(where, rendered, record, (*example.notes, *sorted(rendered.notes)))

    def _tokenized(self, rows: Iterable[_ReadRow]) -> Iterator[tuple[Tokenized, Record]]:
        reported = time.monotonic()
        for batch in _batches(rows):
            encoded = self._encoder.encode([row.rendered for row in batch])
            for row in batch:
                self._read += 1
                try:
                    kept = self._fit(next(encoded), row.record.place)
                except RowError as error:
                    raise InputError(f"{row.where}: {error}") from None
                if kept:
                    for note in self._notes_on(row, kept):
                        self._count(note, row.record.place)
                    yield kept, row.record
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                log.info(f"{Path(self._name).name}: {self._read:,} rows checked")
                reported = time.monotonic()

    def _fit(self, tokens: Tokenized, place: str) -> Tokenized | None:
        """The row within the limits, as `data.too_long` says; None if it is dropped."""
        limits, policy = self._recipe.limits, self._recipe.settings.too_long
        try:
            limits.check(tokens)
        except TooLongError as error:
            if policy == "error":
                raise
            kept = limits.truncate(tokens, self._recipe.tokenizer) if policy == "truncate" else None
            fate = "truncated" if kept else "dropped"
            self._count(Note(f"were too long and {fate}"), f"{place}: {error.cause}")
            return kept
        return tokens

    def _notes_on(self, row: _ReadRow, tokens: Tokenized) -> Iterator[Note]:
        responses, unknown = tokens.responses, self._recipe.tokenizer.unknown
        if any(len(each) == 1 and each[0] in self._recipe.end_tokens for each in responses):
            yield Note("have an empty answer")
        if len(responses) == 2 and responses[0] == responses[1]:
            yield Note("have the same chosen and rejected answer")
        yield from row.notes
        if unknown is not None and any(unknown in part for part in (tokens.prompt, *responses)):
            name = str(self._recipe.tokenizer.backend.id_to_token(unknown))
            if not any(name in text for text in (row.rendered.prompt, *row.rendered.wholes)):
                yield Note(f"have text that the tokenizer knows only as {name}")

    def _count(self, note: Note, place: str) -> None:
        count, first = self._notes.get(note, (0, place))
        self._notes[note] = (count + 1, first)


def _batches(rows: Iterable[_ReadRow]) -> Iterator[list[_ReadRow]]:
    batch: list[_ReadRow] = []
    size = 0
    try:
        for row in rows:
            batch.append(row)
            size += row.size
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch  # An earlier row may be at fault too, and the first one is reported.
        raise
    if batch:
        yield batch
