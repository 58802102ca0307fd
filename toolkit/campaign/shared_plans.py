"""Lets the cells of one task share a plan, wherever it fits in memory.

The seed and the number of steps decide which rows meet in a step, and so the peak memory.
"""

from dataclasses import replace

import numpy as np

from search.costs.profile import Profile
from search.estimate.prediction import complete_plan
from search.estimate.problem import DataLengths
from search.plan.plan import Plan
from search.planner import price
from toolkit.inputs.check import Checked, data_lengths
from toolkit.lifecycle import stages
from toolkit.planning.refusals import NoFit
from toolkit.planning.selection import build_problem, traced


class SharedPlans:
    """The plans found so far for one task, with the profile that they were made from."""

    def __init__(self, profile: Profile, *plans: Plan) -> None:
        self.profile, self._plans = profile, list(plans)
        self.notes: dict[str, None] = {}
        self._chosen: dict[tuple[int, ...], Plan | NoFit] = {}

    def plan_for(self, checked: Checked, own: Plan | None = None) -> Plan:
        """A resumed cell's `own` plan, another cell's, or a new one: the first that fits."""
        config, rows = checked.config, data_lengths(checked.inputs)
        if own and (fitting := self._if_it_fits(own, checked, rows)):
            return fitting
        vary = np.ptp(rows.prompt_lengths) or np.ptp(rows.response_lengths, axis=0).any()
        order = (config.seed, config.train.steps) if vary else ()
        if order not in self._chosen:
            shared = (self._if_it_fits(plan, checked, rows) for plan in self._plans)
            self._chosen[order] = next(filter(None, shared), None) or self._search(checked)
        if isinstance(chosen := self._chosen[order], NoFit):
            raise chosen
        return chosen

    def _search(self, checked: Checked) -> Plan | NoFit:
        try:
            choice = stages.choose_plan(checked, self.profile)
        except NoFit as error:
            return error
        self.notes |= dict.fromkeys(choice.notes)
        self._plans.append(choice.plan)
        return choice.plan

    def _if_it_fits(self, plan: Plan, checked: Checked, rows: DataLengths) -> Plan | None:
        """The plan, with this cell's own memory as its prediction."""
        task = checked.config, checked.graph, checked.specs, self.profile
        problem = build_problem(*task, rows, launching=True)
        if not (priced := traced(price(problem, plan))[0]).estimate.fits:
            return None
        own = complete_plan(priced.estimator, priced.estimate).predicted
        memory = (
            *("peak_memory_gb", "memory_gb", "host_memory_gb_per_node"),
            *("saves_in_place", "save_wait_seconds"),
        )
        predicted = replace(plan.predicted, **{name: getattr(own, name) for name in memory})
        return replace(plan, predicted=predicted)
