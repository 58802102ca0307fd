"""What must wait for what in a schedule, and when its actions then run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from search.costs.curve import Curve
from search.plan.schedule import STEPS_IN_FLIGHT, Action, Hazards, Verb, step_actions

# Enough for one step to have all that it waits for before it, and all that it may overlap after.
_STEPS = 2 + STEPS_IN_FLIGHT
# A smaller gain, as a share of the step, is rounding.
_ROUNDING = 1e-13

# What an action waits for: another, the steps by which that is earlier, and whether for its end
# or only for its start.
Wait = tuple[int, int, bool]


@dataclass(frozen=True, slots=True)
class Timing:
    step_seconds: float
    # For each action of one steady step.
    starts: Sequence[float]
    ends: Sequence[float]


class Timeline:
    """A schedule that repeats for ever. Sets of actions are bit masks over a few steps of it."""

    def __init__(self, actions: tuple[Action, ...]) -> None:
        self.actions = actions
        self._waits: list[list[Wait]] = []
        # The actions that have surely ended when each one starts, however long any takes.
        self._ended: list[int] = []
        self._link()
        # The actions that take memory for a while, and for each action those held while it runs.
        self.fillers = [n for n, each in enumerate(actions) if each.verb in _FILLING]
        self.held = self._held()
        # The calls whose weights arrive in a second copy.
        self.double_buffered = {each.call for each in actions if each.double_buffered}

    def run(
        self, seconds: Sequence[float], busy: Sequence[float], contention: Curve | None
    ) -> Timing:
        """`contention` slows all that runs at a moment, by the number of ranks then busy."""
        timing = _steady_state(self._waits, seconds)
        return _stretch(timing, busy, contention) if contention else timing

    def _link(self) -> None:
        count, hazards = len(self.actions), Hazards()
        same_lane, same_device = _conflicts(self.actions)
        serving = [0] * (_STEPS + 1)
        for action in self.actions:  # The rounds before the first step have long ended.
            for _ in range(action.lag):
                hazards.add(-1, action)
        for step in range(_STEPS):
            for action, served in step_actions(self.actions, step, first=False, last=False):
                number = len(self._ended)
                earlier = (1 << number) - 1
                waits = sum(1 << other for other in hazards.add(number, action) if other >= 0)
                waits |= same_lane[number % count] & earlier
                if served >= STEPS_IN_FLIGHT:
                    waits |= serving[served - STEPS_IN_FLIGHT]
                serving[served] |= 1 << number
                ended, after_end = 0, []
                while waits := waits & ~ended:
                    after_end.append(other := waits.bit_length() - 1)
                    ended |= self._ended[other] | 1 << other
                after_start = list(_members(same_device[number % count] & earlier & ~ended))
                for other in after_start:
                    ended |= self._ended[other]
                self._ended.append(ended)
                if step == _STEPS - 1:
                    self._waits.append(
                        [
                            (other % count, step - other // count, other in after_end)
                            for other in (*after_end, *after_start)
                        ]
                    )

    def _held(self) -> np.ndarray:
        """Memory counts unless the order alone rules it out, so that no delay can overflow it."""
        count, ended = len(self.actions), self._ended
        held = np.zeros((count, len(self.fillers)))
        for column, filler in enumerate(self.fillers):
            ahead = range(filler + 1, filler + count + 1)
            freer = next(n for n in ahead if _frees(self.actions[n % count], self.actions[filler]))
            lives = [(filler + n * count, freer + n * count) for n in range(_STEPS)]
            for row in range(count):
                number = row + 2 * count
                held[row, column] = sum(
                    not (ended[begin] >> number & 1 or ended[number] >> end & 1)
                    for begin, end in lives
                )
            if self.actions[filler].verb is Verb.RELOAD:  # It fills the buffer that was offloaded.
                held[:, column] = held[:, column] > 0
        return held


_FILLING = (Verb.REALLOCATE, Verb.RELOAD)


def _steady_state(waits: list[list[Wait]], seconds: Sequence[float]) -> Timing:
    """The step time is the maximum cycle ratio: a cycle's seconds over the steps that it spans.

    Bellman-Ford finds the earliest starts at a trial step time, or else a cycle that needs longer.
    """
    period = max(seconds)
    root = seconds.index(period)
    while True:
        starts, causes = [-inf] * len(seconds), dict[int, Wait]()
        starts[root], cycle, rounding = 0.0, None, period * _ROUNDING
        while not cycle:
            moved = None
            for action, own in enumerate(waits):
                for wait in own:
                    other, steps, for_end = wait
                    start = starts[other] + for_end * seconds[other] - steps * period
                    if start > starts[action] + rounding:
                        starts[action], causes[action], moved = start, wait, action
            if moved is None:
                return Timing(period, starts, [a + b for a, b in zip(starts, seconds, strict=True)])
            cycle = _cycle_before(moved, causes)
        length = sum(for_end * seconds[other] for other, _, for_end in cycle)
        period, root = length / sum(steps for _, steps, _ in cycle), cycle[0][0]


def _cycle_before(action: int, causes: dict[int, Wait]) -> list[Wait]:
    """The cycle that the causes of an action's start lead back to, if any."""
    path: list[int] = []
    while action in causes and action not in path:
        path.append(action)
        action = causes[action][0]
    return [causes[each] for each in path[path.index(action) :]] if action in path else []


def _frees(action: Action, filler: Action) -> bool:
    frees = action.verb is Verb.OFFLOAD if filler.verb is Verb.RELOAD else action.frees_copy
    return frees and action.model == filler.model and action.layout == filler.layout


def _conflicts(actions: tuple[Action, ...]) -> tuple[list[int], list[int]]:
    """For each action, those of any step that share a lane with it, and those on its devices."""
    every_step = sum(1 << step * len(actions) for step in range(_STEPS))
    places = [frozenset(action.devices or action.lanes) for action in actions]
    same_lane, same_device = [0] * len(actions), [0] * len(actions)
    for one, action in enumerate(actions):
        for other in range(one + 1):
            if not places[one].isdisjoint(places[other]):
                shares = any(lane in actions[other].lanes for lane in action.lanes)
                masks = same_lane if shares else same_device
                masks[one] |= every_step << other
                masks[other] |= every_step << one
    return same_lane, same_device


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (highest := mask.bit_length() - 1)
        mask ^= 1 << highest


def _stretch(timing: Timing, busy: Sequence[float], contention: Curve) -> Timing:
    """The step recurs for ever, so the load at a moment is that of all the steps around it."""
    period, count = timing.step_seconds, len(busy)
    laps, within = np.divmod([*timing.starts, *timing.ends], period)
    order = np.argsort(within, kind="stable")
    changes = np.concatenate([busy, np.negative(busy)])
    # An action that outlasts a lap is running when the next one begins.
    load = np.cumsum([-changes @ laps, *changes[order]])
    passed = np.cumsum(np.diff([0, *within[order], period]) * contention(load))
    moments = laps * passed[-1]
    moments[order] += passed[:-1]
    return Timing(float(passed[-1]), moments[:count].tolist(), moments[count:].tolist())
