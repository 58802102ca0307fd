"""One real profile of a small model on two ranks, and what is planned from it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from conf.compose import compose
from profiler import cache
from profiler.grid import grid_for
from profiler.request import ProfileRequest
from runtime.data.rows import Rows
from search.costs.datasheet import datasheet
from search.costs.profile import layer_key
from search.costs.roofline import roofline
from search.plan.plan import load_plan
from tests.support.launches import toolkit
from tests.support.models import TINY
from tests.support.planning import at, on_h100
from tests.support.runs import train
from toolkit.inputs.check import check_inputs
from toolkit.planning import history, selection

SPEC = {
    "hidden_size": 96,
    "intermediate_size": 700,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 1500,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Planning with them has profiled the model."""
    folder = tmp_path_factory.mktemp("profiled")
    model = shutil.copytree(TINY, folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, **SPEC, "head_dim": 16}))
    keys = {
        "models.actor.path": model,
        "models.actor.random_weights": True,
        "cache_dir": folder / "cache",
        "cluster.devices_per_node": 2,
        "cluster.threads": 1,
        "data.path": "synthetic",
        "workload.prompt_tokens": 20,
        "workload.response_tokens": 16,
        "generation.max_new_tokens": 16,
        "train.batch_size": 8,
        "checkpoint.final": False,
    }
    done = toolkit("plan", *spelled(keys), "json=true")
    assert "at tp=2" in done.stderr
    assert json.loads(done.stdout)["profile"] == "measured"
    return keys


