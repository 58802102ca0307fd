from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from conf.compose import compose
from search.plan.model.experts import Experts
from search.plan.model.spec import uniform_spec
from search.plan.placement import Layout
from search.plan.routes import routes
from search.plan.shards import shard_on, shares_memory
from tests.support import traffic

DEVICES = 8


@st.composite
def moves(draw):
    kv_heads, scores = draw(st.integers(1, 4)), draw(st.booleans())
    spec = uniform_spec(
        layers=draw(st.integers(1, 5)),
        hidden=6,
        mlp=draw(st.integers(8, 11)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=2,
        vocab=draw(st.sampled_from([5, 128, 300])),
        tied=draw(st.booleans()) and not scores,
        scores=scores,
        qkv_bias=draw(st.booleans()),
        qk_norm=draw(st.booleans()),
    )

    if count := draw(st.sampled_from([0, 0, 2, 5, 8])):
        experts = Experts(hidden=6, norm=spec.layers[0].mlp.norm, count=count, top_k=1, width=2)
        sparse = (
            each._replace(mlp=experts) if n % 3 != 1 else each for n, each in enumerate(spec.layers)
        )
        spec = replace(spec, layers=tuple(sparse))

    def layout():
        tp = draw(st.integers(1, min(spec.max_tp, DEVICES)))
        pp = draw(st.integers(1, min(len(spec.layers), DEVICES // tp)))
        dp = draw(st.integers(1, DEVICES // tp // pp))
        ep = draw(st.sampled_from([n for n in range(dp, 0, -1) if dp % n == 0])) if count else 1
        first = draw(st.integers(0, DEVICES - dp * tp * pp))
        return Layout(first_device=first, dp=dp, tp=tp, pp=pp, ep=ep)

    return (
        spec,
        layout(),
        layout(),
        draw(st.sampled_from([1, 2, 3, 4, 8])),
        draw(st.integers(40, 3000)),
    )


def elements(spec, layout, device):
    pieces = shard_on(spec, layout, device)
    return {(piece.name, n) for piece in pieces for n in range(piece.start, piece.stop)}


@given(moves())
@settings(max_examples=100)
def test_an_element_enters_a_node_once_and_only_if_no_device_there_has_it(move):
    spec, home, _, per_node, bucket_elements = move
    entered = Counter()
    for bucket in routes(*move):
        assert (
            sum(stop - start for _, start, stop in {route[:3] for route in bucket})
            <= bucket_elements
        )
        for route in bucket:
            if (node := route.target // per_node) != route.source // per_node:
                entered.update((node, route.name, n) for n in range(route.start, route.stop))
    assert set(entered.values()) <= {1}
    held = {(d // per_node, *each) for d in home.devices for each in elements(spec, home, d)}
    assert held.isdisjoint(entered)


def test_the_load_is_spread_over_all_holders():
    spec = uniform_spec(layers=8, hidden=64, mlp=128, heads=4, kv_heads=4, head_dim=16, vocab=256)
    sent = Counter()
    for bucket in routes(spec, Layout(dp=4), Layout(first_device=4, tp=2), 4, 4096):
        for route in (route for route in bucket if not route.relayed):
            sent[route.source] += route.stop - route.start
    assert len(sent) == 4 and max(sent.values()) < 1.1 * min(sent.values())


def reallocate_each(mpi, cases):
    """For each case: whether the copy is what loading gives, and this rank's traffic."""
    from runtime import bootstrap
    from runtime.model.loading import fill
    from runtime.model.random_weights import RandomWeights
    from runtime.model.weights import Weights
    from runtime.reallocation import Reallocation

    class Noise(RandomWeights):
        def read(self, piece, start, stop):
            return self._block(piece, 0, stop)[start:]

    def loaded(spec, layout, filled=True):
        if world.rank not in layout.devices:
            return None
        weights = Weights(spec, layout, world.rank, world.device)
        if filled:
            fill(weights.flat, weights.arrangement, Noise(0))
        return weights

    config = compose([f"cluster.devices_per_node={DEVICES}", "runtime.poison=true"])
    world, outcomes = bootstrap.start(config, mpi), []
    for spec, home, layout, *sizes in cases:
        source, expected = loaded(spec, home), loaded(spec, layout)
        copy = source if shares_memory(home, layout, world.rank) else loaded(spec, layout, False)
        with traffic.recording() as log:
            moves = Reallocation(routes(spec, home, layout, *sizes), world.rank)
            reported = moves.run(world.network, source, copy)
        spans = [(p.name, p.start, p.stop) for p in shard_on(spec, layout, world.rank)]
        exact = all(copy.interval(*span).equal(expected.interval(*span)) for span in spans)
        outcomes.append((exact, reported, log))
    world.barrier()
    world.close()
    return outcomes


def test_reallocation_is_exact_and_sends_nothing_that_the_receiver_holds(ranks):
    cases = []

    @given(moves())
    @settings(max_examples=120)
    def collect(move):
        cases.append(move)

    collect()
    assert sum(home.ep != copy.ep for _, home, copy, *_ in cases) > 15
    by_rank = ranks.run(DEVICES, reallocate_each, cases)
    assert sum(any(each[1] for each in case) for case in zip(*by_rank, strict=True)) > 50
    for (spec, home, copy, *_), *outcomes in zip(cases, *by_rank, strict=True):
        exact, reported, logs = zip(*outcomes, strict=True)
        assert all(exact), (spec, home, copy)
        traffic.replay(logs)
        received = traffic.received_bytes(logs)
        for rank in range(DEVICES):
            missing = elements(spec, copy, rank) - elements(spec, home, rank)
            arrived = sum(size for (_, target), size in received.items() if target == rank)
            assert arrived == reported[rank] == 4 * len(missing)
