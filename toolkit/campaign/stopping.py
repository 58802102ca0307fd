"""Stops a campaign or a sweep, so that the same command goes on from where each run was."""

from conf.files import write_atomically
from toolkit.campaign.folders import ManyRuns, current_ledger
from toolkit.campaign.ledger import Campaign
from toolkit.lifecycle.stopping import stop_runs
from toolkit.terminal.output import say


def stop_all(folder: ManyRuns, *, wait: bool) -> None:
    # First, so that a command that is still at work starts no other run.
    write_atomically(folder.stop_request, "stop\n")
    ledger, _ = current_ledger(folder)
    names = [n for n, row in ledger.known.items() if row.under_way or row.state == "planned"]
    runs = [run for run in map(folder.run, names) if run.path.exists()]
    if isinstance(folder, Campaign) and folder.search.submission():
        runs.append(folder.search)
    if not (stop_runs(runs, wait=wait) or names):
        say("All runs have already ended; there is nothing to stop.")
