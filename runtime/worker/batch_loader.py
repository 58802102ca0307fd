"""Gets one call its inputs, from the data and from the sample store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.data.rows import Rows
from runtime.samples import Samples
from runtime.transport.requests import Request
from runtime.worker.sample_store import SampleStore
from search.plan.batching import Unit, make_units
from search.plan.graph import RESPONSE, Call, Graph


class BatchLoader:
    """One dp replica's share of a batch. Sample n belongs to the row n // samples_per_row."""

    def __init__(
        self,
        request: Request,
        call: Call,
        graph: Graph,
        data: Rows,
        store: SampleStore,
        options: Mapping[str, Any],
    ) -> None:
        self.request, self.call, self.folder = request, call, data.folder
        self._graph, self._data, self._store, self._options = graph, data, store, options
        self.whole_rows = graph.keeps_rows_whole(call)
        self.sample_ids = [sample for minibatch in request.minibatches for sample in minibatch]
        rows = dict.fromkeys(sample // call.samples_per_row for sample in self.sample_ids)
        # By row of the batch, the row of the data.
        self._rows = dict(zip(rows, request.rows, strict=True))

    def data_row(self, sample: int) -> int:
        """The row of the data that a sample comes from."""
        return self._rows[sample // self.call.samples_per_row]

    def data_rows(self) -> list[int]:
        return [self.data_row(sample) for sample in self.sample_ids]

    def prompt(self, row: int) -> np.ndarray:
        """The prompt's tokens for a row of this batch."""
        prompt = self._data.prompt(self._rows[row])
        return np.asarray(prompt if self.call.uses_prompt else prompt[:0])

    def units(self, samples: Samples) -> list[list[Unit]]:
        """This replica's part of each minibatch."""
        minibatches = [
            make_units(
                minibatch,
                [len(samples.prompt(sample)) for sample in minibatch],
                samples.full_lengths(minibatch),
                self.call.samples_per_row,
                whole_rows=self.whole_rows,
            )
            for minibatch in self.request.minibatches
        ]
        if not self.call.prompts:
            return minibatches
        return [[replace(u, row=samples.prompt_id(u.samples[0])) for u in m] for m in minibatches]

    def samples(self, readers: Sequence[int], *, tokens_only: bool = False) -> Samples:
        """Fetches the call's keys. All `readers`, this rank among them, must ask for the same."""
        call, graph, each = self.call, self._graph, self.call.samples_per_row
        # A key with one value a row serves all that row's samples.
        sources = {
            key: [n // (each // graph.samples_per_row(key)) for n in self.sample_ids]
            for key in (call.token_keys if tokens_only else call.inputs)
        }
        stored = {
            key: dict(zip(at, self._holders(key), strict=True))
            for key, at in sources.items()
            if key not in graph.data_keys
        }
        found = self._store.fetch(self.request.step, call.name, stored, readers)
        for key in sources.keys() - stored.keys():
            found[key] = {n: self._from_data(key, n) for n in sources[key]}
        return Samples(
            call=call,
            prompts={row: self.prompt(row) for row in self._rows},
            columns={
                key: {n: found[key][source] for n, source in zip(self.sample_ids, at, strict=True)}
                for key, at in sources.items()
            },
            options=self._options,
        )

    def _holders(self, key: str) -> list[int]:
        """The rank that has the key, by sample. Calls on the host run on the last rank."""
        writer = self._graph.calls[self._graph.writers[key]]
        if writer.on_host:
            return [self._store.last_rank] * len(self.sample_ids)
        return self.request.holders[writer.name]

    def _from_data(self, key: str, sample: int) -> np.ndarray:
        row, response = divmod(sample, self._graph.samples_per_row(key))
        if key == RESPONSE:
            return np.asarray(self._data.response(self._rows[row], response), np.int64)
        return np.asarray(self._data.response_mask(self._rows[row], response), bool)
