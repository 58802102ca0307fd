"""Applies command-line overrides to the config that a run has stored."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.config_store import ConfigStore

from conf.compose import compose
from conf.schema import Config

# No site file or built-in default comes between the stored values and the overrides.
_PRIMARY = "defaults: [schema, stored-values, {cluster: null}, _self_]\n"


def compose_on(
    values: dict[str, Any], overrides: Sequence[str], config_dirs: Sequence[Path] = ()
) -> Config:
    ConfigStore.instance().store(name="stored-values", node=_escaped(values))
    with TemporaryDirectory() as folder:
        Path(folder, "stored-run.yaml").write_text(_PRIMARY)
        return compose(overrides, [Path(folder), *config_dirs], "stored-run")


def _escaped(value: Any) -> Any:
    """Stored values are final, so `${` in one is text."""
    if isinstance(value, dict):
        return {name: _escaped(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
