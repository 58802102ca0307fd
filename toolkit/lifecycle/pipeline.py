"""A launch from end to end: check, profile, search, and train here or submit."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.cluster_keys import slurm_seconds
from conf.errors import InputError, warn
from conf.schema import Config
from runtime.checkpoint.start import START
from search.plan.plan import Prediction
from slurm import batch, discovery, mpi, queue
from slurm.commands import SlurmError
from slurm.environment import python_module
from toolkit.inputs.check import Checked
from toolkit.lifecycle import fork, jobs, profile_job, stages
from toolkit.lifecycle.resume import Resumption, check_resume, differences
from toolkit.lifecycle.supervisor import supervise
from toolkit.planning.disk import DiskUse
from toolkit.planning.display import show
from toolkit.planning.refusals import NoFit
from toolkit.run_folder.locks import holding, is_held
from toolkit.run_folder.run import Outcome, Run, RunError
from toolkit.run_folder.status import RunStatus, live_job, reachable_status, status_of, with_outcome
from toolkit.terminal import cli
from toolkit.terminal.output import say
from toolkit.terminal.text import spell_seconds


def launch(checked: Checked, *, in_search_job: bool = False) -> RunStatus:
    """Starts or resumes a run. Returns when it has ended here, or has been queued."""
    config, run = checked.config, Run(str(checked.config.run_dir))
    here = not in_search_job and runs_here(config)
    with _only_launch(run) as alone:
        status = reachable_status(run)
        busy = status.state in ("searching", "queued", "running")
        resumption = check_resume(run, checked)
        if not alone or (busy and not (in_search_job and status.job == queue.own_job())):
            say("This run is already under way; no second job is started.")
            for change in differences(run, config).values():
                say(f"  not applied, unless you stop it and launch again: {change}")
            return status
        if resumption.finished:
            more = f" A larger train.steps extends it: {run.resume_command} train.steps=N"
            say(f"This run has finished {resumption.step} steps.{more * bool(run.saved_step)}")
            for change in differences(run, config).values():
                say(f"  not applied: {change}")
            for note in resumption.notes:
                say(f"  {note}")
            if status.state != "finished":
                run.forget_ending()
            return replace(status, state="finished", message="", details="")
        check_slurm(config, here)
        run.forget_ending()
        for line in fork.describe_fork(checked, run):
            say(line)
        # Before any job: the source may prune its checkpoint while this run waits.
        fork.take_start(checked, run)
        if resumption.step:
            say(f"Resuming from step {resumption.step}.")
        for change in resumption.told:
            say(f"  {change}")
        if config.cluster.search_job and not (here or in_search_job or resumption.plan):
            _submit_search(checked, run)
            return status_of(run)
        _prepare(checked, run, resumption, here)
        run.note_changes(resumption.step, resumption.told)
        if here:
            return _train_here(run)
        job = jobs.saved_job(run)
        job_id = jobs.submit(run, "train", job)
        limit = spell_seconds(slurm_seconds(job.time))
        say(f"Submitted training job {job_id}, with a time limit of {job.time} ({limit}).")
        return status_of(run)


def runs_here(config: Config) -> bool:
    """Whether the ranks start under this process: by mpiexec, or as steps of this allocation."""
    return config.cluster.launcher == "local" or bool(discovery.current_allocation(config.cluster))


def dry_run(config: Config) -> dict[str, Any]:
    """What a launch would do, with no job and no write to the run folder."""
    checked = stages.check(config)
    config, run = checked.config, Run(str(checked.config.run_dir))
    resumption = check_resume(run, checked)
    for line in fork.describe_fork(checked, run):
        say(line)
    for change in resumption.told:
        say(f"  {change}")
    choice = None
    if profile := profile_job.find_profile(checked):
        choice = stages.choose_plan(checked, profile, resumption.plan)
        show(choice := replace(choice, resumed_step=resumption.step))
    else:
        say("No profile is cached, so no plan is shown; profile=datasheet estimates one.")
        say("A launch profiles first, and then sets the memory, the warning and any unset time.")
    program = jobs.ranks_program(config, run)
    if runs_here(config):
        script = f"#!/bin/bash\n{shlex.join(mpi.start_command(config.cluster, program))}\n"
    else:
        srun = shlex.join(mpi.start_command(batch.with_cpus(config.cluster), program))
        comment = f"The supervisor runs, and restarts if need be:\n{srun}"
        job = jobs.training_job(config, run, choice.plan.predicted if choice else Prediction())
        script = batch.script(replace(job, comment=comment))
        say(f"The time limit is {job.time} ({spell_seconds(slurm_seconds(job.time))}).")
    say("This is a dry run, and nothing was started. A launch would run this script:")
    plan = choice.summary() | choice.advice_summary() if choice else None
    return {"run_dir": str(run.path), "state": "dry_run", "script": script, "plan": plan}


@contextmanager
def _only_launch(run: Run) -> Iterator[bool]:
    """Holds the launch lock, and records a failure. Yields False if another launch trains."""
    is_new = not run.path.exists()
    if is_held(run.launch_lock) and not is_held(run.supervisor_lock):
        say("Another launch is preparing this run; waiting for it.")
    with holding(run.launch_lock, give_up=lambda: is_held(run.supervisor_lock)) as held:
        try:
            yield held
        except (InputError, RunError) as error:
            if is_new and not run.submission() and isinstance(error, InputError):
                for folder in (run.logs, run.checkpoints / START):
                    shutil.rmtree(folder, ignore_errors=True)
                for folder in (run.checkpoints, run.path):
                    with suppress(OSError):
                        folder.rmdir()
            elif held and not run.outcome() and status_of(run).state == "preparing":
                run.save_outcome(Outcome(state="failed", message=str(error)))
            raise


def check_slurm(config: Config, here: bool) -> None:
    """Checks that the ranks can be started, before any time is spent on profiling."""
    if config.cluster.launcher == "local":
        mpi.find_mpiexec()
        return
    try:
        discovery.settings(config.cluster)
        mpi.check_plugin(config.cluster)
    except SlurmError as error:
        raise InputError(
            f"Slurm cannot be reached: {error}\nLaunch on a login node, or set cluster=local."
        ) from None
    if not here:
        batch.check(jobs.training_job(config, Run(str(config.run_dir)), Prediction()))


def _prepare(checked: Checked, run: Run, resumption: Resumption, here: bool) -> None:
    if resumption.plan and not profile_job.find_profile(checked):
        say("Keeping the run's plan.")
        disk = DiskUse.of(checked.config, checked.graph, checked.specs, resumption.plan)
        if shortage := disk.shortage(checked.config.run_dir):
            warn(shortage)
        stages.write_run(checked, resumption.plan, None)
        return
    profile = profile_job.obtain_profile(checked, run, here=here)
    try:
        choice = stages.choose_plan(checked, profile, resumption.plan)
    except NoFit:
        if not resumption.plan:
            raise
        # More steps may hold longer rows than those that the plan was made for.
        resumption, choice = replace(resumption, plan=None), stages.choose_plan(checked, profile)
    if resumption.step:
        say("Keeping the run's plan." if resumption.plan else "Planned again.")
    show(replace(choice, resumed_step=resumption.step))
    after_step = resumption.plan.predicted.after_step if resumption.plan else resumption.step
    predicted = replace(choice.plan.predicted, after_step=after_step)
    plan = replace(resumption.plan or choice.plan, predicted=predicted)
    stages.write_run(checked, plan, profile)


def _train_here(run: Run) -> RunStatus:
    run.record("train")
    outcome = supervise(run, echo=say)
    stages.wrap_up(run)
    # On a full disk the outcome may not have reached the folder.
    return with_outcome(status_of(run), outcome)


def _submit_search(checked: Checked, run: Run) -> None:
    """Submits the search job, which goes on with the launch and submits the training job."""
    config, after = checked.config, None
    if not profile_job.find_profile(checked):
        after = live_job(run, "profile") or profile_job.submit_profiling_job(checked, run)
    config.save(saved := run.logs / "search-config.yaml")
    name, command = run.job_name("search"), python_module("toolkit.lifecycle.pipeline", saved)
    waits = [after] if after else []
    job = jobs.search_job(config, name, command, run.logs, config.search.seconds, waits)
    job_id = jobs.submit(run, "search", job, after=after)
    say(f"Submitted search job {job_id}, which will submit the training job. You can log out.")


def _go_on_in_search_job(argv: list[str]) -> int:
    config = Config.load(Path(argv[0]))
    # Plans must fit the training job's memory, and not this small job's.
    os.environ.pop("SLURM_MEM_PER_NODE", None)
    try:
        launch(stages.check(config), in_search_job=True)
    except (InputError, RunError) as error:
        Run(str(config.run_dir)).save_outcome(Outcome(state="failed", message=str(error)))
        raise
    return 0


if __name__ == "__main__":
    cli.run(_go_on_in_search_job)
