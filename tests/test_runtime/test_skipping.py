"""Samples whose advantage is zero skip the model, and the result stays as it is."""

import pytest

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from tests.support.models import save_with_many_ends
from tests.support.runs import at, difference, train
from tests.support.shared import ROOT, some

OWN = [ROOT / "examples/own_algorithm"]
REWARD = """
def score(prompts, completion_ids, trainer_state, **rest):
    flat = trainer_state.global_step == 1
    return [
        None if sum(ids) % 11 == 0 and not flat else 1 if flat or len(p) % 2 else sum(ids) % 3
        for p, ids in zip(prompts, completion_ids)
    ]
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Half of the rows are flat, and in step 2 all are."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "rows.txt").write_text("\n".join("abcdefgh"[n:] for n in range(6)))
    (folder / "reward.py").write_text(REWARD)
    return {
        "algorithm": "grpo",
        "models.actor.path": save_with_many_ends(folder / "actor"),
        "data.path": folder / "rows.txt",
        "reward.fn": f"{folder}/reward.py:score",
        "reward.try_first": False,
        "generation.max_new_tokens": 16,
        "generation.samples_per_prompt": 4,
        "train.steps": 3,
        "train.batch_size": 6,
        "train.kl_coef": 0,
        "train.lr": 3e-3,
        "train.eps": 1e-3,
    }


@pytest.mark.parametrize(
    ("changes", "plan"),
    some(
        [
            ({"models.ref.path": None}, at(dp=3)),
            ({"algorithm.average": "sequence", "train.minibatches": 5}, at(dp=2, pp=2)),
            ({"generation.slices": 2, "train.epochs": 2}, at(tp=2, micro_batch_tokens=20)),
            ({"algorithm": "remax", "generation.lag": 1}, at(dp=2)),
        ],
        1,
        3,
    ),
)
def test_skipping_leaves_the_result_as_it_is(ranks, keys, tmp_path, changes, plan):
    keys = keys | {name: value or keys["models.actor.path"] for name, value in changes.items()}
    whole = train(ranks, tmp_path / "whole", keys | {"train.skip_zero_advantages": False})
    run = train(ranks, tmp_path / "skipping", keys, {"rest": plan})
    first, flat, last = run.column("skipped_share")
    assert 0.2 < first < 1 and 0.2 < last < 1 and flat == 1
    assert "skipped_share" not in whole.metrics[0]
    assert run.samples == whole.samples
    assert difference(run.saved("actor"), whole.saved("actor")) < 1e-5
    assert set(run.column("skipped_updates")) == set(whole.column("skipped_updates"))
    for name in ("loss", "grad_norm", "clip_share", *["kl"] * ("models.ref.path" in changes)):
        assert run.column(name) == pytest.approx(whole.column(name), abs=1e-5)
    assert run.column("entropy") == pytest.approx(whole.column("entropy"), rel=0.1)


def test_skipped_samples_never_reach_the_model(ranks, keys, tmp_path):
    """A step that skips all has no activations."""
    counting = {"runtime.count_tensors": True, "checkpoint.final": False}
    plan = {"actor_train": at(1), "rest": at(0)}
    some, flat, _ = (
        gb[1] for gb in train(ranks, tmp_path, keys | counting, plan).column("memory_gb")
    )
    assert flat < 0.8 * some


def test_a_loss_that_has_a_gradient_after_all_is_stopped(ranks, keys, tmp_path):
    wrong = {"train.kl_coef": 0.1, "algorithm.zero_advantage.actor_train.unless": "[]"}
    with pytest.raises(Exception, match="has a gradient for a sample"):
        train(ranks, tmp_path, keys | wrong)


@pytest.mark.parametrize(
    ("keys", "skips_by"),
    [
        ("algorithm=grpo", ()),
        ("algorithm=grpo train.kl_coef=0", ("advantages",)),
        ("algorithm=grpo train.kl_coef=0 models.reward.path=tiny", ()),
        ("algorithm=grpo train.kl_coef=0 algorithm.module=reinforce.py", ()),
        ("algorithm=gspo", ("advantages",)),
        ("algorithm=cispo algorithm.entropy_coef=0.01", ()),
        ("algorithm=remax", ("reward", "greedy_reward")),
        ("algorithm=reinforce", ()),
        (
            "algorithm=reinforce +algorithm.zero_advantage.actor_train.key=advantages",
            ("advantages",),
        ),
    ],
)
def test_only_a_loss_that_says_so_skips(keys, skips_by):
    assert build_graph(compose(keys.split(), OWN)).calls["actor_train"].skips_by == skips_by


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{advantages:{key:reward}}", "must name a train call"),
        ("{actor_train:{key:reward}}", "reward must be in the call's `reads`"),
        ("{actor_train:{key:advantages,unless:[memry]}}", "names memry.*mean memory"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        build_graph(compose(["algorithm=reinforce", f"+algorithm.zero_advantage={entry}"], OWN))
