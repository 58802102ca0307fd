"""The vectorised division of samples, against the same rules written as plain loops."""

from itertools import chain, groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search.plan.batching import (
    balance,
    divide,
    make_units,
    micro_batches,
    minibatches,
    samples_of,
    tokens_of,
)
from search.plan.sample_cost import SampleCost
from search.plan.workload import lognormal_lengths


def plain_fill(units, most_tokens):
    parts = []
    for unit in units:
        if not parts or tokens_of([*parts[-1], unit]) > most_tokens:
            parts.append([])
        parts[-1].append(unit)
    return parts


def plain_balance(units, parts):
    dealt = [[] for _ in range(parts)]
    rows = [list(members) for _, members in groupby(units, lambda unit: unit.row)]
    for row in sorted(rows, key=tokens_of, reverse=True):
        min(dealt, key=tokens_of).extend(row)
    dealt = [sorted(part, key=lambda unit: unit.samples) for part in dealt]
    low, high = tokens_of(units) // parts, max(map(tokens_of, dealt)) - 1
    if high <= low * 1.02 or len(plain_fill(units, high)) > parts:
        return dealt
    while low < high:
        middle = (low + high) // 2
        fits = len(plain_fill(units, middle)) <= parts
        low, high = (low, middle) if fits else (middle + 1, high)
    cut = plain_fill(units, high)
    if max(map(tokens_of, cut)) >= max(map(tokens_of, dealt)):
        return dealt
    return cut + [[] for _ in range(parts - len(cut))]


@settings(max_examples=400)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=9),
    st.integers(1, 5),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 7),
    st.data(),
)
def test_a_step_is_divided_as_the_plain_rules_say(prompts, each, whole, count, dp, data):
    size = len(prompts) * each
    responses = data.draw(st.lists(st.integers(0, 40), min_size=size, max_size=size))
    by_sample = np.repeat(prompts, each).tolist()
    units = make_units(range(size), by_sample, responses, each, whole_rows=whole)
    places = divide(
        np.array(prompts), np.array(responses), each, whole_rows=whole, minibatch_count=count, dp=dp
    )
    for number, minibatch in enumerate(minibatches(units, count)):
        expected = plain_balance(minibatch, dp)
        assert balance(minibatch, dp) == expected
        for replica, own in enumerate(expected):
            assert np.flatnonzero(places == replica * count + number).tolist() == samples_of(own)


def replicas(prompts, responses, each, dp, cost):
    places = divide(prompts, responses, each, whole_rows=False, minibatch_count=1, dp=dp, cost=cost)
    lengths = prompts.repeat(each).tolist(), responses.tolist()
    units = make_units(range(len(responses)), *lengths, each, whole_rows=False)
    return [[units[n] for n in np.flatnonzero(places == replica)] for replica in range(dp)]


@pytest.mark.parametrize(("each", "dp"), [(16, 16), (16, 32), (8, 32)])
def test_replicas_of_long_tailed_answers_take_about_as_long_as_each_other(each, dp):
    random, cost = np.random.default_rng(0), SampleCost(key=1 / 24_000)

    def seconds(units):
        prompts = len({unit.row for unit in units}) * cost.prompt(200)
        return prompts + sum(cost.response(200, unit.response_tokens) for unit in units)

    def straggling(by):
        """The slowest replica's time, over an even share with each prompt computed once."""
        responses = random.choice(lognormal_lengths(4000, 1.0), 512).clip(max=20_480)
        shares = replicas(np.full(512 // each, 200), responses, each, dp, by)
        return max(map(seconds, shares)) / (seconds(list(chain(*shares))) / dp)

    by_tokens, by_cost = (np.mean([straggling(by) for _ in range(10)]) for by in (None, cost))
    assert by_cost < 1.025 < 1.05 < by_tokens


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 6), st.floats(0, 1), st.data())
def test_balancing_by_cost_gives_no_replica_more_tokens_than_memory_is_priced_for(
    rows, each, dp, key, data
):
    lengths = st.lists(st.integers(1, 40), min_size=rows * each, max_size=rows * each)
    prompts, responses = np.array(data.draw(lengths))[:rows], np.array(data.draw(lengths))
    by_cost, by_tokens = (
        max(map(tokens_of, replicas(prompts, responses, each, dp, cost)))
        for cost in (SampleCost(key=key), None)
    )
    share = -(-rows * each // dp)
    assert by_cost <= max(by_tokens, share * (prompts.max() / each + responses.max()) + 1e-6)


def test_the_longest_micro_batch_is_last():
    units = make_units(range(5), [0] * 5, [500, 60, 50, 300, 10], 1, whole_rows=False)
    assert list(map(tokens_of, micro_batches(units, 100))) == [10, 50, 60, 300, 500]
