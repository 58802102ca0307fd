"""What a run logs: metrics, samples and evaluations, TensorBoard, the trace and its progress."""

import time
from collections import deque
from typing import Any, Literal

import numpy as np

from conf.log import log
from conf.schema import Config
from runtime.checkpoint.start import start_step
from runtime.control.drift import DRIFT_STEPS, drift_warning
from runtime.control.step_state import StepState
from runtime.control.tensorboard_log import TensorBoardLog
from runtime.control.trace import Trace
from runtime.control.update_check import UpdateCheck
from runtime.folder import Progress, RunFolder
from runtime.journal import Journal
from search.plan.graph import Graph
from search.plan.plan import Prediction

_PRINTED = (
    *("reward", "kl", "teacher_kl", "loss", "accuracy", "grad_norm", "response_length"),
    *("tool_calls", "tool_errors"),
)
_PRINTED_GROUPS = 12
_FLAT_STEPS_TO_WARN = 5
# Rewriting a file after every short step would slow the master down.
_PROGRESS_SECONDS, _TRACE_SECONDS = 1.0, 30.0


class Recorder:
    """Writes a run's records, on the master's file thread. Only `measure` runs beside it."""

    def __init__(
        self, folder: RunFolder, config: Config, graph: Graph, predicted: Prediction, last_step: int
    ) -> None:
        self._folder, self._steps, self._predicted = folder, config.train.steps, predicted
        # With nothing saved, an evaluation before the first step may be of another model.
        kept = range(last_step + 1 if last_step > start_step(config) else 0)
        self._metrics, self._samples, self._evaluations = (
            Journal(path, kept, folder.superseded)
            for path in (folder.metrics, folder.samples, folder.evaluations)
        )
        self._updates = UpdateCheck(graph.metric_prefixes, config, self._metrics.records())
        self.evaluated = self._evaluations.steps
        self.drop_partial_evaluation()
        self._tensorboard = TensorBoardLog(folder.tensorboard, last_step)
        self._trace = Trace(folder.trace)
        self._progress_due = self._trace_due = 0.0
        self._flat_steps, self._stale = 0, graph.staleness.max_age > 0
        self._recent: deque[dict[str, Any]] = deque(maxlen=DRIFT_STEPS)
        self._drifting_steps = 0
        folder.save_progress(Progress(state="running", step=last_step))

    def add_step(self, batch: StepState, metrics: dict[str, Any]) -> None:
        self._samples.add(batch.step, batch.logged_lines())
        self._metrics.add(batch.step, [metrics])
        self._tensorboard.add(batch.step, metrics)
        self._trace.add(batch)
        seconds = metrics["step_seconds"]
        brief = _brief(metrics, *["sampler_kl"] * self._stale)
        log.info(f"step {batch.step}/{self._steps}  {brief}  {seconds:.2f} s")
        self._warn_of_flat_rewards(metrics)
        self._warn_of_drift(metrics)
        self._updates.add(batch.step, metrics)
        if (now := time.monotonic()) >= self._progress_due:
            self._progress_due = now + _PROGRESS_SECONDS
            # A stale run's step with no stale token began later steps' answers, so it sets no pace.
            pace = None if self._stale and metrics.get("staleness") == 0 else seconds
            progress = Progress(state="running", step=batch.step, step_seconds=pace)
            self._folder.save_progress(progress)
        if now >= self._trace_due:
            self._trace_due = now + _TRACE_SECONDS
            self._trace.write()

    def add_evaluation(self, step: int, metrics: dict[str, Any], groups: list[str]) -> None:
        self._evaluations.add(step, [metrics])
        self._tensorboard.add(step, metrics, "eval/")
        passes = [name for name in metrics if name.startswith("pass@")]
        shown = dict.fromkeys(passes[:1] + passes[-1:])
        log.info(f"held-out after step {step}  {_brief(metrics, *shown)}")
        for group in groups[:_PRINTED_GROUPS]:
            own = {name: metrics.get(f"{group}/{name}") for name in (*_PRINTED, *shown)}
            log.info(f"  {group}  {_brief(own, *shown)}")

    def drop_partial_evaluation(self) -> None:
        """The last rank writes answers batch by batch, and they count once eval.jsonl has them."""
        Journal(self._folder.eval_samples, self.evaluated, self._folder.superseded)

    def sync(self) -> None:
        """Flushes the journals before a checkpoint, so that they lack none of its steps."""
        for journal in (self._metrics, self._samples, self._evaluations):
            journal.sync()

    def close(self, state: Literal["stopped", "finished"], step: int) -> None:
        self._trace.write()
        self._tensorboard.close()
        if state == "finished":
            self._folder.note_saved(
                finished_step=step * bool(self._steps), evaluated=not self._steps
            )
        self._folder.save_progress(Progress(state=state, step=step))

    def measure(self, batch: StepState, seconds: float) -> dict[str, Any]:
        prompts, responses = batch.lengths()
        return {
            "step_seconds": seconds,
            "predicted_step_seconds": self._predicted.step_seconds,
            "realloc_bytes": 0,
            **batch.metrics.values(),
            "prompt_length": float(prompts.mean()),
            "response_length": float(responses.mean()),
            "response_length_deciles": np.quantile(responses, np.arange(11) / 10).round(1).tolist(),
            "tokens_per_second": float(prompts.sum() + responses.sum()) / seconds,
            "peak_memory_gb": max(batch.peak_bytes) / 1e9,
            "memory_gb": [size / 1e9 for size in batch.peak_bytes],
            **{f"seconds/{action.name}": task.seconds for task, action in batch.tasks.items()},
        }

    def _warn_of_flat_rewards(self, metrics: dict[str, Any]) -> None:
        self._flat_steps = self._flat_steps + 1 if metrics.get("no_spread_share") == 1 else 0
        # At 5, 10, 20… steps in a row.
        times, rest = divmod(self._flat_steps, _FLAT_STEPS_TO_WARN)
        if not rest and times.bit_count() == 1:
            log.warning(
                f"rewards have had no spread for {self._flat_steps} steps, so there is "
                "nothing to learn from. Read samples.jsonl; check the reward, "
                "generation.temperature and generation.max_new_tokens."
            )

    def _warn_of_drift(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        if warning := drift_warning(self._recent):
            self._drifting_steps += 1
            if self._drifting_steps.bit_count() == 1:  # Ever more seldom.
                log.warning(warning)


def _brief(metrics: dict[str, Any], *more: str) -> str:
    shown = (name for name in (*_PRINTED, *more) if metrics.get(name) is not None)
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in shown)
