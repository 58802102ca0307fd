"""Asynchronous steps that reproduce: counts decide which weights sample a token, never timing."""

import shutil

import pytest
import torch

from conf.schema import Config
from runtime.checkpoint.manifest import parse_manifest, published
from runtime.context import RunContext
from runtime.data.rows import rows_for_step
from tests.support.models import load, logprobs, save_with_many_ends
from tests.support.runs import at, difference
from tests.support.shared import ROOT, some
from tests.support.stale_runs import train_watched

STEPS, LIMIT, ROWS, PER_ROW = 6, 22, 4, 3
APART = {"actor_gen": at(0, dp=2, prefetch=1), "rest": at(2, dp=2)}
PLANS = {
    "shared, dp3": {"rest": at(dp=3)},
    "shared, tp2": {"rest": at(tp=2)},
    "shared, pp2, preempting": {"rest": at(pp=2, micro_batch_tokens=7, cache_tokens=96)},
    "shared, other layouts": {"actor_gen": at(dp=2, tp=2), "rest": at(dp=2, pp=2, offload=True)},
    "shared, idle replicas": {"actor_gen": at(dp=8), "rest": at(1, dp=2)},
    "separate, double-buffered": APART,
    "separate, tp and pp": {"actor_gen": at(3, tp=2, pp=2, prefetch=1), "rest": at(pp=3)},
    "separate, preempting": {"actor_gen": at(1, cache_tokens=80), "rest": at(0)},
    "partly overlapping": {"actor_gen": at(dp=3, prefetch=1), "rest": at(2, tp=2)},
}


