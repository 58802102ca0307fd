"""What an algorithm's functions take and return. They never see ranks, padding or prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conf.errors import InputError, suggestion


class Packing:
    """The indices of a packed batch's tokens. Its sizes are on the host, so it never syncs."""

    def __init__(self, lengths: Tensor, host_lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.tokens, self.longest = sum(host_lengths), max(host_lengths, default=0)

    @cached_property
    def sample(self) -> Tensor:
        """The sample that each token belongs to, [tokens]."""
        return torch.repeat_interleave(self.lengths, output_size=self.tokens)

    @cached_property
    def position(self) -> Tensor:
        """Each token's position in its sample, [tokens]."""
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(self.tokens, device=self.lengths.device) - starts[self.sample]


@dataclass
class ImportanceWeights:
    """The decoupled loss's weights, [tokens]. If the loss does not apply them, the runtime does."""

    values: Tensor
    applied: bool = False


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Packed samples. `batch[key]` is [samples], or [tokens] with the responses end to end.

    The keys are the call's `reads`, and its response's token ids. A `function` call gets all the
    step's samples, grouped by prompt. A model's call gets any subset, so a loss must not compare
    samples, except a pair's two, which come as (chosen, rejected).
    """

    keys: Mapping[str, Tensor]
    # Each response's length, [samples]. A tool's tokens are in no key, and do not count here.
    lengths: Tensor
    samples_per_row: int = 1
    # The algorithm's YAML, with `kl_coef` and the run's `dtype`.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Plain data that `function` calls may change. It passes from step to step, and is saved.
    state: dict[str, Any] = field(default_factory=dict)
    # The runtime passes it. Without it, or with other `lengths`, those are read back once.
    packing: Packing | None = field(default=None, repr=False, compare=False)
    importance: ImportanceWeights | None = field(default=None, repr=False, compare=False)
    with_tools: Tensor | None = field(default=None, repr=False, compare=False)

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.keys:
            raise InputError(
                f"batch[{key!r}] needs {key} in the call's `reads`.{suggestion(key, self.keys)}"
            )
        return self.keys[key]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def full_lengths(self) -> Tensor:
        """Each response's length with its tools' tokens, as the length limit counts it."""
        return self.lengths if self.with_tools is None else self.with_tools

    @property
    def last_tokens(self) -> Tensor:
        """The index of each sample's last token, [samples]."""
        return self.lengths.cumsum(0) - 1

    def weighted(self, by_token: Tensor) -> Tensor:
        """The policy's term of a loss, [tokens], times the importance weights, if there are any."""
        if not self.importance:
            return by_token
        self.importance.applied = True
        return by_token * self.importance.values

    def per_token(self, by_sample: Tensor) -> Tensor:
        """From [samples] to [tokens], by repeating."""
        return by_sample.repeat_interleave(self.lengths, output_size=self._packing.tokens)

    def sum(self, by_token: Tensor) -> Tensor:
        """Each sample's sum, from [tokens] to [samples]. `mean` has the same shapes."""
        return self.pad(by_token).sum(1)

    def mean(self, by_token: Tensor) -> Tensor:
        return self.sum(by_token) / self.lengths

    def by_row(self, by_sample: Tensor) -> Tensor:
        """From [samples] to [rows, samples_per_row]: for a `function` call, or for pairs."""
        return by_sample.view(-1, self.samples_per_row)

    def pad(self, by_token: Tensor) -> Tensor:
        """From [tokens] to [samples, longest], with zeros after each end. `unpad` undoes it."""
        packing = self._packing
        places = packing.sample * packing.longest + packing.position
        zeros = by_token.new_zeros(len(self) * packing.longest)
        return zeros.index_copy(0, places, by_token.flatten()).view(len(self), packing.longest)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self._packing.sample, self._packing.position]

    @cached_property
    def _packing(self) -> Packing:
        if self.packing and self.packing.lengths is self.lengths:
            return self.packing
        return Packing(self.lengths, self.lengths.tolist())


class Output:
    """A model's outputs for a batch, in fp32. In training it carries gradients."""

    # A language model's, [tokens]. RL algorithms get them at `generation.temperature`.
    logprobs: Tensor
    entropy: Tensor
    # A critic's or a reward model's: [tokens] before each token, and [samples] after the last.
    values: Tensor
    score: Tensor

    def __init__(self, **outputs: Tensor | None) -> None:
        vars(self).update({name: value for name, value in outputs.items() if value is not None})

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"This model has no output {name}, only {', '.join(vars(self))}.")


class Mean:
    """A mean over the whole minibatch, of which this batch gives its part.

    Sums and counts are added up over micro-batches and ranks before they are divided, so the
    plan cannot change a loss or a metric.
    """

    def __init__(self, values: Tensor, where: Tensor | None = None) -> None:
        counted = torch.ones_like(values, dtype=torch.bool) if where is None else where.bool()
        if counted.shape != values.shape:
            raise ValueError(f"Mean got {values.numel()} values, and a mask of {counted.numel()}.")
        self.total = torch.where(counted, values.float(), 0).sum()
        self.count = counted.sum()
