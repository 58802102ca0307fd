"""The printed memory covers chunks of prefill onto a cache, and rounds over several steps."""

import json
import shutil
from random import Random

import numpy as np
import pytest

from search.plan.plan import load_plan
from tests.support.data import save_rows
from tests.support.models import TINY
from tests.support.runs import at, train
from tests.test_search.test_traced_memory import SIZES, SMOLLM3, priced

SLICES = {"generation.slices": 3}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("keys", "config", "placement"),
    [
        ({}, SMOLLM3, at(1, cache_tokens=500)),
        (SLICES, {}, at(1, dp=2, micro_batch_tokens=300)),
        soak({}, {}, at(1, micro_batch_tokens=20, cache_tokens=1)),
        soak({}, SMOLLM3, at(1, micro_batch_tokens=100)),
        soak(SLICES, SMOLLM3, at(1)),
        soak(SLICES | {"generation.lag": 1}, {}, at(1, pp=2, cache_tokens=900)),
        soak({"generation.lag": 2}, {}, at(1, dp=2)),
    ],
)
def test_generation_holds_no_more_than_printed(ranks, tmp_path, keys, config, placement):
    model, random = shutil.copytree(TINY, tmp_path / "model"), Random(0)
    tiny = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(tiny | SIZES | config))
    rows = [{"prompt": "ab" * random.randint(15, 30)} for _ in range(12)]
    keys = keys | {"algorithm": "grpo", "reward.fn": "letters", "train.kl_coef": 0}
    keys |= {"models.actor.path": model, "models.actor.random_weights": True}
    keys |= {"data.path": save_rows(tmp_path / "rows.jsonl", rows), "checkpoint.final": False}
    keys |= {"train.batch_size": 4, "generation.samples_per_prompt": 2, "train.steps": 2}
    keys |= {"generation.max_new_tokens": 90, "generation.min_new_tokens": 80}
    keys |= {"runtime.count_tensors": True, "cluster.devices_per_node": 3}
    run = train(ranks, tmp_path / "run", keys, {"actor_gen": placement})

    chosen = priced(keys, load_plan(run.folder.plan))
    measured = np.max(run.column("memory_gb"), axis=0)[1:]
    predicted = np.array(chosen.plan.predicted.peak_memory_gb[1 : 1 + len(measured)])
    assert chosen.untraced is None
    assert (predicted >= measured).all()
    # A bound that prefills all answers whole is loose where one chunk holds them all.
    loose = "generation.slices" in keys and placement == at(1)
    assert predicted.max() <= (2 if loose else 1.5) * measured.max()
