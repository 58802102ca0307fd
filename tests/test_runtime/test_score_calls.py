"""The scorers of two nodes in one process, where a test decides the order of their messages."""

import time
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from conf.compose import compose
from conf.schema import Config
from runtime.context import RunContext
from runtime.rewards.process import RewardError
from runtime.transport.frames import decode, encode
from runtime.transport.mpi import Transport
from runtime.transport.requests import Request
from runtime.worker.score_calls import ScoreCalls, answer_sender
from search.plan.scorers import Scorers
from tests.support.data import save_rows
from tests.support.runs import at, prepare

FUNCTION = """
import time
from pathlib import Path

HERE = Path(__file__).parent

def first(prompts, completion_ids, trainer_state):
    with open(HERE / "calls", "a") as file:
        file.write(f"{trainer_state.global_step}{prompts[0]} ")
    while (HERE / "hold").exists():
        time.sleep(0.01)
    return [1 / ids[0] for ids in completion_ids]
"""


class TwoNodes:
    """Each step has the rows a, b, c and d, with one answer of one token. Rank 1 gets a and c."""

    def __init__(self, path, stack, on_error):
        (path / "first.py").write_text(FUNCTION)
        keys = {
            "algorithm": "remax",
            "data.path": save_rows(path / "rows.jsonl", [{"prompt": each} for each in "abcd"]),
            "data.shuffle": False,
            "reward.fn": f"{path}/first.py:first",
            "reward.on_error": on_error,
            "reward.try_first": False,
            "train.batch_size": 4,
            "cluster.nodes": 2,
        }
        folder, _ = prepare(path / "run", keys, {"rest": at(dp=2)})
        self._path, self._run = path, RunContext.open(folder, Config.load(folder.config))
        self._nodes = [
            stack.enter_context(closing(ScoreCalls(self._run, self._transport(rank), {})))
            for rank in (0, 1)
        ]
        self._send = answer_sender(self._run, self._transport(0))

    def _transport(self, rank):
        def send(ranks, kind, body, payload=b""):
            self._nodes[ranks[0]].receive(decode(encode(rank, kind, body, payload)))

        return SimpleNamespace(rank=rank, send=send)

    def finish(self, step, tokens):
        share = SimpleNamespace(request=Request(action="", step=step))
        answers = {n: np.array([token]) for n, token in tokens.items()}
        self._send(self._run.graph.calls["actor_gen"], share, {"tokens": answers})

    def score(self, step, tokens):
        for rank, node in enumerate(self._nodes):
            own = {"response": {n: np.array([tokens[n]]) for n in (1 - rank, 3 - rank)}}
            loader = SimpleNamespace(
                call=self._run.graph.calls["reward_fn"],
                request=Request(action="", step=step),
                samples=lambda _, own=own: SimpleNamespace(columns=own, episodes=dict),
            )
            columns, _ = node.perform(loader)
        return np.concatenate(list(columns["reward.fn"].values())).tolist()

    def calls(self, at_least=0):
        log, deadline = self._path / "calls", time.monotonic() + 120
        while not log.exists() or len(calls := log.read_text().split()) < at_least:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return calls


@pytest.fixture
def two_nodes(tmp_path):
    with ExitStack() as stack:
        yield lambda on_error="stop": TwoNodes(tmp_path, stack, on_error)


def test_an_early_failure_waits_for_its_step_and_the_first_row_is_named(two_nodes):
    nodes = two_nodes()
    nodes.finish(2, {2: 0})
    nodes.calls(at_least=1)
    assert nodes.score(1, [1, 2, 4, 8]) == [1, 0.5, 0.25, 0.125]
    with pytest.raises(RewardError, match="line 2: ZeroDivisionError"):
        nodes.score(2, [1, 0, 0, 1])
    assert nodes.calls().count("1c") == 1


def test_a_skipped_sample_warns_once_when_its_step_is_scored(two_nodes):
    nodes = two_nodes("skip")
    with patch("runtime.rewards.totals.log") as log:
        nodes.finish(2, {1: 0})
        nodes.calls(at_least=1)
        nodes.score(1, [1] * 4)
        assert not log.warning.called
        np.testing.assert_equal(nodes.score(2, [1, 0, 1, 1]), [1, np.nan, 1, 1])
        assert log.warning.call_count == 1


def test_the_nearest_step_goes_first_and_a_late_message_makes_no_call(two_nodes, tmp_path):
    nodes = two_nodes()
    (tmp_path / "hold").touch()
    nodes.finish(4, {0: 1})
    nodes.calls(at_least=1)
    for step in (4, 3, 2):
        nodes.finish(step, {2: 1})
    (tmp_path / "hold").unlink()
    assert nodes.calls(at_least=4) == ["3a", "1c", "2c", "3c"]
    nodes.score(1, [1] * 4)
    nodes.finish(1, {0: 1})
    nodes.finish(5, {0: 1})
    assert nodes.calls(at_least=9)[8:] == ["4a"]


def test_chunks_are_dealt_in_turn_to_the_nodes_that_can_get_one():
    def scorers(keys):
        return Scorers.of(compose(f"cluster.nodes=4 cluster.devices_per_node=2 {keys}".split()))

    assert scorers("").ranks == (7, 5, 3, 1) and scorers("reward.nodes=2").ranks == (7, 5)
    three = scorers("train.batch_size=5 reward.prompts_per_call=2")
    assert three.ranks == (7, 5, 3)
    # An epoch may end with the row that begins the next.
    assert three.places([4, 9, 9, 0, 1, 2, 3, 5]).tolist() == [0, 0, 0, 1, 1, 2, 2, 0]


def leave_answers_unread(mpi):
    transport = Transport(mpi)
    if transport.rank == 0:
        time.sleep(0.1)
        transport.send([1], "answers", payload=bytes(2**22))
    transport.close()
    mpi.Barrier()
    return mpi.Iprobe()


def test_a_run_ends_though_answers_are_still_on_their_way(ranks):
    assert ranks.run(2, leave_answers_unread) == [False, False]
