"""One pass of a schedule over a batch of rows, as the master knows it: metadata only."""

from collections import Counter, defaultdict
from itertools import count
from typing import Any

import numpy as np

from runtime.control.dispatch import Task
from runtime.control.orders import Order, Outcome
from runtime.run import Run
from search.plan.graph import RESPONSE, Kind
from search.plan.schedule import Action, Verb


class Figures:
    """Metrics, added up over ranks."""

    def __init__(self) -> None:
        self.means: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self.totals: Counter[str] = Counter()

    def values(self) -> dict[str, Any]:
        means = {name: float(a / b) if b else None for name, (a, b) in self.means.items()}
        return {**dict(sorted(means.items())), **self.totals}


class Turn:
    _numbers = count()

    def __init__(
        self, run: Run, step: int, rows: list[int], figures: Figures | None = None
    ) -> None:
        self._run, self.step, self._rows = run, step, rows
        self.number = next(self._numbers)
        self.tasks: dict[Task, Action] = {}
        self.figures = figures or Figures()
        self.shown: list[dict[str, Any]] = []
        self.peak_bytes = [0] * run.config.cluster.devices
        # The algorithm's state after this turn's function calls.
        self.state: dict[str, Any] = {}
        self._holders: dict[str, np.ndarray] = {}
        self._lengths: dict[str, np.ndarray] = {}

    @property
    def done(self) -> bool:
        return all(task.done for task in self.tasks)

    @property
    def has_changed_weights(self) -> bool:
        kinds = (
            self._run.graph.calls[action.call].kind
            for task, action in self.tasks.items()
            if task.issued is not None and action.verb is Verb.CALL
        )
        return any(kind in (Kind.TRAIN, Kind.FOLLOW) for kind in kinds)

    def order(self, action: Action, state: dict[str, Any], oldest_turn: int) -> Order:
        call = self._run.graph.calls[action.call]
        keys = [key for key in call.inputs if key in self._holders and action.verb is Verb.CALL]
        return Order(
            action=action.name,
            turn=self.number,
            oldest_turn=oldest_turn,
            step=self.step,
            rows=self._rows if action.verb is Verb.CALL else [],
            holders={key: self._holders[key].tolist() for key in keys},
            lengths=self._lengths[call.response].tolist() if call.response in keys else [],
            state=state if call.kind is Kind.FUNCTION else {},
        )

    def take(self, action: Action, task: Task) -> None:
        """Note what a finished task wrote and measured."""
        call = self._run.graph.calls[action.call]
        holders, lengths = np.zeros((2, len(self._rows) * call.samples_per_row), np.int64)
        trained = list(self._run.graph.trained)
        leading = "actor" if "actor" in trained else trained[0]
        other = action.verb is Verb.CALL and call.kind is Kind.TRAIN and call.model != leading
        prefix = f"{call.model}_" if other else ""
        for rank, answer in task.answers.items():
            outcome = Outcome(**answer.reply)
            if outcome.samples:
                holders[outcome.samples] = rank
                lengths[outcome.samples] = outcome.lengths or 0
            for name, parts in outcome.means.items():
                self.figures.means[prefix + name] += parts
            for name, total in outcome.totals.items():
                self.figures.totals[prefix + name] += total
            self.peak_bytes[rank] = max(self.peak_bytes[rank], outcome.peak_bytes)
            self.shown = self.shown or outcome.shown
        for key, output in call.writes.items() if action.verb is Verb.CALL else ():
            self._holders[key] = holders
            if output == "tokens":
                self._lengths[key] = lengths

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the prompt and the response, by sample."""
        data = self._run.eval_rows if self.step < 0 else self._run.rows
        if RESPONSE in self._run.graph.data_keys:
            responses = data.response_lengths[self._rows].ravel()
        else:
            responses = self._lengths.get(RESPONSE, next(iter(self._lengths.values())))
        return data.prompt_lengths[self._rows].repeat(len(responses) // len(self._rows)), responses
