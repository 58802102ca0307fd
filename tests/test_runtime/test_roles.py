"""A model's name means nothing to the runtime or the planner: a teacher is one more name."""

import json
import subprocess
import sys
from statistics import mean

import pytest

from tests.support.runs import at, difference, train
from tests.support.shared import ROOT

GRAPH = """
name: distil
module: distil.py
calls:
  sample: {{kind: generate, model: {0}, writes: {{response: tokens, old_logprobs: logprobs}}}}
  teach: {{kind: infer, model: {1}, writes: {{teacher_logprobs: logprobs}}}}
  rate: {{kind: infer, model: {2}, writes: {{rating: score}}}}
  learn: {{kind: train, model: {0}, fn: loss, reads: [old_logprobs, teacher_logprobs, rating]}}
"""
LOSS = """
from toolkit import Mean

def loss(batch, output):
    kl = batch["old_logprobs"] - batch["teacher_logprobs"]
    rating = batch.per_token(batch["rating"])
    terms = (kl - 0.1 * rating) * output.logprobs
    return {"loss": Mean(terms), "kl": Mean(kl), "rating": Mean(rating)}
"""
KEYS = {"algorithm": "distil", "generation.max_new_tokens": 6, "train.lr": 1e-3, "train.steps": 6}
OWN, USUAL = ("student", "teacher", "judge"), ("actor", "ref", "reward")


def distillation(folder, names, teacher_path):
    """On-policy distillation, with a bonus from a reward model. Returns its keys."""
    student, teacher, judge = names
    (folder / "algorithm").mkdir(parents=True)
    (folder / "algorithm/distil.yaml").write_text(GRAPH.format(*names))
    (folder / "algorithm/distil.py").write_text(LOSS)
    paths = {student: "tiny", teacher: teacher_path, judge: "tiny"}
    paths = {f"models.{name}.path": path for name, path in paths.items()}
    return {**KEYS, **paths, f"models.{judge}.head": "reward"}


def test_a_student_learns_from_a_teacher_whatever_their_names_and_places(ranks, tmp_path):
    taught = train(
        ranks, tmp_path / "sft", {"algorithm": "sft", "train.steps": 8, "train.lr": 3e-3}
    )
    split = {"sample": at(dp=2), "teach": at(tp=2, offload=True), "rate": at(1), "learn": at(pp=2)}
    runs = []
    for names, plan in ((OWN, split), (USUAL, None)):
        folder = tmp_path / names[0]
        keys = distillation(folder, names, taught.folder.export / "actor")
        runs.append(train(ranks, folder / "run", keys, plan, [folder]))
    own, usual = runs
    kl = own.column("kl")
    assert kl[0] > 0.1 and mean(kl[-2:]) < kl[0] and all(own.column("rating"))
    for name in ("kl", "rating"):
        assert own.column(name) == pytest.approx(usual.column(name), abs=1e-4)
    assert difference(own.saved("student"), usual.saved("actor")) < 1e-3
    assert [each.name for each in own.folder.export.iterdir()] == ["student"]


@pytest.mark.soak
def test_the_planner_places_a_teacher_as_it_does_a_reference(tmp_path):
    plans = []
    for names in (OWN, USUAL):
        keys = distillation(folder := tmp_path / names[0], names, "tiny")
        keys |= {"profile": "datasheet", "cluster.devices_per_node": 2, "json": True}
        command = [sys.executable, "-m", "toolkit.plan", "--config-dir", folder]
        command += [f"{key}={value}" for key, value in keys.items()]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        plans.append(json.loads(done.stdout))
    own, usual = plans
    assert own["calls"] == usual["calls"] and own["calls"].keys() == {
        "sample",
        "teach",
        "rate",
        "learn",
    }


def test_an_evaluation_reports_nothing_of_answers_that_it_does_not_sample(ranks, tmp_path):
    (tmp_path / "algorithm").mkdir()
    (tmp_path / "algorithm/watched.yaml").write_text(
        "name: watched\nmodule: runtime.algorithms.sft\ndata: completions\ncalls:\n"
        "  look: {kind: generate, model: ref, writes: {drawn: tokens}}\n"
        "  learn: {kind: train, model: actor, fn: loss, reads: [response_mask]}\n"
    )
    keys = {**KEYS, "algorithm": "watched", "train.steps": 1, "eval.path": "letters"}
    run = train(ranks, tmp_path / "run", keys, None, [tmp_path])
    assert "cut_off_share" in run.metrics[0]
    assert run.evaluations and not any("cut_off_share" in line for line in run.evaluations)
