"""The user's functions in a built-in algorithm: `fn: FILE.py:NAME`, or a module that inherits."""

import re
from pathlib import Path

import pytest

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from tests.support.launches import stand_in
from tests.support.runs import at, train
from tests.support.shared import ROOT
from toolkit.inputs.check import check_inputs
from toolkit.inputs.unused import unused_keys
from toolkit.inputs.user_code import check_algorithm
from toolkit.launch import main

ALL = "from runtime.algorithms.grpo import *\n"
PPO = "from runtime.algorithms.ppo import *\n"
COPY = (ROOT / "runtime/algorithms/grpo.py").read_text()
PICK = "def pick(batch): return {}\n"
OWN = "def advantages(batch): return {}\n"
WRAPPED = "from runtime.algorithms import grpo\ndef advantages(b): return grpo.advantages(b)"
LOSS = """
from runtime.algorithms.sft import loss as plain
from toolkit import Mean
def loss(batch, output):
    return plain(batch, output) | {"sureness": Mean(output.logprobs.exp())}
"""
MODULE = "module: mine.py"
FILTER = "calls: {pick: {kind: filter, fn: 'mine.py:pick', reads: [reward]}}"
OWN_LOSS = "calls: {actor_train: {fn: 'mine.py:loss'}}"
ADVANTAGES = "calls: {advantages: {fn: 'mine.py:advantages'}}"


def variant(folder, entries, code, *keys, base="dapo"):
    (folder / "algorithm").mkdir(exist_ok=True)
    (folder / "algorithm/mine.py").write_text(code)
    text = f"# @package _global_\ndefaults: [{base}, _self_]\nalgorithm: {{name: mine, {entries}}}"
    if base == "ppo":
        text = f"{{defaults: [ppo, _self_], name: mine, {entries}}}"
    (folder / "algorithm/mine.yaml").write_text(text)
    return compose(["algorithm=mine", "reward.fn=letters", *keys], [folder])


def write_recipe(folder):
    page = (ROOT / "docs/algorithms.md").read_text()
    for name, text in re.findall(r"In `(mine/\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_manuals_filter_runs_with_dapos_penalty_and_no_reference(ranks, tmp_path):
    write_recipe(tmp_path)
    keys = {"algorithm": "picky", "generation.max_new_tokens": 6, "train.steps": 1}
    keys |= {"train.batch_size": 4, "reward.try_first": False}
    run = train(ranks, tmp_path / "run", keys, {"rest": at(dp=2)}, [tmp_path / "mine"])
    [metrics] = run.metrics
    assert metrics["overlong_penalty"] > 0 and metrics["kl"] is None
    assert metrics["dropped_share"] >= 0.5 and "kept_no_spread_share" not in metrics


def test_a_loss_in_a_file_runs_on_every_rank_and_its_metric_can_be_kept_best(ranks, tmp_path):
    (tmp_path / "mine.py").write_text(LOSS)
    keys = {"algorithm": "sft", "algorithm.calls.actor_train.fn": f"{tmp_path}/mine.py:loss"}
    keys |= {"eval.path": "letters", "eval.max_rows": 4, "train.steps": 1, "train.batch_size": 4}
    keys["checkpoint.keep_best"] = "sureness"
    assert 0 < train(ranks, tmp_path / "run", keys, {"rest": at(dp=2)}).metrics[0]["sureness"] < 1
    keys["checkpoint.keep_best"] = "surenes"
    with pytest.raises(InputError, match="Did you mean sureness"):
        check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))


def test_a_resume_reports_an_edit_and_follows_a_moved_project(tmp_path, monkeypatch, capsys):
    write_recipe(project := tmp_path / "project")
    monkeypatch.chdir(project)
    keys = [*stand_in(tmp_path, "finish"), "--config-dir", "mine", "algorithm=picky"]
    assert main([*keys, "train.steps=1", "reward.try_first=false", "run_dir=run"]) == 0
    monkeypatch.chdir(tmp_path)
    with (project / "mine/algorithm/pick.py").open("a") as file:
        file.write("other = pick\n")
    assert main(["--resume", "project/run", "train.steps=2"]) == 0
    assert "pick.py has changed" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    assert main(["--resume", "moved/run", "train.steps=3"]) == 0
    assert f"{moved}/mine/algorithm/pick.py:pick" in Path(moved, "run/config.yaml").read_text()
    other = "algorithm.calls.pick.fn=mine/algorithm/pick.py:other"
    monkeypatch.chdir(moved)
    with pytest.raises(InputError, match="what a run must keep"):
        main(["--resume", "run", "train.steps=4", other])


