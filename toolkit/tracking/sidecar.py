"""The process that sends a run to W&B from beside its ranks. Training never waits for it.

It ends when its stdin closes, so also when the supervisor is killed.
"""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from conf.schema import Config
from slurm.environment import checkout_path, python_module
from toolkit.run_folder.run import Run
from toolkit.terminal.output import say
from toolkit.tracking.client import WandbError
from toolkit.tracking.upload import upload

_SEND_SECONDS = 10
_RETRY_SECONDS = 300
# What the last steps get to reach W&B, while the job's devices stand idle.
_LAST_SECONDS = 30


@contextmanager
def sending_to_wandb(run: Run, config: Config, tell: Callable[[str], None]) -> Iterator[None]:
    """Runs the sidecar during the block. `tell` gets its lines."""
    try:
        process = subprocess.Popen(
            python_module(__name__, run.path, config.log.wandb_project or ""),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # The client's own output is not checked for keys.
            stderr=subprocess.DEVNULL,
            env=os.environ | checkout_path() | config.cluster.env,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        tell(_not_sent(run, error.strerror))
        yield
        return
    assert process.stdin

    def relay() -> None:
        for line in process.stdout or ():
            tell(line.rstrip())

    (reader := Thread(target=relay, daemon=True)).start()
    try:
        yield
    finally:
        process.stdin.close()
        try:
            status = process.wait(_LAST_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            tell(_not_sent(run, f"no answer within {_LAST_SECONDS} s"))
        else:
            reader.join(1)
            if status:
                tell(_not_sent(run, f"the sending process ended with status {status}"))


def _not_sent(run: Run, reason: object) -> str:
    return (
        f"warning: W&B is not up to date ({str(reason).rstrip('.')}). Nothing is lost. On a login "
        f"node, run: python -m toolkit.wandb_sync --follow {shlex.quote(str(run.path))}"
    )


def _main(run: Run, project: str | None) -> None:
    ended, told = Event(), False

    def wait_for_the_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.alarm(2 * _LAST_SECONDS)  # For when no supervisor is left to end this process.
        ended.set()

    Thread(target=wait_for_the_end, daemon=True).start()
    os.nice(10)
    while True:
        try:
            for _ in upload(run, project, ended.is_set, say):
                ended.wait(_SEND_SECONDS)
            return
        except (WandbError, ImportError, OSError) as error:
            if not told:
                say(_not_sent(run, error))
            told = True
        if ended.wait(_RETRY_SECONDS):
            return


if __name__ == "__main__":
    _main(Run(sys.argv[1]), sys.argv[2] or None)
