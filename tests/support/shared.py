"""Real files that lie beside a developer's checkout, and are no part of the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared_data(name):
    """A file or folder under `RESHARD_TEST_DATA`, or `../shared/data`; skips where it is absent."""
    path = Path(os.environ.get("RESHARD_TEST_DATA") or ROOT.parent / "shared/data") / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return path


def some(cases, *kept):
    """A test's cases. Those at the indices `kept` run by default, and the others in `make soak`."""
    values = (each if type(each) is tuple else (each,) for each in cases)
    marks = [pytest.mark.soak]
    return [pytest.param(*each, marks=marks * (n not in kept)) for n, each in enumerate(values)]
