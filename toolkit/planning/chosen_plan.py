"""A chosen plan, with all that there is to say about it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from conf.errors import InputError
from profiler import cache
from runtime.checkpoint.start import start_step
from search.estimate.prediction import Peak
from search.estimate.problem import GB, Problem
from search.plan.graph import RESPONSES_PER_ROW, Kind
from search.plan.kernels import candidates, differences, expected, with_experts
from search.plan.plan import Plan
from search.staleness_gain import StalenessGain
from toolkit.planning.disk import DiskUse
from toolkit.planning.tool_notes import tool_notes, tool_summary


@dataclass(frozen=True, kw_only=True)
class ChosenPlan:
    problem: Problem
    # `search`, a baseline's name, or a plan file.
    origin: str
    plan: Plan
    peak: Peak
    # Step times; None where a baseline has no plan that fits.
    baselines: dict[str, float | None]
    lower_bound_seconds: float
    proposals: int
    timed_out: bool
    # There was time for meshes of every size.
    all_priced: bool = True
    # Why the real layers could not be run on meta tensors, if so.
    untraced: str | None = None
    # For a synchronous job that generates. It searches, so it is called only where it is shown.
    find_staleness_gain: Callable[[], StalenessGain] | None = None
    # The step that a resumed run goes on from.
    resumed_step: int = 0

    @cached_property
    def staleness_gain(self) -> StalenessGain | None:
        with suppress(InputError):  # A user's algorithm may refuse staleness.
            return self.find_staleness_gain() if self.find_staleness_gain else None
        return None

    @property
    def own_generation_devices(self) -> int:
        """The devices that generate, and run no other call."""
        generating: set[int] = set()
        others: set[int] = set()
        for name, placement in self.plan.calls.items():
            generates = self.problem.graph.calls[name].kind is Kind.GENERATE
            (generating if generates else others).update(placement.layout.devices)
        return len(generating - others)

    @property
    def input_notes(self) -> list[str]:
        """The notes on the profile and the lengths, which hold for any plan of the job."""
        problem = self.problem
        lengths = *_length_notes(problem), *tool_notes(problem), *refused_lengths(problem)
        return [*_profile_notes(problem), *lengths]

    @property
    def notes(self) -> list[str]:
        """What the reader must know to trust the figures."""
        notes, lag = self.input_notes, self.problem.graph.staleness.lag
        if lag and not self.own_generation_devices:
            notes.append(
                "With generation on shared devices, the lag may gain nothing. To see, give "
                f"toolkit.plan the list generation.lag=0,{lag}."
            )
        if lag and lag + 1 >= self.problem.config.train.steps > 1:
            notes.append(f"With generation.lag={lag}, the first weights sample all of this run.")
        used = {device for each in self.plan.calls.values() for device in each.layout.devices}
        if idle := self.problem.devices - len(used):
            why = "; the search found no gain in more" if self.origin == "search" else ""
            notes.append(f"The plan leaves {idle} of the {self.problem.devices} devices idle{why}.")
        if self.plan.predicted.saves_in_place:
            notes.append(self._in_place_note)
        if self.untraced:
            notes.append(
                f"The layers could not be run on meta tensors here ({self.untraced}), so the "
                "memory figures are formulas, and may be too low."
            )
        if self.problem.memory_factors:
            notes.append("The first choice needed more memory than estimated, and was replaced.")
        if self.problem.calibration.factors:
            notes.append("Times and lengths are corrected by this job's last run (search.learn).")
        return [*notes, *self.clock_notes]

    @property
    def _in_place_note(self) -> str:
        settings, predicted = self.problem.config.checkpoint, self.plan.predicted
        note = (
            "The host has no room for a snapshot of the optimizer's state, so training waits "
            f"while a checkpoint is written: about {predicted.save_seconds:,.0f} s each time."
        )
        intervals = {"every_minutes": settings.every_minutes, "every_steps": settings.every_steps}
        keys = " and ".join(f"checkpoint.{name}={n:g}" for name, n in intervals.items() if n)
        if not keys:
            return f"{note} The hours leave out those of checkpoint.keep_best."
        share = predicted.save_wait_seconds / predicted.step_seconds
        return (
            f"{note} With {keys} that adds {share:.0%} to a long run, "
            "which the hours include. A longer interval costs less."
        )

    @property
    def clock_notes(self) -> list[str]:
        if not self.timed_out:
            return []
        note = (
            f"The search reached search.seconds={self.problem.config.search.seconds:g}: more time "
            "may find a faster plan, and the same seed may give another."
        )
        rest = " Some mesh sizes were not tried, so the baselines and the lower bound are loose."
        return [note if self.all_priced else note + rest]

    def why_no(self, baseline: str) -> str:
        """For a baseline that has no step time."""
        models = len(self.problem.graph.models)
        if baseline == "split" and self.problem.devices < models:
            return f"needs {models} devices"
        return (
            "does not fit"
            if self.all_priced or baseline == "heuristic"
            else "was not found in time"
        )

    @property
    def done_steps(self) -> int:
        """Those of the checkpoint that a resumed run or a fork starts from."""
        return self.resumed_step or start_step(self.problem.config)

    @property
    def steps(self) -> int:
        """Those that are left to train."""
        return max(0, self.problem.config.train.steps - self.done_steps)

    @property
    def evaluations(self) -> int:
        """Those that are left. A resumed run has had the one before training."""
        if not (predicted := self.plan.predicted).eval_seconds:
            return 0
        done, every = self.done_steps, predicted.eval_every_steps
        between = (done + self.steps - 1) // every - done // every
        return (between + 1 if self.steps else 0) + (not self.resumed_step)

    @cached_property
    def disk(self) -> DiskUse:
        return DiskUse.of(self.problem.config, self.problem.graph, self.problem.specs, self.plan)

    @property
    def hours(self) -> float:
        predicted = self.plan.predicted
        training = predicted.training_seconds(self.steps) + predicted.catch_up_seconds
        return (training + self.evaluations * predicted.eval_seconds) / 3600

    @property
    def gpu_hours(self) -> float:
        return self.hours * self.problem.devices

    def summary(self) -> dict[str, Any]:
        predicted, config = self.plan.predicted, self.problem.config
        staleness, whole = self.problem.graph.staleness, replace(self, resumed_step=0)
        return {
            "step_seconds": predicted.step_seconds,
            **{f"{name}_step_seconds": seconds for name, seconds in self.baselines.items()},
            "lower_bound_seconds": self.lower_bound_seconds,
            "peak_memory_gb": max(predicted.peak_memory_gb),
            "gpu_hours": whole.gpu_hours,
            "calls": {
                name: {**entry, "seconds": predicted.seconds[name]}
                for name, entry in self.plan.entries().items()
            },
            "order": list(self.plan.order),
            "nodes": config.cluster.nodes,
            "devices": self.problem.devices,
            "steps": whole.steps,
            "hours": whole.hours,
            "hours_left": self.hours,
            "slices": staleness.slices,
            "lag": staleness.lag,
            "max_staleness": staleness.max_age,
            "own_generation_devices": self.own_generation_devices,
            "catch_up_seconds": predicted.catch_up_seconds,
            "eval_seconds": predicted.eval_seconds,
            **tool_summary(self.problem),
            "device_memory_gb": self.problem.memory_bytes / GB,
            "memory_gb": predicted.peak_memory_gb,
            "host_memory_gb_per_node": predicted.host_memory_gb_per_node,
            "host_limit_gb": host.gb if (host := self.problem.host_limit).source else None,
            "disk_gb": self.disk.total_bytes / GB,
            "checkpoint_gb": self.disk.checkpoint_bytes / GB,
            "export_gb": self.disk.export_bytes / GB,
            "profile": predicted.profile,
            "hardware": self.problem.profile.hardware,
            "proposals": self.proposals,
            "search_timed_out": self.timed_out,
            "notes": self.notes,
        }

    def advice_summary(self) -> dict[str, Any]:
        """The staleness that would pay, if any."""
        found = self.staleness_gain
        if not (found and found.staleness.max_age):
            return {"staleness_advice": None}
        staleness = found.staleness
        keys = {"slices": staleness.slices, "lag": staleness.lag}
        figures = {"step_seconds": found.step_seconds, "gain": found.gain}
        return {"staleness_advice": {**keys, "max_staleness": staleness.max_age, **figures}}


def _profile_notes(problem: Problem) -> Iterator[str]:
    profile, cluster = problem.profile, problem.config.cluster
    yield from profile.notes
    if profile.device == "cuda" and problem.config.runtime.kernels == "torch":
        yield "runtime.kernels=torch runs plain torch operators. The default, auto, is faster."
    if profile.interprets and profile.source != "measured":
        yield "Triton's interpreter is far slower than these figures. profile=auto measures it."
    # A cached profile has said why, if a kernel was replaced.
    if problem.config.profile != "auto" and (unlike := _unlike(problem)):
        yield f"The profile has other kernels than runtime.kernels asks for: {unlike}."
    if profile.source == "datasheet":
        yield "Nothing was measured: these figures are derived from a datasheet."
    elif profile.layers and cache.missing(profile, problem.specs.values()):
        yield "The profile has not measured these LoRA adapters; their cost is derived."
    for name, count in (("within", cluster.devices_per_node), ("across", cluster.nodes)):
        if (
            profile.source == "measured"
            and count > 1
            and not getattr(profile.network, name).measured
        ):
            yield f"The profile has not measured the links {name} nodes; a typical one is assumed."


def _unlike(problem: Problem) -> str:
    wanted, had = with_experts(candidates(problem.config)), problem.profile.kernels
    others = {op: name for op, name in had.items() if name not in wanted.get(op, ())}
    return differences(others, expected(problem.config))


def refused_lengths(problem: Problem) -> Iterator[str]:
    """Sentences on lengths that can be priced, and that a launch would not take."""
    config, graph = problem.config, problem.graph
    given = config.workload.prompt_tokens
    if problem.data is not None and not (given or config.workload.response_tokens):
        return  # The rows themselves have been checked.
    prompt, answer = problem.prompts.max, problem.stored.max
    if graph.has(Kind.GENERATE):
        answer = max(problem.generated.max, config.generation.max_new_tokens)
    # A reward model with a tokenizer of its own gets other tokens.
    readers = [call for call in graph.calls.values() if call.model and call.uses_prompt]
    positions, model = min((problem.spec(call).max_positions, call.model) for call in readers)
    if prompt + answer > positions:
        yield (
            f"A launch would refuse these lengths: a prompt of {prompt:,} tokens and an answer of "
            f"{answer:,} are over the {model} model's {positions:,} positions."
        )
    limits = {"max_prompt_tokens": prompt}
    if RESPONSES_PER_ROW[graph.data]:
        limits["max_response_tokens"] = answer
    for name, tokens in limits.items():
        limit = getattr(config.data, name) or tokens
        if tokens > limit and config.data.too_long == "error" and config.data.path != "synthetic":
            yield f"A launch would refuse {tokens:,} tokens, as they are over data.{name}={limit}."


def _length_notes(problem: Problem) -> Iterator[str]:
    workload, limit = problem.config.workload, problem.config.generation.max_new_tokens
    if problem.data is None and workload.prompt_tokens is None:
        yield (
            f"With no data, prompts are taken to have {problem.prompts.max:,} tokens. "
            "Set data.path or workload.prompt_tokens."
        )
    if generates := problem.graph.has(Kind.GENERATE):
        known = bool(problem.calibration.response_deciles) or not problem.generated.varies
    else:
        known = problem.data is not None or not RESPONSES_PER_ROW[problem.graph.data]
    if workload.response_tokens is None and not known:
        yield (
            f"Every response is taken to have {limit:,} tokens. "
            "If they are shorter, set workload.response_tokens and workload.response_spread."
        )
    free = generates and not workload.force_lengths and not workload.response_spread
    if free and (workload.response_tokens or limit) < limit:
        yield (
            f"Every response is taken to have exactly {workload.response_tokens:,} tokens. A step "
            "waits for its longest, so set workload.response_spread too; 1 is a long tail."
        )
    if generates and problem.generated.max > limit:
        yield (
            f"Responses are planned at {problem.generated.max:,} tokens, and a run would cut them "
            f"off at generation.max_new_tokens={limit}."
        )
