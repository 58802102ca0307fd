"""A filter call: which of a step's rows and samples go on (`search/plan/filtering.py`)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from conf.errors import InputError
from search.plan.graph import Call

OUTPUTS = ("priority", "keep")


def has_spread(rewards: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    """Whether a group's valid rewards differ, from [groups, samples] to [groups]."""
    spread: np.ndarray = np.fmax.reduce(rewards, 1) - np.fmin.reduce(rewards, 1) > tolerance
    return spread


def choose(priority: np.ndarray, keep: np.ndarray, count: int) -> tuple[list[int], list[int]]:
    """The `count` rows that go on, and those of their samples that are dropped.

    The arrays are [rows, samples]. A row has the highest priority of the samples that it keeps,
    and of equal rows the first that was drawn wins.
    """
    highest = np.where(keep & ~np.isnan(priority), priority, -np.inf).max(1)
    rows = np.sort(np.lexsort((-highest, ~keep.any(1)))[:count])
    samples = np.arange(keep.size).reshape(keep.shape)[rows]
    return rows.tolist(), samples[~keep[rows]].tolist()


def read_outputs(call: Call, returned: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`priority` and `keep` as [rows, samples], from what the algorithm's function returned."""
    if not isinstance(returned, Mapping) or not returned.keys() & OUTPUTS:
        raise InputError(f"{call.fn}() must return a dict with `keep`, `priority` or both.")
    shape, outputs = (rows, call.samples_per_row), dict.fromkeys(OUTPUTS, np.ones((rows, 1)))
    for name in returned.keys() & OUTPUTS:
        value = returned[name]
        if not isinstance(value, Tensor) or value.shape not in ((rows,), (rows * shape[1],)):
            raise InputError(
                f"{call.fn}() must return {name} as a tensor with a number for each row ({rows}) "
                f"or for each sample ({rows * shape[1]})."
            )
        outputs[name] = value.detach().double().numpy().reshape(rows, -1)
    return np.broadcast_to(outputs["priority"], shape), np.broadcast_to(outputs["keep"] != 0, shape)
