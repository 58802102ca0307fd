"""What `status`, `stop` and `report` do alike with a campaign's folder and a sweep's."""

import shlex
from contextlib import suppress
from pathlib import Path

from conf.errors import InputError
from conf.files import write_atomically
from slurm.commands import SlurmError
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.multirun import read_multirun
from toolkit.campaign.progress import find_resumed, refresh
from toolkit.campaign.ranking import group_columns
from toolkit.campaign.table import as_csv, may_write
from toolkit.run_folder.multirun import Multirun
from toolkit.run_folder.run import Run, existing_run
from toolkit.terminal.text import listed

ManyRuns = Campaign | Multirun


def many_runs(path: Path | str) -> ManyRuns | None:
    """The campaign or the sweep in this folder. None for a single run, and for any other folder."""
    if (campaign := Campaign(path)).is_written():
        return campaign
    sweep = Multirun(path)
    return sweep if not Run(path).is_launched() and sweep.names() else None


def single_run(path: str) -> Run:
    """The run in this folder, for a command that takes no sweep or campaign."""
    if not (folder := many_runs(path)):
        return existing_run(path)
    if isinstance(folder, Multirun):
        kind, names, command = "sweep", folder.names(), "toolkit.launch --multirun"
    else:
        kind, names, command = "campaign", [*folder.load().rows], "toolkit.campaign"
    runs = [Path(path, folder.parent, name) for name in names if folder.run(name).is_launched()]
    choose = f"Name one of its runs: {listed(runs, 4)}." if runs else "None of its runs has begun."
    raise InputError(
        f"{path} is a {kind}'s folder. {choose} `python -m toolkit.status {shlex.quote(path)}` "
        f"compares them. To go on with all, repeat its `python -m {command}` command."
    )


def current_ledger(folder: ManyRuns) -> tuple[Ledger, SlurmError | None]:
    """The runs as they stand now, and the error if Slurm was needed for that and is silent.

    It brings results.csv up to date, unless the folder is somebody else's.
    """
    if isinstance(folder, Multirun):
        ledger, silence = read_multirun(folder)
        with suppress(OSError):
            if may_write(folder.results):
                groups = group_columns(ledger.rankings())
                write_atomically(folder.results, as_csv(ledger.rows, groups, folder.parent))
        return ledger, silence
    try:
        with folder.editing() as ledger:
            find_resumed(folder, ledger)
            return ledger, refresh(folder, ledger)
    except OSError:
        find_resumed(folder, ledger := folder.load())
        return ledger, refresh(folder, ledger)


def report_if_over(folder: ManyRuns, ledger: Ledger) -> None:
    """Writes the report once no run is under way, if any has a result. A user's own file stays."""
    if ledger.under_way or not any(r.score_metric or r.step_seconds for r in ledger.rows.values()):
        return
    from toolkit.campaign.page import write_campaign_report  # matplotlib is slow to import.

    report = folder.path / "report.html"
    with suppress(InputError, OSError):  # A full disk must not hide how the runs ended.
        if not report.exists() or b"Written by Reshard" in report.read_bytes():
            write_campaign_report(folder)