@pytest.mark.parametrize(
    ("entries", "code", "message"),
    [
        (FILTER.replace("mine.py", "none.py"), PICK, r"none\.py is not beside"),
        (FILTER.replace(":pick", ""), PICK, r"must be FILE\.py:NAME"),
        (FILTER.replace(":pick", ":pik"), PICK, r"not defined in .*mine\.py\. Did you mean pick"),
        (FILTER.replace("mine.py:", ""), PICK, r"write FILE\.py:pick"),
        (FILTER, "def pick(:", r"mine\.py line 1"),
        (f"{ADVANTAGES}, entropy_coef: 0.1", OWN, "needs the key mean_length"),
    ],
)
def test_a_wrong_function_is_refused_before_any_job(tmp_path, entries, code, message):
    with pytest.raises(InputError, match=message):
        config = variant(tmp_path, entries, code)
        check_algorithm(config, build_graph(config))


def test_a_loss_in_a_file_keeps_the_reference_and_all_samples(tmp_path):
    graph = build_graph(variant(tmp_path, OWN_LOSS, LOSS))
    assert "ref_inf" in graph.calls and not graph.calls["actor_train"].skips_by
    graph = build_graph(variant(tmp_path, FILTER, PICK))
    assert "ref_inf" not in graph.calls and graph.calls["actor_train"].skips_by


@pytest.mark.parametrize(
    ("base", "entries", "code", "warnings"),
    [
        ("dapo", FILTER, PICK, []),
        ("dapo", MODULE, ALL, ["overlong_penalty=1.0 has no .*for_module: null", "ref_inf runs"]),
        ("dapo", f"{MODULE}, shared_options: {{for_module: null}}", ALL, ["ref_inf runs"]),
        (
            "dapo",
            f"{MODULE}, shared_options: {{for_module: null}}",
            ALL + OWN,
            ["overlong_penalty=1.0 has no effect: no function", "ref_inf runs"],
        ),
        ("dapo", ADVANTAGES, OWN, ["overlong_penalty=1.0 has no effect: no function"]),
        ("dapo", ADVANTAGES, WRAPPED, []),
        ("dapo", f"{FILTER}, entropy_coef: 0.1, mask_cut_off: true", PICK, []),
        ("grpo", f"{OWN_LOSS}, entropy_coef: 0.1", LOSS, ["entropy_coef=0.1 has no effect"]),
        ("dapo", MODULE, COPY, ["overlong_penalty=1.0 has no effect: under module"]),
        ("ppo", f"{FILTER}, dual_clip: 3, overlong_penalty: 1", PICK, []),
        ("grpo", f"{MODULE}, entropy_coef: 0.1", ALL, ["entropy_coef=0.1 has no effect"]),
        ("grpo", f"{MODULE}, dual_clip: 3", ALL + "def f(b): b.options.get('dual_clip')", []),
        ("grpo", f"{MODULE}, dual_clip: 3", ALL + "from beside import loss", []),
        ("ppo", f"{MODULE}, entropy_coef: 0.1", PPO, []),
        ("ppo", f"{MODULE}, entropy_coef: 0.1", PPO + "def actor_loss(b, o): 'x'", ["entropy"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_what_no_function_applies_brings_a_warning(tmp_path, base, entries, code, warnings):
    config = variant(tmp_path, entries, code, base=base)
    (tmp_path / "algorithm/beside.py").write_text("def loss(b, o): b.options['dual_clip']")
    said = unused_keys(config, build_graph(config))
    assert len(said) == len(warnings) and all(map(re.search, warnings, said)), said


def test_a_shared_option_on_the_command_line_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match="for_module: null"):
        variant(tmp_path, MODULE, ALL, "algorithm.dual_clip=3")
