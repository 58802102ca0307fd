"""A parameter: its shape, how each axis of parallelism splits it, and how it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from search.plan.placement import Axis


def split(total: int, parts: int, index: int) -> range:
    """One of `parts` runs that differ in length by at most 1; the longer come first."""
    each, extra = divmod(total, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))


class Split(Protocol):
    """A rule that deals a parameter's rows to the ranks along one axis."""

    def own(self, rows: int, degree: int, rank: int) -> range:
        """Which of `rows` rows a rank holds. Two ranks hold the same rows, or none in common."""


@dataclass(frozen=True, slots=True)
class EvenRows:
    """An even split into whole units of rows. The last unit may be short."""

    unit: int = 1

    def own(self, rows: int, degree: int, rank: int) -> range:
        units = split(-(-rows // self.unit), degree, rank)
        return range(min(units.start * self.unit, rows), min(units.stop * self.unit, rows))


# One way to store a parameter: the names of its tensors, without the layer's prefix. A name with
# `{}` stands for one tensor for each expert; several such divide an expert's rows among them.
StoredForm = tuple[str, ...]


class Stored(NamedTuple):
    """How transformers' files hold a parameter."""

    transposed: bool = False
    # Another name that the files may have it under.
    alias: str | None = None
    # The files may lack it, and it then starts as zeros.
    optional: bool = False
    # All its forms, if there are several. A model that had no files is exported in the first.
    forms: tuple[StoredForm, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Param:
    # As in transformers. A layer's parameters leave out the layer's prefix.
    name: str
    # What the runtime asks for. A sublayer's parameters with one role are fused, as q, k and v are.
    role: str
    # As it is held, with the dimension that is split first. An expert is one row.
    shape: tuple[int, ...]
    # Each axis splits what the one before has left. It is replicated over the others.
    split: Mapping[Axis, Split] = field(default_factory=dict, hash=False)
    # Along these axes, ranks that hold the same rows each compute a part of their gradient.
    partial_over: tuple[Axis, ...] = ()
    # A frozen parameter has no gradient and no optimizer state, and is in no checkpoint.
    trainable: bool = True
    # It works on the residual stream, so sequence parallelism makes its gradient partial over tp.
    on_stream: bool = False
    # Whether weight decay applies.
    decay: bool = False
    # Its values in a model with random weights, and a new adapter's.
    init: Literal["random", "ones", "zeros", "kaiming"] = "random"
    stored_as: Stored = Stored()
    # The parameter that stands in for this one in a checkpoint that was saved with the two tied.
    tied_to: str | None = None
    # Of a LoRA matrix: the name of the weight that it adapts.
    adapts: str | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.stored_as.transposed else self.shape

    @property
    def replicas(self) -> Axis:
        """The axis along which ranks hold the same rows, and sum their gradients."""
        return "edp" if "ep" in self.split else "dp"

    def stored_tensors(self, form: StoredForm) -> dict[str, tuple[int, ...]]:
        """A form's names and shapes. End to end, these tensors are the stored parameter."""
        if "{}" not in form[0]:
            return dict.fromkeys(form, self.stored_shape)
        experts, rows, *rest = self.shape
        names = (name.format(expert) for expert in range(experts) for name in form)
        return dict.fromkeys(names, (rows // len(form), *rest))

    def own_rows(self, **ranks: tuple[int, int]) -> range:
        """The rows that a rank holds, from its (degree, rank) along each axis that is used."""
        rows = range(self.shape[0])
        for axis, rule in self.split.items():
            own = rule.own(len(rows), *ranks.get(axis, (1, 0)))
            rows = rows[own.start : own.stop]
        return rows
