"""Gets one call its inputs, from the data and from the sample store."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runtime.control.orders import Order
from runtime.run import Run
from runtime.samples import Samples
from runtime.worker.store import Store
from search.plan.batching import Unit, make_units
from search.plan.graph import RESPONSE, Call, Kind


class Feed:
    def __init__(self, run: Run, store: Store, order: Order, call: Call) -> None:
        self._run, self._store, self.order, self.call = run, store, order, call
        self._data = run.eval_rows if order.evaluating else run.rows
        self.folder = Path((run.inputs.eval_data if order.evaluating else run.inputs.data) or "")
        self.everything = range(len(order.rows) * call.samples_per_row)

    def data_rows(self) -> list[int]:
        """By sample."""
        return [row for row in self.order.rows for _ in range(self.call.samples_per_row)]

    def prompt(self, row: int) -> np.ndarray:
        """Of a row of this batch."""
        prompt = self._data.prompt(self.order.rows[row])
        return np.asarray(prompt if self.call.uses_prompt else prompt[:0])

    def units(self) -> list[Unit]:
        """All the call's samples, from their lengths alone."""
        call, graph, lengths = self.call, self._run.graph, self.order.lengths
        if call.kind is Kind.GENERATE:
            lengths = [self._run.config.generation.max_new_tokens] * len(self.everything)
        elif call.response in graph.data_keys:
            stored = self._data.response_lengths[self.order.rows]
            lengths = stored[:, : call.samples_per_row].ravel().tolist()
        prompts = (self._data.prompt_lengths[self.data_rows()] * call.uses_prompt).tolist()
        whole = graph.keeps_rows_whole(call)
        return make_units(self.everything, prompts, lengths, call.samples_per_row, whole_rows=whole)

    def samples(self, samples: Sequence[int], *, tokens_only: bool = False) -> Samples:
        call, graph, each = self.call, self._run.graph, self.call.samples_per_row
        # A key with one value a row serves all that row's samples.
        sources = {
            key: [n // (each // graph.samples_per_row(key)) for n in samples]
            for key in ([call.response] if tokens_only else call.inputs)
        }
        stored = {key: sorted(set(at)) for key, at in sources.items() if key not in graph.data_keys}
        found = self._store.fetch(self.order.turn, stored, self.order.holders)
        for key in sources.keys() - stored.keys():
            found[key] = {n: self._from_data(key, n) for n in sources[key]}
        return Samples(
            call=call,
            prompts={row: self.prompt(row) for row in {n // each for n in samples}},
            columns={
                key: {n: found[key][source] for n, source in zip(samples, at, strict=True)}
                for key, at in sources.items()
            },
            options=self._run.options,
        )

    def _from_data(self, key: str, sample: int) -> np.ndarray:
        row, answer = divmod(sample, self._run.graph.samples_per_row(key))
        if key == RESPONSE:
            return np.asarray(self._data.response(self.order.rows[row], answer), np.int64)
        return np.asarray(self._data.response_mask(self.order.rows[row], answer), bool)
