"""Takes cells up to their jobs: checks, profiles and plans them, and writes their folders."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from conf.errors import InputError
from conf.schema import Config
from conf.secrets import redact, secrets
from profiler import cache
from runtime.checkpoint.start import start_step
from runtime.stored import read_intact
from search.costs.datasheet import datasheet
from search.costs.profile import Profile
from search.plan.plan import NAMED_PLANS
from slurm.commands import SlurmError
from toolkit.campaign.cells import Cell
from toolkit.campaign.ledger import Campaign, Ledger
from toolkit.campaign.shared_plans import SharedPlans
from toolkit.inputs.check import Checked
from toolkit.inputs.defaults import with_defaults
from toolkit.lifecycle import pipeline, profile_job, stages
from toolkit.lifecycle.resume import check_resume, with_kept_settings
from toolkit.planning.disk import DiskUse
from toolkit.planning.refusals import NoFit
from toolkit.run_folder.metrics import grouped
from toolkit.run_folder.origin import with_inherited
from toolkit.run_folder.run import Run, RunError
from toolkit.run_folder.state import RunState
from toolkit.terminal.output import say

Item = TypeVar("Item")

_NEWS_SECONDS = 20


@dataclass(frozen=True, eq=False)
class CellGroup:
    """Runs that share one check, and one plan wherever it fits."""

    checked: Checked
    # Of the runs to prepare, by name.
    configs: dict[str, Config]
    # All its cells, also those that have run.
    cells: list[Cell]


class Preparation:
    """Checks, profiles and plans cells. One that fails is set aside, with the reason noted."""

    def __init__(self, campaign: Campaign, ledger: Ledger, *, dry_run: bool) -> None:
        self._campaign, self.ledger, self._dry_run = campaign, ledger, dry_run
        self.tasks: list[CellGroup] = []
        self.notes: dict[str, None] = {}
        # By run, the most that its checkpoints and export take.
        self.disk_bytes: dict[str, int] = {}

    def check(self, cells: Sequence[Cell]) -> None:
        """Makes the tasks of those cells whose row is `planned`."""
        alike: dict[tuple[Any, ...], dict[str, Config]] = defaultdict(dict)
        for cell in cells:
            if cell.config and self.ledger.rows[cell.name].state == "planned":
                with self._or_set_aside([cell.name]):
                    config, run = cell.config, self._campaign.run(cell.name)
                    if config.from_checkpoint:
                        config = with_defaults(with_inherited(config, run))
                    config = with_kept_settings(config, run)
                    # Cells that began on different days may have different tokens.
                    kept = (config.data.template_date, config.reward.on_none)
                    alike[cell.task, kept][cell.name] = config
        by_task, accepted = grouped(cells, lambda cell: cell.task), set()
        for (task, _), configs in _with_news("Checked", alike.items()):
            with self._or_set_aside(configs):
                checked = stages.check(config := next(iter(configs.values())))
                if not self._dry_run and repr(config.cluster) not in accepted:
                    pipeline.check_slurm(config, pipeline.runs_here(config))
                    accepted.add(repr(config.cluster))
                self.tasks.append(CellGroup(checked, configs, by_task[task]))

    def unprofiled(self) -> Iterator[tuple[list[CellGroup], Checked, Run]]:
        """For each kind of node: its tasks, all their models as one request, and a folder."""
        automatic = (task for task in self.tasks if task.checked.config.profile == "auto")
        lacking = (task for task in automatic if not profile_job.find_profile(task.checked))
        for file, tasks in grouped(lacking, lambda t: cache.own_file(t.checked.config)).items():
            specs = (spec for task in tasks for spec in task.checked.specs.values())
            together = replace(tasks[0].checked, specs={str(n): s for n, s in enumerate(specs)})
            yield tasks, together, Run(self._campaign.logs / file.stem)

    def profile(self) -> None:
        for tasks, checked, run in self.unprofiled():
            with self._or_set_aside(name for task in tasks for name in task.configs):
                profile_job.obtain_profile(checked, run, here=pipeline.runs_here(checked.config))

    def plan(self) -> None:
        """Plans the cells and writes each folder at once, so an interruption loses one search."""
        for task in _with_news("Planned", self.tasks):
            if any(self.ledger.rows[name].state != "planned" for name in task.configs):
                continue  # Its profiling has failed.
            with self._or_set_aside(task.configs):
                shared = self._earlier_plan(task) or SharedPlans(self._profile_for(task.checked))
                for name, config in task.configs.items():
                    with self._or_set_aside([name]):
                        self._settle(name, replace(task.checked, config=config), shared)
                self.notes |= shared.notes

    def _earlier_plan(self, task: CellGroup) -> SharedPlans | None:
        """The plan of the task's earlier runs, which a repeat that is added later also takes."""
        if task.checked.config.plan in NAMED_PLANS:
            for run in (self._campaign.run(cell.name) for cell in task.cells):
                failed = (end := run.outcome()) and end.state == "failed"
                plan, profile = run.stored_plan(), read_intact(run.profile, Profile.load)
                # A plan that was made on the way is for lengths that a new run does not have.
                first = plan and not plan.predicted.after_step
                if plan and first and profile and not failed and RunState(run).launch_config:
                    return SharedPlans(profile, plan)
        return None

    def _profile_for(self, checked: Checked) -> Profile:
        if profile := profile_job.find_profile(checked):
            return profile
        self.notes["The campaign will profile first, and then plan anew."] = None
        return datasheet(checked.config)

    def _settle(self, name: str, checked: Checked, shared: SharedPlans) -> None:
        config, run, profile = checked.config, self._campaign.run(name), shared.profile
        resumption = check_resume(run, checked)
        plan = shared.plan_for(checked, resumption.plan)
        if not (self._dry_run or resumption.finished):
            kept = resumption.plan and resumption.plan.calls == plan.calls
            stages.write_run(checked, plan, None if kept else profile)
            run.note_changes(resumption.step, resumption.told)
        self.notes |= dict.fromkeys(f"{name}: {note}" for note in resumption.notes)
        self.disk_bytes[name] = DiskUse.of(config, checked.graph, checked.specs, plan).total_bytes
        predicted, first = plan.predicted, start_step(config)
        whole, left = (
            predicted.run_seconds(max(0, config.train.steps - done)) * config.cluster.devices / 3600
            for done in (first, resumption.step or first)
        )
        self.ledger.change(
            name,
            predicted_step_seconds=predicted.step_seconds,
            predicted_peak_memory_gb=max(predicted.peak_memory_gb),
            predicted_gpu_hours=whole,
            predicted_gpu_hours_left=left,
            profile_source=profile.source,
            device_name=profile.hardware,
        )

    @contextmanager
    def _or_set_aside(self, names: Iterable[str]) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError, SlurmError) as error:
            state = "invalid" if isinstance(error, InputError) else "failed"
            state = "no_fit" if isinstance(error, NoFit) else state
            for name in names:
                self.ledger.change(name, state=state, reason=redact(str(error), secrets()))


def _with_news(verb: str, tasks: Collection[Item]) -> Iterator[Item]:
    due = time.monotonic() + _NEWS_SECONDS
    for done, task in enumerate(tasks):
        if time.monotonic() > due:
            due = time.monotonic() + _NEWS_SECONDS
            say(f"{verb} {done:,} of {len(tasks):,} distinct cells.")
        yield task
