"""Chunked prefill: cuts the tokens to prefill into micro-batches."""

from collections.abc import Iterator
from typing import NamedTuple

from runtime.generation.sequence import Sequence


class PrefillSpan(NamedTuple):
    """A sequence's positions from `start` to `stop`. They attend to the cache before `start`."""

    sequence: Sequence
    start: int
    stop: int


def chunks(spans: list[PrefillSpan], max_tokens: int) -> Iterator[list[PrefillSpan]]:
    """Micro-batches of even size and at most `max_tokens`, in order: a span may read earlier ones.

    Attention gathers each span's cached keys. Beyond those of its first span, a micro-batch
    gathers at most `max_tokens`, which bounds its memory.
    """
    left = sum(each.stop - each.start for each in spans)
    chunk: list[PrefillSpan] = []
    room = gathered = 0
    for sequence, start, stop in spans:
        while start < stop:
            if chunk and (not room or gathered + start > max_tokens):
                yield chunk
                chunk = []
            if chunk:
                gathered += start
            else:
                room, gathered = -(-left // -(-left // max_tokens)), 0
            count = min(room, stop - start)
            chunk.append(PrefillSpan(sequence, start, start + count))
            start, room, left = start + count, room - count, left - count
    if chunk:
        yield chunk
