"""A resume that changes how a run is evaluated, so that its earlier scores no longer compare."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.schema import Config
from conf.sections import Generation
from runtime.checkpoint.manifest import KEEP
from runtime.data.rows import Rows
from runtime.folder import SaveRecord
from search.plan.graph import Kind
from toolkit.inputs.check import Checked
from toolkit.run_folder.best import best_step
from toolkit.run_folder.metrics import read_journal
from toolkit.run_folder.state import RunState


def describe_evaluation_change(state: RunState, checked: Checked) -> list[str]:
    if not (changed := _changed(state, checked)):
        return []
    notes = [
        f"The evaluation has other {' and '.join(changed)}, so later held-out scores are not "
        "compared with earlier ones."
    ]
    if best := best_step(state)[0]:
        notes.append(
            f"checkpoint.keep_best starts anew. The best so far, checkpoints/step-{best.step}, "
            "stays until you delete it."
        )
    return notes


def note_evaluation_change(state: RunState, checked: Checked) -> None:
    """Records where scores start anew, and spares the former best. It precedes the new config."""
    run, step = state.run, _next_evaluation(state)
    before = (run.load_save_record() or SaveRecord()).evaluation_changes
    # Steps that are trained again are evaluated as the run is now.
    steps = {min(each, step) for each in before}
    if _changed(state, checked):
        steps.add(step)
        if best := best_step(state)[0]:
            (run.checkpoints / f"step-{best.step}" / KEEP).touch()
    if (after := sorted(steps - {0})) != before:
        run.note_saved(evaluation_changes=after)


def _next_evaluation(state: RunState) -> int:
    """The step after the last score that the run keeps; 0 if it keeps none."""
    if not (saved := state.checkpoint_step):
        return 0
    steps = [line["step"] for line in read_journal(state.run.evaluations)]
    steps += [state.manifest.best.step] if state.manifest and state.manifest.best else []
    return max((step + 1 for step in steps if step <= saved), default=0)


def _changed(state: RunState, checked: Checked) -> list[str]:
    before, now, rows = state.config, checked.config, checked.inputs.eval_data
    if not (before and rows and _next_evaluation(state)):
        return []
    sources = state.run.load_sources() or (state.manifest.sources if state.manifest else {})
    if "eval.path" in sources:
        other_rows = sources["eval.path"] != Rows(rows).fingerprint
    else:  # The first release stored no fingerprint of them.
        other_rows = (before.eval.path, before.eval.max_rows) != (now.eval.path, now.eval.max_rows)
    samples = checked.graph.has(Kind.GENERATE)
    differs = {
        "rows": other_rows,
        "sampling settings": samples and _sampling(before) != _sampling(now),
        "rewards": samples and _rewards(before) != _rewards(now),
    }
    return [name for name, differ in differs.items() if differ]


def _sampling(config: Config) -> Generation:
    """What decides an answer. A tool's file may move, and its processes only set the speed."""
    generation = config.eval_generation
    return replace(
        generation,
        tools=[Path(each).name for each in generation.tools],
        environment=generation.environment and Path(generation.environment).name,
        tool_workers=None,
        tool_timeout_seconds=Generation().tool_timeout_seconds,
    )


def _rewards(config: Config) -> list[Any]:
    """What decides an answer's reward. A function's file may move, so its folder is left out."""
    reward = config.reward
    functions = re.sub(r"/[^:]*/", "", str(reward.fn))
    weights = {name: m.reward_weight for name, m in config.models.items() if m.reward_weight}
    return [functions, weights, reward.weights, reward.kwargs, reward.model_weight]
