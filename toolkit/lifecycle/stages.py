"""The stages of a launch that need no job: check, plan, write the run folder, wrap up."""

from contextlib import suppress
from dataclasses import replace

from conf.errors import InputError
from conf.files import write_document
from conf.schema import Config
from runtime.folder import SaveRecord
from search.costs.profile import Profile
from search.plan.plan import Plan
from toolkit.inputs.adapters import check_random_bases
from toolkit.inputs.check import Checked, check_inputs, data_lengths
from toolkit.lifecycle.evaluation_change import note_evaluation_change
from toolkit.lifecycle.fork import check_fork, take_start
from toolkit.lifecycle.resume import check_bases_remain, kept_ties, with_kept_settings
from toolkit.lifecycle.sources import sources_of
from toolkit.planning import selection
from toolkit.planning.chosen_plan import ChosenPlan
from toolkit.planning.history import learn_from_run
from toolkit.run_folder.origin import with_inherited
from toolkit.run_folder.run import Run, new_run_dir
from toolkit.run_folder.state import RunState
from toolkit.terminal.output import working
from toolkit.tracking.client import check_wandb_is_installed


def check(config: Config) -> Checked:
    """Every check that needs no profile and no job. It writes to the cache alone."""
    run = Run(config.run_dir or new_run_dir(config.algorithm.get("name", "run")))
    run.check_is_ours()
    if config.log.uses_wandb:
        check_wandb_is_installed()
    with working("Checking the models and the data"):
        config = with_inherited(replace(config, run_dir=str(run.path)), run)
        check_bases_remain(config, run)
        checked = check_fork(check_inputs(with_kept_settings(config, run), kept_ties(run)), run)
        check_random_bases(checked.config, checked.inputs)
        selection.check_plan_input(checked.config, checked.graph, checked.specs, launching=True)
    return checked


def choose_plan(checked: Checked, profile: Profile, kept: Plan | None = None) -> ChosenPlan:
    """Search, or price the plan that a resumed run keeps."""
    task = (checked.config, checked.graph, checked.specs, profile)
    rows = data_lengths(checked.inputs)
    if kept:
        return selection.price_plan(*task, kept, rows, launching=True)
    with working("Planning") as progress:
        return selection.choose_plan(*task, rows, progress, launching=True)


def write_run(checked: Checked, plan: Plan, profile: Profile | None) -> Run:
    """Make the folder that a supervisor trains. Without `profile`, the folder keeps its own."""
    assert checked.config.run_dir
    run = Run(checked.config.run_dir)
    take_start(checked, run)
    note_evaluation_change(RunState(run), checked)
    write_document(run.sources, sources_of(checked.config, checked.inputs))
    run.save_inputs(checked.inputs)
    # Training on replaces an export. One that the run goes back on, or writes again, is kept.
    exported = (run.load_save_record() or SaveRecord()).export_step
    extends = exported <= run.saved_step and exported < checked.config.train.steps
    no_export = {} if extends else {"export_step": 0, "export_files": {}}
    run.note_saved(finished_step=0, evaluated=False, **no_export)
    run.progress.unlink(missing_ok=True)
    if profile:
        profile.save(run.profile)
    # The config comes last: if the launch dies before, the next one sees the same changes.
    plan.save(run.plan)
    checked.config.save(run.config)
    return run


def wrap_up(run: Run) -> None:
    """After the last job: the next plan learns this run's times, and the report is written."""
    learn_from_run(run.path)
    if run.metrics.exists() or run.evaluations.exists():
        from toolkit.report.run_page import write_run_report  # matplotlib is slow to import.

        with suppress(InputError, OSError):  # A full disk must not hide how the run ended.
            write_run_report(run)
