"""The lines of samples.jsonl and eval_samples.jsonl."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from runtime.data.episode import Episode
from runtime.data.text import Text

# Of a training step. An evaluation saves all.
LOGGED_SAMPLES = 64
_NEVER_REPLACED = ("step", "format", "prompt", "completion", "reward")
_text = cache(Text)


@dataclass(frozen=True, kw_only=True)
class FunctionResults:
    """What a batch's reward functions gave, beside their sum."""

    # By function, [samples]. NaN stands for None.
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    # By sample, the columns that they logged.
    extras: list[dict[str, Any]] = field(default_factory=list)


def sample_lines(
    folder: Path,
    rows: Sequence[int],
    answers: Sequence[np.ndarray],
    rewards: np.ndarray,
    scores: Mapping[str, np.ndarray],
    extras: Sequence[Mapping[str, Any]],
    episodes: Sequence[Episode] = (),
) -> list[dict[str, Any]]:
    """A line for each of `rows`, which are by sample and index the data in `folder`."""
    text, lines = _text(folder), []
    about = {row: _about(text, row) for row in set(rows)}
    for n, row in enumerate(rows):
        own = {name: float(each[n]) for name, each in scores.items()}
        line = {
            **about[row],
            "completion": text.completion(answers[n]),
            "reward": float(rewards[n]),
            "scores": {name: each if math.isfinite(each) else None for name, each in own.items()},
        }
        turns = _turns(episodes[n]) if episodes else {}
        line |= turns
        for name, value in extras[n].items() if extras else ():
            line[f"extra/{name}" if name in (*_NEVER_REPLACED, *turns) else name] = value
        lines.append(line)
    return lines


def _turns(episode: Episode) -> dict[str, Any]:
    turns: dict[str, Any] = {"messages": episode.messages, "tool_errors": episode.failed}
    if episode.overflowed:
        turns["tool_overflow"] = True
    if not episode.prompt:
        return turns
    return turns | {"question": episode.prompt[-1]["content"], "prompt": episode.prompt_text}


def _about(text: Text, row: int) -> dict[str, Any]:
    record = text.rows.record(row)
    labels = {"set": text.rows.part_name(row), "data_source": record.data_source}
    return {
        "row": row,
        "place": record.place,
        **{name: label for name, label in labels.items() if label},
        "question": text.question(row),
        "prompt": text.prompt(row),
    }
