"""Everything that is fixed for a job. Each rank builds the same from the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from conf.schema import Config
from runtime.data.held_out import HeldOut
from runtime.data.rows import Rows
from runtime.folder import Inputs, RunFolder
from search.plan.graph import Graph
from search.plan.graph_config import build_graph, held_out_graph
from search.plan.held_out import HeldOutBatching
from search.plan.model.spec import ModelSpec
from search.plan.plan import Plan, check_plan, fit_plan, load_plan
from search.plan.sample_cost import SampleCost
from search.plan.schedule import Action, compile_schedule


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """A job's config, graph, models and plan. The master and the worker give each part its own."""

    folder: RunFolder
    config: Config
    inputs: Inputs
    graph: Graph
    specs: dict[str, ModelSpec]
    plan: Plan

    @staticmethod
    def open(folder: RunFolder, config: Config) -> "RunContext":
        inputs, plan = folder.load_inputs(), load_plan(folder.plan)
        graph = build_graph(config, retokenize=inputs.retokenize)
        plan = fit_plan(plan, graph)
        specs = {model: inputs.spec(model, scores=graph.scores(model)) for model in graph.models}
        check_plan(plan, graph, specs, config.cluster.devices)
        return RunContext(
            folder=folder, config=config, inputs=inputs, graph=graph, specs=specs, plan=plan
        )

    @cached_property
    def schedule(self) -> tuple[Action, ...]:
        return compile_schedule(self.graph, self.plan)

    @cached_property
    def eval_schedule(self) -> tuple[Action, ...]:
        return compile_schedule(self.graph, self.plan, only=self.graph.evaluated)

    @cached_property
    def eval_graph(self) -> Graph:
        return held_out_graph(self.graph, self.config)

    def graph_of(self, step: int) -> Graph:
        return self.eval_graph if step < 0 else self.graph

    @cached_property
    def sample_costs(self) -> dict[str, SampleCost]:
        calls = self.graph.calls
        return {
            name: SampleCost.of(calls[name], self.specs[calls[name].model or ""], placement)
            for name, placement in self.plan.calls.items()
        }

    @cached_property
    def rows(self) -> Rows:
        return Rows(Path(self.inputs.data))

    @cached_property
    def eval_rows(self) -> Rows:
        assert self.inputs.eval_data
        return Rows(Path(self.inputs.eval_data))

    @cached_property
    def held_out(self) -> HeldOut:
        batching = HeldOutBatching.of(self.config, self.graph)
        return HeldOut(self.eval_rows, batching, mixes_groups=not self.eval_graph.trained)

    def batch_rows(self, step: int) -> Sequence[int]:
        """A batch's rows of its data. An evaluation's batches count down from -1."""
        config, size = self.config, self.config.rows_per_step
        if step < 0:
            return self.held_out.batches[-step - 1]
        return self.rows.for_step(size, config.seed, step, config.data.shuffle)

    def open_data(self) -> list[Rows]:
        return [self.rows, *([self.eval_rows] if self.inputs.eval_data else [])]

    @cached_property
    def options(self) -> dict[str, Any]:
        return self.config.options

    @property
    def host_rank(self) -> int:
        """The rank that runs the algorithm's functions and adds up rewards, far from the master."""
        return self.config.cluster.devices - 1