def stale(slices, lag):
    return {"generation.slices": slices, "generation.lag": lag}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "rows.txt").write_text("\n".join("abcdefghijkl"[n:] * (1 + n % 3) for n in range(7)))
    (folder / "reward.py").write_text(
        "def score(completion_ids, **rest):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    )
    return {
        "algorithm": "grpo",
        "models.actor.path": save_with_many_ends(folder / "actor"),
        "data.path": folder / "rows.txt",
        "reward.fn": f"{folder}/reward.py:score",
        "reward.try_first": False,
        "generation.max_new_tokens": LIMIT,
        "generation.samples_per_prompt": PER_ROW,
        "train.steps": STEPS,
        "train.batch_size": ROWS,
        "train.minibatches": 2,
        "train.lr": 3e-3,
        # Adam magnifies the rounding of gradients near zero, unless they are below its epsilon.
        "train.eps": 1e-3,
        **stale(3, 1),
    }


@pytest.fixture(scope="module")
def run_of(ranks, keys, tmp_path_factory):
    """An unbroken run with a checkpoint at each step, and so with no two steps in flight."""
    runs = {}

    def run(plan=None, **changes):
        if (key := str((plan, changes))) not in runs:
            every = {"checkpoint.every_steps": 1, "checkpoint.keep": STEPS}
            folder = tmp_path_factory.mktemp("run")
            runs[key] = train_watched(ranks, folder, {**keys, **every, **changes}, plan)
        return runs[key]

    return run


def tokens(run):
    return {key: answer[0] for key, answer in run.answers.items() if 0 < key[0] <= STEPS}


def assert_same(run, expected, tolerance):
    assert run.samples == expected.samples != []
    for name in ("staleness", "response_length", "cut_off_share"):
        assert run.column(name) == expected.column(name)
    for name in ("loss", "grad_norm", "sampler_kl"):
        assert run.column(name) == pytest.approx(expected.column(name), abs=20 * tolerance, rel=0)
    assert difference(run.saved("actor"), expected.saved("actor")) <= tolerance


def copy_up_to(run, path, step):
    """As if the job had died at the end, with its last checkpoint at `step`."""
    shutil.copytree(run.folder.path, path, dirs_exist_ok=True)
    for later in published(path / "checkpoints")[: STEPS - step]:
        shutil.rmtree(later)


@pytest.mark.parametrize(("slices", "lag"), some([(2, 0), (1, 1), (5, 0), (3, 2), (LIMIT, 7)], 3))
def test_weights_that_do_not_move_give_the_synchronous_tokens(
    ranks, keys, run_of, tmp_path, slices, lag
):
    synchronous = run_of(**{"train.lr": 0}, **stale(1, 0))
    assert len({len(each) for each in tokens(synchronous).values()}) > 10
    assert set(synchronous.column("staleness")) == {0}
    run = train_watched(ranks, tmp_path, {**keys, "train.lr": 0, **stale(slices, lag)}, APART)
    assert tokens(run) == tokens(synchronous)
    assert run.samples == synchronous.samples


@pytest.mark.parametrize(("slices", "lag"), [(3, 1), (4, 0), (1, 2)])
def test_each_token_is_sampled_by_the_version_that_the_rule_names(keys, run_of, slices, lag):
    run = run_of(**({} if (slices, lag) == (3, 1) else stale(slices, lag)))
    versions = [load(keys["models.actor.path"]) for _ in range(STEPS + 1)]
    for step, model in list(enumerate(versions))[1:]:
        model.load_state_dict(run.saved("actor", step=step))
    data = RunContext.open(run.folder, Config.load(run.folder.config)).rows
    ages, gaps = {}, []
    for (step, _, sample), (answer, stored) in run.answers.items():
        row = rows_for_step(len(data), ROWS, 0, step, True)[sample // PER_ROW]
        prompt, s, each = data.prompt(row).tolist(), step - 1, -(-LIMIT // slices)
        named = [max(0, s - lag - (slices - 1) + p // each) for p in range(len(answer))]
        with torch.no_grad():
            needed = {*named, named[0] + 1}
            by_version = {v: logprobs(versions[v], prompt, answer).tolist() for v in needed}
        assert stored == pytest.approx([by_version[v][p] for p, v in enumerate(named)], abs=1e-4)
        gaps.append(abs(stored[0] - by_version[named[0] + 1][0]))
        ages.setdefault(step, []).extend(s - version for version in named)
    assert sorted(gaps)[len(gaps) // 10] > 1e-3  # Another version would have shown.
    assert sorted(ages) == list(range(1, STEPS + lag + slices))
    means = [sum(ages[step]) / len(ages[step]) for step in range(1, STEPS + 1)]
    assert run.column("staleness") == pytest.approx(means)


@pytest.mark.parametrize("name", some(PLANS, 2, 3, 5))
def test_neither_the_plan_nor_delays_change_a_stale_run(ranks, keys, run_of, tmp_path, name):
    run = train_watched(ranks, tmp_path, keys, PLANS[name], delays=name)
    assert_same(run, run_of(), 1e-5)
    assert run.answers.keys() == run_of().answers.keys()
    if "preempting" in name:
        assert sum(run.column("preemptions")) > 0


@pytest.mark.parametrize(
    "changes",
    some(
        [
            {"algorithm": "ppo", "train.ref_ema": 0.2, "algorithm.kl_target": 0.1},
            {"algorithm": "remax", "train.minibatches": 1, **stale(2, 2)},
            {"algorithm": "reinforce"},
        ],
        0,
    ),
    ids=lambda changes: changes["algorithm"],
)
def test_every_algorithm_that_generates_may_be_stale(ranks, keys, tmp_path, changes):
    keys, own = {**keys, **changes}, [ROOT / "examples/own_algorithm"]
    alone = train_watched(ranks, tmp_path / "alone", keys, None, own)
    plan = {**APART, "actor_greedy_gen": APART["actor_gen"]}
    train_watched(ranks, tmp_path / "apart", {**keys, "train.steps": 3}, plan, own, delays=1)
    assert_same(train_watched(ranks, tmp_path / "apart", keys, plan, own, delays=2), alone, 1e-5)
    assert alone.column("staleness")[-1] > 2


@pytest.mark.parametrize("step", [1, 4])
def test_a_resumed_run_is_bit_identical(ranks, keys, run_of, tmp_path, step):
    copy_up_to(run_of(APART), tmp_path, step)
    assert len(parse_manifest(tmp_path / f"checkpoints/step-{step}").begun) == 3
    assert_same(train_watched(ranks, tmp_path, keys, APART), run_of(APART), 0)


@pytest.mark.soak
def test_a_run_that_is_stopped_again_and_again_is_bit_identical(ranks, keys, run_of, tmp_path):
    ends = []
    for action in (0, 2, 3, 4, 5):
        run = train_watched(ranks, tmp_path, keys, APART, delays=action, stop_at=action)
        ends.append(len(run.metrics))
    assert len(set(ends) - {0, STEPS}) > 1
    assert_same(train_watched(ranks, tmp_path, keys, APART), run_of(APART), 0)


def test_an_extended_run_is_bit_identical(ranks, keys, run_of, tmp_path):
    train_watched(ranks, tmp_path, {**keys, "train.steps": 2}, APART)
    assert_same(train_watched(ranks, tmp_path, keys, APART), run_of(APART), 0)


@pytest.mark.parametrize("plan", [at(), at(dp=3, pp=2)], ids=["1 rank", "6 ranks"])
def test_begun_answers_go_on_with_another_number_of_ranks(ranks, keys, run_of, tmp_path, plan):
    copy_up_to(run_of(APART), tmp_path, 2)
    assert_same(train_watched(ranks, tmp_path, keys, {"rest": plan}), run_of(APART), 1e-5)


@pytest.mark.parametrize(
    "change",
    [{"generation.temperature": 0.7}, {"generation.samples_per_prompt": 2}, stale(1, 0)],
    ids=str,
)
def test_other_sampling_drops_the_begun_answers_and_says_so(ranks, keys, run_of, tmp_path, change):
    copy_up_to(run_of(), tmp_path, 3)
    ranks.output()
    run = train_watched(ranks, tmp_path, {**keys, **change})
    assert "are dropped and sampled anew" in (said := ranks.output())
    assert all(name in said for name in change)
    assert run.column("staleness")[2] > 1 and run.column("staleness")[3] == 0


def test_damaged_answers_give_the_checkpoint_before(ranks, keys, run_of, tmp_path):
    copy_up_to(run_of(), tmp_path, 4)
    file = tmp_path / "checkpoints/step-4/answers-0.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\7")
    assert_same(train_watched(ranks, tmp_path, keys), run_of(), 0)
    assert list(tmp_path.glob("checkpoints/damaged-step-4-*"))


def test_evaluation_samples_with_the_newest_weights_and_changes_nothing(
    ranks, keys, run_of, tmp_path
):
    held_out = {"eval.path": keys["data.path"], "eval.every_steps": 2}
    run = train_watched(ranks, tmp_path, {**keys, **held_out}, APART)
    assert_same(run, run_of(APART), 0)
    assert [line["step"] for line in run.evaluations] == [0, 2, 4, 6]
    # The same weights, in a synchronous run.
    copy_up_to(run_of(APART), tmp_path / "synchronous", STEPS)
    again = {**keys, **held_out, **stale(1, 0)}
    other = train_watched(ranks, tmp_path / "synchronous", again, APART)
    assert other.evaluations == run.evaluations[-1:]


def test_with_a_lag_training_and_the_next_weights_do_not_wait_for_generation(
    ranks, keys, run_of, tmp_path
):
    run = train_watched(ranks, tmp_path, keys, APART, held_round=3)
    assert_same(run, run_of(APART), 0)
