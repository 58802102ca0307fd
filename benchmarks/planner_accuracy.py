"""Predictions against real runs: step time, peak memory, and what the search gains.

  python -m benchmarks.planner_accuracy time   FOLDER [WORKLOAD...] [KEY=VALUE...]
  python -m benchmarks.planner_accuracy memory FOLDER [WORKLOAD...] [KEY=VALUE...]
  python -m benchmarks.planner_accuracy kinds  FOLDER [WORKLOAD...] [KEY=VALUE...]
  python -m benchmarks.planner_accuracy report FOLDER...

`time` makes one round. For each workload it does what a first launch does: it profiles, plans and
runs, with every plan. Given the same folder again, it adds a round.
`memory` runs the same plans while it counts live tensors, and then searches and runs under a
limit that the fastest plan breaks.
`kinds` times, weighs and reports the workloads with experts, LoRA, sequence parallelism and a host
optimizer. They share one profiling job and one set of ranks, so a round takes a few minutes.
The keys describe two devices, by default two CPU ranks here.
With cluster=slurm, run it inside an allocation.
"""

import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from random import Random

from benchmarks.planner_outcomes import LIMIT_SHARE, is_same, outcomes, report
from benchmarks.planner_workloads import KINDS, WORKLOADS, checked_job, plan_key
from conf.schema import Config
from runtime.data.rows import Rows
from runtime.folder import RunFolder
from search.plan.model.spec import ModelSpec
from search.plan.plan import Plan
from slurm.once import run_once
from toolkit.inputs.check import Checked
from toolkit.planning import selection
from toolkit.planning.refusals import NoFit

_TIMED_STEPS, _WEIGHED_STEPS, _UNEQUAL_STEPS = 4, 2, 12
_RANKS = str(Path(__file__).with_name("planner_ranks.py"))


def time_runs(folder: Path, workloads: list[str], keys: list[str]) -> None:
    part = _next_round(folder)
    for name in workloads:
        checked = checked_job(name, part, [f"train.steps={_TIMED_STEPS}", *keys])
        runs = _prepare_plans(checked, part / name)
        _run(checked, Random(part.name).sample(runs, len(runs)))


def memory_runs(folder: Path, workloads: list[str], keys: list[str]) -> None:
    for name in workloads:
        steps = _WEIGHED_STEPS if WORKLOADS[name].lengths else _UNEQUAL_STEPS
        own = [f"train.steps={steps}", "runtime.count_tensors=true", *keys]
        checked = checked_job(name, part := folder / "memory", own)
        _run(checked, _prepare_plans(checked, part / name))
        limit = outcomes(part / name)["search"].memory_gb * LIMIT_SHARE
        checked = checked_job(name, part, [*own, f"cluster.device_memory_gb={limit}"])
        (folder / "limited").mkdir(exist_ok=True)
        if _prepare(checked, run := folder / "limited" / name / "search", "search"):
            _run(checked, [run])


def kinds_round(folder: Path, workloads: list[str], keys: list[str]) -> None:
    """Memory does not vary, so only the first round weighs it."""
    part, first = _next_round(folder), not (folder / "memory").exists()
    keys = [f"cache_dir={part / 'cache'}", *keys]
    jobs = {
        name: checked_job(name, part, [f"train.steps={_TIMED_STEPS}", *keys]) for name in workloads
    }
    specs = {f"{name} {m}": spec for name, job in jobs.items() for m, spec in job.specs.items()}
    _profile(jobs[workloads[0]].config, specs, part)
    runs = [run for name, job in jobs.items() for run in _prepare_plans(job, part / name)]
    for name in workloads if first else ():
        own = [f"train.steps={_WEIGHED_STEPS}", "runtime.count_tensors=true", *keys]
        runs += _prepare_plans(checked_job(name, folder / "memory", own), folder / "memory" / name)
    _run(jobs[workloads[0]], runs)
    report([folder])


def _next_round(folder: Path) -> Path:
    return folder / f"time-{len(list(folder.glob('time-*'))) + 1}"


def _profile(config: Config, specs: dict[str, ModelSpec], folder: Path) -> None:
    request = selection.profile_request(config, specs)
    run_once(config.cluster, selection.profiler_program(request, folder), folder / "profile.log")


def _prepare_plans(checked: Checked, folder: Path) -> list[Path]:
    """The runs of the workload that names `folder`. A plan that equals an earlier one has none."""
    runs: dict[Path, Plan] = {}
    for name in WORKLOADS[folder.name].plans:
        plan = _prepare(checked, folder / name, plan_key(name, checked.graph, folder / name))
        if plan and not any(is_same(plan, other) for other in runs.values()):
            runs[folder / name] = plan
    return list(runs)


def _prepare(checked: Checked, run: Path, plan: str) -> Plan | None:
    """Writes a run folder, after profiling if the cache lacks the model. None if nothing fits."""
    config = replace(checked.config, plan=plan)
    task, log = (config, checked.graph, checked.specs), run.parent / "profile.log"
    if not selection.find_profile(*task):
        _profile(config, checked.specs, run.parent)
    if not (profile := selection.find_profile(*task)):
        sys.exit(f"Profiling failed; see {log}.")
    try:
        chosen = selection.choose_plan(*task, profile, Rows(Path(checked.inputs.data))).plan
    except NoFit:
        return None
    folder = RunFolder(run)
    config.save(folder.config)
    chosen.save(folder.plan)
    profile.save(folder.profile)
    folder.save_inputs(checked.inputs)
    return chosen


def _run(checked: Checked, runs: list[Path]) -> None:
    """One set of ranks makes all the runs, to import torch once."""
    program, log = [sys.executable, "-P", _RANKS, *map(str, runs)], runs[0].parent / "runs.log"
    for folder, own in groupby(runs, lambda run: run.parent):
        print(f"{folder}: {', '.join(run.name for run in own)}", flush=True)
    if run_once(checked.config.cluster, program, log):
        sys.exit(f"A run failed; see {log}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time" | "memory" | "kinds" as part, name, *words]:
            chosen = [word for word in words if word in WORKLOADS]
            keys = [word for word in words if word not in WORKLOADS]
            make = {"time": time_runs, "memory": memory_runs, "kinds": kinds_round}[part]
            usual = [each for each in WORKLOADS if (each in KINDS) == (part == "kinds")]
            make(Path(name).absolute(), chosen or usual, keys)
        case ["report", *names] if names:
            report([Path(name) for name in names])
        case _:
            sys.exit(f"{__doc__}\nWorkloads: {', '.join(WORKLOADS)}.")
