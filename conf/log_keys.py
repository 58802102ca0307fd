"""The `log` section: where metrics go besides the run folder."""

import re
from dataclasses import dataclass

from conf.errors import InputError
from conf.keys import Tag, key

# W&B refuses these signs in a project's name.
_PROJECT = re.compile(r"([\w.-]+/)?[^/\\#?%:,\n]{1,128}")


@dataclass(frozen=True, kw_only=True)
class Log:
    wandb: str | None = key(None, Tag.JOB)
    """Log to Weights & Biases: `PROJECT`, `ENTITY/PROJECT`, or `true` for `$WANDB_PROJECT`."""

    def __post_init__(self) -> None:
        if self.wandb is not None and not _PROJECT.fullmatch(self.wandb):
            raise InputError(
                f"log.wandb={self.wandb} is not PROJECT, ENTITY/PROJECT or true. A project's name "
                "has 1 to 128 characters, and none of / \\ # ? % : or a comma."
            )

    @property
    def uses_wandb(self) -> bool:
        return self.wandb is not None and self.wandb.lower() != "false"

    @property
    def wandb_project(self) -> str | None:
        """`PROJECT` or `ENTITY/PROJECT`, if the key names one."""
        return self.wandb if self.uses_wandb and str(self.wandb).lower() != "true" else None
