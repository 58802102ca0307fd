"""The master: the single controller, on rank 0, that tells every rank what to do next.

It holds only metadata; tensors and samples go straight from rank to rank. For each step it makes
a task of every action in the plan's schedule (`search/plan/schedule.py`):

- A *call* generates, infers or trains, in its own dp x tp x pp layout.
- A model's weights live in one *home* layout: that of its training, if it is trained. Before a
  call in another layout, a *reallocation* sends slices from the home to a copy there. The copy's
  last reader frees it. `worker/model_registry.py` is the ranks' side of this.
- An *offload* moves a home's idle state to the host, and a *reload* brings it back.
- A step's generate call is a *round*, which may also work on later steps' answers (`rollouts.py`).

`Hazards` makes a task wait for the versions of the weights and keys that it uses, and `Dispatcher`
sends it once it is ready. So calls on disjoint devices overlap, also across steps.

The master shares its thread with MPI, so it is a generator: `yield` waits for more messages.
"""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from runtime.checkpoint.start import start_step
from runtime.context import RunContext
from runtime.control.background import FileThread
from runtime.control.checkpointer import MIN_EXPECTED_SECONDS, Checkpointer
from runtime.control.dispatch import Dispatcher, Task
from runtime.control.evaluation import Evaluation
from runtime.control.recorder import Recorder
from runtime.control.rollouts import Rollouts
from runtime.control.step_state import StepState
from search.plan.schedule import STEPS_IN_FLIGHT, Action, Hazards, Lane, step_actions
from search.plan.scorers import Scorers


