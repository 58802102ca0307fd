"""Plans a run again from its own lengths, once its answers have grown (`search.replan`)."""

from dataclasses import dataclass, replace
from statistics import fmean

from conf.schema import Config
from runtime.context import RunContext
from search.advice import changed, gigabytes
from search.calibration import calibrate, observed_lengths
from search.costs.profile import Profile
from search.estimate.prediction import complete_plan
from search.estimate.problem import Problem
from search.estimate.tool_use import TOOL_FIGURES
from search.plan.plan import NAMED_PLANS, Plan, Prediction
from search.planner import price
from toolkit.inputs.check import data_lengths
from toolkit.planning import selection
from toolkit.planning.history import is_comparable
from toolkit.run_folder.metrics import Line, since
from toolkit.run_folder.run import Run
from toolkit.terminal.text import duration

# Answers have grown if their mean length is this many times what it was.
_GROWN = 1.2
# A smaller speed-up is not worth the loss of bit identity.
_WORTHWHILE = 1.03
# The most steps whose lengths are taken together.
_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Growth:
    """Answers that have outgrown their plan, by the checkpoint of `step`."""

    step: int
    tokens_before: float
    # The newest lines of metrics.jsonl.
    lines: list[Line]

    def __str__(self) -> str:
        now = _mean_length(self.lines)
        return f"Answers have grown from {self.tokens_before:,.0f} to {now:,.0f} tokens."


def find_growth(config: Config, predicted: Prediction, run: Run, step: int) -> Growth | None:
    """None unless the run may be planned again, and has cause. This is quick.

    A plan that knew no lengths took every answer to reach the limit. So the newest answers are
    compared with the plan's length or with the first ones under that plan, whichever are shorter.
    """
    free = config.plan in NAMED_PLANS and not config.workload.force_lengths
    if not (config.search.replan and free and predicted.response_tokens):
        return None
    own = since(run.read_metrics(), predicted.after_step)
    if not (lines := [e for e in own if e["step"] <= step and e.get("response_length_deciles")]):
        return None
    count = max(1, min(_STEPS, len(lines) // 2))
    before = min(predicted.response_tokens, _mean_length(lines[:count]))
    if _mean_length(lines[-count:]) < _GROWN * before:
        return None
    return Growth(step=step, tokens_before=before, lines=lines[-count:])


def replan(run: Run, growth: Growth, host_gb: float) -> tuple[Plan, str]:
    """The plan to go on with, priced for the new lengths, and a sentence on the choice.

    `host_gb` is the memory that the job has on each node. Nothing is written to the run's folder.
    """
    context = RunContext.open(run, Config.load(run.config))
    problem = _with_own_lengths(context, growth)
    priced = selection.traced(price(problem, context.plan))[0]
    old = complete_plan(priced.estimator, priced.estimate).predicted
    plan = selection.plan_anew(problem).plan
    before, after = duration(old.step_seconds), duration(plan.predicted.step_seconds)
    needed = plan.predicted.host_memory_gb_per_node
    if plan.predicted.step_seconds * _WORTHWHILE > old.step_seconds:
        refusal = f"a step is estimated at {before}, and under a new plan at {after}"
    elif needed > max(host_gb, old.host_memory_gb_per_node):
        refusal = (
            f"a faster one ({after} a step, against {before}) needs {gigabytes(needed)} of host "
            f"memory, and the job has {gigabytes(host_gb)}"
        )
    else:
        refusal = ""
    sentence = f"Planned again: a step is estimated at {after}, and under the old plan at {before}."
    if refusal:
        plan, sentence = replace(context.plan, predicted=old), f"Keeping the plan: {refusal}."
    return replace(plan, predicted=replace(plan.predicted, after_step=growth.step)), sentence


def _with_own_lengths(context: RunContext, growth: Growth) -> Problem:
    config, profile = context.config, Profile.load(context.folder.profile)
    rows = data_lengths(context.inputs)
    task = config, context.graph, context.specs, profile
    problem = selection.build_problem(*task, rows, launching=True)
    # What the user expected of the lengths gives way to what the run has shown.
    problem = changed(problem, "workload", response_tokens=None, response_spread=0.0)
    problem = changed(problem, "workload", **dict.fromkeys(TOOL_FIGURES))
    if is_comparable(config, profile):
        return replace(problem, calibration=calibrate(problem, context.plan, growth.lines))
    return replace(problem, calibration=observed_lengths(problem, growth.lines, context.plan))


def _mean_length(lines: list[Line]) -> float:
    return fmean(line["response_length"] for line in lines)
