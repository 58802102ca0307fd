"""Generation in which one call in ten sleeps for 2 s, beside the same calls without the sleeps.

The weights stay as they are, so both runs sample the same answers.
"""

from collections.abc import Iterator
from statistics import median

from benchmarks.speed.bench import Bench, Line
from tests.support.tools import call, tool_keys

_TOOL = '''
import random, time

def nap() -> str:
    """Naps."""
    time.sleep(SECONDS * (random.random() < 0.1))
    return "ok"
'''
_SLEEP_SECONDS = 2
# A turn has about 40 tokens and 3 calls.
_WORDS, _END = [call("nap"), *(f" word{n}" for n in range(12))], 0.33
_JOB = {
    "generation.max_new_tokens": 400,
    "generation.max_turns": 3,
    "generation.samples_per_prompt": 8,
    "train.kl_coef": 0,
    "train.lr": 0,
    # No answer earns it, so training, which is not timed, has nothing to do.
    "reward.fn": "regex:never",
    "plan": "heuristic",
    "profile": "datasheet",
    "cluster.devices_per_node": 1,
}
# Its small weights keep so many layers from drowning the odds of a call.
_DEEP = {"num_hidden_layers": 6, "initializer_range": 0.02}
# The model, and the rows in a step: from bound by the sleeps to bound by decoding.
_CASES = (({"num_hidden_layers": 1}, 4), ({"num_hidden_layers": 2}, 32), (_DEEP, 32), (_DEEP, 128))


def measure(bench: Bench) -> Iterator[Line]:
    for model, rows in _CASES:
        folder = bench.scratch()
        keys = tool_keys(folder, _WORDS, end=_END, **model)
        keys |= _JOB | {"train.batch_size": rows}
        keys = {key: value for key, value in keys.items() if not key.startswith("checkpoint.")}
        keys |= {"generation.tools": f"[{folder}/nap.py:nap]", "train.steps": bench.repeats + 1}
        runs = []
        for seconds in (0, _SLEEP_SECONDS):
            (folder / "nap.py").write_text(_TOOL.replace("SECONDS", str(seconds)))
            runs.append(bench.launch(*(f"{key}={value}" for key, value in keys.items()))[1:])
        assert len({tuple(step["response_length"] for step in run) for run in runs}) == 1
        quick, slow = ([step["seconds/actor_gen"] for step in run] for run in runs)
        # Its time in tools is less than an episode's whole time, so the ratio errs upwards.
        episode = [step["longest_tool_seconds"] for step in runs[1]]
        ratio = median(a / max(b, c) for a, b, c in zip(slow, quick, episode, strict=True))
        calls = median(step["tool_calls"] for step in runs[1]) * rows * 8
        yield Line(
            f"{rows} × 8 answers with {calls:.0f} calls",
            f"**{ratio:.2f}×** the longer: {median(slow):.1f} s, against {median(quick):.1f} s "
            f"without sleeps and {median(episode):.1f} s in the slowest episode's tools",
            "1.2×",
        )
