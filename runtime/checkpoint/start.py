"""The checkpoint that a fork starts from: a run with `from_checkpoint`.

The launch puts it into the fork's own folder, where it stays until the fork has saved.
"""

import re
from pathlib import Path

from conf.schema import Config

# The folder's name under `checkpoints/`.
START = "start"
# Under this name, the `sources` of its manifest say where it came from.
CAME_FROM = "from_checkpoint"


def start_step(config: Config) -> int:
    """The step after which a run begins: 0, or N for a fork of step N."""
    found = re.fullmatch(r"step-(\d+)", Path(config.from_checkpoint or "").name)
    return int(found[1]) if found else 0
