"""Lays out a micro-batch as one row of tokens, with each prompt once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from runtime.kernels.attention import Segment
from search.plan.routing_replay import NOT_RECORDED

# A prompt, and the answers to it.
Row = tuple[np.ndarray, Sequence[np.ndarray]]


def _no_tokens() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pack:
    """A packed micro-batch. `tokens` and `positions` are [tokens]."""

    tokens: np.ndarray
    positions: np.ndarray
    segments: list[Segment]
    # Indices into `tokens` of the hidden states that the head reads: the one before each response
    # token, and for a scalar head also the one at each response's last token.
    outputs: np.ndarray
    # The last tokens, which only round up the count. Nothing reads them, so their gradient is 0.
    filler: int = 0
    # By token: how many answers it is a part of, and the first of them. Prefill has neither.
    repeats: np.ndarray = field(default_factory=_no_tokens)
    owners: np.ndarray = field(default_factory=_no_tokens)
    # With routing replay, the recorded experts: [tokens, layers of experts * top_k].
    experts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def replaying(self, records: Sequence[np.ndarray]) -> "Pack":
        """With each answer's record, [positions, …]. A shared prompt takes its first answer's."""
        starts = np.cumsum([0, *map(len, records)])
        places = np.where(self.repeats, starts[self.owners] + self.positions, 0)
        experts = np.concatenate(records)[places]
        experts[self.repeats == 0] = NOT_RECORDED
        return replace(self, experts=experts)


def pack(rows: Sequence[Row], *, scores: bool = False, multiple: int = 1) -> Pack:
    """Packs the rows. An answer's last token predicts nothing, so it is fed only to score.

    Filler makes the tokens a `multiple`, for sequence parallelism to divide them evenly.
    """
    tokens: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    segments: list[Segment] = []
    outputs: list[np.ndarray] = [np.empty(0, np.int64)]
    # For each part of `tokens`, its owner and its repeats.
    shares: list[tuple[int, int]] = []
    end = count = 0

    def append(part: np.ndarray, position: int) -> range:
        nonlocal end
        tokens.append(part)
        positions.append(np.arange(position, position + len(part)))
        end += len(part)
        return range(end - len(part), end)

    for prompt, answers in rows:
        prefix = append(prompt, 0)
        spans = [append(answer if scores else answer[:-1], len(prompt)) for answer in answers]
        shares += [(count, len(spans)), *((count + n, 1) for n in range(len(spans)))]
        count += len(spans)
        for span in spans:
            before = prefix[-1] if prefix else span.start
            outputs.append(np.r_[before, span.start : span.stop])
        if len(spans) == 1:
            segments.append(Segment(range(prefix.start, end)))
        else:
            segments += [Segment(prefix), *(Segment(span, prefix) for span in spans)]
    filler = append(np.zeros(-end % multiple, np.int64), 0)
    segments.append(Segment(filler))
    owners, repeats = np.repeat([*shares, (0, 0)], [len(part) for part in tokens], axis=0).T
    return Pack(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        segments=[segment for segment in segments if segment.own],
        outputs=np.concatenate(outputs),
        filler=len(filler),
        repeats=repeats,
        owners=owners,
    )
