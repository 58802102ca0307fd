"""The samples that a call works on, and what it makes of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conf.errors import InputError
from runtime.algorithms.batch import Batch, Mean, Packing
from runtime.devices.device import Device
from runtime.model.pack import Pack, pack
from search.plan.graph import Call, Kind

# A key's values by sample: one number, or one for each token.
Column = dict[int, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Samples:
    call: Call
    # By row of the step.
    prompts: Mapping[int, np.ndarray]
    columns: Mapping[str, Column]
    options: Mapping[str, Any] = field(default_factory=dict)

    def pack(self, samples: Sequence[int], *, scores: bool, multiple: int = 1) -> Pack:
        answers = self.columns[self.call.response]
        rows = groupby(samples, lambda sample: sample // self.call.samples_per_row)
        packed = pack(
            [(self.prompts[row], [answers[n] for n in members]) for row, members in rows],
            scores=scores,
            multiple=multiple,
        )
        if not (records := self.columns.get(self.call.replays or "")):
            return packed
        each = self.call.samples_per_row
        fed = {n: len(self.prompts[n // each]) + len(answers[n]) - 1 for n in samples}
        return packed.replaying([records[n].reshape(fed[n], -1) for n in samples])

    def batch(self, samples: Sequence[int], device: Device | None = None) -> Batch:
        """On `device`, or else on the host."""
        place = device.tensor if device else torch.from_numpy
        keys = {
            key: place(np.concatenate([column[n] for n in samples]))
            for key, column in self.columns.items()
            if key != self.call.replays
        }
        keys[self.call.response] = keys[self.call.response].long()
        host_lengths = self.lengths(samples)
        lengths = place(np.array(host_lengths))
        return Batch(
            keys=keys,
            lengths=lengths,
            packing=Packing(lengths, host_lengths),
            samples_per_row=self.call.samples_per_row,
            options=self.options,
        )

    def lengths(self, samples: Sequence[int]) -> list[int]:
        return [len(self.columns[self.call.response][n]) for n in samples]


class Results:
    """Collects a call's keys and metrics. Tensors stay on the device until they are read."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._parts: dict[str, list[tuple[Sequence[int], list[int], Tensor]]] = defaultdict(list)
        self._sums: dict[str, tuple[Any, Any]] = {}

    def add(self, samples: Sequence[int], lengths: list[int], returned: Any) -> None:
        """What a function returned: the call's keys, and metrics."""
        where = f"{self._call.fn}()"
        if not isinstance(returned, Mapping):
            raise InputError(f"{where} must return a dict, not {type(returned).__name__}.")
        for key, output in self._call.writes.items():
            value = returned.get(output)
            sizes = {(len(samples),): [1] * len(samples), (sum(lengths),): lengths}
            if not isinstance(value, Tensor) or value.shape not in sizes:
                found = (
                    f"shape {list(value.shape)}"
                    if isinstance(value, Tensor)
                    else type(value).__name__
                )
                raise InputError(
                    f"{where} must return {output} as a tensor with a number for each sample "
                    f"({len(samples)}) or for each token ({sum(lengths)}). It gave {found}."
                )
            stored = value.detach().float() if value.is_floating_point() else value
            self._parts[key].append((samples, sizes[value.shape], stored))
        for name in returned.keys() - self._call.writes.values():
            value = returned[name]
            if isinstance(value, Mean):
                self.tally(name, value.total.detach(), value.count)
            elif isinstance(value, int | float) and self._call.on_host:
                self.tally(name, value, 1)
            else:
                as_key = "" if self._call.kind is Kind.TRAIN else " List a key under `writes`."
                raise InputError(
                    f"{where} returned {name} as a {type(value).__name__}. Wrap the values of a "
                    f"loss or a metric in Mean().{as_key}"
                )

    def tally(self, name: str, total: Any, count: Any) -> None:
        before = self._sums.get(name, (0, 0))
        self._sums[name] = (before[0] + total, before[1] + count)

    def columns(self) -> dict[str, Column]:
        columns: dict[str, Column] = defaultdict(dict)
        for key, parts in self._parts.items():
            for samples, sizes, values in parts:
                split = np.split(values.cpu().numpy().copy(), np.cumsum(sizes[:-1], dtype=int))
                columns[key].update(zip(samples, split, strict=True))
        return columns

    def metrics(self) -> dict[str, tuple[float, float]]:
        """Each as a sum and a count, for the master to add up over ranks."""
        return {name: (float(total), float(count)) for name, (total, count) in self._sums.items()}
