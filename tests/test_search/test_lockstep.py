"""The passes of an ep group, and the bound on what a rank's experts get in one."""

from hypothesis import given
from hypothesis import strategies as st

from search.plan.batching import make_units, micro_batches, samples_of, tokens_of
from search.plan.lockstep import in_lockstep
from search.plan.sizes import EXPERT_HEADROOM, expert_rows, expert_slice


def batches_of(lengths, max_tokens, prompt=7):
    units = make_units(range(len(lengths)), [prompt] * len(lengths), lengths, 3, whole_rows=False)
    return micro_batches(units, max_tokens)


@given(
    st.lists(st.lists(st.integers(1, 60), max_size=12), min_size=1, max_size=4), st.integers(1, 150)
)
def test_all_replicas_run_as_many_passes_and_none_runs_a_longer_one(lengths, max_tokens):
    alone = [batches_of(each, max_tokens) for each in lengths]
    together = in_lockstep(alone)
    assert {len(passes) for passes in together} == {max(map(len, alone))}
    for own, batches, passes in zip(lengths, alone, together, strict=True):
        assert sorted(n for each in passes for n in samples_of(each.units)) == [*range(len(own))]
        tokens = [tokens_of(each.units) for each in passes]
        assert tokens == sorted(tokens)
        assert max(tokens, default=0) <= max(map(tokens_of, batches), default=0)
    for passes in zip(*together, strict=True):
        assert {each.longest for each in passes} == {max(tokens_of(each.units) for each in passes)}


def test_a_replica_with_fewer_micro_batches_cuts_them_smaller():
    replicas = [batches_of([10] * count, 60, prompt=0) for count in (15, 12, 1, 0)]
    tokens = [[tokens_of(each.units) for each in passes] for passes in in_lockstep(replicas)]
    assert tokens == [[50, 50, 50], [40, 40, 40], [0, 0, 10], [0, 0, 0]]


@given(st.integers(1, 5000), st.integers(1, 8), st.integers(8, 128), st.integers(1, 16))
def test_a_slice_fits_however_it_is_routed_and_an_even_load_is_never_sliced(
    tokens, top_k, experts, ep
):
    own = -(-experts // ep)
    rows, step = (
        expert_rows(tokens, top_k, experts, own, ep),
        expert_slice(tokens, top_k, experts, own),
    )
    even, worst_of_a_token = ep * tokens * top_k * own / experts, ep * min(top_k, own)
    assert 1 <= step <= tokens and step * worst_of_a_token <= rows
    assert even <= rows <= EXPERT_HEADROOM * even + worst_of_a_token
