"""The calls that a run leaves out or adds, and the plan files that go with either graph."""

import pytest

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from search.plan.plan import load_user_plan
from tests.support.shared import ROOT

OWN = [ROOT / "examples/own_algorithm"]
ANCHOR = "actor_gen_anchor"


def graph_of(keys, folders=OWN):
    return build_graph(compose(keys.split(), folders))


@pytest.mark.parametrize(
    ("keys", "has_reference"),
    [
        ("algorithm=grpo train.kl_coef=0", False),
        ("algorithm=ppo algorithm.kl_coef=0", False),
        ("algorithm=grpo train.kl_coef=0 train.ref_ema=0.1", False),
        ("algorithm=grpo train.kl_coef=0 algorithm.kl_coef=0.1", True),
        ("algorithm=ppo train.kl_coef=0 models.ref.path=tiny", True),
        ("algorithm=dpo train.kl_coef=0", True),
        ("algorithm=grpo train.kl_coef=0 algorithm.module=reinforce.py", True),
    ],
)
def test_the_reference_runs_only_where_it_is_needed(keys, has_reference):
    graph = graph_of(keys)
    assert ("ref" in graph.models) == has_reference
    assert any("ref_logprobs" in call.reads for call in graph.calls.values()) == has_reference


def test_a_built_in_graph_whose_reference_call_is_renamed_keeps_it():
    call = "+algorithm.calls.base={kind:infer,model:ref,writes:{ref_logprobs:logprobs}}"
    assert "base" in graph_of(f"algorithm=grpo ~algorithm.calls.ref_inf {call}").placed


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{ref_inff:{needed_by:[kl_coef]}}", "names ref_inff, which is no call. Did you mean"),
        ("{ref_inf:{needed_by:[kl_coeff]}}", "names kl_coeff, which is neither.*mean kl_coef"),
        ("{actor_gen:{needed_by:[kl_coef]}}", "only an infer or a function call"),
    ],
)
def test_a_wrong_optional_call_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        graph_of(f"algorithm=grpo ++algorithm.optional_calls={entry}")


@pytest.mark.parametrize(
    ("keys", "has_anchor", "mode"),
    [
        ("algorithm=ppo train.minibatches=2", False, "none"),
        ("algorithm=grpo generation.lag=1", False, "truncate"),
        ("algorithm=grpo generation.slices=2 train.epochs=2", True, "truncate"),
        ("algorithm=grpo algorithm.correction=mask train.minibatches=2", True, "mask"),
        ("algorithm=ppo generation.lag=1 algorithm.correction=none", True, "none"),
        ("algorithm=ppo generation.lag=1 train.kl_coef=0", False, "truncate"),
        ("algorithm=remax generation.lag=1 generation.temperature=0 train.epochs=2", True, "none"),
        ("algorithm=reinforce generation.lag=1 train.epochs=2", True, "truncate"),
        (
            "algorithm=reinforce generation.lag=1 train.epochs=2 algorithm.correction=none",
            False,
            "none",
        ),
    ],
)
def test_an_anchor_call_is_added_only_where_the_anchor_is_not_free(keys, has_anchor, mode):
    graph = graph_of(keys)
    assert [name for name in graph.placed if "anchor" in name] == [ANCHOR] * has_anchor
    assert graph.calls["actor_train"].correction.mode == mode


def test_a_model_that_trains_on_anothers_samples_reads_that_samplers_logprobs():
    teacher = "algorithm.calls.actor_gen.model=teacher models.teacher.path=tiny"
    graph = graph_of(f"algorithm=grpo {teacher} generation.lag=2 train.minibatches=2")
    assert graph.writers["old_logprobs"] == "actor_gen"
    assert graph.calls["actor_train"].correction is None


def test_an_algorithm_keeps_an_option_of_its_own_that_is_named_correction(tmp_path):
    (tmp_path / "algorithm").mkdir()
    text = (OWN[0] / "algorithm/reinforce.yaml").read_text()
    (tmp_path / "algorithm/mine.yaml").write_text(f"{text}correction: 0.5\n")
    graph = graph_of("algorithm=mine algorithm.correction=2 generation.lag=1", [tmp_path, *OWN])
    assert graph.calls["actor_train"].correction.mode == "truncate"
    with pytest.raises(InputError, match=r"algorithm.correction=clip must be one of"):
        graph_of("algorithm=reinforce algorithm.correction=clip")


def test_one_plan_file_serves_with_or_without_a_reference_and_an_anchor(tmp_path):
    (path := tmp_path / "plan.yaml").write_text(
        "format: 1\norder: [actor_gen, ref_inf, actor_train]\n"
        "calls: {actor_gen: {}, ref_inf: {}, actor_train: {first_device: 1, tp: 2}}\n"
    )
    stale = graph_of("algorithm=grpo train.kl_coef=0 generation.lag=1 train.minibatches=2")
    plan, left_open = load_user_plan(path, stale)
    assert plan.order == ("actor_gen", ANCHOR, "actor_train")
    assert plan.calls.keys() == left_open.keys() == set(plan.order)
    assert plan.calls[ANCHOR].layout == plan.calls["actor_train"].layout
    plan.save(path)
    plan, _ = load_user_plan(path, graph_of("algorithm=grpo train.kl_coef=0"))
    assert plan.order == tuple(plan.calls) == ("actor_gen", "actor_train")
