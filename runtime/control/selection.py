"""What a step's filter chose, and which samples each later call therefore gets."""

import numpy as np

from search.plan.graph import Call


class Selection:
    def __init__(self, rows: list[int], dropped: list[int], shape: tuple[int, int]) -> None:
        """`rows` are kept, without the `dropped` samples. `shape` is the filter's
        [rows drawn, samples a row]."""
        self.rows = np.array(rows)
        self._kept = np.zeros(shape, bool)
        self._kept[self.rows] = True
        self._kept.flat[dropped] = False

    @property
    def dropped_share(self) -> tuple[int, int]:
        """As a sum and a count."""
        return int((~self._kept).sum()), self._kept.size

    def samples(self, call: Call, *, whole_rows: bool) -> np.ndarray:
        """Whether the call gets each sample, [samples]. With `whole_rows`, a pair goes as one."""
        kept, each = self._kept, call.samples_per_row
        if not call.drops_samples:
            return np.isin(np.arange(len(kept)), self.rows).repeat(each)
        if whole_rows:
            return kept.all(1).repeat(each)
        return kept.ravel() if kept.shape[1] == each else kept.any(1).repeat(each)
