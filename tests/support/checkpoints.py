"""Runs with all that a launch writes, on the pool of ranks, to export and to fork."""

import os

from conf.compose import compose
from runtime.checkpoint.manifest import published, step_of
from search.plan.plan import Plan
from tests.support.models import save_tiny
from tests.support.runs import Finished, at, serve_recorded
from toolkit.lifecycle import stages
from toolkit.lifecycle.resume import check_resume
from toolkit.run_folder.run import Run

EVERY_STEP = {"checkpoint.every_steps": 1, "checkpoint.keep": 9}


def ppo_keys(folder):
    """PPO with tied embeddings, a critic, a moving reference and a state."""
    (folder / "rows.txt").write_text("\n".join("abcdefghij"))
    return {
        "models.actor.path": save_tiny(folder / "actor", tie_word_embeddings=True),
        "data.path": folder / "rows.txt",
        "reward.fn": "letters",
        "train.batch_size": 4,
        "generation.max_new_tokens": 6,
        "generation.samples_per_prompt": 2,
        "train.steps": 6,
        "train.lr": 1e-3,
        "train.eps": 1e-3,
        "train.ref_ema": 0.1,
        "algorithm.kl_target": 0.5,
        "algorithm.kl_horizon": 16,
    }


def overrides(keys):
    return [f"{key}={value}" for key, value in keys.items() if value is not None]


def write(path, keys, plan=None):
    """As a launch leaves a folder for its job. `plan` is as in `runs.prepare`."""
    plan = {"rest": at(), **(plan or {})}
    devices = max(placement.layout.devices.stop for placement in plan.values())
    keys = {**keys, "run_dir": path, "cluster.devices_per_node": devices, "cluster.threads": 1}
    checked = stages.check(compose(overrides(keys)))
    check_resume(Run(path), checked)
    calls = {name: plan.get(name, plan["rest"]) for name in checked.graph.placed}
    return stages.write_run(checked, Plan(calls=calls), None), devices


def serve(ranks, run, devices):
    ranks.run(devices, serve_recorded, run.path, dict(os.environ), False)
    return Finished(run)


def trained(ranks, path, keys, plan=None):
    return serve(ranks, *write(path, keys, plan))


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def kept(run):
    return sorted(map(step_of, published(run.folder.checkpoints)))
