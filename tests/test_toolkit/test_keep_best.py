import shutil

import pytest

from conf.compose import compose
from conf.errors import InputError
from runtime.checkpoint.best import lower_is_better
from tests.support.checkpoints import files_in, kept, overrides, trained
from toolkit import export
from toolkit.lifecycle import stages
from toolkit.lifecycle.resume import check_resume
from toolkit.run_folder.best import best_step
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.run_folder.status import status_of
from toolkit.run_folder.summary import describe

# A held-out answer's reward after each step. Training answers get rewards that differ.
REWARD = """
SCORES = [%s]

def score(prompts, completions, trainer_state, **columns):
    held_out = SCORES[trainer_state.global_step]
    return [held_out if p == "l" else c.count("a") for p, c in zip(prompts, completions)]
"""


def keys_for(folder, scores):
    (folder / "reward.py").write_text(REWARD % scores)
    (folder / "rows.txt").write_text("a\nb\n")
    (folder / "held.txt").write_text("l\n")
    return {
        "algorithm": "grpo",
        "data.path": folder / "rows.txt",
        "eval.path": folder / "held.txt",
        "reward.fn": f"{folder}/reward.py:score",
        "reward.try_first": False,
        "train.batch_size": 2,
        "train.lr": 1e-2,
        "train.steps": scores.count(","),
        "generation.max_new_tokens": 4,
        "eval.every_steps": 1,
        "checkpoint.keep": 1,
        "checkpoint.keep_best": "reward",
    }


@pytest.mark.parametrize(
    ("metric", "lower"),
    [
        *[
            (name, True)
            for name in ("loss", "math/loss", "critic_loss", "a/b/kl", "my_reward/loss")
        ],
        *[(name, False) for name in ("reward", "pass@8", "loss/reward", "reward/loss", "gloss")],
        ("set/reward/win_or_loss", False),
    ],
)
def test_only_losses_are_better_when_lower(metric, lower):
    assert lower_is_better(metric) == lower


def test_the_best_step_outlives_pruning_a_resume_and_a_lost_journal(ranks, tmp_path):
    keys = keys_for(tmp_path, "9, 1, 5, 5, 2, 3")
    own_export = files_in(trained(ranks, tmp_path / "run", keys | {"train.steps": 2}).folder.export)
    run = trained(ranks, tmp_path / "run", keys | {"train.steps": 4})
    assert kept(run) == [2, 4]
    remark = "step 2, with held-out reward 5; step 0, before training, had 9."
    assert best_step(RunState(run.folder))[1] == remark
    run.folder.evaluations.unlink()
    assert kept(trained(ranks, tmp_path / "run", keys | {"checkpoint.every_steps": 1})) == [2, 5]
    assert export.main([str(run.folder.path), "step=best", f"to={tmp_path}/best"]) == 0
    assert files_in(tmp_path / "best") == own_export


@pytest.mark.soak
def test_a_step_that_is_rolled_back_is_no_longer_the_best(ranks, tmp_path):
    keys = keys_for(tmp_path, "0, 1, 2, 7") | {"checkpoint.keep": 2, "checkpoint.every_steps": 1}
    run = trained(ranks, tmp_path / "run", keys)
    # As after a kill between the evaluation and its checkpoint.
    shutil.rmtree(run.folder.checkpoints / "step-3")
    assert best_step(RunState(run.folder))[1].endswith("step 3, which has no checkpoint, had 7.")
    run = trained(ranks, tmp_path / "run", keys_for(tmp_path, "0, 1, 2, 1, 0"))
    assert kept(run) == [2, 4] and best_step(RunState(run.folder))[0].step == 2


def test_a_former_best_goes_when_a_saved_step_beats_it(ranks, tmp_path):
    keys = keys_for(tmp_path, "0, 1, 2, 0") | {"checkpoint.every_steps": 1}
    run = trained(ranks, tmp_path / "run", keys | {"checkpoint.final": False})
    assert kept(run) == [2]


@pytest.mark.soak
def test_a_metric_without_a_value_is_reported(ranks, tmp_path):
    ranks.output()
    run = trained(ranks, tmp_path / "run", keys_for(tmp_path, "None, None"))
    assert "keep_best=reward: the evaluation after step 1 has no value" in ranks.output()
    with pytest.raises(
        InputError, match=r"step=best: no line of eval\.jsonl has a value of reward"
    ):
        export.main([str(run.folder.path), "step=best"])


@pytest.mark.soak
def test_scores_of_another_evaluation_are_not_compared(ranks, tmp_path):
    keys = keys_for(tmp_path, "0, 9, 1, 2, 3") | {"run_dir": tmp_path / "run"}
    run = Run(trained(ranks, tmp_path / "run", keys | {"train.steps": 2}).folder.path)
    (tmp_path / "other.txt").write_text("l\nl\n")
    (tmp_path / "moved").mkdir()
    moved = [shutil.copy(tmp_path / name, tmp_path / "moved") for name in ("held.txt", "reward.py")]
    for change, other in [
        ({"eval.path": moved[0], "reward.fn": f"{moved[1]}:score", "eval.every_steps": 2}, ""),
        ({"generation.temperature": 0.5, "eval.temperature": 1}, ""),
        ({"generation.tool_workers": 2, "generation.tool_timeout_seconds": 5}, ""),
        ({"generation.temperature": 0.5}, "sampling settings"),
        ({"reward.weights": "[2]"}, "rewards"),
        ({"eval.path": tmp_path / "other.txt"}, "rows"),
    ]:
        told = " ".join(check_resume(run, stages.check(compose(overrides(keys | change)))).notes)
        assert (f"The evaluation has other {other}" in told) == bool(other)
    assert "checkpoints/step-1, stays" in told

    assert kept(trained(ranks, run.path, keys | change)) == [1, 4]
    assert best_step(RunState(run))[0].step == 4
    said = describe(run, status_of(run))
    assert "reward 2 at step 3, 3 at last" in said and "was better" not in said
