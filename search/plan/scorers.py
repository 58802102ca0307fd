"""Which node's reward functions score which rows. The data decides it, never the clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conf.schema import Config

# The built-in functions that get one answer in a call, so that each has the whole time limit.
ANSWER_CHECKERS = ("gsm8k", "math")


@dataclass(frozen=True, slots=True, kw_only=True)
class Scorers:
    """The ranks that have a pool of reward processes: the last of each node that scores.

    A *chunk* is the rows that one call of a function gets. Chunks are dealt round-robin, since
    generation may finish a batch's first rows long before its last.
    """

    ranks: tuple[int, ...]
    prompts_per_call: int

    @staticmethod
    def of(config: Config) -> "Scorers":
        """The job's last rank is always the first. A node that would get no chunk has no pool."""
        cluster, reward = config.cluster, config.reward
        chunks = -(-config.rows_per_step // reward.prompts_per_call)
        ranks = range(cluster.devices - 1, -1, -cluster.devices_per_node)[: reward.nodes][:chunks]
        return Scorers(ranks=tuple(ranks), prompts_per_call=reward.prompts_per_call)

    def chunks(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """The chunk of each of a batch's rows of the data. Equal neighbours are one prompt."""
        prompts = np.cumsum(np.diff(rows, prepend=-1) != 0) - 1
        return prompts // self.prompts_per_call

    def places(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """For each of a batch's rows, the index in `ranks` of its scorer."""
        return self.chunks(rows) % len(self.ranks)


def work_metric(call: str) -> str:
    """The metric that adds up the time of a step's function calls, early ones included."""
    return f"seconds/{call}/work"
