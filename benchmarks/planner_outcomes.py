"""Reads the runs of `planner_accuracy`, and prints them beside their predictions."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.planner_workloads import PLANS, WORKLOADS
from runtime.folder import RunFolder
from search.plan.plan import Plan, load_plan
from toolkit.run_folder.metrics import read_journal, typical

# The limit on memory, as a share of the searched plan's peak.
LIMIT_SHARE = 0.75


@dataclass(frozen=True)
class Measured:
    # The first of the names that gave this plan.
    name: str
    plan: Plan
    seconds: float
    memory_gb: float

    @property
    def error(self) -> float:
        return self.plan.predicted.step_seconds / self.seconds - 1

    @property
    def margin(self) -> float:
        return max(self.plan.predicted.peak_memory_gb) / self.memory_gb - 1


@dataclass(frozen=True)
class Errors:
    # Of each pair of workload and plan over its rounds, and of each run by itself.
    pairs: list[float] = field(default_factory=list)
    runs: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)


def is_same(one: Plan, other: Plan) -> bool:
    return (one.calls, one.order) == (other.calls, other.order)


def outcomes(folder: Path) -> dict[str, Measured]:
    """One workload's, by plan. A run's first step warms up, and does not count towards its time."""
    found: dict[str, Measured] = {}
    for name in PLANS:
        run = RunFolder(folder / name)
        if not run.plan.exists():
            continue
        plan = load_plan(run.plan)
        steps = list(read_journal(run.metrics))
        if same := [each for each in found.values() if is_same(each.plan, plan)]:
            found[name] = same[0]
        elif steps[1:] and (seconds := typical(steps, "step_seconds")):
            found[name] = Measured(name, plan, seconds, max(s["peak_memory_gb"] for s in steps))
    return found


def report(folders: list[Path]) -> None:
    groups = {False: Errors(), True: Errors()}
    for folder in folders:
        print(f"\n{folder.name:24} measured predicted   error  vs search   each round's error")
        for workload, scenario in WORKLOADS.items():
            errors = groups[scenario.held_out]
            rounds = [outcomes(each) for each in sorted(folder.glob(f"time-*/{workload}"))]
            _show_times(workload, [each for each in rounds if "search" in each], errors)
            _show_memory(workload, folder, errors)
    for held_out, errors in groups.items():
        if errors != Errors():
            print("\nHeld-out workloads:" if held_out else "\nThe estimator's own workloads:")
            _sum_up(errors)


def _sum_up(errors: Errors) -> None:
    for name, found in (("pairs, over their rounds", errors.pairs), ("single runs", errors.runs)):
        if sizes := [abs(error) for error in found]:
            print(
                f"{len(sizes)} {name}: median error {median(sizes):.1%}, worst {max(sizes):.1%}, "
                f"{sum(size > 0.25 for size in sizes)} over 25%; bias {median(found):+.1%}."
            )
    if margins := errors.margins:
        print(f"{len(margins)} memory predictions: {min(margins):+.1%} to {max(margins):+.1%}.")


def _show_times(workload: str, rounds: list[dict[str, Measured]], errors: Errors) -> None:
    """Each figure is the median over the rounds."""
    ratios = []
    for name in (name for name in PLANS if rounds and all(name in each for each in rounds)):
        runs = [each[name] for each in rounds]
        error = median(run.error for run in runs)
        ratios.append(median(each[name].seconds / each["search"].seconds for each in rounds))
        print(
            f"{workload:12} {name:11} {median(run.seconds for run in runs):7.3f} s "
            f"{median(run.plan.predicted.step_seconds for run in runs):7.3f} s {error:+7.1%} "
            f"{ratios[-1]:9.2f}×   {' '.join(f'{run.error:+.0%}' for run in runs)}"
        )
        # A plan with several names counts once.
        if own := [run.error for run in runs if run.name == name]:
            errors.runs.extend(own)
            errors.pairs.append(error)
    if ratios:
        print(f"{'':12} the search is {1 / min(ratios) - 1:.1%} over the fastest")


def _show_memory(workload: str, folder: Path, errors: Errors) -> None:
    if "search" not in (weighed := outcomes(folder / "memory" / workload)):
        return
    margins = {each.name: each.margin for each in weighed.values()}
    errors.margins.extend(margins.values())
    sizes = (f"{n} {1e3 * weighed[n].memory_gb:.1f} MB {each:+.1%}" for n, each in margins.items())
    print(f"{workload:12} memory: {', '.join(sizes)}")
    if not (folder / "limited").exists():
        return
    limit = weighed["search"].memory_gb * LIMIT_SHARE
    tight = outcomes(folder / "limited" / workload).get("search")
    result = f"it peaks at {tight.memory_gb:.4f}" if tight else "no plan fits"
    print(f"{'':12} under a limit of {limit:.4f} GB {result}")
