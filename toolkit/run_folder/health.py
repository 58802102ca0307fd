"""Signs in a run's metrics that it learned less than it could, or something else."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from conf.schema import Config
from toolkit.run_folder.metrics import Line, series
from toolkit.run_folder.scores import Scores, is_benchmark, scores_of

_FLAT_STEPS = 5
_RECENT_STEPS = 10
_MAX_CUT_OFF_SHARE = 0.25
# A held-out score has fallen if it has lost this share of what it had gained.
_FALL_SHARE = 0.5


def learning_warnings(
    config: Config | None, metrics: Sequence[Line], evaluations: Sequence[Line]
) -> dict[str, str]:
    """A sentence or two for each sign, by its short name. A benchmark has none."""
    if config and is_benchmark(config):
        return {}
    signs = {
        "score fell": _fall(scores_of(config, metrics, evaluations)),
        "flat rewards": _flat_rewards(metrics),
        "invalid rewards": _invalid_rewards(metrics, "steps"),
        "invalid held-out rewards": _invalid_rewards(evaluations, "evaluations"),
        "cut-off answers": _cut_off(metrics[-_RECENT_STEPS:], "the latest steps' answers")
        or _cut_off(evaluations[-1:], "the latest held-out answers"),
        "tool overflow": _high_share(
            metrics[-_RECENT_STEPS:],
            "tool_overflow_share",
            "the latest steps' answers ended at their calls, as the results did not fit. Raise "
            "generation.max_new_tokens, or have the tools return less.",
        ),
    }
    return {name: text for name, text in signs.items() if text}


def _fall(scores: Scores | None) -> str:
    if not (scores and scores.score.held_out):
        return ""
    title, first, last, best = scores.score.title, scores.first, scores.last, scores.best
    if last is None or best is None:
        return f"The {title} is not finite at the latest evaluation."
    if first is None or abs(best - last) <= _FALL_SHARE * abs(best - first):
        return ""
    return (
        f"The {title} is {last:.3g} at the latest evaluation, and was better at step "
        f"{scores.best_step}: {best:.3g}."
    )


def _flat_rewards(metrics: Sequence[Line]) -> str:
    stretches = groupby(metrics, lambda line: line.get("no_spread_share") == 1)
    longest = max((list(lines) for flat, lines in stretches if flat), key=len, default=[])
    if len(longest) < _FLAT_STEPS:
        return ""
    return (
        f"From step {longest[0]['step']} to {longest[-1]['step']} all answers to a prompt got the "
        "same reward, so there was nothing to learn from. The task is solved or too hard, or the "
        "policy has collapsed: read the samples."
    )


def _invalid_rewards(lines: Sequence[Line], kind: str) -> str:
    if not (counts := [count for count in series(lines, "invalid_rewards").values() if count]):
        return ""
    failed = any(series(lines, "reward_failed_share").values())
    cause = "a function failed or ran out of time" if failed else "it was None or not finite"
    return (
        f"In {len(counts):,} of {len(lines):,} {kind}, {sum(counts):,.0f} samples had no valid "
        f"reward: {cause}. The mean reward leaves them out."
    )


def _cut_off(lines: Sequence[Line], answers: str) -> str:
    return _high_share(
        lines,
        "cut_off_share",
        f"{answers} were cut off before their end. Raise generation.max_new_tokens, or check that "
        "the model ends its answers.",
    )


def _high_share(lines: Sequence[Line], metric: str, text: str) -> str:
    """'40% of `text`', if too many answers ended early in the way that `metric` counts."""
    share = fmean(series(lines, metric).values() or [0])
    return "" if share <= _MAX_CUT_OFF_SHARE else f"{share:.0%} of {text}"
