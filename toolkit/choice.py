"""A chosen plan, with all that there is to say about it."""

from dataclasses import dataclass
from typing import Any

from search.estimate.prediction import Peak
from search.estimate.problem import GB, Problem
from search.plan.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Choice:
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
    notes: list[str]

    @property
    def hours(self) -> float:
        return self.plan.predicted.step_seconds * self.problem.config.train.steps / 3600

    @property
    def gpu_hours(self) -> float:
        return self.hours * self.problem.devices

    def summary(self) -> dict[str, Any]:
        predicted, config = self.plan.predicted, self.problem.config
        return {
            "step_seconds": predicted.step_seconds,
            **{f"{name}_step_seconds": seconds for name, seconds in self.baselines.items()},
            "lower_bound_seconds": self.lower_bound_seconds,
            "peak_memory_gb": max(predicted.peak_memory_gb),
            "gpu_hours": self.gpu_hours,
            "calls": {
                name: {**entry, "seconds": predicted.seconds[name]}
                for name, entry in self.plan.entries().items()
            },
            "order": list(self.plan.order),
            "nodes": config.cluster.nodes,
            "devices": self.problem.devices,
            "steps": config.train.steps,
            "hours": self.hours,
            "device_memory_gb": self.problem.memory_bytes / GB,
            "memory_gb": predicted.peak_memory_gb,
            "host_memory_gb_per_node": predicted.host_memory_gb_per_node,
            "profile": predicted.profile,
            "hardware": self.problem.profile.hardware,
            "proposals": self.proposals,
            "search_timed_out": self.timed_out,
            "notes": self.notes,
        }
