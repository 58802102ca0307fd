"""Finds the token that completes a stop string."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

from tokenizers import Tokenizer

# Byte-level BPE writes a printable byte as itself, and the nth other byte as chr(256 + n).
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_LEVEL = dict(enumerate(_UNPRINTABLE, 256))


class StopStrings:
    """Matches UTF-8 bytes, as a token may hold part of a character. Special tokens count as text.

    It keeps no state of a sequence, so rounds, slices and preemptions change nothing.
    """

    def __init__(self, strings: Iterable[str], tokenizer: Tokenizer) -> None:
        self._strings, self._tokenizer = [each.encode() for each in strings], tokenizer
        self._longest = max(map(len, self._strings))
        self._bytes = cache(self._token_bytes)

    def end(self, tokens: list[int], start: int, turn: int = 0) -> int | None:
        """The answer's length up to the first of `tokens[start:]` that completes a string.

        No string begins before `tokens[turn]`.
        """
        if start >= len(tokens):
            return None
        first, before = start, 0
        while first > turn and before < self._longest - 1:
            first -= 1
            before += len(self._bytes(tokens[first]))
        pieces = list(map(self._bytes, tokens[first:]))
        text = b"".join(pieces)
        found = ((text.find(s, max(0, before - len(s) + 1)), len(s)) for s in self._strings)
        if not (ends := [at + length for at, length in found if at >= 0]):
            return None
        return first + bisect_left(list(accumulate(map(len, pieces))), min(ends)) + 1

    def _token_bytes(self, token: int) -> bytes:
        once, twice = (self._tokenizer.decode([token] * n, False) for n in (1, 2))
        if "\ufffd" not in once:
            return str(twice[len(once) :]).encode()  # At a text's start it may lose a space.
        name = str(self._tokenizer.id_to_token(token))
        if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name):
            return bytes.fromhex(byte[1])
        if "\ufffd" in name:
            return str(once).encode()
        return name.translate(_BYTE_LEVEL).encode("latin-1", "replace")
