"""A run's Slurm jobs: what they ask for, and how they are submitted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.cluster_keys import slurm_seconds
from conf.errors import warn
from conf.files import write_atomically
from conf.schema import Config
from runtime.checkpoint.start import start_step
from search.plan.plan import Prediction, load_plan
from slurm import batch, request
from slurm.batch import Job
from slurm.environment import python_module
from toolkit.run_folder.run import JobStage, Run

# Starting the ranks and loading the weights, which the plan does not predict.
_START_SECONDS = 600
_SEARCH_MEMORY_GB = 4


def ranks_program(config: Config, run: Run) -> list[str]:
    return python_module("runtime.main", run.path, python=config.cluster.rank_python)


def warning_seconds(config: Config, predicted: Prediction, limit_seconds: float) -> float:
    """Time to end the steps under way and to save, twice over; at most a third of the limit."""
    under_way = 2 * predicted.step_seconds
    if config.eval.path:  # A batch of evaluation samples whole answers, as a first step does.
        under_way = max(under_way, predicted.step_seconds + predicted.catch_up_seconds)
    needed = 2 * (under_way + predicted.save_seconds) + 60
    return min(config.cluster.warning_seconds or needed, limit_seconds / 3, 86400)


def wanted_memory_gb(predicted: Prediction) -> float:
    """A node's host memory, with a margin."""
    return 1.25 * predicted.host_memory_gb_per_node + 2


def training_job(config: Config, run: Run, predicted: Prediction) -> Job:
    cluster, host_gb = config.cluster, predicted.host_memory_gb_per_node
    # A resumed run catches up too, if it has to drop its begun answers.
    steps = max(0, config.train.steps - (run.saved_step or start_step(config)))
    work = predicted.run_seconds(steps) + predicted.save_seconds + predicted.export_seconds
    asked = slurm_seconds(cluster.time) if cluster.time else 1.5 * work + _START_SECONDS
    too_short = cluster.least_time and asked < slurm_seconds(cluster.least_time)
    time = cluster.time if cluster.time and not too_short else batch.time_for(cluster, asked)
    wanted_gb = wanted_memory_gb(predicted)
    return Job(
        name=run.job_name("train"),
        cluster=cluster,
        command=python_module("toolkit.lifecycle.supervisor", run.path),
        logs=run.logs,
        time=time,
        memory_gb=batch.memory_for(cluster, wanted_gb, host_gb) if host_gb else None,
        warning_seconds=warning_seconds(config, predicted, slurm_seconds(time)),
    )


def search_job(
    config: Config,
    name: str,
    command: Sequence[str],
    logs: Path,
    seconds: float,
    after: Sequence[str] = (),
) -> Job:
    """A job of one CPU for `seconds` of searching; with a GPU only where none runs without."""
    small = request.one_cpu(config.cluster, config.cluster.search_partition)
    if config.cluster.device == "cuda" and not batch.accepts(small):
        with_gpu = replace(small, device="cuda")
        small = with_gpu if batch.accepts(with_gpu) else small
    return Job(
        name=name,
        cluster=small,
        command=["env", "HF_HUB_OFFLINE=1", *command],
        logs=logs,
        time=batch.time_for(small, 2 * seconds + _START_SECONDS),
        memory_gb=None if config.cluster.memory_gb == 0 else _SEARCH_MEMORY_GB,
        after_success=after,
        unwanted=(*request.GPU_OPTIONS, "exclusive"),
    )


def submit(run: Run, stage: JobStage, job: Job, **details: Any) -> str:
    """Submits and records a run's job. If the launch dies midway, the next still finds the job."""
    write_atomically(run.logs / f"{stage}.sh", batch.script(job))
    details |= {"name": job.name, "cluster": request.cluster_name(job.cluster)}
    run.record(stage, **details)
    job_id = batch.submit(job)
    run.record(stage, job=job_id, **details)
    if doubt := batch.doubt(job, job_id):
        warn(f"job {job_id} may never start. {doubt}")
    return job_id


def saved_job(run: Run) -> Job:
    """The training job of a written run folder."""
    return training_job(Config.load(run.config), run, load_plan(run.plan).predicted)
