"""One pass of a schedule over a batch of rows, as the master knows it: metadata only."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from runtime.control.assignment import Assignment
from runtime.control.dispatch import Requests, Task
from runtime.control.dp_split import DpSplit
from runtime.control.metrics import Metrics
from runtime.control.rollouts import Rollout, Rollouts
from runtime.control.selection import Selection
from runtime.data.rows import Rows
from runtime.transport.requests import Advance, Reply, Request, ToolUse
from search.plan.filtering import DROPPED_SHARE
from search.plan.graph import RESPONSE, Call, Graph, Kind
from search.plan.placement import Layout
from search.plan.sample_cost import SampleCost
from search.plan.schedule import Action, Verb
from search.plan.scorers import Scorers
from search.plan.skipping import SKIPPED_SHARE


class StepState:
    """A batch's tasks, metrics and lengths, and which rank holds each sample's keys.

    `step` counts from 1 in training, and down from -1 over the batches of an evaluation.
    """

    def __init__(
        self,
        graph: Graph,
        data: Rows,
        rows: Sequence[int],
        rollouts: Rollouts,
        step: int,
        steps_done: int,
        *,
        devices: int,
        minibatches: int,
        scorers: Scorers,
        costs: Mapping[str, SampleCost],
    ) -> None:
        self._graph, self._data, self._rows = graph, data, np.array(rows)
        self.step, self._steps_done, self._rollouts = step, steps_done, rollouts
        self._scorers = scorers
        self.tasks: dict[Task, Action] = {}
        self.metrics = Metrics()
        # In an evaluation: by metric, each sample's reward and its parts.
        self.scores: dict[str, list[float]] = {}
        self._logged_samples: list[dict[str, Any]] = []
        self.peak_bytes = [0] * devices
        # The algorithm's state after this batch's function calls.
        self.state: dict[str, Any] = {}
        # By sample: for each model call the rank with its keys, and for a key of tokens the length.
        self._holders: dict[str, np.ndarray] = {}
        self._lengths: dict[str, np.ndarray] = {}
        if graph.data_keys:
            self._lengths[RESPONSE] = data.response_lengths[self._rows].ravel()
        self._generating = [call for call in graph.calls.values() if call.kind is Kind.GENERATE]
        for call in self._generating:
            # The rounds fill these arrays in place, before any other call reads them.
            rollout = rollouts.of(step, call.name)
            self._holders[call.name], self._lengths[call.response] = (
                rollout.holders,
                rollout.lengths,
            )
        self._assignment = Assignment(
            graph,
            self._rows,
            data.prompt_lengths[self._rows],
            self._lengths,
            minibatches=minibatches if step > 0 else 1,
            costs=costs,
        )

    @property
    def done(self) -> bool:
        return all(task.done for task in self.tasks)

    @property
    def has_changed_weights(self) -> bool:
        return any(
            self._graph.calls[action.call].updates
            for task, action in self.tasks.items()
            if task.issued is not None and action.verb is Verb.CALL
        )

    def ranks(self, action: Action) -> Sequence[int]:
        """The ranks that run an action."""
        if self._graph.calls[action.call].kind is Kind.REWARD_FUNCTIONS:
            return self._scorers.ranks
        return action.devices or self._layout(action).devices

    def requests(self, action: Action, state: dict[str, Any], finished_step: int) -> Requests:
        """Each dp replica's ranks, with the fields of its `Request`."""
        call, writers = self._graph.calls[action.call], self._graph.writers
        common = Request(
            action=action.name,
            step=self.step,
            finished_step=finished_step,
            steps_done=self._steps_done,
            state=state if call.uses_state else {},
        )
        if action.verb is not Verb.CALL or not call.takes_samples:
            return [(action.devices, vars(common))]
        layout = self._layout(action)
        replicas = np.reshape(layout.devices, (layout.pp, layout.dp, layout.tp)).swapaxes(0, 1)
        if call.kind is Kind.GENERATE:
            shares = self._rollouts.begin_round(self.step, call, layout.dp)
            fields: Iterable[dict[str, Any]] = ({"shares": own} for own in shares)
        else:
            read = {writers[key] for key in call.inputs if key in writers}
            holders = {name: ranks for name, ranks in self._holders.items() if name in read}
            if call.kind is Kind.REWARD_FUNCTIONS:
                replicas = np.array(self._scorers.ranks)
                places = self._scorers.places(self._rows).repeat(call.samples_per_row)
                split = DpSplit(places, self._rows, dp=len(replicas), minibatch_count=1)
            else:
                split = self._assignment.split(call, layout.dp)
            fields = split.fields(holders, self._assignment.skipped.get(call.name))
        requests = (vars(common) | own for own in fields)
        return zip(replicas.reshape(len(replicas), -1).tolist(), requests, strict=True)

    def collect(self, action: Action, task: Task) -> None:
        """Notes what a finished task wrote and measured."""
        call = self._graph.calls[action.call]
        trains = action.verb is Verb.CALL and call.kind is Kind.TRAIN
        prefix = self._graph.metric_prefixes[call.model or ""] if trains else ""
        for rank, completion in task.completions.items():
            reply = Reply(**completion.reply)
            for name, parts in reply.means.items():
                self.metrics.means[prefix + name] += parts
            for name, total in reply.totals.items():
                self.metrics.totals[prefix + name] += total
            self.peak_bytes[rank] = max(self.peak_bytes[rank], reply.peak_bytes)
            self._logged_samples = self._logged_samples or reply.logged_samples
            self.scores |= reply.scores
            if reply.kept_rows:
                self._note_selection(call, reply)
            self._rollouts.end_round(self.step, rank, map(Advance._make, reply.advances))
            for name, samples in reply.skipped.items():
                self._assignment.skip(self._graph.calls[name], samples)
        if action.verb is Verb.CALL and call.writes and call.kind is not Kind.GENERATE:
            self._note_keys(call, self._layout(action), task)

    def tally_answers(self) -> None:
        """Adds the metrics of the batch's answers, in whichever rounds they were sampled."""
        if self._generating:
            rollout, means = self._main_rollout, self.metrics.means
            means["cut_off_share"] += (self.cut_off.sum(), len(rollout.ended))
            if self.step > 0:
                means["staleness"] += (rollout.age, rollout.sampled_tokens)
            if (use := rollout.tool_use) is not None:
                for name, column in zip(ToolUse._fields, use.T, strict=True):
                    means[name] += (column.sum(), len(column))
                if self.step > 0:
                    means["longest_tool_seconds"] += (ToolUse(*use.max(0)).tool_seconds, 1)
        for name, skipped in self._assignment.skipped.items():
            call = self._graph.calls[name]
            lengths = self._lengths[call.response] * self._assignment.given(call)
            metric = self._graph.metric_prefixes[call.model or ""] + SKIPPED_SHARE
            self.metrics.means[metric] += (lengths[skipped].sum(), lengths.sum())

    @property
    def cut_off(self) -> np.ndarray:
        """Whether the length limit ended each answer, [samples]."""
        if not self._generating:
            return np.zeros(len(self.lengths()[1]), bool)
        return ~self._main_rollout.ended

    @property
    def _main_rollout(self) -> Rollout:
        call = min(self._generating, key=lambda call: call.response != RESPONSE)
        return self._rollouts.of(self.step, call.name)

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of each sample's prompt, and of its response: two arrays of [samples]."""
        responses = self._lengths.get(RESPONSE, next(iter(self._lengths.values())))
        if self._generating and len(self._main_rollout.prompts) == len(responses):
            return self._main_rollout.prompts, responses
        prompts = self._data.prompt_lengths[self._rows]
        return prompts.repeat(len(responses) // len(self._rows)), responses

    def _layout(self, action: Action) -> Layout:
        """The action's layout. A call on the host has its results in one replica: the last rank."""
        return action.layout or Layout(first_device=len(self.peak_bytes) - 1)

    def _note_keys(self, call: Call, layout: Layout, task: Task) -> None:
        """Notes the keys' lengths and holders: the first rank of each replica's last stage."""
        split = self._assignment.split(call, layout.dp)
        keepers = layout.group(layout.device(pp_rank=layout.pp - 1), "dp")
        if not call.on_host:
            self._holders[call.name] = np.array(keepers)[split.replicas]
        reported = chain.from_iterable(task.completions[rank].reply["lengths"] for rank in keepers)
        if found := list(reported):
            lengths = np.zeros(len(split.replicas), np.int64)
            lengths[split.samples] = found
            self._lengths |= {key: lengths for key, made in call.writes.items() if made == "tokens"}

    def _note_selection(self, call: Call, reply: Reply) -> None:
        shape = (len(self._rows), call.samples_per_row)
        selection = self._assignment.selection = Selection(reply.kept_rows, reply.dropped, shape)
        self.metrics.means[DROPPED_SHARE] += selection.dropped_share

    def logged_lines(self) -> list[dict[str, Any]]:
        """The lines for samples.jsonl. After a filter, each says whether it was `dropped`."""
        trains = (self._graph.calls[name] for name in self._graph.trained.values())
        call = next((each for each in trains if each.response == RESPONSE), None)
        if not (self._assignment.selection and call):
            return self._logged_samples
        given = zip(self._logged_samples, self._assignment.given(call).tolist(), strict=False)
        return [{"dropped": not kept} | line for line, kept in given]
