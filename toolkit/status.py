"""Show where a run stands: its job, step, time left, or the error that ended it.

For a campaign or a sweep, show each run's state and scores, and which setting learns best.
Exit status: 0; 1 if the run has failed or was cancelled, or one of many has and no other is under
way; 2 if RUN_DIR holds no run, campaign or sweep.
"""

import json

from conf.errors import InputError
from toolkit.campaign import display
from toolkit.campaign.folders import ManyRuns, current_ledger, many_runs
from toolkit.run_folder.run import existing_run
from toolkit.run_folder.status import reachable_status
from toolkit.run_folder.summary import describe, summary
from toolkit.terminal import cli


def main(argv: list[str]) -> int:
    parser = cli.parser_for("status", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="of a launch, a sweep or a campaign")
    parser.add_argument("--json", action="store_true", help="print one JSON object; or json=true")
    arguments = parser.parse_args(["--json" if each == "json=true" else each for each in argv])
    if folder := many_runs(arguments.run_dir):
        return _show_many(folder, as_json=arguments.json)
    run = existing_run(arguments.run_dir)
    status = reachable_status(run)
    print(json.dumps(summary(run, status)) if arguments.json else describe(run, status))
    return status.exit_status


def _show_many(folder: ManyRuns, *, as_json: bool) -> int:
    ledger, silence = current_ledger(folder)
    if silence:
        raise InputError(f"{folder.path} has jobs, and Slurm cannot be reached: {silence}")
    if as_json:
        print(json.dumps(display.summary(folder, ledger)))
    else:
        display.show_status(folder, ledger)
    return ledger.exit_status


if __name__ == "__main__":
    cli.run(main)
