"""The one number by which runs are compared, and a run's values of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from conf.schema import Config
from runtime.checkpoint.best import lower_is_better
from runtime.data.builtin import SYNTHETIC
from toolkit.run_folder.metrics import Line

# An algorithm's score is the first of these that it logs.
HEADLINES = ("reward", "accuracy", "loss")
# One training step is noisy, so a training score is a mean over this share of the steps.
_WINDOW_SHARE = 0.1


@dataclass(frozen=True)
class Score:
    """A metric of eval.jsonl, or of metrics.jsonl where a run has no held-out data."""

    metric: str
    held_out: bool

    @staticmethod
    def named(name: str) -> "Score":
        journal, _, metric = name.partition("/")
        return Score(metric, journal == "eval")

    @property
    def name(self) -> str:
        """As in results.csv: `eval/reward` or `train/loss`."""
        return f"{'eval' if self.held_out else 'train'}/{self.metric}"

    @property
    def title(self) -> str:
        return f"{'held-out' if self.held_out else 'training'} {self.metric}"

    @property
    def sign(self) -> int:
        """1 where higher is better, and -1 where lower is."""
        return -1 if lower_is_better(self.metric) else 1


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A run's score at its first step, at its latest, and at its best.

    `first` and `last` are None where the metric was not finite there.
    """

    score: Score
    first: float | None
    last: float | None
    last_step: int
    best: float | None
    best_step: int | None

    @staticmethod
    def of(score: Score, lines: Sequence[Line]) -> "Scores":
        values = [_number(line.get(score.metric)) for line in lines]
        width = 1 if score.held_out else max(1, round(_WINDOW_SHARE * len(lines)))
        # The windows do not overlap, and the last one ends with the last step.
        ends = range(len(lines), width - 1, -width)[::-1]
        means = {lines[end - 1]["step"]: _mean(values[end - width : end]) for end in ends}
        finite = {step: mean for step, mean in means.items() if mean is not None}
        best_step = max(finite, key=lambda step: score.sign * finite[step], default=None)
        return Scores(
            score=score,
            first=_mean(values[:width]),
            last=means[lines[-1]["step"]],
            last_step=lines[-1]["step"],
            best=None if best_step is None else finite[best_step],
            best_step=best_step,
        )


def headline(lines: Sequence[Line]) -> str | None:
    """The metric that says best how these steps or evaluations went."""
    return next((name for name in HEADLINES if any(name in line for line in lines)), None)


def scores_of(
    config: Config | None, metrics: Sequence[Line], evaluations: Sequence[Line]
) -> Scores | None:
    """None for a run that has logged nothing, and for a benchmark, which learns nothing."""
    if not (score := _choose(config, metrics, evaluations)):
        return None
    return Scores.of(score, evaluations if score.held_out else metrics)


def is_benchmark(config: Config) -> bool:
    """Whether the run's data, weights or answers are made up, so that only its speed counts."""
    random = any(model.random_weights for model in config.models.values())
    return random or config.data.path == SYNTHETIC or config.workload.force_lengths


def _choose(
    config: Config | None, metrics: Sequence[Line], evaluations: Sequence[Line]
) -> Score | None:
    kept = config.checkpoint.keep_best if config else None
    if kept and any(kept in line for line in evaluations):
        return Score(kept, held_out=True)
    if metric := headline(evaluations):
        return Score(metric, held_out=True)
    if (metric := headline(metrics)) and not (config and is_benchmark(config)):
        return Score(metric, held_out=False)
    return None


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return fmean(finite) if finite else None
