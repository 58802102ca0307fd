"""Which checkpoint `checkpoint.keep_best` keeps.

It follows from the evaluations and the checkpoints that exist, so no kill leaves it out of date.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from runtime.checkpoint.manifest import Best, DamagedError, published, read_manifest
from runtime.folder import RunFolder


def lower_is_better(metric: str) -> bool:
    """True for a loss or a KL divergence, also of one set. `reward/NAME` is always a reward."""
    *parents, name = metric.split("/")
    return parents[-1:] != ["reward"] and name.rpartition("_")[2] in ("loss", "kl")


def scores_of(metric: str, evaluations: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """The metric by step, where it is a number."""
    return {e["step"]: e[metric] for e in evaluations if isinstance(e.get(metric), int | float)}


def best_of(metric: str, scores: Mapping[int, float]) -> Best | None:
    """The best step. Of equal ones, the earliest."""
    choose = min if lower_is_better(metric) else max
    step = choose(sorted(scores), key=scores.__getitem__, default=None)
    return None if step is None else Best(metric=metric, step=step, value=scores[step])


def best_checkpoint(
    run: RunFolder, metric: str, scores: Mapping[int, float], pending: Collection[int] = ()
) -> Best | None:
    """The best of the steps that have a whole checkpoint, or are about to (`pending`).

    Only scores that compare with the latest one count."""
    saved, known = set(pending), dict(scores)
    for folder in published(run.checkpoints):
        with suppress(DamagedError):
            saved.add((manifest := read_manifest(folder)).step)
            # The copy counts where eval.jsonl has lost its line.
            if manifest.best and manifest.best.metric == metric:
                known.setdefault(manifest.best.step, manifest.best.value)
    first = run.comparable_from(max(known, default=0))
    return best_of(metric, {step: known[step] for step in known.keys() & saved if step >= first})
