"""Launches the runs of one command, follows them, and tells how they ended."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from conf.errors import InputError
from conf.schema import Config
from conf.secrets import redact, secrets
from slurm.commands import SlurmError
from toolkit.inputs.check import Checked
from toolkit.lifecycle import fork, pipeline, stages
from toolkit.lifecycle.follower import LogReader, follow
from toolkit.run_folder.multirun import Multirun
from toolkit.run_folder.run import Run, RunError
from toolkit.run_folder.status import RunStatus, status_of
from toolkit.run_folder.summary import describe, summary
from toolkit.terminal.output import say


def launch_all(
    configs: Sequence[Config], sweep: Multirun | None = None
) -> tuple[list[dict[str, Any]], int]:
    """Each run's summary, and the exit status. All are checked before the first one starts."""
    checked = [stages.check(config) for config in configs]
    runs = [Run(str(each.config.run_dir)) for each in checked]
    readers = [LogReader(run.train_log) for run in runs]
    statuses: list[RunStatus] = []
    if sweep:
        sweep.begin([each.config for each in checked])
        for each, run in zip(checked, runs, strict=True):
            if not run.is_launched():  # The source may prune while a fork waits for its turn.
                fork.take_start(each, run)
    try:
        for each, run in zip(checked, runs, strict=True):
            statuses.append(_launch_in(sweep, each, run) if sweep else _launch(each, run))
        for index, (config, run) in enumerate(zip(configs, runs, strict=True)):
            if config.wait and not statuses[index].ended:
                statuses[index] = follow(run, config.cluster.poll_seconds, readers[index])
    except KeyboardInterrupt:
        for run in runs[: len(statuses) + 1]:
            if run.logs.exists():
                _tell(run, status_of(run))
        raise
    for run, status in zip(runs, statuses, strict=True):
        _tell(run, status)
    results = [summary(run, status) for run, status in zip(runs, statuses, strict=True)]
    return results, max(status.exit_status for status in statuses)


def _launch(checked: Checked, run: Run) -> RunStatus:
    try:
        return pipeline.launch(checked)
    except (RunError, SlurmError, OSError) as error:
        return RunStatus(run_dir=str(run.path), state="failed", message=str(error))


def _launch_in(sweep: Multirun, checked: Checked, run: Run) -> RunStatus:
    """Launches one run of a sweep, in which a run that cannot be planned stops no other."""
    if sweep.stop_request.exists():
        if run.is_launched():
            return status_of(run)
        return RunStatus(run_dir=str(run.path), state="stopped", message="It had not begun.")
    try:
        status = _launch(checked, run)
    except InputError as error:
        if len(sweep.asked()) == 1:
            raise
        status = RunStatus(run_dir=str(run.path), state="failed", message=str(error))
    if status.state == "failed":
        with suppress(OSError):
            sweep.note_error(run.path.name, redact(status.message, secrets()))
    return status


def _tell(run: Run, status: RunStatus) -> None:
    with redirect_stdout(sys.stderr if status.exit_status else sys.stdout):
        say(f"\n{describe(run, status)}")
        if status.state == "profiling":
            say("The job goes on. The same launch command, with this run_dir, picks it up.")
        elif not status.ended:
            say(f"Follow it with: python -m toolkit.status {shlex.quote(str(run.path))}")
