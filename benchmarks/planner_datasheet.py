"""Jobs that need experts, LoRA, a host optimizer or sequence parallelism, from the H100 datasheet.

python -m benchmarks.planner_datasheet [JOB...]

Each is planned as `toolkit.plan` does it, with its memory traced. `experts` also sets its steps
beside those that NVIDIA measured. No constant was fitted to them.
"""

import sys

from benchmarks.planner_problems import problem_of
from benchmarks.planner_staleness import NemoRun, published_keys
from toolkit.planning import selection
from toolkit.planning.chosen_plan import ChosenPlan

_QWEN3_8B = (
    "algorithm=grpo models.actor.path=qwen3-8b cluster.devices_per_node=1 train.batch_size=16 "
    "generation.samples_per_prompt=8 generation.max_new_tokens=2048 workload.prompt_tokens=256 "
    "workload.response_tokens=1024 workload.response_spread=0.5"
)
_LORA = "models.actor.lora_rank=32"
_EXPERTS = "qwen3-30b-a3b"
# From NVIDIA-NeMo/RL, docs/about/performance-summary.md (commits cff17f83b and 7ea279abf), by
# release: the synchronous step, and the seconds of one that is one step off.
PUBLISHED = {"0.4": (NemoRun(32, 3154, 225), 244), "0.6": (NemoRun(32, 3203, 192), 152)}
# The source does not give the answers' spread.
_SPREAD = 0.5
JOBS = {
    "experts": published_keys(_EXPERTS, PUBLISHED["0.6"][0], _SPREAD),
    "one-gpu": _QWEN3_8B,
    "one-gpu-lora": f"{_QWEN3_8B} {_LORA}",
    "dpo-lora": (
        f"algorithm=dpo models.actor.path=llama-3.1-70b {_LORA} cluster.nodes=2 "
        "cluster.devices_per_node=4 train.batch_size=64 workload.prompt_tokens=1024 "
        "workload.response_tokens=1024"
    ),
    "long-sft": (
        "algorithm=sft models.actor.path=llama-3.1-70b cluster.nodes=8 train.batch_size=64 "
        "workload.prompt_tokens=1024 workload.response_tokens=64512"
    ),
}


def plan(keys: str) -> ChosenPlan:
    return selection.plan_anew(problem_of(f"cluster=h100 {keys}"))


def show(job: str) -> ChosenPlan:
    chosen = plan(JOBS[job])
    predicted = chosen.plan.predicted
    print(f"\n{job}: {JOBS[job]}")
    for name, entry in chosen.plan.entries().items():
        settings = (f"{key}={value}" for key, value in entry.items() if value)
        print(f"  {name:17}{predicted.seconds[name]:7.1f} s  {' '.join(settings)}")
    baselines = (
        f"{name} {f'{seconds:.1f} s' if seconds else chosen.why_no(name)}"
        for name, seconds in chosen.baselines.items()
    )
    print(
        f"  A step takes {predicted.step_seconds:.1f} s ({', '.join(baselines)}).\n"
        f"  A GPU needs {chosen.peak.total:.1f} GB{' by formulas' * bool(chosen.untraced)}, and a "
        f"node's host {predicted.host_memory_gb_per_node:.0f} GB.",
        flush=True,
    )
    return chosen


def compare(newest: ChosenPlan) -> None:
    """As there, each step has a pass for the old log-probs, and one step off is a lag of 1."""
    print(f"\n  {_EXPERTS} on 32 GPUs       synchronous  one step off  ratio")
    for release, (run, one_off) in PUBLISHED.items():
        keys = published_keys(_EXPERTS, run, _SPREAD)
        plans = newest if keys == JOBS["experts"] else plan(keys), plan(f"{keys} generation.lag=1")
        rows = {
            f"NeMo-RL {release}, measured": (run.seconds, one_off),
            f"{run.mean_tokens:,} tokens, estimated": [
                p.plan.predicted.step_seconds for p in plans
            ],
        }
        for name, (first, second) in rows.items():
            print(f"  {name:31}{first:9.1f} s {second:11.1f} s {first / second:5.2f}×", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"No job is called {min(unknown)}. The jobs are {', '.join(JOBS)}.")
    print("Estimates from the H100 datasheet.")
    for job in sys.argv[1:] or JOBS:
        chosen = show(job)
        if job == "experts":
            compare(chosen)
