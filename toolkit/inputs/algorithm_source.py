"""Which options and keys an algorithm's functions read, as their source shows it.

The source is parsed and not run, as it imports torch.
"""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import runtime
from conf.algorithm_files import split_function
from runtime.rewards.imports import PACKAGES

_BUILT_IN = Path(runtime.__file__).parent / "algorithms"
_LIBRARIES = {*sys.stdlib_module_names, *PACKAGES, "numpy", "torch", "transformers"}


class AlgorithmSource:
    """The words in some calls' functions, and in the functions that those refer to."""

    def __init__(self, module: str, functions: Iterable[str]) -> None:
        # False if a function's definition is out of sight. Then it may read anything.
        self.complete = True
        # Read from `SharedOptions`, which has a value only where the algorithm offers the option.
        self.shared: set[str] = set()
        # Read by name, in any code; and anywhere in the user's own files.
        self.by_name: set[str] = set()
        self.own: set[str] = set()
        self._trees: dict[Path, ast.Module] = {}
        self._seen: set[tuple[Path, str, bool]] = set()
        for file, name in map(split_function, functions):
            paths = _files(file or module, Path.cwd())
            self.complete &= any(self._follow(path, name, is_call=True) for path in paths)

    def _follow(self, path: Path, name: str, *, is_call: bool = False) -> bool:
        """Takes in what the name stands for in this file. False if it has no such name."""
        tree = self._parse(path)
        defined = [node for node in tree.body if name in _bound_names(node)]
        if (path, name, is_call) in self._seen:
            return bool(defined) or is_call
        self._seen.add((path, name, is_call))
        for definition in defined:
            self._take(path, definition, name)
        # A definition hides an import from the call, but the file may have kept that one too.
        if defined and is_call:
            return True
        origins = [
            self._follow(file, name if alias.name == "*" else alias.name, is_call=is_call)
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
            if (alias.asname or alias.name) in (name, "*")
            for file in _files(node.module or "", path.parent, node.level)
        ]
        return bool(defined) or any(origins)

    def _take(self, path: Path, definition: ast.stmt, name: str) -> None:
        imported = list(_imported(self._trees[path], path))
        for node in ast.walk(definition):
            self.by_name.update(_looked_up(node))
            if isinstance(node, ast.Name) and node.id != name:
                self._follow(path, node.id)
            elif isinstance(node, ast.Attribute):
                self.shared.add(node.attr)
                for file in imported:
                    self._follow(file, node.attr)

    def _parse(self, path: Path) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = ast.Module([], [])
            with suppress(OSError, SyntaxError, ValueError):  # `check_algorithm` reports those.
                self._trees[path] = ast.parse(path.read_bytes())
            if path.parent != _BUILT_IN:
                self.own |= _own_words(self._trees[path])
        return self._trees[path]


def _own_words(tree: ast.Module) -> set[str]:
    """Options may be unpacked or wrapped, so any mention counts."""
    nodes = list(ast.walk(tree))
    # In a copy of a built-in file, attributes are those of `SharedOptions`.
    if any(isinstance(node, ast.alias) and node.name == "SharedOptions" for node in nodes):
        return {word for node in nodes for word in _looked_up(node)}
    words = (getattr(node, field, None) for node in nodes for field in ("value", "attr", "arg"))
    return {word for word in words if isinstance(word, str)}


def _looked_up(node: ast.AST) -> list[str]:
    """The key in `x["key"]` or `x.get("key")`."""
    reads = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
    keys = [getattr(node, "slice", None)] if reads else getattr(node, "args", [])
    found = keys if isinstance(keys, list) else []
    return [str(key.value) for key in found if isinstance(key, ast.Constant)]


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _bound_names(child)]


def _imported(tree: ast.Module, path: Path) -> Iterator[Path]:
    """The files of the modules that are imported whole."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
            yield from _files(name, path.parent, getattr(node, "level", 0))


def _files(module: str, folder: Path, level: int = 0) -> list[Path]:
    """The module's file, if it is a built-in algorithm or the user's. `level` is an import's."""
    if module.endswith(".py"):
        return [Path(module)]
    roots = [folder, *map(Path, sys.path)]
    if level:
        roots = [folder, *folder.parents][level - 1 : level]
    elif module.startswith("runtime.algorithms."):
        roots = [_BUILT_IN.parents[1]]
    elif module.partition(".")[0] in _LIBRARIES:
        return []
    stems = (root.joinpath(*module.split(".")) for root in roots)
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [file for file in files if os.path.isfile(file)][:1]
