"""Predicted memory against real CPU runs with tools."""

import numpy as np
import pytest

from search.plan.plan import load_plan
from tests.support.planning import priced
from tests.support.runs import at, train
from tests.support.tools import call, tool_keys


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
