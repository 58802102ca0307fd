"""How far two texts, or two lists of tokens or messages, agree."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(n for n in range(length) if first[n] != second[n])
