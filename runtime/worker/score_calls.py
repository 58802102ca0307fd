"""Score calls: each node runs the reward functions on its rows, and the last rank adds them up.

Generation sends an answer to its node as it finishes, and the node starts on it. That is only a
cache. The score action computes what is missing, and nothing counts or fails before it.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from runtime.checkpoint.answers import Answers
from runtime.context import RunContext
from runtime.data.episode import Episode
from runtime.data.text import Text
from runtime.rewards.batch import BatchCalls
from runtime.rewards.pool import RewardPool, Scored
from runtime.rewards.totals import RewardTotals
from runtime.rewards.trainer_state import trainer_state
from runtime.transport.mpi import Message, Transport
from runtime.transport.requests import Reply, Request
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.host_calls import ResultsByBatch
from runtime.worker.sample_log import LOGGED_SAMPLES, FunctionResults
from runtime.worker.sample_store import Columns
from search.plan.graph import EPISODE, RESPONSE, Call, Kind
from search.plan.reward_calls import has_weighted_model
from search.plan.scorers import Scorers, work_metric


class BatchId(NamedTuple):
    """A batch, once in a run: `Request.step` recurs in each evaluation. They sort as they run."""

    steps_done: int
    trains: bool
    number: int

    @staticmethod
    def of(request: Request) -> "BatchId":
        if request.evaluating:
            return BatchId(request.steps_done, False, -request.step)
        # A round of generation may be steps ahead of its `steps_done`.
        return BatchId(request.step - 1, True, request.step)

    @property
    def step(self) -> int:
        return self.number if self.trains else -self.number


def answer_sender(
    run: RunContext, transport: Transport
) -> Callable[[Call, BatchLoader, Answers], None] | None:
    """`GenerateCalls.on_finished`: sends answers to their scorers, in one message for each."""
    graph, scorers = run.graph, Scorers.of(run.config)
    scoring = [call for call in graph.calls.values() if call.kind is Kind.REWARD_FUNCTIONS]

    @lru_cache(maxsize=graph.staleness.max_age + 1)
    def scorer_by_row(step: int) -> np.ndarray:
        return np.array(scorers.ranks)[scorers.places(run.batch_rows(step))]

    def send(call: Call, share: BatchLoader, finished: Answers) -> None:
        batch, readers = (
            BatchId.of(share.request),
            [c for c in scoring if c.response in call.writes],
        )
        names = [each.name for each in readers if batch.trains or each.name in graph.evaluated]
        # The last rounds also sample for a run that may be extended.
        if not names or batch.step > run.config.train.steps:
            return
        answers = finished["tokens"]
        samples = np.array(list(answers))
        ranks = scorer_by_row(batch.step)[samples // call.samples_per_row]
        for rank in np.unique(ranks).tolist():
            own = samples[ranks == rank].tolist()
            lengths = [len(answers[n]) for n in own]
            body: dict[str, Any] = {
                "batch": batch,
                "calls": names,
                "samples": own,
                "lengths": lengths,
            }
            if EPISODE in finished:
                body["episodes"] = [vars(Episode.unpack(finished[EPISODE][n])) for n in own]
            tokens = np.concatenate([answers[n] for n in own], dtype=np.int32)
            transport.send([rank], "answers", body, tokens.tobytes())

    return send if scoring and run.config.reward.start_early else None


class ScoreCalls:
    """A scorer's side of it. Its rewards lane calls `perform`, and its main thread `receive`."""

    def __init__(self, run: RunContext, transport: Transport, by_batch: ResultsByBatch) -> None:
        """`by_batch` gets each function's scores, and the columns that they log."""
        config = run.config
        self._run, self._transport, self._by_batch = run, transport, by_batch
        self._scorers = Scorers.of(config)
        self._pool = RewardPool(config.reward, config.seed)
        always_scored = has_weighted_model(config) or bool(run.inputs.environment_reward)
        self._totals = RewardTotals(config.reward, has_reward_model=always_scored)
        # The training data's, and then the held-out data's.
        self._texts = [Text(data.folder) for data in run.open_data()]
        self._lock = Lock()
        # By call: the batches that it has begun early, and the last whose score action has begun.
        self._begun: dict[tuple[str, BatchId], BatchCalls] = {}
        self._scored: dict[str, BatchId] = {}
        # By call and scorer. Whichever comes first makes it: the message, or its reader.
        self._gathered: dict[tuple[str, int], Future[Message]] = {}

    def receive(self, message: Message) -> None:
        body = message.body
        if message.kind == "scores":
            self._from(body["call"], message.source).set_result(message)
            return
        batch, ends = BatchId(*body["batch"]), np.cumsum(body["lengths"][:-1], dtype=int)
        tokens = np.split(np.frombuffer(message.payload, np.int32), ends)
        answers = dict(zip(body["samples"], tokens, strict=True))
        given = zip(answers, body.get("episodes", ()), strict=False)
        episodes = {sample: Episode(**fields) for sample, fields in given}
        with self._lock:
            for name in body["calls"]:
                # The score action may have overtaken the message.
                if name not in self._scored or batch > self._scored[name]:
                    self._calls(name, batch).add(answers, episodes)

    def perform(self, loader: BatchLoader) -> tuple[Columns, Reply]:
        call, batch, rank = loader.call, BatchId.of(loader.request), self._transport.rank
        samples = loader.samples([rank])
        with self._lock:
            calls = self._calls(call.name, batch)
            del self._begun[call.name, batch]
            self._scored[call.name] = batch
        results = calls.results(samples.columns[call.response], samples.episodes())
        seconds = calls.seconds
        if rank != self._run.host_rank:
            body = {"call": call.name, "results": list(map(vars, results)), "seconds": seconds}
            self._transport.send([self._run.host_rank], "scores", body)
            return {}, Reply()
        for other in self._scorers.ranks[1:]:
            theirs = self._from(call.name, other).result().body
            del self._gathered[call.name, other]
            results += [Scored(**each) for each in theirs["results"]]
            seconds += theirs["seconds"]
        return self._add_up(call, batch, results, seconds)

    def close(self) -> None:
        self._pool.close()

    def _add_up(
        self, call: Call, batch: BatchId, results: list[Scored], seconds: float
    ) -> tuple[Columns, Reply]:
        count, reply = len(self._run.batch_rows(batch.step)) * call.samples_per_row, Reply()
        logged = min(count, LOGGED_SAMPLES) if batch.trains else count
        found = FunctionResults(extras=[{} for _ in range(logged)])
        scores, means = self._totals.add_up(results, count, found.extras, found.scores)
        if call.response == RESPONSE:
            self._by_batch[batch.step] = found
            reply.means = {name: (float(a), float(b)) for name, (a, b) in means.items()}
        if batch.trains:
            reply.means[work_metric(call.name)] = (seconds, 1)
        return {key: dict(enumerate(scores[:, None])) for key in call.writes}, reply

    def _calls(self, name: str, batch: BatchId) -> BatchCalls:
        if (name, batch) not in self._begun:
            run, each = self._run, self._run.graph_of(batch.step).calls[name].samples_per_row
            rows = np.repeat(run.batch_rows(batch.step), each)
            self._begun[name, batch] = BatchCalls(
                self._pool,
                self._texts[not batch.trains],
                rows,
                self._scorers.chunks(rows),
                trainer_state(run.config, len(run.rows), batch.steps_done),
                priority=batch,
                environment=run.config.generation.environment,
            )
        return self._begun[name, batch]

    def _from(self, name: str, scorer: int) -> Future[Message]:
        return self._gathered.setdefault((name, scorer), Future())
