"""What to train on, and how answers are scored."""

from dataclasses import dataclass
from typing import Any

from conf.keys import key


@dataclass(frozen=True, kw_only=True)
class Data:
    path: str | None = key(None, "The data file, `letters` (the demo's task) or `synthetic`.")
    max_prompt_tokens: int = key(1024, "The longest prompt.", least=1)
    too_long: str = key(
        "error", "What to do with a longer row.", choices=("error", "drop", "truncate")
    )
    shuffle: bool = key(True, "Shuffle the rows anew in each epoch.")


@dataclass(frozen=True, kw_only=True)
class Reward:
    fn: Any = key(None, "`FILE.py:NAME` or a built-in's name, or a list of them.")
    model_weight: float = key(1.0, "The weight of the reward model's score.")
