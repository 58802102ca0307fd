"""Which checkpoint `checkpoint.keep_best` has kept, for status and `step=best`."""

from runtime.checkpoint.best import best_checkpoint, best_of, scores_of
from runtime.checkpoint.manifest import Best
from runtime.checkpoint.start import start_step
from toolkit.run_folder.state import RunState


def best_step(state: RunState) -> tuple[Best | None, str]:
    """The best checkpoint with a remark on it, or None with the reason."""
    run, config = state.run, state.config
    if not (config and (metric := config.checkpoint.keep_best)):
        return None, "the run has no checkpoint.keep_best."
    evaluations = run.comparable_evaluations()
    scores = scores_of(metric, evaluations)
    if not (kept := best_checkpoint(run, metric, scores)):
        if evaluations and not scores:
            return None, f"no line of {run.evaluations.name} has a value of {metric}."
        return None, f"no step that was evaluated for {metric} has a checkpoint."
    remark = f"step {kept.step}, with held-out {metric} {kept.value:.4g}"
    if (top := best_of(metric, scores | {kept.step: kept.value})) and top.value != kept.value:
        why = "before training" if top.step == start_step(config) else "which has no checkpoint"
        remark += f"; step {top.step}, {why}, had {top.value:.4g}"
    if first := run.comparable_from(kept.step):
        remark += f"; steps before {first} were evaluated otherwise, and do not count"
    return kept, f"{remark}."
