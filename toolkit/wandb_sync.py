"""Send runs' metrics to Weights & Biases, from a machine that has internet access.

  python -m toolkit.wandb_sync runs/maths
  python -m toolkit.wandb_sync --follow runs/rates

RUN_DIR is that of a launch, a sweep or a campaign.
It sends the steps that W&B does not have yet, so it can be run again, also while a job runs.
Exit status: 0; 1 if W&B is out of reach or refuses; 2 bad input.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from conf.errors import InputError
from conf.log_keys import Log
from slurm import queue
from slurm.commands import SlurmError
from toolkit.campaign.folders import many_runs
from toolkit.campaign.ledger import Campaign
from toolkit.run_folder.run import Run, existing_run
from toolkit.run_folder.state import RunState
from toolkit.run_folder.status import status_of
from toolkit.terminal import cli
from toolkit.terminal.output import say
from toolkit.tracking.client import WandbError, check_wandb_is_installed
from toolkit.tracking.target import is_tracked
from toolkit.tracking.upload import upload

_LONGEST_PAUSE_SECONDS = 60


def main(argv: list[str]) -> int:
    parser = cli.parser_for("wandb_sync", __doc__)
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument("--follow", action="store_true", help="keep sending until the runs end")
    parser.add_argument(
        "--project", metavar="[ENTITY/]PROJECT", help="by default, the run's log.wandb"
    )
    parser.add_argument("--new", action="store_true", help="send all steps, as a new W&B run")
    arguments = parser.parse_intermixed_args(argv)
    runs = {run.path: run for path in arguments.run_dirs for run in _runs_in(path)}
    projects = {run: _project(run, Log(wandb=arguments.project)) for run in runs.values()}
    check_wandb_is_installed()
    uploads = {
        run: upload(run, project, partial(_ended, run, arguments.follow), say, new=arguments.new)
        for run, project in projects.items()
    }
    return _in_turn(uploads)


def _runs_in(path: str) -> list[Run]:
    if not (folder := many_runs(path)):
        return [existing_run(path)]
    names = folder.load().rows if isinstance(folder, Campaign) else folder.names()
    return [run for run in map(folder.run, names) if run.is_launched()]


def _project(run: Run, asked: Log) -> str | None:
    config = RunState(run).config
    own = config.log if config else Log()
    if config and not (asked.uses_wandb or own.uses_wandb or is_tracked(run)):
        raise InputError(f"{run.path} was launched without log.wandb. Name one with --project.")
    return asked.wandb_project or own.wandb_project


def _ended(run: Run, follow: bool) -> bool:
    with suppress(SlurmError):
        return not follow or status_of(run).ended
    return False


def _in_turn(uploads: dict[Run, Iterator[None]]) -> int:
    """Advances each upload until all have ended, and returns the exit status."""
    status, pauses = 0, queue.pauses(_LONGEST_PAUSE_SECONDS)
    while True:
        for run, steps in list(uploads.items()):
            try:
                next(steps)
            except StopIteration:
                del uploads[run]
            except (WandbError, OSError) as error:
                print(f"error: {run.path} was not sent to W&B: {error}", file=sys.stderr)
                del uploads[run]
                status = 1
        if not uploads:
            return status
        time.sleep(next(pauses))


if __name__ == "__main__":
    cli.run(main)
