"""Prints docs/configuration.md from the schema and the algorithms' files."""

import re
from itertools import groupby

from conf.algorithm_keys import CommonOptions
from conf.config_files import BUILT_IN
from conf.keys import walk
from conf.schema import KEYS
from conf.shared_options import SharedOptions
from toolkit.terminal.key_help import default_of

_INTRODUCTION = """\
# Configuration

Commands take `KEY=VALUE`. Hydra composes the config. A file in a `--config-dir` overrides the one
of that name in the site's folder (`RESHARD_SITE`), which overrides the built-in one in `conf/`.

| to | write |
|---|---|
| choose a file of a group | `algorithm=grpo`, `cluster=h100` |
| set a key | `train.lr=2e-6` |
| start from your own `DIR/NAME.yaml` | `--config-dir DIR --config-name NAME` |

The built-in clusters are `local` (the default), `slurm`, `h100`, `h200` and `a100`. Relative paths
start from the working folder. `make docs` writes this page from the schema.

```yaml
algorithm: grpo
cluster: {nodes: 2, account: 012345}
train: {lr: 2e-6}
```

- A file ends in `.yaml` or `.yml`, and starts from the built-in config. Hydra's `defaults` list is
  optional. Use it to choose a group's file and also set its keys, as in
  `defaults: [{algorithm: grpo}, {cluster: h100}]`. A file's choice of cluster replaces the site's.
- A `config.yaml` in one of the folders adds to the built-in one, and named files start from it. One
  that a run stored, or most of whose keys are unknown, is passed over with a warning.
- Text is taken as typed, in files and on the command line: `012345` and `no` stay what they are.
  `null` unsets a key, and `???` in a file demands a value. In a file, `${KEY}` refers to another
  key, and `\\${NAME}` is that text itself. In `data.chat_template_kwargs`, an unquoted `yes`, `no`,
  `on` or `off` is a switch.
- An unknown key, or a key written twice in a file, is refused. For TRL's and verl's usual keys, the
  message names the one to use, where there is one.
- `models.NAME` is a [further model](algorithms.md#further-models) that your algorithm's calls
  name, such as a teacher, or a [further reward model](rewards.md#several-reward-models). It needs
  a `path`.
- A key that the run would not use, such as `train.kl_coef` with `algorithm=dpo`, draws a warning.
"""
_HEADER = "| key | default | meaning |\n|---|---|---|"
_SHARED = """\
## Shared loss options

[algorithms.md](algorithms.md#loss-options) says which algorithm has which.
"""
_BASE = re.compile(r"^defaults: \[(\w+)", re.MULTILINE)
_OPTION = re.compile(r"^(?: {2})?(\w+): (\S+) +# (.*)$", re.MULTILINE)


def page() -> str:
    parts = [_INTRODUCTION]
    for section, keys in groupby(KEYS.items(), lambda key: key[0].rpartition(".")[0].split(".")[0]):
        rows = [_row(name, default_of(item), item.meaning) for name, item in keys]
        parts.append("\n".join([f"## {section or 'The run'}\n", _HEADER, *rows, ""]))
    common = walk(CommonOptions, "algorithm.")
    rows = [_row(name, default_of(item), item.meaning) for name, item in common]
    parts.append("\n".join(["## Every algorithm that generates\n", _HEADER, *rows, ""]))
    shared = walk(SharedOptions, "algorithm.")
    rows = [_row(name, default_of(item), item.meaning) for name, item in shared]
    parts.append("\n".join([_SHARED, _HEADER, *rows, ""]))
    for path in sorted((BUILT_IN / "algorithm").glob("*.yaml")):
        options = _OPTION.findall(text := path.read_text())
        bases = [f"It also has the options of `{base}`.\n" for base in _BASE.findall(text)]
        if rows := [_row(f"algorithm.{name}", *rest) for name, *rest in options]:
            parts.append("\n".join([f"## algorithm={path.stem}\n", *bases, _HEADER, *rows, ""]))
    return "\n".join(parts)


def _row(name: str, default: str, meaning: str) -> str:
    cells = (f"`{name}`", f"`{default}`" if default else "empty", meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(page(), end="")
