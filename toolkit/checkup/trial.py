"""Probes MPI, the network and storage, then trains the tiny models under two plans."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conf.compose import compose
from conf.files import read_document
from conf.schema import Config
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from slurm import mpi
from toolkit.checkup.launches import kernel_warnings
from toolkit.checkup.setup import RESULT, Finding, PartError, Setup
from toolkit.lifecycle import jobs, stages
from toolkit.run_folder.run import Run

_TASK = (
    *("algorithm=ppo", "cluster=local", "train.steps=3", "train.batch_size=8", "train.lr=1e-3"),
    *("generation.max_new_tokens=6", "generation.samples_per_prompt=4", "runtime.poison=true"),
    *("generation.top_p=0.95", "runtime.dtype=float32"),
    # One run then has both kinds of model, and every kind of collective.
    *("models.actor.path=tiny-moe", "models.critic.path=tiny"),
)
_TOLERANCE = 1e-3


def plans(devices: int) -> tuple[Plan, Plan]:
    """Two plans: all on one device, and one that moves weights and activations between nodes."""
    half, two = max(1, devices // 2), min(2, devices)
    # The last device of one node and the first of the next, where there are two nodes.
    seam = half - 1
    # With tp and ep, decoding's graphs capture collectives.
    tp = 1 if devices % 2 else 2
    distributed = {
        "actor_gen": Layout(dp=devices // tp, tp=tp, ep=devices // tp),
        "ref_inf": Layout(dp=half, pp=two, ep=half),
        "critic_inf": Layout(first_device=seam, dp=two),
        # All-to-alls run beside the reduction of gradients, on another communicator.
        "actor_train": Layout(dp=two * half, ep=two),
        "critic_train": Layout(dp=devices // 4, tp=2, pp=2) if devices >= 4 else Layout(tp=two),
    }
    alone = Plan(calls={name: Placement(layout=Layout()) for name in distributed})
    calls = {
        name: Placement(layout=layout, offload=name in ("ref_inf", "actor_train"))
        for name, layout in distributed.items()
    }
    critic = calls["critic_train"]
    calls["critic_train"] = replace(critic, sequence_parallel=devices > 1, host_optimizer=True)
    return alone, Plan(calls=calls)


def check(setup: Setup) -> list[Finding]:
    """The probe, then three runs. Each leaves time for those after it, should it hang."""
    config, findings = setup.config, []
    base = replace(
        compose([*_TASK, f"runtime.kernels={config.runtime.kernels}"]),
        cluster=config.cluster,
        cache_dir=config.cache_dir,
    )
    try:
        setup.on_ranks("toolkit.checkup.probe:probe", setup.folder, share=1 / 3)
    except PartError as error:
        if not started(setup.folder):
            advice = f"{mpi.plugin_advice(config.cluster)} {setup.folder} and the cache must be"
            return [Finding("FAILED", "ranks", f"{error}\n{advice} shared.")]
        findings.append(Finding("FAILED", "teardown", str(error)))
    findings += _judge_probe(read_document(setup.folder / RESULT))

    alone, distributed = plans(config.cluster.devices)
    runs: list[Run] = []
    troubles: dict[Path, str] = {}
    for name, share in (("one-device", 1 / 2), ("spread", 2 / 3), ("bfloat16", 1.0)):
        folder = setup.folder / name
        if name == "bfloat16":
            runs.append(run := _write_resuming(base, folder, distributed, runs[0]))
        else:
            runs.append(run := _write(base, folder, distributed if runs else alone))
        try:
            setup.require(jobs.ranks_program(base, run), name, share)
        except PartError as error:
            troubles[run.path] = str(error)
        findings += kernel_warnings(run)
    findings += judge_runs(runs, troubles)
    ended = [run.path for run in runs if _finished(run)]
    if stuck := [f"{path} finished, but {troubles[path]}" for path in ended if path in troubles]:
        findings.append(Finding("FAILED", "teardown", "\n".join(stuck)))
    elif ended:
        findings.append(Finding("ok", "teardown", f"the ranks of {len(ended)} runs ended cleanly"))
    return findings


def started(folder: Path) -> bool:
    """Whether the ranks of this part met at all."""
    return (folder / RESULT).exists()


def judge_runs(runs: list[Run], troubles: Mapping[Path, str]) -> list[Finding]:
    """Findings on the runs: the first two must agree, and any other have finite gradients."""
    findings = _compare(*runs[:2]) if all(map(_finished, runs[:2])) else []
    for run in runs:
        if not _finished(run):
            failure = run.first_failure()
            why = f"rank {failure.rank}: {failure.message}" if failure else troubles.get(run.path)
            findings.append(Finding("FAILED", "plans", f"{run.path} did not finish; {why}"))
        elif run in runs[2:]:
            metrics = run.read_metrics()
            finite = all(line["grad_norm"] is not None for line in metrics)
            first, verb = metrics[0]["step"], "are" if finite else "are not"
            text = f"from step {first} on, gradients {verb} finite"
            findings.append(Finding.of_test(finite, "bfloat16", text))
    return findings


def _write_resuming(base: Config, folder: Path, plan: Plan, earlier: Run) -> Run:
    """Goes on from `earlier` in bf16, with its export as the reference, so that files are loaded.

    Only this precision goes through flash attention.
    """
    config = replace(base, runtime=replace(base.runtime, dtype="bfloat16"))
    if not _finished(earlier):
        return _write(config, folder, plan)
    ref = replace(base.models["ref"], path=str(earlier.export / "actor"))
    train = replace(base.train, steps=base.train.steps + 2)
    run = _write(replace(config, models=base.models | {"ref": ref}, train=train), folder, plan)
    shutil.copytree(earlier.checkpoints, run.checkpoints)
    return run


def _finished(run: Run) -> bool:
    return bool((progress := run.load_progress()) and progress.state == "finished")


def _compare(*runs: Run) -> list[Finding]:
    alone, distributed = (run.read_metrics() for run in runs)
    same_text = _completions(runs[0]) == _completions(runs[1])
    one, other = (np.array([line["grad_norm"] for line in m], float) for m in (alone, distributed))
    gap = float(np.abs(one / other - 1).max())
    moved = sum(line["realloc_bytes"] for line in distributed)
    text = (
        f"one device and all devices give {'the same' if same_text else 'different'} samples "
        f"over {len(alone)} steps, and gradient norms {gap:.1e} apart"
    )
    return [
        Finding.of_test(same_text and gap <= _TOLERANCE, "plans", text),
        Finding("ok", "reallocation", f"{moved:,} bytes of weights moved")
        if moved
        else Finding("note", "reallocation", "not tested: it takes two devices"),
    ]


def _write(config: Config, folder: Path, plan: Plan) -> Run:
    run = stages.write_run(stages.check(replace(config, run_dir=str(folder))), plan, None)
    run.logs.mkdir(exist_ok=True)
    return run


def _judge_probe(result: dict[str, Any]) -> list[Finding]:
    ranks = result["ranks"]
    hosts = sorted({rank["host"] for rank in ranks})
    right, shared = (all(rank[name] for rank in ranks) for name in ("sum_is_right", "shared"))
    reduce, write = (min(rank[n] for rank in ranks) / 1e6 for n in ("reduce_rate", "write_rate"))
    network = f"an all-reduce gave the {'right' if right else 'wrong'} sum, at {reduce:,.0f} MB/s"
    files = f"ranks {'see' if shared else 'do not see'} each other's files"
    findings = [
        Finding("ok", "MPI", f"{len(ranks)} ranks on {', '.join(hosts)}; {result['library']}"),
        Finding.of_test(right, ranks[0]["backend"], network),
        Finding.of_test(shared, "storage", f"{files}, and each writes {write:,.0f} MB/s"),
    ]
    if sum(not rank["locked_out"] for rank in ranks) != 1:
        text = "file locks do not span the nodes; do not launch one run_dir twice at once"
        findings.append(Finding("note", "locks", text))
    return findings


def _completions(run: Run) -> list[str]:
    with run.samples.open(encoding="utf-8") as file:
        return [json.loads(line)["completion"] for line in file]
