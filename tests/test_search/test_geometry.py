"""Graphs, shards, batches and schedules: pure functions, with no processes."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.errors import InputError
from search.plan.batching import balance, make_units, micro_batches, samples_of, tokens_of
from search.plan.graph_config import build_graph
from search.plan.model.spec import uniform_spec
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan, check_plan
from search.plan.schedule import Hazards, Verb, compile_schedule, step_actions

SPEC = uniform_spec(layers=3, hidden=8, mlp=16, heads=4, kv_heads=2, head_dim=2, vocab=300)
CONFIG = compose([])
PPO = build_graph(CONFIG)


def ppo_with(**changes):
    calls = CONFIG.algorithm["calls"]
    calls = {**calls, **{name: {**calls[name], **change} for name, change in changes.items()}}
    return build_graph(replace(CONFIG, algorithm={**CONFIG.algorithm, "calls": calls}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"ref_inf": {"reads": ["returns"]}},
            "has a cycle: .*ref_inf.*advantages|advantages.*ref_inf",
        ),
        (
            {"actor_train": {"reads": ["advantage"]}},
            "reads the key advantage, which no call writes",
        ),
        (
            {"ref_inf": {"writes": {"old_values": "logprobs"}}},
            "old_values is written twice, by ref_inf",
        ),
        ({"ref_inf": {"writes": {"ref_logprobs": "values"}}}, "ref_inf has no output values"),
        ({"ref_inf": {"raeds": []}}, "ref_inf.raeds is not a known key. Did you mean reads"),
        ({"ref_inf": {"reads": "reward"}}, "ref_inf.reads must be a list, not 'reward'"),
        ({"ref_inf": {"model": "reff"}}, "models.reff.path is not set. Did you mean ref"),
        ({"ref_inf": {"model": "../ref"}}, "ref_inf needs a `model`"),
    ],
)
def test_a_faulty_graph_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        ppo_with(**changes)


def test_a_group_of_one_is_refused():
    with pytest.raises(InputError, match="samples_per_prompt=1 must be at least 2"):
        build_graph(compose(["algorithm=grpo", "generation.samples_per_prompt=1"]))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(first_device=3, dp=2), "the cluster has devices 0 to 3.* plan=search"),
        (Layout(pp=4), "Use pp from 1 to 3"),
        (Layout(tp=5), "Use tp from 1 to 4"),
    ],
)
def test_an_impossible_plan_is_refused_with_values_that_work(layout, message):
    plan = Plan(calls=dict.fromkeys(PPO.placed, Placement(layout=layout)))
    with pytest.raises(InputError, match=message):
        check_plan(plan, PPO, dict.fromkeys(PPO.models, SPEC), 4)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2000), st.data())
def test_tp_parts_cover_the_model_and_keep_each_head_with_its_keys(kv_heads, group, vocab, data):
    heads = kv_heads * group
    spec = uniform_spec(
        layers=1, hidden=8, mlp=23, heads=heads, kv_heads=kv_heads, head_dim=2, vocab=vocab
    )
    tp, (attention, mlp) = data.draw(st.integers(1, heads)), spec.layers[0]
    totals = {attention.own_heads: heads, mlp.own_units: 23, spec.embedding.own_tokens: vocab}
    for own, total in totals.items():
        assert [n for rank in range(tp) for n in own(tp, rank)] == list(range(total))
    for rank in range(tp):
        own = attention.own_heads(tp, rank)
        assert own and {head // group for head in own} == set(attention.own_kv_heads(tp, rank))


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=9),
    st.integers(1, 4),
    st.booleans(),
    st.data(),
)
def test_every_sample_is_in_one_micro_batch_that_fits(prompts, each, whole, data):
    count, limit = len(prompts) * each, data.draw(st.integers(1, 300))
    responses = data.draw(st.lists(st.integers(1, 40), min_size=count, max_size=count))
    lengths = [length for length in prompts for _ in range(each)]
    units = make_units(range(count), lengths, responses, each, whole_rows=whole)
    replicas = balance(units, data.draw(st.integers(1, 5)))
    batches = [batch for replica in replicas for batch in micro_batches(replica, limit)]
    assert sorted(n for batch in batches for n in samples_of(batch)) == list(range(count))
    for batch in batches:
        assert len(batch) == 1 or tokens_of(batch) <= limit
        assert samples_of(batch) == sorted(samples_of(batch))
        assert not whole or set(Counter(n // each for n in samples_of(batch)).values()) == {each}


def test_micro_batches_are_balanced_by_tokens():
    lengths = [90, 10, 10, 10, 50, 40, 30, 60]
    units = make_units(range(8), [0] * 8, lengths, 1, whole_rows=False)
    assert [tokens_of(batch) for batch in micro_batches(units, 200)] == [150, 150]


placements = st.builds(
    Placement,
    layout=st.builds(
        Layout, first_device=st.integers(0, 2), dp=st.integers(1, 2), pp=st.integers(1, 2)
    ),
    offload=st.booleans(),
    prefetch=st.integers(0, 6),
)


@given(st.fixed_dictionaries(dict.fromkeys(PPO.placed, placements)), st.randoms())
def test_in_any_order_that_the_hazards_allow_a_call_finds_its_steps_weights(calls, random):
    schedule, hazards = compile_schedule(PPO, Plan(calls=calls)), Hazards()
    actions = [a for n in (1, 2, 3) for a in step_actions(schedule, n, first=n == 1, last=n == 3)]
    waits = {n: hazards.add(n, action) for n, (action, _) in enumerate(actions)}
    updates, copies = Counter(), {}
    on_host = {model for model in PPO.models if calls[PPO.home_call(model)].offload}
    while waits:
        number = random.choice([n for n, before in waits.items() if before.isdisjoint(waits)])
        del waits[number]
        action, step = actions[number]
        model, trains = action.model, action.call in PPO.trained.values()
        if action.verb in (Verb.OFFLOAD, Verb.RELOAD):
            assert (model in on_host) == (action.verb is Verb.RELOAD)
            on_host ^= {model}
        elif action.verb is Verb.REALLOCATE:
            assert (model, action.layout) not in copies
            copies[model, action.layout] = updates[model]
        elif model:
            at_home = action.layout == calls[PPO.home_call(model)].layout
            version = updates[model] if at_home else copies[model, action.layout]
            assert version == (step - 1 if model in PPO.trained else 0)
            assert model not in on_host or (model in PPO.trained and not trains)
            updates[model] += trains
            if action.frees_copy:
                del copies[model, action.layout]
    assert not copies
