"""What long answers cost and what staleness gains, estimated from the H100 datasheet.

python -m benchmarks.planner_staleness [PART...]

  staleness   two long-tailed jobs, with every generation.slices and .lag up to a staleness of 4
  limit       a synchronous job under a high and a low generation.max_new_tokens
  published   synchronous over one-step-off steps, beside the ratios that NVIDIA measured

Each time is that of a steady step under the searched plan. Memory is by the closed forms.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from benchmarks.planner_problems import problem_of
from search.estimate.lengths import Lengths
from search.estimate.prediction import complete_plan
from search.estimate.problem import Calibration
from search.exact.pricing import exactly
from search.plan.graph import Kind
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from search.planner import Planner, Priced, price

MAX_STALENESS = 4
_GRPO = "cluster=h100 algorithm=grpo"


@dataclass(frozen=True)
class GrpoJob:
    model: str
    gpus: int
    prompts: int
    samples_per_prompt: int
    minibatches: int
    limit: int

    @property
    def keys(self) -> str:
        return (
            f"{_GRPO} models.actor.path={self.model} cluster.nodes={self.gpus // 8} "
            f"train.batch_size={self.prompts} train.minibatches={self.minibatches} "
            f"generation.samples_per_prompt={self.samples_per_prompt} "
            f"generation.max_new_tokens={self.limit}"
        )

    def __str__(self) -> str:
        return (
            f"{self.model}, {self.gpus} GPUs, {self.prompts} × {self.samples_per_prompt}, "
            f"train.minibatches={self.minibatches}, limit {self.limit:,}"
        )


# Each with its target, in seconds a step.
LONG_TAILED = {
    GrpoJob("qwen2.5-7b", 32, 128, 8, 2, 30000): 62,
    GrpoJob("qwen2.5-32b", 128, 512, 16, 16, 20480): 420,
}
# Decoding is priced at the card's whole memory rate. These show how much rests on that.
_SLOWDOWNS = (1.25, 2.0)
LIMITS, LIMIT_TARGET = (6000, 30000), 1.25


@dataclass(frozen=True)
class NemoRun:
    gpus: int
    mean_tokens: int
    seconds: float


@dataclass(frozen=True)
class NemoRuns:
    synchronous: NemoRun
    # With generation on half of the GPUs.
    one_step_off: NemoRun
    generation_tp: int
    training_tp_pp: tuple[int, int]


# From NVIDIA-NeMo/RL 0.5, docs/about/performance-summary.md (commit 0349e83a8): DGX-H100, bf16,
# GRPO with a reference, 64 × 32 samples, minibatches of 512, at most 4,096 tokens. Its training
# layout for Llama has more numbers than the column has names, and is read as plain dp.
PUBLISHED = {
    "llama-3.1-8b": NemoRuns(NemoRun(16, 1019, 92.8), NemoRun(16, 1123, 64.8), 1, (1, 1)),
    "qwen3-32b": NemoRuns(NemoRun(32, 3251, 376), NemoRun(64, 3252, 200), 4, (4, 4)),
}
# The source gives neither the prompts' length nor the answers' spread.
_ASSUMED_PROMPT, _ASSUMED_SPREADS = 128, (0.5, 1.0)
_LEFT_OPEN = {"micro_batch_tokens", "recompute", "recompute_above", "cache_tokens", "offload"}


def workload(prompt: int, mean: int, spread: float) -> str:
    return (
        f"workload.prompt_tokens={prompt} workload.response_tokens={mean} "
        f"workload.response_spread={spread}"
    )


def searched(keys: str, generation_slowdown: float = 1.0) -> Plan:
    calibration = Calibration(factors={"actor_gen": generation_slowdown})
    planner = Planner(replace(problem_of(keys), calibration=calibration))
    return _finished(Priced(planner.estimator, planner.search().best))


def as_published(keys: str, runs: NemoRuns) -> Plan:
    """In the source's layouts, with the best micro-batches, recomputation, cache and offload."""
    problem, calls = problem_of(keys), {}
    size = problem.devices // (2 if problem.graph.staleness.lag else 1)
    for name in problem.graph.placed:
        generates = problem.graph.calls[name].kind is Kind.GENERATE
        tp, pp = (runs.generation_tp, 1) if generates else runs.training_tp_pp
        first = generates * (problem.devices - size)
        layout = Layout(first_device=first, dp=size // (tp * pp), tp=tp, pp=pp)
        calls[name] = Placement(layout=layout)
    return _finished(price(problem, Plan(calls=calls), dict.fromkeys(calls, _LEFT_OPEN)))


def _finished(ranked: Priced) -> Plan:
    """With the times that toolkit.plan prints: those of the real batching and routes."""
    priced = exactly(ranked)
    assert priced.estimate.fits
    return complete_plan(priced.estimator, priced.estimate)


def show_plan(plan: Plan) -> None:
    for name, each in plan.calls.items():
        layout, seconds = each.layout, plan.predicted.seconds[name]
        print(
            f"  {name:17} {seconds:6.1f} s on devices {layout.devices[0]}-{layout.devices[-1]}, "
            f"dp={layout.dp} tp={layout.tp} pp={layout.pp}"
        )


def show_staleness() -> None:
    print("No KL, 200-token prompts, log-normal answers with a mean and a std of 4,000 tokens.")
    for job, target in LONG_TAILED.items():
        keys, plans = f"{job.keys} train.kl_coef=0 {workload(200, 4000, 1)}", {}
        print(f"\n{job}: seconds a step")
        print("slices" + "".join(f"   lag {lag}" for lag in range(MAX_STALENESS + 1)))
        for slices in range(1, MAX_STALENESS + 2):
            print(f"{slices:6}", end="")
            for lag in range(MAX_STALENESS + 2 - slices):
                plans[slices, lag] = searched(
                    f"{keys} generation.slices={slices} generation.lag={lag}"
                )
                print(f"{plans[slices, lag].predicted.step_seconds:8.1f}", end="", flush=True)
            print()
        steps = {setting: plan.predicted.step_seconds for setting, plan in plans.items()}
        slices, lag = best = min(steps, key=steps.__getitem__)
        print(f"Synchronous: {steps[1, 0]:.1f} s")
        show_plan(plans[1, 0])
        print(
            f"Best: slices={slices} lag={lag}, {steps[best]:.1f} s, "
            f"{steps[1, 0] / steps[best]:.2f}× as fast. {_verdict(steps[best], target, ' s')}"
        )
        show_plan(plans[best])
        for slowdown in _SLOWDOWNS:
            first, second = (
                searched(f"{keys} {each}", slowdown).predicted.step_seconds
                for each in ("", f"generation.slices={slices} generation.lag={lag}")
            )
            print(f"If generation is {slowdown:g}× as slow: {first:.1f} s and {second:.1f} s")


def show_limit() -> None:
    print("No KL, 300-token prompts, log-normal answers with a mean of 1,500 and a std of 750.")
    steps = []
    for job in (GrpoJob("qwen3-8b", 8, 256, 8, 1, limit) for limit in LIMITS):
        plan = searched(f"{job.keys} train.kl_coef=0 {workload(300, 1500, 0.5)}")
        steps.append(plan.predicted.step_seconds)
        print(f"{job}: {steps[-1]:.1f} s")
        show_plan(plan)
    ratio = steps[1] / steps[0]
    print(f"The high limit costs {ratio:.2f}×. {_verdict(ratio, LIMIT_TARGET, '×')}")


def show_published() -> None:
    print(
        "NeMo-RL 0.5 (Megatron and vLLM), measured on H100s: GRPO with a reference, 64 × 32\n"
        "samples, 4 minibatches, at most 4,096 tokens. One step off is generation.lag=1, and in\n"
        "their layouts generation then has half of the GPUs. All steps run a pass for the old\n"
        f"log-probs, as theirs do. Assumed: {_ASSUMED_PROMPT}-token prompts, free rewards, and "
        "log-normal answers\nthat have the published mean once they are cut at the limit.\n"
        "The ratio is synchronous over one step off. Per GPU, under 1 does not pay."
    )
    for model, runs in PUBLISHED.items():
        together, apart = runs.synchronous, runs.one_step_off
        rows = {"published": [together.seconds, apart.seconds]}
        planners = {"their layouts": partial(as_published, runs=runs), "searched": searched}
        notes = {}
        for (name, plan), spread in product(planners.items(), _ASSUMED_SPREADS):
            first = plan(published_keys(model, together, spread)).predicted
            second = plan(f"{published_keys(model, apart, spread)} generation.lag=1").predicted
            rows[row := f"{name}, spread {spread:g}"] = [first.step_seconds, second.step_seconds]
            notes[row] = f"{first.seconds['actor_gen'] / first.step_seconds:11.0%}"
        print(f"\n{model}, on {together.gpus} and {apart.gpus} GPUs")
        print(f"{'':26}synchronous  one step off  ratio  per GPU  synchronous generation")
        for name, (one, other) in rows.items():
            print(
                f"{name:26} {one:8.1f} s {other:11.1f} s {one / other:5.2f}× "
                f"{one * together.gpus / (other * apart.gpus):7.2f}×{notes.get(name, '')}"
            )


def published_keys(model: str, run: NemoRun, spread: float) -> str:
    job = GrpoJob(model, run.gpus, 64, 32, 4, 4096 - _ASSUMED_PROMPT)
    mean = min(
        range(run.mean_tokens, 3 * run.mean_tokens, 10),
        key=lambda n: abs(Lengths.lognormal(n, spread).within(1, job.limit).mean - run.mean_tokens),
    )
    # Forced lengths are cut at the limit, even where their mean is over it.
    return (
        f"{job.keys} {workload(_ASSUMED_PROMPT, mean, spread)} workload.force_lengths=true "
        "algorithm.correction=truncate"
    )


def _verdict(value: float, target: float, unit: str) -> str:
    return f"The target of {target}{unit} is {'met' if value <= target else 'MISSED'}."


PARTS = {"staleness": show_staleness, "limit": show_limit, "published": show_published}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"No part is called {min(unknown)}. The parts are {', '.join(PARTS)}.")
    print("Estimates from the H100 datasheet. No GPU has run this runtime.")
    for part in sys.argv[1:] or PARTS:
        print()
        PARTS[part]()
