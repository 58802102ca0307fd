"""Predictions against real runs: step time, peak memory, and what the search gains.

  python -m benchmarks.planner_accuracy time   FOLDER [KEY=VALUE...]
  python -m benchmarks.planner_accuracy memory FOLDER [KEY=VALUE...]
  python -m benchmarks.planner_accuracy report FOLDER...

`time` profiles, plans four workloads in several ways, and runs each plan. Given the same folder
again it keeps the profile and adds a round, which evens out a machine whose speed drifts.
`memory` runs the same plans while it counts live tensors, and then searches and runs under a
limit that the fastest plan breaks. The keys describe two devices, by default two CPU ranks here.
With cluster=slurm, run it inside an allocation.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import median

from conf.compose import compose
from conf.errors import InputError
from runtime.data.rows import Rows
from runtime.folder import RunFolder
from search.plan.graph import Graph, Kind
from search.plan.plan import Plan, load_plan
from slurm.environment import python_module
from slurm.once import run_once
from toolkit import planning
from toolkit.inputs import Checked, check_inputs

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS = (*_SIZES, "num_key_value_heads", "vocab_size", "tie_word_embeddings")
# As in SmolLM2, tp=2 divides the second one's 3 key-value heads unevenly.
MODELS = {"untied": (256, 768, 4, 8, 4, 4096, False), "tied": (192, 512, 6, 6, 3, 8192, True)}
# A model, prompt and response tokens, and further keys.
WORKLOADS = {
    "ppo": ("untied", 32, 24, "train.batch_size=12 train.minibatches=2"),
    "grpo": ("tied", 48, 16, "train.batch_size=4 generation.samples_per_prompt=4"),
    "dpo": ("untied", 32, 48, "train.batch_size=8"),
    "remax": ("tied", 24, 20, "train.batch_size=8"),
}
# By the kind of call.
BY_HAND = {
    "one-device": {kind: {} for kind in Kind},
    "dp": {kind: {"dp": 2} for kind in Kind},
    "pp": {kind: {"pp": 2} for kind in Kind},
    "mixed": {
        Kind.GENERATE: {"dp": 2},
        Kind.INFER: {"first_device": 1, "offload": True},
        Kind.TRAIN: {"pp": 2, "recompute": True, "micro_batch_tokens": 160},
    },
}
_NAMED = ("search", "heuristic", "uniform", "split")
_TIMED_STEPS, _WEIGHED_STEPS = 4, 2
_LIMIT_SHARE = 0.75
_RANKS = str(Path(__file__).with_name("planner_ranks.py"))


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    seconds: float
    memory_gb: float


def check(folder: Path, algorithm: str, keys: list[str]) -> Checked:
    model, prompt, response, more = WORKLOADS[algorithm]
    (path := folder / "models" / model).mkdir(parents=True, exist_ok=True)
    shape = dict(zip(_FIELDS, MODELS[model], strict=True))
    (path / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    overrides = [
        *f"algorithm={algorithm} data.path=synthetic {more} search.learn=false".split(),
        *(f"workload.prompt_tokens={prompt}", f"workload.response_tokens={response}"),
        *(f"generation.max_new_tokens={response}", f"generation.min_new_tokens={response}"),
        *(f"models.actor.path={path}", "models.actor.random_weights=true"),
        *("checkpoint.final=false", f"cache_dir={folder / 'cache'}"),
        *("cluster.devices_per_node=2", "cluster.threads=1", *keys),
    ]
    return check_inputs(compose(overrides))


def prepare(checked: Checked, run: Path, plan: str) -> Plan:
    """Writes a run folder, after profiling if the cache lacks the model."""
    config = replace(checked.config, plan=plan)
    task = (config, checked.graph, checked.shapes)
    if not planning.find_profile(*task):
        job = planning.profiling_job(*task, run.parent)
        run_once(config.cluster, python_module(job.module, *job.arguments), run.parent / "log")
    profile = planning.find_profile(*task)
    assert profile, f"Profiling failed; see {run.parent / 'log'}."
    chosen = planning.choose_plan(*task, profile, Rows(Path(checked.inputs.data))).plan
    folder = RunFolder(run)
    config.save(folder.config)
    chosen.save(folder.plan)
    profile.save(folder.profile)
    folder.save_inputs(checked.inputs)
    return chosen


def prepare_all(folder: Path, part: str, keys: list[str]) -> Iterator[Path]:
    """The runs to make. A plan that equals an earlier one is not run twice."""
    for algorithm in WORKLOADS:
        checked, seen = check(folder, algorithm, keys), []
        for name in (*_NAMED, *BY_HAND):
            run = folder / part / f"{algorithm}-{name}"
            given = name if name in _NAMED else _write_plan(run, checked.graph, BY_HAND[name])
            try:
                plan = prepare(checked, run, given)
            except InputError:
                continue  # `split` needs a device for each model.
            if plan.calls not in seen:
                seen.append(plan.calls)
                yield run


def time_runs(folder: Path, keys: list[str]) -> None:
    keys = [f"train.steps={_TIMED_STEPS}", *keys]
    rounds = len(list(folder.glob("time-*")))
    runs = list(prepare_all(folder, f"time-{rounds + 1}", keys))
    _run(check(folder, "ppo", keys), Random(rounds).sample(runs, len(runs)))


def memory_runs(folder: Path, keys: list[str]) -> None:
    keys = [f"train.steps={_WEIGHED_STEPS}", "runtime.count_tensors=true", *keys]
    _run(check(folder, "ppo", keys), list(prepare_all(folder, "memory", keys)))
    limited = []
    for algorithm, outcomes in _outcomes(folder / "memory").items():
        limit = f"cluster.device_memory_gb={outcomes['search'].memory_gb * _LIMIT_SHARE}"
        limited.append(folder / "limited" / f"{algorithm}-search")
        prepare(check(folder, algorithm, [*keys, limit]), limited[-1], "search")
    _run(check(folder, "ppo", keys), limited)


def report(folders: list[Path]) -> None:
    errors, margins = [], []
    for folder in folders:
        weighed, limited = _outcomes(folder / "memory"), _outcomes(folder / "limited")
        print(f"\n{folder.name:22} measured predicted   error  vs search |  peak GB  predicted")
        for algorithm, outcomes in _outcomes(*sorted(folder.glob("time-*"))).items():
            for name, each in outcomes.items():
                predicted = each.plan.predicted.step_seconds
                line = f"{algorithm:6} {name:15} {each.seconds:7.3f} s {predicted:7.3f} s "
                line += f"{predicted / each.seconds - 1:+7.1%} "
                line += f"{each.seconds / outcomes['search'].seconds:9.2f}× | "
                # A plan with several names counts once.
                first = name == next(n for n, other in outcomes.items() if other is each)
                errors += [abs(predicted / each.seconds - 1)] * first
                if used := weighed.get(algorithm, {}).get(name):
                    margin = max(used.plan.predicted.peak_memory_gb) / used.memory_gb - 1
                    margins += [margin] * first
                    line += f"{used.memory_gb:8.4f} {margin:+10.1%}"
                print(line)
            best = min(each.seconds for each in outcomes.values())
            print(
                f"{'':6} the search is {outcomes['search'].seconds / best - 1:.1%} over the fastest"
            )
            if tight := limited.get(algorithm, {}).get("search"):
                limit = weighed[algorithm]["search"].memory_gb * _LIMIT_SHARE
                print(f"{'':6} under a limit of {limit:.4f} GB it peaks at {tight.memory_gb:.4f}")
    print(f"\n{len(errors)} pairs: median error {median(errors):.1%}, worst {max(errors):.1%}.")
    if margins:
        print(f"{len(margins)} memory predictions: {min(margins):+.1%} to {max(margins):+.1%}.")


def _outcomes(*rounds: Path) -> dict[str, dict[str, Outcome]]:
    """Each run's first step warms up, and does not count towards its time."""
    found: dict[str, dict[str, Outcome]] = {}
    for algorithm in WORKLOADS:
        for name in (*_NAMED, *BY_HAND):
            run = RunFolder(rounds[0] / f"{algorithm}-{name}")
            if not run.plan.exists():
                continue
            plan, known = load_plan(run.plan)[0], found.setdefault(algorithm, {})
            if same := [each for each in known.values() if each.plan.calls == plan.calls]:
                known[name] = same[0]
                continue
            files = (RunFolder(each / run.path.name).metrics for each in rounds)
            steps = [json.loads(line) for file in files for line in file.read_text().splitlines()]
            seconds = median(step["step_seconds"] for step in steps if step["step"] > 1)
            known[name] = Outcome(plan, seconds, max(step["peak_memory_gb"] for step in steps))
    return found


def _write_plan(run: Path, graph: Graph, entries: dict[Kind, dict[str, int]]) -> str:
    run.mkdir(parents=True, exist_ok=True)
    calls = {name: entries[graph.calls[name].kind] for name in graph.placed}
    (path := run / "given.json").write_text(json.dumps({"format": 1, "calls": calls}))
    return str(path)


def _run(checked: Checked, runs: list[Path]) -> None:
    """One set of ranks makes all the runs, to import torch once."""
    program, log = [sys.executable, "-P", _RANKS, *map(str, runs)], runs[0].parent / "log"
    if run_once(checked.config.cluster, program, log):
        sys.exit(f"A run failed; see {log}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time" | "memory" as part, name, *keys]:
            {"time": time_runs, "memory": memory_runs}[part](Path(name).absolute(), keys)
        case ["report", *names] if names:
            report([Path(name) for name in names])
        case _:
            sys.exit(__doc__)
