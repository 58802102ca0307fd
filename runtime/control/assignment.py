"""Which of a batch's samples each call gets, and on which dp replica and in which minibatch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.control.dp_split import DpSplit
from runtime.control.selection import Selection
from search.plan.batching import divide
from search.plan.graph import Call, Graph, Kind
from search.plan.sample_cost import SampleCost


class Assignment:
    def __init__(
        self,
        graph: Graph,
        rows: np.ndarray,
        prompt_lengths: np.ndarray,
        response_lengths: Mapping[str, np.ndarray],
        *,
        minibatches: int,
        costs: Mapping[str, SampleCost],
    ) -> None:
        """`rows` index the data, and `prompt_lengths` go with them. `response_lengths` has each key
        of tokens by sample; the caller fills it as the keys are written."""
        self._graph, self._rows, self._minibatches, self._costs = graph, rows, minibatches, costs
        self._prompt_lengths, self._response_lengths = prompt_lengths, response_lengths
        # Set when the filter has run.
        self.selection: Selection | None = None
        # By train call, whether it skips each sample.
        self.skipped: dict[str, np.ndarray] = {}
        # Calls on the same tokens with the same dp share one split.
        self._splits: dict[tuple[Any, ...], DpSplit] = {}

    def skip(self, call: Call, samples: list[int]) -> None:
        self.skipped[call.name] = np.zeros(len(self._rows) * call.samples_per_row, bool)
        self.skipped[call.name][samples] = True

    def given(self, call: Call) -> np.ndarray:
        """Whether the call gets each sample, [samples]."""
        if call.filtered_by and self.selection:
            return self.selection.samples(call, whole_rows=self._graph.keeps_rows_whole(call))
        return np.ones(len(self._rows) * call.samples_per_row, bool)

    def split(self, call: Call, dp: int) -> DpSplit:
        """Balances the call's samples over its replicas by their cost."""
        parts = self._minibatches if call.kind is Kind.TRAIN else 1
        tokens = (call.response, call.uses_prompt, self._graph.keeps_rows_whole(call))
        chosen = (call.filtered_by, call.drops_samples, call.name in self.skipped and call.name)
        key = (*tokens, *chosen, parts, dp, self._costs.get(call.name))
        if key not in self._splits:
            places = self._places(call, dp, parts)
            self._splits[key] = DpSplit(places, self._rows, dp=dp, minibatch_count=parts)
        return self._splits[key]

    def _places(self, call: Call, dp: int, parts: int) -> np.ndarray:
        """`DpSplit`'s places. Minibatches are cut from the rows that the filter kept."""
        each, given = call.samples_per_row, self.given(call)
        filtered = self.selection if call.filtered_by else None
        rows = filtered.rows if filtered else np.arange(len(self._rows))
        samples = (rows[:, None] * each + np.arange(each)).ravel()
        idle = (self.skipped.get(call.name, False) | ~given)[samples]
        prompts = self._prompt_lengths[rows] * call.uses_prompt
        divided = divide(
            prompts * ~idle.reshape(-1, each).all(1),
            self._response_lengths[call.response][samples] * ~idle,
            each,
            whole_rows=self._graph.keeps_rows_whole(call),
            minibatch_count=parts,
            dp=dp,
            cost=self._costs.get(call.name),
        )
        # Skipped samples weigh nothing, and would all fall to one replica.
        divided[idle] = np.arange(idle.sum()) % dp * parts + divided[idle] % parts
        places = np.full(len(given), -1)
        places[samples] = np.where(given[samples], divided, -1)
        return places