class Master:
    """The training loop: restore, then train, evaluate and save in turn, and export."""

    def __init__(self, run: RunContext, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher, config = run, dispatcher, run.config
        limits = config.watchdog
        stall = max(limits.least_seconds, limits.slow_factor * MIN_EXPECTED_SECONDS)
        self._files = FileThread(stall)
        predicted = run.plan.predicted
        writing = max(predicted.save_seconds, predicted.export_seconds)
        self._checkpointer = Checkpointer(
            run.folder, config, writing, dispatcher, self._files, in_place=predicted.saves_in_place
        )
        self._hazards = Hazards()
        self._new_batch = partial(
            StepState,
            devices=config.cluster.devices,
            minibatches=config.train.minibatches,
            costs=run.sample_costs,
            scorers=Scorers.of(config),
        )
        # Set by the event loop on a signal or a stop request.
        self.stopping = False
        # The last finished step; the algorithm's state after it, and after any call since.
        self._step = 0
        self._state: dict[str, Any] = {}
        self._newest_state = self._state

    def program(self) -> Iterator[None]:
        """The whole run. Between two waits, it raises any error of the file thread."""
        for _ in self._train():
            self._files.check()
            yield

    def _train(self) -> Iterator[None]:
        run, config = self._run, self._run.config
        yield from self._files.finish(run.open_data)
        limits = run.graph.staleness.limits(config.generation.max_new_tokens)
        self._rollouts = Rollouts(run.graph, run.rows, run.batch_rows, limits)
        self._step, self._state = yield from self._checkpointer.restore(self._rollouts)
        self._newest_state, self._first_step = self._state, self._step + 1
        self._recorder = yield from self._files.finish(
            Recorder, run.folder, config, run.graph, run.plan.predicted, self._step
        )
        while not self.stopping:
            if self._evaluation_is_due():
                yield from self._evaluate()
                yield from self._keep_if_best()
            if self._step >= config.train.steps or self.stopping:
                break
            yield from self._train_until_pause()
            if self._step < config.train.steps and self._checkpointer.is_due(self._step):
                yield from self._save(last=False)
        finished = self._step >= config.train.steps
        exports = config.checkpoint.final and config.train.steps > 0
        if exports or not finished:
            yield from self._save(last=True)
        while not self._dispatcher.idle:
            yield
        finished &= not self._evaluation_is_due()
        if finished and exports:
            yield from self._checkpointer.export(self._step)
        ending = "finished" if finished else "stopped"
        yield from self._files.finish(self._recorder.close, ending, self._step)
        if finished and config.from_checkpoint:
            yield from self._files.finish(self._checkpointer.drop_start)

    def _train_until_pause(self) -> Iterator[None]:
        """Overlapping steps, up to a checkpoint or an evaluation, which need all models at rest."""
        in_flight: deque[StepState] = deque()
        first = self._step + 1
        upcoming, paused, clock = self._training_batch(first), False, time.monotonic()
        while in_flight or not paused:
            while not paused and len(in_flight) < STEPS_IN_FLIGHT:
                batch, upcoming = upcoming, self._training_batch(upcoming.step + 1)
                in_flight.append(batch)
                paused = self._pauses_after(batch.step)
                for action, step in step_actions(
                    self._run.schedule, batch.step, first=batch.step == first, last=paused
                ):
                    # A prefetch of weights belongs to the step after this one.
                    self._submit(action, batch if step == batch.step else upcoming, self._hazards)
            if self.stopping:
                # A step that has touched weights must end. The others leave no trace.
                paused = True
                self._dispatcher.withdraw(upcoming.tasks)
                while in_flight and not in_flight[-1].has_changed_weights:
                    self._dispatcher.withdraw(in_flight.pop().tasks)
            self._dispatcher.issue()
            if in_flight and in_flight[0].done:
                batch, began, clock = in_flight.popleft(), clock, time.monotonic()
                self._step, self._state = batch.step, batch.state
                batch.tally_answers()
                metrics = self._recorder.measure(batch, clock - began)
                self._rollouts.forget(batch.step)
                self._files.start(self._recorder.add_step, batch, metrics)
            elif in_flight:
                yield

    def _submit(self, action: Action, batch: StepState, hazards: Hazards) -> None:
        """Queues an action. Its requests are made when it starts, as lengths are known by then."""

        def on_done(task: Task) -> None:
            batch.collect(action, task)
            state = task.completions[task.ranks[0]].reply["state"]
            if state is not None and batch.step > 0:
                batch.state = self._newest_state = state

        expected = self._run.plan.predicted.seconds.get(action.name, 0.0)
        # Its round may sample whole answers, or catch up.
        stretch = 1 + self._run.graph.staleness.max_age * (batch.step <= self._first_step)
        task = Task(
            name=action.name,
            ranks=batch.ranks(action),
            lanes=action.lanes,
            job="action",
            requests=lambda: batch.requests(action, self._newest_state, self._step),
            on_done=on_done,
            # Reward functions have a time limit of their own.
            expected_seconds=None if action.lanes == (Lane.REWARDS,) else expected,
            stretch=stretch,
        )
        task.waits_for = hazards.add(task.number, action)
        if (writing := self._checkpointer.writing) and self._changes_what_is_written(action):
            task.waits_for.add(writing.number)
        batch.tasks[self._dispatcher.add(task)] = action

    def _changes_what_is_written(self, action: Action) -> bool:
        """Whether it is a train call whose optimizer's state a checkpoint reads in place."""
        plan, trains = self._run.plan, action.name in self._run.graph.trained.values()
        return trains and plan.calls[action.name].host_optimizer and plan.predicted.saves_in_place

    def _evaluate(self) -> Iterator[None]:
        """Runs the held-out data, a batch at a time. A stop leaves no partial result."""
        run, graph, data = self._run, self._run.eval_graph, self._run.eval_rows
        yield from self._files.finish(lambda: run.held_out.groups)
        # Whatever the staleness, the newest weights sample whole answers.
        limits, evaluation = [run.config.eval_generation.max_new_tokens], Evaluation(run.held_out)
        rollouts, hazards = Rollouts(graph, data, run.batch_rows, limits), Hazards()
        for number, rows in enumerate(run.held_out.batches, 1):
            if self.stopping:
                yield from self._files.finish(self._recorder.drop_partial_evaluation)
                return
            batch = self._new_batch(graph, data, rows, rollouts, -number, self._step)
            for action in run.eval_schedule:
                self._submit(action, batch, hazards)
            while not batch.done:
                yield
            evaluation.add(batch)
            rollouts.forget(-number)
        line = yield from self._files.finish(evaluation.values)
        yield from self._files.finish(
            self._recorder.add_evaluation, self._step, line, evaluation.groups
        )

    def _keep_if_best(self) -> Iterator[None]:
        step = self._step
        if step in self._recorder.evaluated and (yield from self._checkpointer.is_best(step)):
            yield from self._save(last=step >= self._run.config.train.steps)
            yield from self._checkpointer.drop_former_best(step)

    def _save(self, *, last: bool) -> Iterator[None]:
        yield from self._files.finish(self._recorder.sync)
        yield from self._checkpointer.save(self._step, self._state, self._rollouts, last=last)

    def _training_batch(self, step: int) -> StepState:
        run, rows = self._run, self._run.batch_rows(step)
        return self._new_batch(run.graph, run.rows, rows, self._rollouts, step, step - 1)

    def _pauses_after(self, step: int) -> bool:
        last = step == self._run.config.train.steps
        return last or self._evaluates_after(step) or self._checkpointer.is_due(step)

    def _evaluation_is_due(self) -> bool:
        return self._evaluates_after(self._step) and self._step not in self._recorder.evaluated

    def _evaluates_after(self, step: int) -> bool:
        config = self._run.config
        due = config.evaluates_after(step) or step == start_step(config)
        return due and self._run.inputs.eval_data is not None
