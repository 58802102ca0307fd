"""One line of the doctor's verdict."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAILED"]
    topic: str
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:<8}{self.topic:<14}{self.text}"
