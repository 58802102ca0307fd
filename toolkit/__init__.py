"""Reshard's commands and public Python API. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit import _siblings

_siblings.claim()

if TYPE_CHECKING:
    from conf.errors import InputError
    from runtime.algorithms.batch import Batch, Mean, Output
    from runtime.algorithms.maths import clipped_policy_loss, kl_estimate, whiten

__all__ = ["Batch", "InputError", "Mean", "Output", "clipped_policy_loss", "kl_estimate", "whiten"]

_HOMES = {
    "Batch": "runtime.algorithms.batch",
    "InputError": "conf.errors",
    "Mean": "runtime.algorithms.batch",
    "Output": "runtime.algorithms.batch",
    "clipped_policy_loss": "runtime.algorithms.maths",
    "kl_estimate": "runtime.algorithms.maths",
    "whiten": "runtime.algorithms.maths",
}


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that the commands start without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
