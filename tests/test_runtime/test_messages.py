"""What ranks send each other: how much leaves rank 0, and that all of it arrives."""

from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed.simulated_ranks import SimulatedMpi, simulate, simulated_run
from runtime.transport.mpi import MASTER, Transport
from runtime.worker import sample_store
from runtime.worker.sample_store import SampleStore
from search.plan.placement import Layout
from tests.support.runs import at, difference, train
from tests.support.shared import some


@pytest.mark.parametrize(
    "layout",
    some(
        [
            Layout(dp=1024),
            Layout(dp=512, tp=2),
            Layout(dp=128, tp=8),
            Layout(dp=16, tp=8, pp=8),
            Layout(tp=8, pp=128),
        ],
        0,
        3,
    ),
    ids=str,
)
@pytest.mark.parametrize(
    "keys",
    ["train.batch_size=32768 models.reward.path=tiny", "algorithm=grpo train.batch_size=4096"],
)
def test_rank_0_sends_under_10_mb_an_action_at_1024_ranks_and_32768_samples(tmp_path, layout, keys):
    run = simulated_run(tmp_path, layout, [*keys.split(), "train.minibatches=4", "train.steps=1"])
    sent = simulate(run).bytes_by_action
    assert sent.keys() == run.graph.calls.keys()
    # Every sample is named at least once.
    assert all(32768 < size < 10e6 for size in sent.values()), sent


def simulated_world(size):
    inboxes = defaultdict(deque)
    mpis = [SimulatedMpi(rank, size, inboxes) for rank in range(size)]
    return mpis, [mpi.transport() for mpi in mpis]


@given(st.integers(0, 99), st.sets(st.integers(0, 99)), st.sampled_from([0, 50_000]))
def test_a_message_reaches_each_addressee_once_in_its_senders_name(sender, addressees, size):
    (mpis, transports), payload = simulated_world(100), np.random.default_rng(0).bytes(size)
    transports[sender].send(sorted(addressees), "task", {"step": 1}, payload)
    received = [
        (transport.rank, m)
        for _ in range(6)
        for transport in transports
        for m in transport.receive()
    ]
    assert sorted(rank for rank, _ in received) == sorted(addressees)
    assert all(message == (sender, "task", {"step": 1}, payload) for _, message in received)
    if size:
        assert mpis[sender].sent_bytes < 2.1 * size
        assert max(mpi.sent_bytes for mpi in mpis) < 8.1 * size
    assert sender == MASTER or not mpis[MASTER].sent_bytes


def test_a_heartbeat_does_not_wait_behind_a_relay_that_has_stopped():
    _, transports = simulated_world(8)
    transports[MASTER].send(range(8), "task", payload=bytes(10_000))
    transports[MASTER].send([5], "beat")
    transports[MASTER].flush()
    assert [message.kind for message in transports[5].receive()] == ["beat"]


def test_a_holder_sends_its_samples_once_however_many_ranks_read_them():
    mpis, transports = simulated_world(24)
    stores, readers = [SampleStore(transport) for transport in transports], list(range(20))
    holders = {0: MASTER, 1: 7, 2: 19, 3: 23, 4: MASTER}
    values = {sample: np.full(10_000 + sample, sample, np.int32) for sample in holders}
    for rank, store in enumerate(stores):
        store.put(3, {"response": {n: values[n] for n in holders if holders[n] == rank}})
    wanted = {"response": holders}
    with ThreadPoolExecutor(len(readers)) as lanes:
        found = [lanes.submit(stores[n].fetch, 3, "ref_inf", wanted, readers) for n in readers]
        while not all(each.done() for each in found):
            for transport, store in zip(transports, stores, strict=True):
                for message in transport.receive():
                    (store.serve if message.kind == "fetch" else store.deliver)(message)
    for each in found:
        np.testing.assert_equal(each.result(), {"response": values})
    assert mpis[MASTER].sent_bytes < 1.1 * (values[0].nbytes + values[4].nbytes)


def test_a_long_reply_comes_in_parts_and_in_any_order(monkeypatch):
    monkeypatch.setattr(sample_store, "_PART_BYTES", 1001)
    transports = simulated_world(2)[1]
    holder, reader = map(SampleStore, transports)
    values = {sample: np.arange(700 + sample, dtype=np.int16) for sample in range(3)}
    holder.put(1, {"experts": values})
    wanted, sizes = {"experts": dict.fromkeys(values, 0)}, []
    with ThreadPoolExecutor() as lanes:
        found = lanes.submit(reader.fetch, 1, "actor_train", wanted, [1])
        while not found.done():
            for message in transports[0].receive():
                holder.serve(message)
            for message in reversed([*transports[1].receive()]):
                sizes.append(len(message.payload))
                reader.deliver(message)
    np.testing.assert_equal(found.result(), {"experts": values})
    assert sizes == [202, 1001, 1001, 1001, 1001]


def exchange(mpi, size):
    """Every rank sends to all. Each goes on relaying until all have everything."""
    transport, received, barrier = Transport(mpi), {}, None
    transport.send(range(transport.size), "samples", payload=bytes([transport.rank]) * size)
    while not (barrier and barrier.Test()):
        received |= {m.source: (len(m.payload), set(m.payload)) for m in transport.receive()}
        if len(received) == transport.size and barrier is None:
            barrier = mpi.Ibarrier()
        transport.sleep(computing=False)
    transport.close()
    return received


def test_large_messages_are_relayed_over_mpi(ranks):
    assert ranks.run(6, exchange, 300_000) == [{n: (300_000, {n}) for n in range(6)}] * 6


@pytest.mark.soak
def test_a_run_whose_orders_and_samples_are_relayed_agrees_with_one_rank(ranks, tmp_path):
    keys = {
        "algorithm": "grpo",
        "generation.max_new_tokens": 4,
        "train.batch_size": 64,
        "train.minibatches": 3,
        "train.steps": 1,
        "train.beta1": 0,
    }
    plan = {"actor_gen": at(1, dp=3), "ref_inf": at(dp=2, pp=2), "actor_train": at(tp=2, pp=2)}
    alone, split = (
        train(ranks, tmp_path / "alone", keys),
        train(ranks, tmp_path / "split", keys, plan),
    )
    assert split.samples == alone.samples
    assert difference(split.saved("actor", "exp_avg"), alone.saved("actor", "exp_avg")) < 1e-3


def test_a_call_works_on_tokens_that_a_function_wrote(ranks, tmp_path):
    (module := tmp_path / "own.py").write_text(
        "from runtime.algorithms.sft import loss\n"
        "from toolkit import Mean\n"
        "def first(batch): return {'tokens': batch.pad(batch['response'])[:, 0]}\n"
        "def count(batch, output): return {'tokens_seen': Mean(batch.lengths)}\n"
    )
    keys = {
        "algorithm": "sft",
        "algorithm.module": module,
        "+algorithm.calls.first": "{kind: function, fn: first, writes: {short: tokens}}",
        "+algorithm.calls.count": "{kind: infer, model: actor, response: short, fn: count}",
        "train.steps": 1,
    }
    assert train(ranks, tmp_path / "run", keys, {"rest": at(dp=2)}).column("tokens_seen") == [1]
