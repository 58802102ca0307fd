"""One command's work on a campaign: find what is missing, prepare it, start it, follow it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conf.errors import InputError
from slurm import queue
from slurm.commands import SlurmError
from toolkit.campaign import display, submission
from toolkit.campaign.cells import Cell, expand
from toolkit.campaign.file import CampaignSpec
from toolkit.campaign.folders import report_if_over
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.preparation import Preparation
from toolkit.campaign.progress import look_at, refresh
from toolkit.campaign.ranking import compares_speed
from toolkit.campaign.table import SET_ASIDE, Row
from toolkit.campaign.task import accounted
from toolkit.inputs.models import explaining_os_errors
from toolkit.lifecycle import pipeline, stages
from toolkit.lifecycle.follower import PATIENCE_SECONDS
from toolkit.lifecycle.supervisor import supervise
from toolkit.run_folder.locks import holding, is_held
from toolkit.run_folder.scores import is_benchmark
from toolkit.terminal.output import say


@explaining_os_errors()
def carry_out(spec: CampaignSpec, arguments: Sequence[str]) -> tuple[Campaign, Ledger]:
    """Does what the command asks. `arguments` are its own, for a job that runs it again."""
    settings, campaign = spec.settings, Campaign(str(spec.settings.run_dir))
    campaign.check_is_ours()
    try:
        if settings.stop:
            return campaign, _stop(campaign)
        cells = expand(spec, campaign)
        if not any(cell.config for cell in cells):
            raise InputError(f"No cell can run. The first: {cells[0].problem}")
        if settings.dry_run:
            preparation = _check(campaign, cells, spec)
            _forecast(preparation)
            return campaign, preparation.ledger
        if is_held(campaign.command_lock):
            say("Another command is working on this campaign; waiting for it.")
        with holding(campaign.command_lock, give_up=lambda: False):
            campaign.stop_request.unlink(missing_ok=True)
            _start(campaign, cells, spec, arguments)
        if settings.wait:
            _follow(campaign, min(c.config.cluster.poll_seconds for c in cells if c.config))
    except SlurmError as error:
        raise InputError(f"The campaign has jobs, and Slurm cannot be reached: {error}") from None
    except KeyboardInterrupt:
        say("\nInterrupted. Any queued jobs go on, and the same command does what is missing.")
        raise
    ledger = campaign.load()
    report_if_over(campaign, ledger)
    display.show_reasons(ledger, states=("failed", "cancelled"))
    display.show_ending(campaign, ledger)
    if ledger.under_way:
        say("The jobs keep results.csv up to date, so you can log out. wait=true follows them.")
    return campaign, ledger


def _check(campaign: Campaign, cells: list[Cell], spec: CampaignSpec) -> Preparation:
    """Checks the runs to start. They are `planned` in a ledger that is not saved yet."""
    settings, ledger, snapshot = spec.settings, campaign.load(), queue.Snapshot()
    known, rows = ledger.known, {}
    to_redo = ("stopped", "cancelled", "failed") if settings.retry else ("stopped", "cancelled")
    for cell in cells:
        row = known.get(cell.name) or Row(cell=0, repeat=0, values={})
        row = replace(row, cell=cell.number, repeat=cell.repeat, values=cell.values)
        if config := cell.config:
            row = replace(row, device_count=config.cluster.devices, plan_source=config.plan)
            row = look_at(campaign.run(cell.name), row, snapshot)
            rows[cell.name] = row.unmeasured() if row.state in to_redo else row
        else:
            rows[cell.name] = replace(row, state="invalid", reason=cell.problem)
    ledger.adopt(rows, settings.max_gpu_hours)
    preparation = Preparation(campaign, ledger, dry_run=settings.dry_run)
    preparation.check(cells)
    preparation.notes |= dict.fromkeys(_advice(spec, cells))
    if set(ledger.states) == {"invalid"}:
        raise InputError(f"No cell can run. The first: {ledger.rows[cells[0].name].reason}")
    return preparation


def _advice(spec: CampaignSpec, cells: Sequence[Cell]) -> Iterator[str]:
    """What a campaign that compares learning lacks for that, before any time is spent."""
    learners = [cell.config for cell in cells if cell.config and not is_benchmark(cell.config)]
    if not learners or compares_speed(spec.grid):
        return
    if not all(config.eval.path for config in learners):
        yield "Without eval.path, learning is compared by training metrics."
    if spec.settings.repeats > 1 and not spec.seed_axes:
        yield "Repeats share a seed. For the spread of learning over seeds, put `seed` in the grid."


def _forecast(preparation: Preparation) -> None:
    preparation.plan()
    ledger = preparation.ledger
    planned = [name for name, row in ledger.rows.items() if row.state == "planned"]
    ledger.admit(planned, beside=["queued", "running"])
    disk = (size for n, size in preparation.disk_bytes.items() if ledger.rows[n].state == "planned")
    display.show_forecast(ledger, preparation.notes, sum(disk))


def _start(
    campaign: Campaign, cells: list[Cell], spec: CampaignSpec, arguments: Sequence[str]
) -> None:
    settings, preparation = spec.settings, _check(campaign, cells, spec)
    handed_over = not settings.wait and submission.hand_over(campaign, preparation, arguments)
    if not handed_over:
        preparation.profile()
        _forecast(preparation)
    with campaign.editing() as ledger:
        rows, known = preparation.ledger.rows, ledger.known
        for name, row in rows.items():
            # Jobs have gone on meanwhile.
            if row.under_way and name in known and known[name].job == row.job:
                rows[name] = replace(
                    known[name], cell=row.cell, repeat=row.repeat, values=row.values
                )
        ledger.adopt(rows, settings.max_gpu_hours)
        ledger.seed_axes = spec.seed_axes
    if handed_over:
        return
    if all(row.state in SET_ASIDE for row in rows.values()):
        raise InputError(f"Every cell is set aside; {campaign.results} has the reasons.")
    planned = [cell for cell in cells if rows[cell.name].state == "planned"]
    here = {cell.name: None for cell in planned if cell.config and pipeline.runs_here(cell.config)}
    if elsewhere := [cell for cell in planned if cell.name not in here]:
        submission.submit(campaign, elsewhere, settings.max_jobs)
    for name in here:
        campaign.run(name).forget_ending()
        # Only now: a stop that comes later also leaves its request in the run's folder.
        if campaign.stop_request.exists():
            break
        _train_here(campaign, name)


def _train_here(campaign: Campaign, name: str) -> None:
    run = campaign.run(name)
    run.record("train")
    with accounted(run) as wanted:
        if wanted:
            outcome = supervise(run)
            if outcome.state == "stopped" and not run.user_wants_stop():
                raise KeyboardInterrupt  # The signal was meant for the whole campaign.
            stages.wrap_up(run)
    display.show_news(campaign.load().rows[name])


def _follow(campaign: Campaign, poll_seconds: float) -> None:
    told = {name: row.state for name, row in campaign.load().rows.items()}
    answered = time.monotonic()
    for pause in queue.pauses(poll_seconds):
        with campaign.editing() as ledger:
            silence = refresh(campaign, ledger)
        if not silence:
            answered = time.monotonic()
        elif time.monotonic() - answered > PATIENCE_SECONDS:
            raise silence
        for name, row in ledger.rows.items():
            if told.get(name) != row.state:
                told[name] = row.state
                display.show_news(row)
        if not ledger.under_way:
            return
        time.sleep(pause)


def _stop(campaign: Campaign) -> Ledger:
    if not campaign.is_written():
        raise InputError(f"{campaign.path} holds no campaign to stop.")
    with campaign.editing() as ledger:
        submission.cancel(campaign, ledger)
    _follow(campaign, poll_seconds=5)
    display.show_ending(campaign, ledger := campaign.load())
    return ledger
