"""What the master knows of generated answers. With staleness they are begun steps before they are
trained, and each round of generation takes them further (`search/plan/staleness.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from runtime.control.dp_split import DpSplit
from runtime.data.rows import Rows
from runtime.transport.requests import Advance, RolloutId, ToolUse
from search.plan.batching import balance_answers
from search.plan.graph import Call, Graph


class Rollout:
    """The answers of one generate call for one batch. The arrays are [samples]."""

    def __init__(self, rows: np.ndarray, prompts: np.ndarray, per_row: int) -> None:
        """`rows` index the data, and `prompts` are their lengths."""
        self.rows, self.prompts = rows, prompts.repeat(per_row)
        self.batch_rows = np.arange(len(self.prompts)) // per_row
        self.lengths = np.zeros(len(self.prompts), np.int64)
        # By an end token or a stop string, and not by the limit.
        self.ended = np.zeros(len(self.prompts), bool)
        # The rank whose sample store has each answer.
        self.holders = np.zeros(len(self.prompts), np.int64)
        # The sum over its tokens of the steps between their sampling and their training.
        self.age = 0
        # [samples, the fields of `ToolUse`], once an answer has had tools.
        self.tool_use: np.ndarray | None = None

    @property
    def sampled_tokens(self) -> int:
        return int(self.lengths.sum() - (0 if self.tool_use is None else self.tool_use[:, 0].sum()))

    def unfinished(self, limit: int) -> np.ndarray:
        return np.flatnonzero(~self.ended & (self.lengths < limit))

    def note(self, advance: Advance, holder: int) -> int:
        """Returns the tokens that are newly sampled."""
        before = self.lengths[advance.samples].sum()
        self.lengths[advance.samples], self.ended[advance.samples] = advance.lengths, advance.ended
        self.holders[advance.samples] = holder
        if advance.prompts:
            self.prompts[advance.samples] = advance.prompts
        if advance.tool_use:
            if self.tool_use is None:
                self.tool_use = np.zeros((len(self.lengths), len(ToolUse._fields)))
            use = np.array(advance.tool_use)
            before += (use - self.tool_use[advance.samples])[:, 0].sum()
            self.tool_use[advance.samples] = use
        return sum(advance.lengths) - int(before)


class Rollouts:
    """The rollouts of all steps that are not yet trained. No decision depends on timing."""

    def __init__(
        self, graph: Graph, data: Rows, rows_of: Callable[[int], Sequence[int]], limits: list[int]
    ) -> None:
        """`rows_of(step)` is a step's rows of the data, and `limits` are `Staleness.limits`."""
        self._graph, self._data, self._rows_of, self._limits = graph, data, rows_of, limits
        self._rollouts: dict[RolloutId, Rollout] = {}

    def of(self, step: int, call: str) -> Rollout:
        if (key := RolloutId(step, call)) not in self._rollouts:
            rows, each = np.array(self._rows_of(step)), self._graph.calls[call].samples_per_row
            self._rollouts[key] = Rollout(rows, self._data.prompt_lengths[rows], each)
        return self._rollouts[key]

    def forget(self, step: int) -> None:
        self._rollouts = {key: each for key, each in self._rollouts.items() if key.step != step}

    def begin_round(self, step: int, call: Call, dp: int) -> list[list[dict[str, Any]]]:
        """Each replica's shares of the round that `step` runs, oldest batch first.

        Begun answers are balanced apart from new ones, as they are likely to run much longer.
        """
        limits = dict(enumerate(self._limits, step))
        rollouts = {s: self.of(s, call.name) for s in limits}
        due = {s: found for s in limits if len(found := rollouts[s].unfinished(limits[s]))}
        begun = [s for s in due if rollouts[s].lengths.any()]
        places = {s: np.full(len(rollouts[s].lengths), -1) for s in due}
        for together in filter(None, [begun, *([s] for s in due if s not in begun)]):
            rows = [rollouts[s].batch_rows[due[s]] + s * len(rollouts[s].rows) for s in together]
            replicas = balance_answers(
                np.concatenate(rows) - rows[0][0],
                np.concatenate([rollouts[s].prompts[due[s]] for s in together]),
                np.concatenate([np.full(len(due[s]), limits[s]) for s in together]),
                dp,
            )
            for s in together:
                places[s][due[s]], replicas = np.split(replicas, [len(due[s])])
        shares: list[list[dict[str, Any]]] = [[] for _ in range(dp)]
        for s in due:
            split = DpSplit(places[s], rollouts[s].rows, dp=dp, minibatch_count=1)
            holders = {call.name: rollouts[s].holders} if s in begun else {}
            for own, fields in zip(shares, split.fields(holders), strict=True):
                if fields["rows"]:
                    own.append({"step": s, "max_tokens": limits[s], **fields})
        return shares

    def end_round(self, step: int, holder: int, advances: Iterable[Advance]) -> None:
        """Notes what one rank sampled in the round that `step` ran."""
        for advance in advances:
            rollout = self.of(advance.step, advance.call)
            rollout.age += (advance.step - step) * rollout.note(advance, holder)

    def to_save(self, last_step: int) -> tuple[dict[str, int], dict[int, list[Any]]]:
        """Of the steps after `last_step`: each rollout's age, and the samples by their holder."""
        ages, held = {}, defaultdict(list)
        for key, rollout in sorted(self._rollouts.items()):
            if key.step > last_step and rollout.lengths.any():
                ages[str(key)] = rollout.age
                for rank in np.unique(rollout.holders).tolist():
                    held[rank].append([*key, np.flatnonzero(rollout.holders == rank).tolist()])
        return ages, held

    def restore(self, ages: dict[str, int], holder: int, advances: Iterable[Advance]) -> None:
        """Notes what one rank has read from a checkpoint."""
        for advance in advances:
            rollout = self.of(advance.step, advance.call)
            rollout.note(advance, holder)
            rollout.age = ages[str(RolloutId(advance.step, advance.call))]
