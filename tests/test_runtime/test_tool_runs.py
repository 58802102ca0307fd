"""Whole runs with tools: plans and the tools' timing change nothing, and no loss sees a result."""

import shutil
from itertools import groupby

import pytest
import torch
from tokenizers import Tokenizer

from runtime.checkpoint.manifest import parse_manifest
from tests.support.models import load, logprobs
from tests.support.runs import assert_same_result, at, difference, train
from tests.support.tools import call, tool_keys
from toolkit.report.__main__ import write_report

WORDS = [call("add", a=1, b=2), call("roll"), " yes", " no", " maybe", " so"]
PLANS = {
    "tp2 pp2, a small cache": {"rest": at(tp=2, pp=2, micro_batch_tokens=300, cache_tokens=640)},
    "dp3": {"rest": at(dp=3)},
    "pp2, one sequence's cache": {"rest": at(pp=2, micro_batch_tokens=1, cache_tokens=16)},
    "apart": {"actor_gen": at(0, dp=2, tp=2), "rest": at(3, dp=2)},
}
STALE = {"generation.slices": 3, "generation.lag": 1}
soak = pytest.mark.soak


class Case:
    def __init__(self, ranks, folder, more, words=WORDS, **options):
        self.ranks, self.folder = ranks, folder
        self.keys = tool_keys(folder, words, **options)
        self.keys |= {key: str(value).replace("FOLDER", str(folder)) for key, value in more.items()}
        self.alone = train(ranks, folder / "alone", self.keys)
        (folder / "TOOL_DELAYS").write_text("0.05")

    def assert_same(self, path, plan, models=("actor",)):
        run = train(self.ranks, path, self.keys, plan)
        assert_same_result(run, self.alone, models)
        assert [each["messages"] for each in run.samples] == [
            each["messages"] for each in self.alone.samples
        ]
        for name in ("tool_calls", "tool_tokens", "staleness", "prompt_length"):
            assert run.column(name) == self.alone.column(name)
        assert min(run.column("tool_calls")) > 0
        return run


@pytest.fixture(scope="module")
def plain(ranks, tmp_path_factory):
    return Case(ranks, tmp_path_factory.mktemp("plain"), {})


@pytest.fixture(scope="module")
def stale(ranks, tmp_path_factory):
    return Case(ranks, tmp_path_factory.mktemp("stale"), STALE)


@pytest.fixture(scope="module")
def environment(ranks, tmp_path_factory):
    keys = {
        "algorithm": "ppo",
        "generation.environment": "FOLDER/tools.py:Counter",
        "generation.tool_workers": 5,
        "generation.lag": 1,
        "reward.fn": "[FOLDER/tools.py:score,FOLDER/tools.py:doubled]",
    }
    return Case(ranks, tmp_path_factory.mktemp("environment"), keys, tools=["roll"])


def plans():
    first, *others = PLANS
    return [first, *(pytest.param(name, marks=soak) for name in others)]


@pytest.mark.parametrize("plan", plans())
def test_plans_and_delays_change_nothing(plain, tmp_path, plan):
    run = plain.assert_same(tmp_path, PLANS[plan])
    # The trainer agrees with the sampler, so results were prefilled onto the right cache.
    assert max(run.column("sampler_kl")) < 1e-8


def split(tokenizer, sample):
    """Its ids, and which were sampled: those of the words, and each turn's first end token."""
    ids, mask, in_results = [*map(int, sample["ids"].split())], [], False
    words, end = {*map(tokenizer.token_to_id, WORDS)}, tokenizer.token_to_id("<|im_end|>")
    for n, token in enumerate(ids):
        before = tokenizer.decode(ids[:n], False)
        in_results &= not before.endswith("<|im_start|>assistant\n")
        mask.append(not in_results)
        assert in_results or token in {*words, end}
        in_results |= token == end
    return ids, torch.tensor(mask)


