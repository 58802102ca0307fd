"""Reshard's commands and public Python API. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit import _siblings

_siblings.claim()

if TYPE_CHECKING:
    from conf.errors import InputError
    from runtime.algorithms.batch import Batch, Mean, Output
    from runtime.algorithms.maths import clipped_policy_loss, kl_estimate, whiten
    from toolkit.api.functions import estimate, run
    from toolkit.api.results import CallEstimate, PlanEstimate, RunResult

__all__ = [
    "Batch",
    "CallEstimate",
    "InputError",
    "Mean",
    "Output",
    "PlanEstimate",
    "RunResult",
    "clipped_policy_loss",
    "estimate",
    "kl_estimate",
    "run",
    "whiten",
]  # fmt: skip

_HOMES = {
    "conf.errors": ("InputError",),
    "runtime.algorithms.batch": ("Batch", "Mean", "Output"),
    "runtime.algorithms.maths": ("clipped_policy_loss", "kl_estimate", "whiten"),
    "toolkit.api.functions": ("estimate", "run"),
    "toolkit.api.results": ("CallEstimate", "PlanEstimate", "RunResult"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that the commands start without torch.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
