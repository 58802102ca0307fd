"""All use of W&B's client library."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conf.errors import InputError
from conf.schema import Config
from conf.secrets import redact, secrets
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.tracking.history import complete_rows, retrained_steps
from toolkit.tracking.target import WandbTarget

# The sending process is not the training, so its output, host and packages would only mislead.
_SETTINGS: dict[str, Any] = {
    "silent": True,
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_CONNECT_SECONDS = 20


class WandbError(Exception):
    """W&B is out of reach, or refuses. The message holds no key."""


def check_wandb_is_installed() -> None:
    try:
        from wandb import init  # noqa: F401  A folder named wandb would pass for the package.
    except ImportError as error:
        raise InputError(
            f"log.wandb needs the wandb package ({error}). Install it with `pip install wandb`."
        ) from None


def mode() -> str:
    """`online`, `offline` or `disabled`, as WANDB_MODE or `wandb offline` has set it."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It would wait for the network too.
    import wandb

    with _explaining_errors():
        chosen = wandb.setup(wandb.Settings(silent=True)).settings.mode
    return {"dryrun": "offline", "offline": "offline", "disabled": "disabled"}.get(chosen, "online")


class WandbSession:
    """An open W&B run, which takes the steps that it does not have yet."""

    def __init__(self, run: Run, remote: Any) -> None:
        self._run, self._remote = run, remote
        # `remote.step` does not count the steps of a resumed run in all versions.
        self._next_step: int = remote.summary.get("_step", -1) + 1
        self._config: Config | None = None
        self.sent: list[int] = []
        self.place: str = str(run.path / "wandb") if remote.offline else remote.url

    def send(self) -> None:
        if not (config := RunState(self._run).config):
            return
        if config != self._config:
            self._remote.config.update(_shown(config), allow_val_change=True)
            self._config = config
        for step, row in complete_rows(self._run, config).items():
            if step >= self._next_step:
                self._remote.log(row, step=step, commit=True)
                self._next_step = step + 1
                self.sent.append(step)
        if not self._remote.offline and (again := retrained_steps(self._run)):
            self._remote.summary["retrained_steps"] = len(again)


@contextmanager
def session(run: Run, target: WandbTarget) -> Iterator[WandbSession]:
    """Opens the run, and at the end waits until all is sent. Offline, it writes the run anew."""
    import wandb

    offline = mode() == "offline"
    timeout: dict[str, Any] = (
        {} if "WANDB_INIT_TIMEOUT" in os.environ else {"init_timeout": _CONNECT_SECONDS}
    )
    # The client's files and debug logs stay out of the run folder, which people share.
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, _explaining_errors():
        remote = wandb.init(
            id=target.id,
            name=target.name,
            project=target.project,
            entity=target.entity,
            group=target.group,
            dir=scratch,
            resume=None if offline else "allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS, **timeout),
        )
        try:
            yield WandbSession(run, remote)
        finally:
            outcome = run.outcome()
            remote.finish(exit_code=int(bool(outcome and outcome.state == "failed")))
        if offline:
            _keep_offline_run(Path(remote.dir).parent, run.path / "wandb", target.id)


def _keep_offline_run(written: Path, folder: Path, run_id: str) -> None:
    """Replaces the earlier offline run of this id, so that `wandb sync` finds each step once."""
    earlier = [path for path in folder.glob(f"offline-run-*-{run_id}") if path.name != written.name]
    unwanted = shutil.ignore_patterns("logs", "tmp")
    shutil.copytree(written, folder / written.name, ignore=unwanted, dirs_exist_ok=True)
    for path in earlier:
        shutil.rmtree(path)


def _shown(config: Config) -> dict[str, Any]:
    """The config without shell lines and variables, where a proxy's password might stand."""
    values = asdict(config)
    for name in ("env", "setup", "prefix"):
        del values["cluster"][name]
    return values


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client passes on those of pydantic, sockets and its service.
        import wandb

        hidden = secrets()
        # The key may also come from ~/.netrc.
        with suppress(Exception):
            hidden |= {"WANDB_API_KEY": key} if (key := wandb.setup().settings.api_key) else {}
        reason = " ".join(redact(str(error), hidden).split()) or type(error).__name__
        raise WandbError(reason) from None
