"""Where a centre's shared files and a user's caches are."""

import os
from pathlib import Path

SITE_VARIABLE = "RESHARD_SITE"


def site_folder() -> Path | None:
    """A centre's read-only folder, with `cluster/NAME.yaml` and `profiles/`."""
    value = os.environ.get(SITE_VARIABLE)
    return Path(value).absolute() if value else None


def cache_folder(setting: str | None) -> Path:
    if setting:
        return Path(setting).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "reshard"
