"""GRPO with long-tailed answers on 2 ranks: slices and a lag, beside synchronous steps.

The lengths are forced, so every setting trains the same numbers of tokens in each step.
"""

import json
import shutil
from collections.abc import Iterator
from statistics import mean, median

from benchmarks.speed.bench import Bench, Line
from toolkit.inputs.models import SHAPES, TINY

# Deep and narrow, so that a decode step is bound by latency, as a small batch is on a GPU.
_MODEL = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
_JOB = (
    "algorithm=grpo train.kl_coef=0 train.batch_size=4 generation.samples_per_prompt=8 "
    "data.path=synthetic workload.prompt_tokens=16 workload.force_lengths=true "
    "cluster.devices_per_node=2 cluster.threads=1 models.actor.random_weights=true "
    "train.skip_zero_advantages=false wait=true"
)
_TAIL = "workload.response_tokens=48 workload.response_spread=2 generation.max_new_tokens=384"
# Slices and lag, and the target.
_SETTINGS = {(1, 0): "", (4, 0): "1.5×", (1, 1): "over 1×", (4, 1): ""}
# The first steps catch up, and are left out of every setting's time.
_WARM_UP, _TIMED = 6, 24


def measure(bench: Bench) -> Iterator[Line]:
    """The settings take turns, `repeats` times, so that they meet the same noise."""
    if bench.device == "cuda":
        return
    model = shutil.copytree(SHAPES / TINY, bench.scratch() / "model")
    shape = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(shape | _MODEL))
    job = [*f"{_JOB} {_TAIL}".split(), f"models.actor.path={model}"]
    job += [f"train.steps={_WARM_UP + _TIMED}", f"cache_dir={bench.scratch()}"]
    seconds: dict[tuple[int, int], list[float]] = {setting: [] for setting in _SETTINGS}
    predicted = {}
    for _ in range(bench.repeats):
        for slices, lag in _SETTINGS:
            steps = bench.launch(*job, f"generation.slices={slices}", f"generation.lag={lag}")
            seconds[slices, lag].append(mean(step["step_seconds"] for step in steps[_WARM_UP:]))
            predicted[slices, lag] = steps[-1]["predicted_step_seconds"]
    for setting, target in _SETTINGS.items():
        gain = median(a / b for a, b in zip(seconds[1, 0], seconds[setting], strict=True))
        expected = predicted[1, 0] / predicted[setting]
        yield Line(
            "GRPO, 4 × 8 long-tailed answers, slices={} lag={}".format(*setting),
            f"**{gain:.2f}×** the synchronous throughput, predicted {expected:.2f}× "
            f"({expected / gain - 1:+.0%}); {median(seconds[setting]):.2f} s a step, "
            f"predicted {predicted[setting]:.2f} s",
            target and f"{target}, predicted within 15%",
        )
