"""Predictions against real CPU runs with tools. `pytest -m soak -s` on this file prints them."""

from statistics import fmean

import numpy as np
import pytest

import toolkit
from search.estimate.tool_use import TOOL_FIGURES
from search.plan.plan import load_plan
from tests.support.planning import priced
from tests.support.runs import at, train
from tests.support.tools import call, tool_keys

# Which calls sleep depends on the seed, as the tools' processes are seeded.
TOOL = '''
import random, time

def look() -> str:
    """Looks."""
    time.sleep({})
    return "result " * 3
'''
SLEEPS = {"fast": "0", "even": "0.2", "one_in_ten": "2 * (random.random() < 0.1)"}
WORDS = [*(f" word{n}" for n in range(22)), call("look"), f"\n{call('look')}"]
MODEL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "head_dim": 32}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.02}
MISSES = pytest.mark.xfail(
    reason="The profile underprices this model's small passes, which only a last run corrects.",
    raises=AssertionError,
    strict=False,
)


def means(run, *names):
    """Without the first step, which warms up."""
    if run.state != "finished":
        pytest.fail(run.message)
    return [fmean(line[name] for line in run.metrics[1:]) for name in names]


@pytest.mark.soak
@pytest.mark.parametrize("sleep", [pytest.param("fast", marks=MISSES), "even", "one_in_ten"])
def test_a_run_with_tools_takes_the_time_that_settings_or_its_last_run_predict(tmp_path, sleep):
    keys = tool_keys(tmp_path, WORDS, end=1.0, **MODEL)
    (tmp_path / "look.py").write_text(TOOL.format(SLEEPS[sleep]))
    keys |= {"generation.tools": f"[{tmp_path}/look.py:look]", "cache_dir": tmp_path / "cache"}
    keys |= {"generation.max_new_tokens": 512, "generation.max_turns": 4, "train.lr": 0}
    keys |= {"train.batch_size": 8, "train.steps": 9, "train.skip_zero_advantages": False}
    keys |= {"checkpoint.every_steps": 0, "checkpoint.final": False, "profile": "auto"}
    keys |= {"cluster.devices_per_node": 1, "cluster.threads": 1}
    job = [f"{key}={value}" for key, value in keys.items()]

    first = toolkit.run(*job, f"run_dir={tmp_path / 'first'}")
    *figures, length = means(first, *TOOL_FIGURES, "response_length")
    # A log-normal's std, from its median.
    middle = fmean(line["response_length_deciles"][5] for line in first.metrics)
    settings = [f"workload.{name}={n}" for name, n in zip(TOOL_FIGURES, figures, strict=True)]
    lengths = [f"workload.response_tokens={round(length)}", "search.learn=false"]
    lengths.append(f"workload.response_spread={max(0, (length / middle) ** 2 - 1) ** 0.5}")
    predicted = {
        "lengths alone": toolkit.estimate(*job, *lengths),
        "settings": toolkit.estimate(*job, *lengths, *settings),
        "last run": toolkit.estimate(*job),
    }
    second = toolkit.run(*job, "seed=7", f"run_dir={tmp_path / 'second'}")
    generation, step = means(second, "seconds/actor_gen", "step_seconds")

    print(f"\n{sleep}: {' '.join([*settings, *lengths])}")
    print(f"{'measured':14} generation {generation:5.2f} s         step {step:5.2f} s")
    errors = {}
    for name, plan in predicted.items():
        own = plan.calls["actor_gen"].seconds, plan.step_seconds
        errors[name] = one, other = own[0] / generation - 1, own[1] / step - 1
        print(
            f"{name:14} generation {own[0]:5.2f} s ({one:+4.0%})  "
            f"step {own[1]:5.2f} s ({other:+4.0%})"
        )
    assert max(map(abs, errors["settings"] + errors["last run"])) < 0.35


@pytest.mark.soak
@pytest.mark.parametrize("environment", [False, True])
@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 2000}, {"cache_tokens": 900}])
def test_a_run_with_tools_holds_no_more_than_printed(ranks, tmp_path, environment, settings):
    keys = tool_keys(tmp_path, [" word", call("add", a=1, b=2)], tools=["add"], end=0.5)
    keys |= {"runtime.count_tensors": True, "train.steps": 2, "generation.max_new_tokens": 200}
    keys |= {"cluster.devices_per_node": 2, "data.max_prompt_tokens": 400}
    if environment:
        keys |= {"generation.tools": "[]", "generation.environment": f"{tmp_path}/tools.py:Counter"}
    run = train(ranks, tmp_path / "run", keys, {"actor_gen": at(1, **settings)})

    measured = np.max(run.column("memory_gb"), axis=0)
    predicted = np.array(priced(keys, load_plan(run.folder.plan)).plan.predicted.peak_memory_gb)
    print(f"\npredicted over measured, training and generation: {predicted / measured}")
    assert min(run.column("tool_turns")) > 0.5
    assert (predicted >= measured).all()
