"""Queues a campaign's runs as job arrays, in such an order that Slurm itself keeps the cap."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from conf.errors import InputError
from slurm import queue
from slurm.commands import SlurmError
from toolkit.campaign.cells import Cell
from toolkit.campaign.deferring import search_job
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.tracking import Poll
from toolkit.lifecycle import jobs
from toolkit.lifecycle.display import say

_TASK = "toolkit.campaign.task"


def submit(campaign: Campaign, cells: Sequence[Cell], max_jobs: int) -> None:
    """Slurm caps only the tasks of one array, and these must all ask for the same nodes.

    So arrays go in waves. A wave is one array, or several that fit under the cap together, and
    waits for all that came before it, also from an earlier command.
    """
    with campaign.editing() as ledger:
        live = live_jobs(ledger)
        queued = sorted({job.partition("_")[0] for job in live})
        before: list[str] = []
        in_wave = len(live)
        for names in _alike(cells):
            if in_wave + len(names) > max_jobs:
                before, in_wave = list(queued), 0
            if arrays := _submit_array(campaign, ledger, names, max_jobs, before):
                queued += arrays
                in_wave += len(names)
                say(f"Submitted {len(names):,} runs as job array {', '.join(arrays)}.")


def live_jobs(ledger: Ledger) -> list[str]:
    ours = [row.job for row in ledger.known.values() if row.job]
    listed = Poll().jobs if ours else {}
    # Ids come round again, so the name must be one of ours too.
    found = (listed[job] for job in ours if job in listed)
    return [job.id for job in found if not job.ended and job.name.startswith("reshard-")]


def cancel(campaign: Campaign, ledger: Ledger) -> None:
    """The newest array goes first: the end of an earlier one would let it start."""
    if live := [*live_jobs(ledger), *filter(None, [search_job(campaign)])]:
        queue.cancel(*sorted({job.partition("_")[0] for job in live}, reverse=True))
    say(f"Cancelled {len(live):,} jobs.")


def _alike(cells: Sequence[Cell]) -> list[list[str]]:
    """Runs that can share an array. The smallest go first, as they start soonest."""
    groups: dict[tuple[int, str], list[str]] = defaultdict(list)
    for cell in cells:
        assert cell.config
        groups[cell.config.cluster.devices, repr(cell.config.cluster)].append(cell.name)
    return [groups[key] for key in sorted(groups)]


def _submit_array(
    campaign: Campaign, ledger: Ledger, names: list[str], at_once: int, after: list[str]
) -> list[str]:
    runs = [campaign.run(name) for name in names]
    for run in runs:
        run.forget_ending()
    # A folder of its own: an earlier array may still read its list of runs.
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=campaign.logs))
    folder.chmod(campaign.logs.stat().st_mode)
    refusal = ""
    try:
        jobs.submit_array(runs, folder, at_once=at_once, after_end=after, main=_TASK)
    except (InputError, SlurmError) as error:
        refusal = str(error)  # Such as a site's limit on queued jobs; earlier parts are in.
    arrays: dict[str, None] = {}
    for name, run in zip(names, runs, strict=True):
        submission = run.submission()
        if submission and submission.job and submission.logs == str(folder):
            ledger.change(name, state="queued", job=submission.job)
            arrays[submission.job.partition("_")[0]] = None
        else:
            ledger.change(name, state="failed", reason=refusal)
    return list(arrays)
