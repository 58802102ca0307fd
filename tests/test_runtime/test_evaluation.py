"""Held-out scores: by set and source, pass@k, saved answers, and a run that only evaluates."""

import json
from itertools import combinations, groupby
from statistics import mean

import pytest

from conf.compose import compose
from conf.errors import InputError
from conf.schema import Config
from runtime.control.evaluation import pass_at
from tests.support.runs import at, lines, prepare, train
from tests.support.stale_runs import train_watched
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState

REWARD = """
def even(completion_ids, **columns):
    return [{"score": sum(ids) % 2 == 0, "first": ids[0]} for ids in completion_ids]

def odd_one(prompts, **columns):
    return [None if prompt == "a" else 0.0 for prompt in prompts]
"""
SETS = {"easy": ["x", "y", "x", None], "hard": ["x", "x", "z"]}
GROUPS = ["easy", "easy/x", "easy/y", "hard", "hard/x", "hard/z"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for name, sources in SETS.items():
        rows = (
            {"prompt": "abcde"[: n + 1], "completion": name[1] * (n + 2), "data_source": source}
            for n, source in enumerate(sources)
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "score.py").write_text(REWARD)
    return {
        "eval.path": f"[{folder}/easy.jsonl,{folder}/hard.jsonl]",
        "reward.fn": f"[{folder}/score.py:even,{folder}/score.py:odd_one]",
        "algorithm": "grpo",
        "train.batch_size": 4,
        "train.steps": 1,
        "reward.try_first": False,
        "generation.samples_per_prompt": 4,
        "generation.max_new_tokens": 8,
        "eval.samples_per_prompt": 6,
        "eval.max_new_tokens": 5,
        "eval.top_k": 6,
    }


@pytest.fixture(scope="module")
def trained(ranks, keys, tmp_path_factory):
    return train(ranks, tmp_path_factory.mktemp("run"), keys, {"actor_gen": at(dp=2)})


def any_passes(rewards, k):
    """Over every choice of k answers."""
    return mean(max(chosen) >= 1 for chosen in combinations(rewards, k))


def test_pass_at_k_is_the_share_of_all_choices_of_k_with_a_pass():
    for passed in range(8):
        for k in range(1, 8):
            expected = any_passes([1] * passed + [0] * (7 - passed), k)
            assert pass_at(k, passed, 7) == pytest.approx(expected)


def test_each_score_follows_from_the_saved_answers(trained):
    saved = lines(trained.folder.eval_samples)
    assert [line["step"] for line in trained.evaluations] == [0, 1] and len(saved) == 2 * 7 * 6
    for line in trained.evaluations:
        assert {name.removesuffix("/pass@1") for name in line if "/pass@1" in name} == {*GROUPS}
        assert 0 < line["pass@1"] < line["pass@4"] and line["response_length"] <= 5
        for prefix in ["", *(f"{group}/" for group in GROUPS)]:
            own = [
                each
                for each in saved
                if each["step"] == line["step"]
                and f"{each['set']}/{each.get('data_source')}/".startswith(prefix)
            ]
            by_row = [[e["reward"] for e in row] for _, row in groupby(own, lambda e: e["row"])]
            expected = {f"pass@{k}": mean(any_passes(r, k) for r in by_row) for k in (1, 2, 4, 6)}
            expected["reward"] = expected["reward/even"] = mean(e["scores"]["even"] for e in own)
            expected["reward/even/first"] = mean(each["scores"]["even/first"] for each in own)
            assert {name: line[prefix + name] for name in expected} == pytest.approx(expected)


def test_saved_answers_name_their_row_and_each_functions_score(trained):
    first, *_, last = lines(trained.folder.eval_samples)
    assert (first["row"], first["question"], first["scores"]["odd_one"]) == (0, "a", None)
    assert (last["row"], last["place"], last["data_source"]) == (6, "hard.jsonl line 3", "z")
    assert trained.samples[0].keys() == first.keys() - {"set", "data_source"}


def test_a_run_of_no_steps_scores_as_a_training_run_does_at_first(ranks, keys, trained, tmp_path):
    alone = train(ranks, tmp_path, {**keys, "train.steps": 0})
    assert alone.evaluations == trained.evaluations[:1]
    assert list(alone.folder.load_inputs().models) == ["actor"]
    assert not (alone.metrics or alone.folder.export.exists() or alone.folder.checkpoints.exists())
    assert RunState(Run(tmp_path)).finished


def test_a_sets_answers_depend_on_no_other_set_and_no_batching(ranks, keys, trained, tmp_path):
    hard = keys["eval.path"].split(",")[1].removesuffix("]")
    other = {"train.steps": 0, "train.oversample": 2, "generation.samples_per_prompt": 2}
    alone = train(ranks, tmp_path, {**keys, **other, "eval.path": hard})
    both = [each for each in lines(trained.folder.eval_samples) if each["step"] == 0]
    answers = [each["completion"] for each in lines(alone.folder.eval_samples)]
    assert answers == [each["completion"] for each in both if each["set"] == "hard"]
    assert len(set(answers)) > 12


def test_a_stopped_evaluation_leaves_no_answers_behind(ranks, keys, trained, tmp_path):
    keys = {**keys, "train.steps": 0}
    stopped = train_watched(ranks, tmp_path, keys, stop_at=4)
    assert not (stopped.evaluations or lines(stopped.folder.eval_samples))
    assert lines(stopped.folder.superseded / "eval_samples.jsonl")
    assert not RunState(Run(tmp_path)).finished


def test_a_greedy_evaluation_draws_one_answer(ranks, keys, tmp_path):
    run = train(ranks, tmp_path, {**keys, "train.steps": 0, "eval.temperature": 0})
    assert [line["row"] for line in lines(run.folder.eval_samples)] == list(range(7))
    assert [name for name in run.evaluations[0] if name.startswith("pass@")] == ["pass@1"]


def test_a_sets_loss_is_that_of_the_set_alone(ranks, keys, tmp_path):
    sft = {"algorithm": "sft", "train.steps": 0, "train.batch_size": 3}
    hard = keys["eval.path"].split(",")[1].removesuffix("]")
    [both] = train(ranks, tmp_path / "a", {**sft, "eval.path": keys["eval.path"]}).evaluations
    [alone] = train(ranks, tmp_path / "b", {**sft, "eval.path": hard}).evaluations
    assert [both["hard/loss"], both["hard/z/loss"]] == pytest.approx(
        [alone["loss"], alone["z/loss"]]
    )
    assert (both["loss"] - both["easy/loss"]) * (both["loss"] - both["hard/loss"]) < 0


def test_distillation_has_both_a_loss_and_rewards_for_each_source(ranks, keys, tmp_path):
    teacher = {"algorithm": "distill", "models.teacher.path": "tiny", "train.steps": 0}
    run = train(ranks, tmp_path, keys | teacher)
    [line], saved = run.evaluations, lines(run.folder.eval_samples)
    assert line["easy/x/reward"] == mean(e["reward"] for e in saved if e["row"] in (0, 2))
    assert line["easy/y/reward"] == mean(e["reward"] for e in saved if e["row"] == 1)
    assert "easy/x/loss" in line


def test_the_best_checkpoint_takes_a_name_that_evaluations_have(keys, trained, tmp_path):
    keys = {**keys, "reward.try_first": True}
    for name in ("pass@6", "hard/z/reward", "easy/reward/even/first"):
        assert name in trained.evaluations[0]
        prepare(tmp_path, {**keys, "checkpoint.keep_best": name})
    for name in ("pass@8", "hard/y/reward", "reward/even/frist"):
        with pytest.raises(InputError, match=f"keep_best={name} is no held-out metric.*pass@6"):
            prepare(tmp_path, {**keys, "checkpoint.keep_best": name})
    dpo = {"algorithm": "dpo", "eval.path": "letters"}
    prepare(tmp_path, {**dpo, "checkpoint.keep_best": "accuracy"})
    with pytest.raises(InputError, match=r"keep_best=acuracy is no .*accuracy"):
        prepare(tmp_path, {**dpo, "checkpoint.keep_best": "acuracy"})
    with pytest.raises(InputError, match=r"eval\.path is not set"):
        prepare(tmp_path, {"checkpoint.keep_best": "reward"})


def test_the_best_metric_may_come_from_a_module_beside_the_algorithm(tmp_path):
    (tmp_path / "mine.py").write_text("from helpers import loss")
    (tmp_path / "helpers.py").write_text("import mine\ndef loss(b, o):\n    return dict(hits=b)")
    keys = {"algorithm": "sft", "algorithm.module": tmp_path / "mine.py", "eval.path": "letters"}
    folder, _ = prepare(tmp_path / "run", {**keys, "checkpoint.keep_best": "hits"})
    assert Config.load(folder.config).checkpoint.keep_best == "hits"


@pytest.mark.parametrize(
    ("key", "message"),
    [("train.steps=0", "eval.path is not set"), ("eval.max_new_tokens=999", "a run of its own")],
)
def test_an_evaluation_that_cannot_run_is_refused(key, message):
    with pytest.raises(InputError, match=message):
        compose([key])
