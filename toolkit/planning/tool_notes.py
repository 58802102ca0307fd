"""What a plan says of tools: the use that it priced, and what it could not know."""

from collections.abc import Iterator
from dataclasses import astuple

from search.estimate.problem import Problem, WithHeldOut, WithObservation
from search.estimate.tool_use import TOOL_FIGURES
from toolkit.terminal.text import amount, duration


def tool_lines(problem: Problem) -> list[str]:
    if not (use := problem.tool_use) or not any(astuple(use)):
        return []
    mean, given = problem.generated.mean, _given(problem)
    learnt = problem.calibration.tools.keys() - given
    sources = ["the workload keys"] * bool(given) + ["the last run"] * bool(learnt)
    line = (
        f"Tools, from {' and '.join(sources)}: an answer calls them in {amount(use.turns)} "
        f"turn{'s' * (use.turns != 1)}, and {amount(mean * (1 - use.sampled_share(mean)))} of its "
        f"{amount(mean)} tokens are their results."
    )
    if use.seconds:
        line += (
            f" It waits {duration(use.seconds)} for them, and a step's slowest "
            f"{duration(use.longest_seconds)}."
        )
    return [line]


def tool_summary(problem: Problem) -> dict[str, dict[str, float] | None]:
    use = problem.tool_use
    return {"tools": dict(zip(TOOL_FIGURES, astuple(use), strict=True)) if use else None}


def tool_notes(problem: Problem) -> Iterator[str]:
    if not (use := problem.tool_use):
        return
    config, known = problem.config, _given(problem) | problem.calibration.tools.keys()
    if not config.generation.has_tools:
        yield "Tools are priced, and a run would have none: generation.tools is not set."
    if not known:
        yield (
            "Tool time is not priced, and every token is taken to be sampled. Set "
            "workload.tool_turns, workload.tool_tokens, workload.tool_seconds and "
            "workload.longest_tool_seconds, or first run 3 steps with a measured profile."
        )
    elif not known & {"tool_seconds", "longest_tool_seconds"}:
        yield (
            "Tool time is not priced. Set workload.tool_seconds and workload.longest_tool_seconds."
        )
    elif use.seconds and "longest_tool_seconds" not in known:
        yield (
            "Every turn's tools are taken to be equally slow. A step waits for its slowest answer, "
            "so set workload.longest_tool_seconds too."
        )
    if use.tokens >= problem.generated.mean:
        yield (
            f"{amount(use.tokens)} tokens of tools' results do not fit into answers of "
            f"{amount(problem.generated.mean)}. workload.response_tokens and "
            "generation.max_new_tokens include them."
        )
    if config.generation.environment:
        yield _observation_note(problem)


def _observation_note(problem: Problem) -> str:
    note = (
        f"Memory allows for prompts of {problem.prompts.max:,} tokens, as reset's observation may "
        "be that long. A lower data.max_prompt_tokens saves memory."
    )
    data = problem.data.data if isinstance(problem.data, WithHeldOut) else problem.data
    known = problem.config.workload.prompt_tokens or problem.calibration.prompt_tokens
    if known or data is None or isinstance(data, WithObservation):
        return note
    return f"{note} The times leave the observation out; workload.prompt_tokens can include it."


def _given(problem: Problem) -> set[str]:
    return {name for name in TOOL_FIGURES if getattr(problem.config.workload, name) is not None}
