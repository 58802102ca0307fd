"""Have a run, or all runs of a campaign or a sweep, save at the next step and stop.

Jobs that are still queued are cancelled. `toolkit.launch --resume RUN_DIR` goes on with a run, and
the same command with a campaign or a sweep.
"""

from conf.errors import InputError
from slurm.commands import SlurmError
from toolkit.campaign import display
from toolkit.campaign.folders import current_ledger, many_runs
from toolkit.campaign.stopping import stop_all
from toolkit.lifecycle.stopping import stop_runs
from toolkit.run_folder.run import Run, existing_run
from toolkit.run_folder.status import reachable_status
from toolkit.run_folder.summary import describe
from toolkit.terminal import cli
from toolkit.terminal.output import say


def main(argv: list[str]) -> int:
    parser = cli.parser_for("stop", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="of a launch, a sweep or a campaign")
    parser.add_argument("--no-wait", action="store_true", help="return once the request is made")
    arguments = parser.parse_args(argv)
    path, wait = arguments.run_dir, not arguments.no_wait
    try:
        if folder := many_runs(path):
            stop_all(folder, wait=wait)
            display.show_status(folder, current_ledger(folder)[0])
        else:
            _stop_one(existing_run(path), wait=wait)
    except SlurmError as error:
        raise InputError(f"{path} has a job, and Slurm cannot be reached: {error}") from None
    except PermissionError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Ask its owner.") from None
    return 0


def _stop_one(run: Run, *, wait: bool) -> None:
    if reachable_status(run).ended:
        say("The run has already ended; there is nothing to stop.")
    else:
        stop_runs([run], wait=wait)
    print(describe(run, reachable_status(run)))


if __name__ == "__main__":
    cli.run(main)
