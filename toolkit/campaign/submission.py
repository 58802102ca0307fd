"""A campaign's Slurm jobs: the arrays that train its runs, and the job that plans them."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conf.cluster_keys import Cluster, slurm_seconds
from conf.errors import InputError
from conf.files import write_document
from slurm import batch, queue, request
from slurm.commands import SlurmError
from slurm.environment import python_module
from toolkit.campaign.cells import Cell
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.preparation import Preparation
from toolkit.lifecycle import jobs, pipeline, profile_job
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.run import Run
from toolkit.run_folder.status import find_job, live_job
from toolkit.terminal.output import say


def submit(campaign: Campaign, cells: Sequence[Cell], max_jobs: int) -> None:
    """Submits the cells as job arrays, of which at most `max_jobs` tasks run at once.

    Slurm caps only the tasks of one array, and these must all ask for the same nodes.

    So arrays go in waves. A wave is one array, or several that fit under the cap together, and
    waits for all that came before it, also from an earlier command. A job can wait only for jobs
    of its own cluster, so the cap holds on each cluster.
    """
    with campaign.editing() as ledger:
        if campaign.stop_request.exists():  # Under the lock, for which a stop waits.
            return
        live = _live_jobs(campaign, ledger)
        queued = {on: _arrays(ids) for on, ids in live.items()}
        before: dict[str | None, list[str]] = {}
        in_wave = sum(map(len, live.values()))
        for cluster, names in _alike(cells):
            on, size = request.cluster_name(cluster), batch.largest_array(cluster)
            if in_wave + len(names) > max_jobs:
                before, in_wave = dict(queued), 0
            # A job of an earlier release has no cluster on record.
            after = [job for name in {on, None} for job in before.get(name, [])]
            if arrays := _submit_alike(campaign, ledger, names, size, max_jobs, after):
                queued[on] = queued.get(on, []) + arrays
                in_wave += len(names)
                say(f"Submitted {len(names):,} runs as job array {', '.join(arrays)}.")


def hand_over(campaign: Campaign, preparation: Preparation, arguments: Sequence[str]) -> bool:
    """Whether a job will run the command again, with these arguments, in place of this one.

    With `cluster.search_job` a small job plans and submits, so that nobody waits for a profile.
    It follows one profiling job. If another kind of node needs one, it hands over in turn.
    """
    configs = [task.checked.config for task in preparation.tasks]
    config = next((c for c in configs if c.cluster.search_job and not pipeline.runs_here(c)), None)
    if not config:
        return False
    job = live_job(campaign.search, "search")
    if job and job != queue.own_job():
        say(f"Search job {job} will plan and submit what is missing.")
        return True
    after = []
    for _, checked, run in preparation.unprofiled():
        # A search job asks for each profile once, so that jobs cannot follow each other for ever.
        if not (job and run.submission()):
            after.append(live_job(run, "profile") or profile_job.submit_profiling_job(checked, run))
            break
    if job and not after:
        return False
    run, seconds = campaign.search, sum(each.search.seconds for each in configs)
    run.forget_ending()
    command = python_module("toolkit.campaign", *arguments, "cluster.allocation=new")
    search = jobs.search_job(config, run.job_name("search"), command, run.logs, seconds, after)
    say(
        f"Submitted search job {jobs.submit(run, 'search', search)}, which will plan the cells "
        f"and submit them. Its output will be in {run.logs}. You can log out."
    )
    return True


def cancel(campaign: Campaign, ledger: Ledger) -> None:
    """Cancels all jobs, the newest array first: the end of an earlier one would let it start."""
    live = _live_jobs(campaign, ledger, campaign.search)
    for on, ids in live.items():
        queue.cancel(*reversed(_arrays(ids)), on=on)
    say(f"Cancelled {sum(map(len, live.values())):,} jobs.")


def _live_jobs(campaign: Campaign, ledger: Ledger, *others: Run) -> dict[str | None, list[str]]:
    """The ids of the queued and running jobs of the cells and of `others`, by cluster."""
    runs = [*(campaign.run(name) for name, row in ledger.known.items() if row.job), *others]
    snapshot, live = queue.Snapshot(), defaultdict(list)
    for submission in filter(None, map(Run.submission, runs)):
        if (job := find_job(submission, snapshot)) and not job.ended:
            live[submission.cluster].append(job.id)
    return live


def _arrays(ids: Sequence[str]) -> list[str]:
    return sorted({job.partition("_")[0] for job in ids})


def _alike(cells: Sequence[Cell]) -> list[tuple[Cluster, list[str]]]:
    """The names of the runs that ask for the same nodes. The smallest come first."""
    clusters = {cell.name: cell.config.cluster for cell in cells if cell.config}
    groups = grouped(clusters, lambda name: (clusters[name].devices, repr(clusters[name])))
    return [(clusters[names[0]], names) for _, names in sorted(groups.items())]


def _submit_alike(
    campaign: Campaign, ledger: Ledger, names: list[str], size: int, at_once: int, after: list[str]
) -> list[str]:
    """The ids of arrays of up to `size` runs. Each follows the last, so that `at_once` holds."""
    for name in names:
        campaign.run(name).forget_ending()
    # A folder of its own: an earlier array may still read its list of runs.
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=campaign.logs))
    folder.chmod(campaign.logs.stat().st_mode)
    arrays: list[str] = []
    try:
        while part := names[:size]:
            runs = list(map(campaign.run, part))
            arrays.append(_submit_array(runs, folder, at_once, arrays[-1:] or after))
            for task, name in enumerate(part):
                ledger.change(name, state="queued", job=f"{arrays[-1]}_{task}")
            names = names[size:]
    except (InputError, SlurmError) as error:  # Such as a site's limit on queued jobs.
        for name in names:
            ledger.change(name, state="failed", reason=str(error))
    return arrays


def _submit_array(runs: Sequence[Run], folder: Path, at_once: int, after: list[str]) -> str:
    """One array, whose tasks ask for the most time and memory that any of the runs needs."""
    alone, name = [jobs.saved_job(run) for run in runs], runs[0].job_name("array")
    write_document(listing := folder / f"{name}.json", {"runs": [str(run.path) for run in runs]})
    array = replace(
        max(alone, key=lambda job: slurm_seconds(job.time)),
        name=name,
        command=python_module("toolkit.campaign.task", "--array", listing),
        logs=folder,
        memory_gb=max(job.memory_gb or 0 for job in alone),
        tasks=len(runs),
        at_once=at_once,
        after_end=after,
    )
    on = request.cluster_name(array.cluster)
    for run in runs:
        run.record("train", name=name, cluster=on)
    array_id = batch.submit(array)
    for task, run in enumerate(runs):
        run.record("train", name=name, cluster=on, job=f"{array_id}_{task}", logs=str(folder))
    return array_id
