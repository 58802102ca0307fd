"""Prompts and answers as text, for reward functions and for samples.jsonl."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from runtime.data.rows import Rows

TOKENIZER = "tokenizer.json"


class Text:
    def __init__(self, folder: Path | str) -> None:
        self.rows = Rows(folder)
        path = self.rows.folder / TOKENIZER
        self._tokenizer = Tokenizer.from_file(str(path)) if path.exists() else None

    def prompt(self, row: int) -> str:
        """A plain prompt as it was given; messages as the chat template wrote them."""
        prompt = self.rows.record(row).prompt
        if isinstance(prompt, str) and prompt:
            return prompt
        return self._decode(self.rows.prompt(row).tolist(), skip_special_tokens=False)

    def question(self, row: int) -> str:
        """The user's last message, or else the whole prompt."""
        prompt = self.rows.record(row).prompt
        asked = [] if isinstance(prompt, str) else [m for m in prompt if m["role"] == "user"]
        return str(asked[-1]["content"]) if asked else self.prompt(row)

    def completion(self, ids: Iterable[int]) -> str:
        """An answer as text, without the end token and other special tokens."""
        tokens = [int(each) for each in ids]
        if tokens and tokens[-1] in self.rows.summary.end_tokens:
            tokens.pop()
        return self._decode(tokens, skip_special_tokens=True)

    def continuation(self, row: int, ids: Iterable[int]) -> str:
        """The completion as it follows a plain prompt. Decoded alone, it may lose a first space."""
        before = self.rows.prompt(row)[-8:].tolist()
        start, tokens = self._decode(before, skip_special_tokens=True), list(ids)
        whole = self.completion([*before, *tokens])
        return whole[len(start) :] if whole.startswith(start) else self.completion(tokens)

    def encode(self, text: str) -> list[int]:
        """A made-up answer's tokens and the end token; only that, if the text cannot be read."""
        tokens: list[int] = []
        if self._tokenizer:
            with suppress(Exception):  # The library raises no narrower type for an unknown word.
                tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens + self.rows.summary.end_tokens[:1] or [0]

    def _decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))
