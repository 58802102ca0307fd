"""What must wait for what in a schedule, and when its actions then run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from search.costs.curve import Curve
from search.plan.schedule import STEPS_IN_FLIGHT, Action, Hazards, Verb, step_actions

# The first step starts on idle devices; the others show the steady state.
_STEPS = 2 + STEPS_IN_FLIGHT


@dataclass(frozen=True, slots=True)
class Timing:
    step_seconds: float
    # For each action of one steady step.
    starts: Sequence[float]
    ends: Sequence[float]


class Timeline:
    """A few steps of a schedule. Sets of actions are bit masks over their numbers."""

    def __init__(self, actions: tuple[Action, ...]) -> None:
        self.actions = actions
        self._after_end: list[list[int]] = []
        self._after_start: list[list[int]] = []
        # The actions that have surely ended when each one starts, however long any takes.
        self._ended: list[int] = []
        self._link()
        # The actions that take memory for a while, and for each action those held while it runs.
        self.fillers = [n for n, each in enumerate(actions) if each.verb in _FILLING]
        self.held = self._held()

    def run(
        self, seconds: Sequence[float], busy: Sequence[float], contention: Curve | None
    ) -> Timing:
        """`contention` slows all that runs at a moment, by the number of ranks then busy."""
        count = len(self.actions)
        starts: list[float] = []
        ends: list[float] = []
        for after_end, after_start, duration in zip(
            self._after_end, self._after_start, [*seconds] * _STEPS, strict=True
        ):
            start = 0.0
            for other in after_end:
                if ends[other] > start:
                    start = ends[other]
            for other in after_start:
                if starts[other] > start:
                    start = starts[other]
            starts.append(start)
            ends.append(start + duration)
        # An action on the critical cycle repeats no faster than that cycle allows.
        early, late = ends[count : 2 * count], ends[-count:]
        period = max(b - a for a, b in zip(early, late, strict=True)) / STEPS_IN_FLIGHT
        steady = slice(2 * count, 3 * count)
        timing = Timing(period, starts[steady], ends[steady])
        return _stretch(timing, busy, contention) if contention else timing

    def _link(self) -> None:
        count, hazards = len(self.actions), Hazards()
        same_lane, same_device = _conflicts(self.actions)
        serving = [0] * (_STEPS + 1)
        for step in range(_STEPS):
            for action, served in step_actions(self.actions, step, first=False, last=False):
                number = len(self._ended)
                earlier = (1 << number) - 1
                waits = sum(1 << other for other in hazards.add(number, action))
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
                self._after_end.append(after_end)
                self._after_start.append(after_start)
                self._ended.append(ended)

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
        return held


_FILLING = (Verb.REALLOCATE, Verb.RELOAD)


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
