"""The samples that a call works on, and what it makes of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conf.errors import InputError
from runtime.algorithms.batch import Batch, Mean, Packing
from runtime.data.episode import Episode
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

    def prompt(self, sample: int) -> np.ndarray:
        own = self._column(self.call.prompts)
        return own[sample] if own else self.prompts[sample // self.call.samples_per_row]

    def prompt_id(self, sample: int) -> int:
        """Equal for neighbours that share a prompt. An environment may give a row several."""
        return self._prompt_ids.get(sample, sample // self.call.samples_per_row)

    def episodes(self) -> dict[int, Episode]:
        """Empty without tools."""
        return {n: Episode.unpack(each) for n, each in self._column(self.call.episodes).items()}

    def visible(self, sample: int) -> np.ndarray:
        """The response's tokens that the call has outputs for: all but the tools'."""
        tokens, masks = self.columns[self.call.response][sample], self._column(self.call.mask)
        return tokens[masks[sample]] if masks else tokens

    def pack(self, samples: Sequence[int], *, scores: bool, multiple: int = 1) -> Pack:
        answers = self.columns[self.call.response]
        rows = [list(members) for _, members in groupby(samples, self.prompt_id)]
        packed = pack(
            [(self.prompt(members[0]), [answers[n] for n in members]) for members in rows],
            scores=scores,
            multiple=multiple,
        )
        if masks := self._column(self.call.mask):
            after_last = np.ones(int(scores), bool)
            read = np.concatenate([part for n in samples for part in (masks[n], after_last)])
            packed = replace(packed, outputs=packed.outputs[read])
        if not (records := self._column(self.call.replays)):
            return packed
        fed = {n: len(self.prompt(n)) + len(answers[n]) - 1 for n in samples}
        return packed.replaying([records[n].reshape(fed[n], -1) for n in samples])

    def batch(self, samples: Sequence[int], device: Device | None = None) -> Batch:
        """On `device`, or else on the host."""
        place = device.tensor if device else torch.from_numpy
        keys = {
            key: place(np.concatenate([column[n] for n in samples]))
            for key, column in self.columns.items()
            if key not in (self.call.response, *self.call.hidden_keys)
        }
        keys[self.call.response] = place(np.concatenate([*map(self.visible, samples)])).long()
        host_lengths = self.lengths(samples)
        lengths = place(np.array(host_lengths))
        return Batch(
            keys=keys,
            lengths=lengths,
            with_tools=place(np.array(self.full_lengths(samples))) if self.call.mask else None,
            packing=Packing(lengths, host_lengths),
            samples_per_row=self.call.samples_per_row,
            options=self.options,
        )

    def lengths(self, samples: Sequence[int]) -> list[int]:
        return [len(self.visible(n)) for n in samples]

    def full_lengths(self, samples: Sequence[int]) -> list[int]:
        return [len(self.columns[self.call.response][n]) for n in samples]

    def _column(self, key: str | None) -> Column:
        return self.columns.get(key or "", {})

    @cached_property
    def _prompt_ids(self) -> dict[int, int]:
        own, each = self._column(self.call.prompts), self.call.samples_per_row
        runs = groupby(sorted(own), lambda n: (n // each, own[n].tobytes()))
        return {n: number for number, (_, members) in enumerate(runs) for n in members}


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