def test_the_gradient_and_the_metrics_leave_out_the_tools_tokens(plain):
    tokenizer = Tokenizer.from_file(str(plain.folder / "model/tokenizer.json"))
    model, first = load(plain.folder / "model"), plain.alone.metrics[0]
    samples, terms, masks = [each for each in plain.alone.samples if each["step"] == 1], [], []
    for _, group in groupby(samples, lambda each: each["row"]):
        group = list(group)
        rewards = torch.tensor([each["reward"] for each in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for sample, advantage in zip(group, advantages, strict=True):
            ids, mask = split(tokenizer, sample)
            found = logprobs(model, tokenizer.encode(sample["prompt"]).ids, ids)
            terms.append(-advantage * found[mask])
            masks.append(mask)
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    expected = {name: each.grad for name, each in model.named_parameters()}
    assert difference(plain.alone.saved("actor", "exp_avg", 1), expected) < 1e-4
    assert first["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    assert first["tool_tokens"] == pytest.approx(float((~torch.cat(masks)).sum()) / len(samples))
    assert first["response_length"] == pytest.approx(len(torch.cat(masks)) / len(samples))
    assert first["tool_tokens"] > first["response_length"] / 3


def resumed(case, path, step):
    shutil.copytree(case.alone.folder.path, path)
    for later in range(step + 1, 4):
        shutil.rmtree(path / f"checkpoints/step-{later}")
    for name in ("saved.json", "logs/progress.json"):
        (path / name).unlink()
    shutil.rmtree(path / "export")
    assert parse_manifest(path / f"checkpoints/step-{step}").begun
    return path


@pytest.mark.parametrize("plan", ["dp3", pytest.param("tp2 pp2, a small cache", marks=soak)])
def test_begun_answers_go_on_from_a_checkpoint_with_their_results(stale, tmp_path, plan):
    stale.assert_same(resumed(stale, tmp_path / "run", 1), PLANS[plan])


@soak
@pytest.mark.parametrize("plan", PLANS)
def test_plans_and_delays_change_no_stale_run(stale, tmp_path, plan):
    stale.assert_same(tmp_path, PLANS[plan])


def test_an_environment_gives_the_prompt_and_a_part_of_the_reward(environment):
    for each in environment.alone.samples:
        start, scores = int(each["question"][5]), each["scores"]
        assert ("Reach" in each["prompt"]) == ("Reach" in each["question"]) == bool(start % 3)
        if each["messages"][-1].get("tool_calls") is None:
            total = start + 3 * sum(turn.get("name") == "add" for turn in each["messages"])
            assert (scores["doubled"], scores["Counter"]) == pytest.approx((2 * total, total / 10))
        assert each["reward"] == pytest.approx(sum(scores.values()))
    assert environment.alone.metrics[0]["sampler_kl"] < 1e-8


@soak
@pytest.mark.parametrize("plan", PLANS)
def test_plans_and_delays_change_no_environment(environment, tmp_path, plan):
    environment.assert_same(tmp_path, PLANS[plan], ("actor", "critic"))


@soak
def test_an_environments_ended_answers_survive_a_checkpoint(environment, tmp_path):
    environment.assert_same(resumed(environment, tmp_path / "run", 1), PLANS["dp3"])


RESTLESS = """
class Restless(Counter):
    def reset(self, **row):
        super().reset(**row)
        return "?" * random.SystemRandom().randint(0, 2)
"""


@soak
def test_answers_to_one_row_may_have_other_prompts(ranks, tmp_path):
    keys = tool_keys(tmp_path, WORDS, ["roll"])
    (file := tmp_path / "tools.py").write_text(file.read_text() + RESTLESS)
    keys |= {"generation.environment": f"{file}:Restless", "train.skip_zero_advantages": False}
    run = train(ranks, tmp_path / "run", keys, PLANS["tp2 pp2, a small cache"])
    assert len({each["prompt"] for each in run.samples[:12]}) > 3
    assert max(run.column("sampler_kl")) < 1e-8


PICKY = """
class Picky(Counter):
    def reset(self, start, **row):
        self.start = start
        assert start != 3

    def get_reward(self):
        return None if self.start < 2 else 10

def even(start, **others):
    return [None if each % 2 else 1 for each in start]
"""


@soak
def test_a_sample_is_invalid_if_reset_fails_or_nothing_scores_it(ranks, tmp_path):
    keys = tool_keys(tmp_path, WORDS[2:], []) | {"train.batch_size": 8, "train.steps": 1}
    (file := tmp_path / "tools.py").write_text(file.read_text() + PICKY)
    keys |= {"generation.environment": f"{file}:Picky", "reward.fn": f"{file}:even"}
    run = train(ranks, tmp_path / "run", keys | {"reward.on_error": "skip"})
    rewards = {each["row"]: each["reward"] for each in run.samples}
    assert [rewards[row] for row in range(6)] == [1, None, 11, None, 11, 10]
    assert run.column("invalid_rewards") == [8]


OTHERS = {
    "dapo": {"train.oversample": 2},
    "gspo": {"generation.stop": "['</tool_call>']"},
    "cispo": {"generation.max_turns": 1, "train.minibatches": 2, "models.actor.lora_rank": 2},
    "remax": {"eval.path": "FOLDER/rows.jsonl", "eval.max_new_tokens": 50},
    "distill": {"models.teacher.path": "FOLDER/model", "models.teacher.random_weights": True},
    "ppo": {"models.reward.path": "FOLDER/model", "models.reward.random_weights": True},
}


@soak
@pytest.mark.parametrize("algorithm", OTHERS)
def test_every_algorithm_that_generates_takes_tools(ranks, tmp_path, algorithm):
    case = Case(ranks, tmp_path, {"algorithm": algorithm, **OTHERS[algorithm]})
    case.assert_same(tmp_path / "run", {"rest": at(dp=2, pp=2)})


@soak
@pytest.mark.parametrize("more", [{}, STALE], ids=["synchronous", "stale"])
def test_replicas_that_share_experts_wait_for_tools_together(ranks, tmp_path, more):
    case = Case(ranks, tmp_path, {"generation.routing_replay": True, **more}, family="mixtral")
    case.assert_same(tmp_path / "run", {"rest": at(dp=2, ep=2, pp=2)})


@soak
def test_a_sample_says_that_its_results_did_not_fit(ranks, tmp_path):
    keys = tool_keys(tmp_path, WORDS) | {"generation.max_new_tokens": 12, "train.steps": 1}
    run = train(ranks, tmp_path / "run", keys)
    marked = [each.get("tool_overflow", False) for each in run.samples]
    assert any(marked)
    assert run.column("tool_overflow_share") == [pytest.approx(sum(marked) / len(marked))]
    assert "The results did not fit" in write_report(tmp_path / "run").read_text()


@soak
def test_a_run_outlasts_every_bad_call(ranks, tmp_path):
    bad = [call("fail", how=how) for how in ("raise", "hang", "die", "flood")]
    words = [*bad, call("unknown"), "<tool_call>{</tool_call>", *WORDS[2:]]
    keys = tool_keys(tmp_path, words, ["fail"]) | {"generation.max_new_tokens": 300}
    keys |= {"generation.tool_timeout_seconds": 2, "generation.max_turns": 2, "train.steps": 2}
    run = train(ranks, tmp_path / "run", keys, {"rest": at(tp=2)})
    errors = {each["messages"][n]["content"] for each in run.samples for n in each["tool_errors"]}
    assert len(errors) == 6 and len(run.metrics) == 2
    assert run.column("tool_errors") == run.column("tool_calls")
