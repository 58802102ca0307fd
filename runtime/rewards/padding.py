"""Reads a reward model's score where transformers does: at the last token that is no pad."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from search.plan.model.config import read_json
from search.plan.model.reading import with_family_defaults


def pad_token(
    folder: Path, end_tokens: Sequence[int], *, trained: bool, adapter: str | None = None
) -> int | None:
    """A reward model's pad token: its own, or its export's if the run trains it.

    Where a language model pads with an end token, its export gets a spare token instead. An
    exported `adapter` has no config.json, and shows that by its tokenizer."""
    if adapter and (own := _tokenizers_pad(Path(adapter))):
        trained |= own != _tokenizers_pad(folder)
    config = with_family_defaults(read_json(folder / "config.json"))
    pad = config.get("pad_token_id")
    converted = trained and "Classification" not in str(config.get("architectures"))
    return None if converted and pad in end_tokens else pad


def _tokenizers_pad(folder: Path) -> object:
    path = folder / "tokenizer_config.json"
    pad = read_json(path).get("pad_token") if path.exists() else None
    return pad.get("content") if isinstance(pad, dict) else pad


def score_places(responses: Sequence[np.ndarray], pad: int) -> np.ndarray:
    """Each sample's index into the values before all tokens, followed by the scores after them."""
    lengths = np.array([len(each) for each in responses])
    kept = np.array([np.flatnonzero(each != pad).max(initial=-1) + 1 for each in responses])
    before_padding = lengths.cumsum() - lengths + kept
    return np.where(kept < lengths, before_padding, lengths.sum() + np.arange(len(lengths)))
