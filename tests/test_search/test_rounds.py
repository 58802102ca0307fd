"""The rule of staleness, and the waits that follow from it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.errors import InputError
from search.plan.graph_config import build_graph
from search.plan.plan import Plan
from search.plan.schedule import Hazards, compile_schedule
from search.plan.staleness import Staleness
from tests.support.runs import at


@given(st.integers(1, 9), st.integers(0, 4), st.integers(9, 40), st.integers(0, 15))
def test_the_limits_give_each_token_the_version_of_the_rule(slices, lag, tokens, step):
    limits, versions = Staleness(slices=slices, lag=lag).limits(tokens), []
    for version in range(max(0, step - len(limits) + 1), step + 1):
        versions += [version] * (limits[step - version] - len(versions))
    each = -(-tokens // slices)
    assert versions == [max(0, step - lag - (slices - 1) + p // each) for p in range(tokens)]


def waits(lag, generation):
    """What each action of the fifth step waits for, as names and steps."""
    graph = build_graph(compose(["algorithm=grpo", "reward.fn=letters", f"generation.lag={lag}"]))
    plan = Plan(calls=dict.fromkeys(graph.placed, at()) | {"actor_gen": generation})
    actions = [(action, step) for step in range(5) for action in compile_schedule(graph, plan)]
    hazards = Hazards()
    return {
        action.name: {(actions[n][0].name, actions[n][1]) for n in hazards.add(number, action)}
        for number, (action, _) in enumerate(actions)
    }


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_training_waits_only_for_the_round_that_ended_its_answers(lag):
    found = waits(lag, at(1))
    assert {step for name, step in found["actor_train"] if name == "actor_gen"} == {4 - lag}
    assert ("reallocate actor_gen", 4) in found["actor_train"] & found["actor_gen"]
    assert {("actor_train", 3), ("actor_gen", 3)} <= found["reallocate actor_gen"]


def test_training_waits_for_a_round_that_reads_its_weights_in_place():
    assert ("actor_gen", 4) in waits(2, at(dp=2))["actor_train"]


def test_a_second_copy_is_filled_during_the_round_before():
    assert ("actor_gen", 3) not in waits(1, at(1, prefetch=1))["reallocate actor_gen"]


def test_more_slices_than_tokens_are_refused():
    with pytest.raises(InputError, match=r"generation\.slices=9 .* generation\.max_new_tokens=8"):
        build_graph(compose(["generation.slices=9", "generation.max_new_tokens=8"]))
