"""Prints docs/configuration.md from the schema and the algorithms' files."""

import re
from itertools import groupby

from conf.compose import BUILT_IN
from conf.keys import walk
from conf.schema import Config
from toolkit.cli import default_of, meaning_of

_INTRODUCTION = """\
# Configuration

Commands take `KEY=VALUE`. Hydra composes the config from three places, each hiding the next:
folders given with `--config-dir`, the site's folder (`RESHARD_SITE`), and the built-in `conf/`.

| to | write |
|---|---|
| choose a file of a group | `algorithm=grpo`, `cluster=h100` |
| set a key | `train.lr=2e-6` |
| start from your own `DIR/NAME.yaml`, whose `defaults` list begins with `config` | `--config-dir DIR --config-name NAME` |

The built-in clusters are `local` (the default), `slurm`, `h100`, `h200` and `a100`. A text value
on the command line is taken as typed, commas and `$` included; `null` unsets it. Relative paths
start from the working folder. `make docs` writes this page from the schema.
"""  # noqa: E501
_HEADER = "| key | default | meaning |\n|---|---|---|"
_OPTION = re.compile(r"^(?: {2})?(\w+): (\S+) +# (.*)$", re.MULTILINE)


def page() -> str:
    parts = [_INTRODUCTION]
    for section, keys in groupby(walk(Config), lambda key: key[0].rpartition(".")[0].split(".")[0]):
        rows = [_row(name, default_of(item), meaning_of(item)) for name, item in keys]
        parts.append("\n".join([f"## {section or 'The run'}\n", _HEADER, *rows, ""]))
    for path in sorted((BUILT_IN / "algorithm").glob("*.yaml")):
        options = _OPTION.findall(path.read_text())
        if rows := [_row(f"algorithm.{name}", *rest) for name, *rest in options]:
            parts.append("\n".join([f"## algorithm={path.stem}\n", _HEADER, *rows, ""]))
    return "\n".join(parts)


def _row(name: str, default: str, meaning: str) -> str:
    cells = (f"`{name}`", f"`{default}`" if default else "empty", meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(page(), end="")
