"""The `log` section: where metrics go besides the run folder."""

from dataclasses import dataclass

from conf.keys import Tag, key


@dataclass(frozen=True, kw_only=True)
class Log:
    wandb: str | None = key(None, Tag.JOB)
    """Log to Weights & Biases: `PROJECT`, `ENTITY/PROJECT`, or `true`."""