def spelled(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def task(keys):
    checked = check_inputs(compose(spelled(keys)))
    arguments = checked.config, checked.graph, checked.specs
    return *arguments, selection.find_profile(*arguments), Rows(Path(checked.inputs.data))


def test_a_profile_has_each_layer_at_each_tp_and_the_link(keys):
    _, _, specs, profile, _ = task(keys)
    assert profile.network.within.measured
    assert not profile.network.across.measured
    for spec in specs.values():
        whole, part = profile.layers[layer_key(spec, spec.layers[0])]
        assert (whole.tp, part.tp) == (1, 2)
        assert part.kept_bytes < whole.kept_bytes


def test_the_datasheets_memory_covers_what_the_layers_really_take(keys):
    config, _, specs, profile, _ = task(keys)
    for spec in specs.values():
        for measured in profile.layers[layer_key(spec, spec.layers[0])]:
            derived = roofline(datasheet(config), spec, measured.tp)
            for name in ("kept", "forward", "head", "head_train"):
                ratio = getattr(derived, f"{name}_bytes") / getattr(measured, f"{name}_bytes")
                assert 0.97 < ratio < (1.15 if name == "kept" else 2), (name, measured.tp)


def test_the_cache_serves_other_depths_and_no_other_layers_or_settings(keys):
    config, graph, specs, *_ = task(keys)
    deeper = {name: replace(spec, layers=spec.layers[:1] * 30) for name, spec in specs.items()}
    layers = [each._replace(mlp=replace(each.mlp, width=800)) for each in specs["critic"].layers]
    wider = {**specs, "critic": replace(specs["critic"], layers=layers)}
    assert selection.find_profile(config, graph, deeper)
    assert not selection.find_profile(config, graph, wider)
    assert cache.missing(cache.known(config), wider.values()) == [wider["critic"]]
    for other in ({"threads": 2}, {"nodes": 2}):
        changed = replace(config, cluster=replace(config.cluster, **other))
        assert not selection.find_profile(changed, graph, specs)


def test_a_sites_profile_serves_a_user_whose_own_is_damaged(keys, tmp_path, monkeypatch):
    config, graph, specs, profile, _ = task(keys)
    shutil.copytree(cache.own_file(config).parent, tmp_path / "site/profiles")
    config = replace(config, cache_dir=str(tmp_path / "own"))
    cache.own_file(config).parent.mkdir(parents=True)
    cache.own_file(config).write_text("{")
    assert selection.find_profile(config, graph, specs) is None
    monkeypatch.setenv("RESHARD_SITE", str(tmp_path / "site"))
    assert selection.find_profile(config, graph, specs) == profile


def peaks(ranks, path, keys, plan):
    """Predicted over measured, for the fullest device and for each."""
    keys = {**keys, "train.steps": 1, "runtime.count_tensors": True}
    finished = train(ranks, path, keys, plan)
    *arguments, rows = task(keys)
    predicted = selection.price_plan(*arguments, load_plan(finished.folder.plan), rows).plan
    predicted, [measured] = predicted.predicted.peak_memory_gb, finished.column("memory_gb")
    each = [ours / real for ours, real in zip(predicted, measured, strict=True)]
    return max(predicted) / max(measured), each


@pytest.mark.parametrize(
    ("algorithm", "plan"),
    [
        ("ppo", {"rest": at(dp=2), "ref_inf": at(1, offload=True), "critic_train": at(pp=2)}),
        ("grpo", {"rest": at(tp=2, micro_batch_tokens=300), "actor_gen": at(dp=2, prefetch=1)}),
        ("dpo", {"rest": at(pp=2, recompute=True, micro_batch_tokens=110)}),
    ],
)
def test_peak_memory_is_never_under_predicted_and_within_15_percent(
    ranks, keys, tmp_path, algorithm, plan
):
    keys = {**keys, "algorithm": algorithm, "generation.samples_per_prompt": 2}
    fullest, each = peaks(ranks, tmp_path, keys, plan)
    assert min(each) >= 1
    assert fullest <= 1.15


def test_top_p_over_many_sequences_stays_inside_the_prediction(ranks, keys, tmp_path):
    keys = {**keys, "algorithm": "remax", "train.batch_size": 96, "generation.top_p": 0.8}
    keys |= {"workload.prompt_tokens": 4, "workload.response_tokens": 3}
    keys |= {"generation.max_new_tokens": 3}
    _, each = peaks(ranks, tmp_path, keys, {"rest": at(), "actor_gen": at(1)})
    assert 1 <= each[1] <= 1.15


def test_unequal_lengths_stay_inside_the_prediction(ranks, keys, tmp_path):
    random = Random(0)
    rows = [
        {name: " ".join(random.choices("abcdef", k=random.randint(1, 20))) for name in columns}
        for columns in [("prompt", "chosen", "rejected")] * 16
    ]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {key: value for key, value in keys.items() if not key.startswith("workload")}
    keys |= {"algorithm": "dpo", "data.path": data, "train.batch_size": 16}
    fullest, each = peaks(ranks, tmp_path / "run", keys, {"rest": at(dp=2, micro_batch_tokens=150)})
    assert min(each) >= 1
    assert fullest <= 1.2


def test_a_finished_run_corrects_the_next_plan_of_the_same_job(ranks, keys, tmp_path):
    keys = {**keys, "algorithm": "remax", "train.steps": 4, "plan": "uniform"}
    finished = train(ranks, tmp_path, keys, {"rest": at(dp=2)})
    # As if the calls had been slower than any machine that runs this test.
    steps = [{**step, "seconds/actor_train": 1e3, "step_seconds": 1e3} for step in finished.metrics]
    finished.folder.metrics.write_text("\n".join(map(json.dumps, steps)))
    task(keys)[3].save(finished.folder.profile)
    plan = load_plan(finished.folder.plan)

    def training(**more):
        *arguments, rows = task(keys | more)
        return selection.price_plan(*arguments, plan, rows).plan.predicted.seconds["actor_train"]

    before, other_job = training(), training(**{"train.minibatches": 2})
    history.learn_from_run(tmp_path)
    assert training() == pytest.approx(4 * before, rel=0.3)
    assert training(**{"search.learn": False}) == before
    assert training(**{"train.minibatches": 2}) == other_job


@pytest.mark.soak
def test_a_profile_that_was_measured_beside_other_load_says_so(tmp_path):
    keys = ("algorithm=sft", "data.path=synthetic", "cluster.devices_per_node=1", "json=true")
    keys += ("workload.prompt_tokens=8", "workload.response_tokens=8", f"cache_dir={tmp_path}")
    with ExitStack() as stack:
        cores = os.sched_getaffinity(0)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(rival.kill)
        notes = json.loads(toolkit("plan", *keys, "cluster.threads=1").stdout)["notes"]
    [path] = (tmp_path / "profiles").iterdir()
    assert any("Other processes took" in note and str(path) in note for note in notes)


def test_a_folder_that_holds_no_run_teaches_nothing(tmp_path):
    history.learn_from_run(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_70b_shape_is_profiled_one_block_at_a_time_in_under_five_minutes():
    problem = on_h100("cluster.nodes=2 models.critic.path=llama-3.1-8b", "llama-3.1-70b")
    actor = problem.specs["actor"]
    request = ProfileRequest(
        config=problem.config, specs=[actor, problem.specs["critic"]], target=Path()
    )
    assert request.tp_degrees(actor) == [1, 2, 4, 8]
    for tp in request.tp_degrees(actor):
        grid = grid_for(problem.profile, actor, request.traffic(problem.profile, actor, tp))
        assert grid.layers == 1
        assert grid.tokens[-1] >= 4096
    assert request.seconds < 150
