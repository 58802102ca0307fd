"""Finds an algorithm's functions, in the toolkit or in a user's file."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from conf.algorithm_files import split_function
from runtime.errors import algorithm_code

# By a call's `fn`.
Functions = dict[str, Callable[..., Any]]


def load_functions(module: str, names: Iterable[str]) -> Functions:
    """Each file is run once, so the functions in it share its globals."""
    places = {fn: split_function(fn) for fn in names}
    sources = dict.fromkeys([module, *(file for file, _ in places.values() if file)])
    modules = {source: load_module(source) for source in sources}
    return {fn: load_function(modules[file or module], name) for fn, (file, name) in places.items()}


def load_function(module: ModuleType, name: str) -> Callable[..., Any]:
    """The module's function, whose exceptions count as the algorithm's."""
    with algorithm_code():
        return algorithm_code()(getattr(module, name))


@algorithm_code()
def load_module(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return import_module(name)
    spec = spec_from_file_location(f"user_algorithm_{Path(name).stem}", name)
    assert spec and spec.loader
    # Last, so that the file finds its neighbours and they hide nothing of ours.
    sys.path.append(str(Path(name).parent))
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
