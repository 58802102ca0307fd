"""A batch's metrics, as the master adds them up."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np


class Metrics:
    """Metrics added up over ranks: each mean as [sum, count], and plain totals."""

    def __init__(self) -> None:
        self.means: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self.totals: Counter[str] = Counter()

    def add(self, other: "Metrics") -> None:
        for name, parts in other.means.items():
            self.means[name] += parts
        self.totals.update(other.totals)

    def values(self) -> dict[str, Any]:
        means = {name: float(a / b) if b else None for name, (a, b) in self.means.items()}
        return {**dict(sorted(means.items())), **self.totals}
