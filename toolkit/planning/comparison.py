"""Shows the plans for lists of `cluster.nodes`, `generation.slices` and `generation.lag`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.schema import Config
from search.advice import gigabytes
from search.plan.staleness import Staleness
from toolkit.planning.chosen_plan import ChosenPlan, refused_lengths
from toolkit.planning.display import hours_unit, new_table, source_of
from toolkit.planning.tool_notes import tool_lines, tool_notes
from toolkit.terminal.text import amount, duration

# A row is one line, also in a log.
_LEAST_WIDTH = 100


class Setting(NamedTuple):
    """One combination of the listed values."""

    nodes: int
    slices: int
    lag: int

    @staticmethod
    def of(config: Config) -> "Setting":
        return Setting(config.cluster.nodes, config.generation.slices, config.generation.lag)

    @property
    def synchronous(self) -> "Setting":
        return self._replace(slices=1, lag=0)

    @property
    def max_staleness(self) -> int:
        return Staleness(slices=self.slices, lag=self.lag).max_age


# None where nothing fits.
Choices = Mapping[Setting, ChosenPlan | None]


def size_summaries(choices: Choices) -> list[dict[str, Any]]:
    return [
        choice.summary() if choice else {"nodes": setting.nodes, "step_seconds": None}
        for setting, choice in choices.items()
    ]


def staleness_summaries(choices: Choices, asked: Sequence[Setting]) -> list[dict[str, Any]]:
    """One for each setting that was `asked` for. `choices` also has their synchronous ones."""
    return [
        {
            **setting._asdict(),
            "max_staleness": setting.max_staleness,
            **(choice.summary() if (choice := choices[setting]) else {"step_seconds": None}),
            "synchronous_step_seconds": _step(choices[setting.synchronous]),
            "gain": _gain(choices, setting),
        }
        for setting in asked
    ]


def show_sizes(choices: Choices) -> None:
    """Time against cost, by the number of nodes."""
    unit = hours_unit(_any(choices))
    table = new_table("nodes", "devices", "step", "whole run", unit, "memory", "gain")
    for setting, choice in choices.items():
        if choice is None:
            table.add_row(str(setting.nodes), "", "does not fit")
            continue
        step, heuristic = choice.plan.predicted.step_seconds, choice.baselines["heuristic"]
        gain = f"{heuristic / step:.2f}×" if heuristic else "does not fit"
        times = duration(step), duration(choice.hours * 3600), amount(choice.gpu_hours)
        memory = gigabytes(choice.peak.total)
        table.add_row(str(setting.nodes), str(choice.problem.devices), *times, memory, gain)
    legend = "Memory is the fullest device's peak. The gain is over the heuristic plan."
    _show(choices, table, legend, [])


def show_staleness(choices: Choices) -> None:
    """Time against staleness, for each number of nodes."""
    figures = "step", "gain", hours_unit(_any(choices)), "memory", "generation"
    table = new_table("nodes", "slices", "lag", "staleness", *figures)
    for setting, choice in choices.items():
        keys = map(str, (*setting, setting.max_staleness))
        if choice is None:
            table.add_row(*keys, "does not fit")
            continue
        gain, own = _gain(choices, setting), choice.own_generation_devices
        table.add_row(
            *keys,
            duration(choice.plan.predicted.step_seconds),
            f"{gain:.2f}×" if gain else "",
            amount(choice.gpu_hours),
            gigabytes(choice.peak.total),
            f"{own} own" if own else "shared",
        )
    legend = (
        "Staleness is the greatest age of a trained token, in steps. The gain is over the "
        "synchronous step on as many nodes.\nMemory is the fullest device's peak. Generation has "
        "devices of its own, or shares them with other calls."
    )
    # The gain rests on the answers' lengths, so the reader must know what was assumed of them.
    _show(choices, table, legend, _any(choices).input_notes)


def _show(choices: Choices, table: Table, legend: str, notes: Sequence[str]) -> None:
    console, problem = Console(), _any(choices).problem
    console.width = max(console.width, _LEAST_WIDTH)
    title = f"{problem.config.train.steps:,} steps, estimated from {source_of(problem)}"
    console.print(Text(title, "bold"))
    console.print(table)
    for line in [legend, *tool_lines(problem)]:
        console.print(Text(line), soft_wrap=True)
    clocks = (note for each in choices.values() if each for note in each.clock_notes)
    for note in dict.fromkeys([*notes, *tool_notes(problem), *refused_lengths(problem), *clocks]):
        console.print(Text(f"Note: {note}"), soft_wrap=True)


def _any(choices: Choices) -> ChosenPlan:
    return next(choice for choice in choices.values() if choice)


def _step(choice: ChosenPlan | None) -> float | None:
    return choice.plan.predicted.step_seconds if choice else None


def _gain(choices: Choices, setting: Setting) -> float | None:
    synchronous, own = _step(choices[setting.synchronous]), _step(choices[setting])
    return synchronous / own if synchronous and own else None
