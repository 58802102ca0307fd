"""What is known of an answer with tools, beside its tokens."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime.data.rows import Message


@dataclass(kw_only=True)
class Episode:
    """Plain data. The sample store and checkpoints hold it as the bytes of its JSON."""

    # The turns and the results so far, and the indices of the results that are errors.
    messages: list[Message] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    # These also count a last turn whose results `overflowed` the length limit, and were left out.
    turns: int = 0
    calls: int = 0
    errors: int = 0
    overflowed: bool = False
    seconds: float = 0.0
    # With an environment's observation: the prompt as messages, and as the template wrote it.
    prompt: list[Message] | None = None
    prompt_text: str | None = None
    # The environment at the end (`runtime/rewards/environments.py`), and its `get_reward()`.
    environment: dict[str, Any] | None = None
    reward: float | None = None
    # Its environment failed, so the answer gets no reward.
    invalid: bool = False

    def pack(self) -> np.ndarray:
        return np.frombuffer(json.dumps(vars(self)).encode(), np.uint8)

    @staticmethod
    def unpack(packed: np.ndarray) -> "Episode":
        return Episode(**json.loads(packed.tobytes()))
