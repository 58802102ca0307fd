"""Predicted times against real runs with tools, on one CPU rank.

    python -m benchmarks.planner_tools [fast] [even] [one_in_ten]

A first run gives the figures. They are priced as settings and as the last run, and held against a
second run with another seed.
"""

import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import toolkit
from search.estimate.tool_use import TOOL_FIGURES
from tests.support.tools import call, tool_keys

_TOOL = '''
import random, time

def look() -> str:
    """Looks."""
    time.sleep({})
    return "result " * 3
'''
_SLEEPS = {"fast": "0", "even": "0.2", "one_in_ten": "2 * (random.random() < 0.1)"}
_WORDS = [*(f" word{n}" for n in range(22)), call("look"), f"\n{call('look')}"]
_MODEL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "head_dim": 32}
_MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.02}
_JOB = (
    "generation.max_new_tokens=512 generation.max_turns=4 train.lr=0 train.batch_size=8 "
    "train.steps=9 train.skip_zero_advantages=false checkpoint.every_steps=0 "
    "checkpoint.final=false cluster.devices_per_node=1 cluster.threads=1"
)


def means(run: toolkit.RunResult, *names: str) -> list[float]:
    """Without the first step, which warms up."""
    if run.state != "finished":
        sys.exit(run.message)
    return [fmean(line[name] for line in run.metrics[1:]) for name in names]


def compare(sleep: str, folder: Path) -> None:
    keys = tool_keys(folder, _WORDS, end=1.0, **_MODEL)
    (folder / "look.py").write_text(_TOOL.format(_SLEEPS[sleep]))
    keys |= {"generation.tools": f"[{folder}/look.py:look]", "cache_dir": folder / "cache"}
    keys |= dict(each.split("=") for each in _JOB.split())
    job = [f"{key}={value}" for key, value in keys.items()]

    first = toolkit.run(*job, f"run_dir={folder / 'first'}")
    *figures, length = means(first, *TOOL_FIGURES, "response_length")
    # A log-normal's std, from its median.
    middle = fmean(line["response_length_deciles"][5] for line in first.metrics)
    settings = [f"workload.{name}={n}" for name, n in zip(TOOL_FIGURES, figures, strict=True)]
    lengths = [f"workload.response_tokens={round(length)}", "search.learn=false"]
    lengths.append(f"workload.response_spread={max(0, (length / middle) ** 2 - 1) ** 0.5}")
    plans = (toolkit.estimate(*job, *more) for more in (lengths, lengths + settings, []))
    predicted = [(plan.calls["actor_gen"].seconds, plan.step_seconds) for plan in plans]
    second = toolkit.run(*job, "seed=7", f"run_dir={folder / 'second'}")
    generation, step = means(second, "seconds/actor_gen", "step_seconds")
    errors = (f"{a / generation - 1:+.0%}, {b / step - 1:+.0%}" for a, b in predicted)
    print(f"| {sleep} | {generation:.2f} s, {step:.2f} s | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(_SLEEPS):
        sys.exit(__doc__)
    print("| tools | generation, step | by lengths alone | by settings | by the last run |")
    print("|---|---|---|---|---|")
    for name in sys.argv[1:] or _SLEEPS:
        with TemporaryDirectory() as path:
            compare(name, Path(path))
