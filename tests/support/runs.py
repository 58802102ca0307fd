"""Whole runs on the pool of ranks, with a plan written by hand and no planner."""

import json
import os
from dataclasses import replace
from threading import Event
from unittest.mock import patch

import pytest

from conf.compose import compose
from runtime.checkpoint.manifest import published
from runtime.folder import RunFolder
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from tests.support import traffic
from toolkit.inputs.check import check_inputs


def at(first_device=0, dp=1, tp=1, pp=1, ep=1, **settings):
    layout = Layout(first_device=first_device, dp=dp, tp=tp, pp=pp, ep=ep)
    return Placement(layout=layout, **settings)


def prepare(path, keys, plan=None, config_dirs=()):
    """`plan` maps calls to placements; `rest` places all others, by default on device 0."""
    plan = {"rest": at(), **(plan or {})}
    checked = check_inputs(compose([f"{key}={value}" for key, value in keys.items()], config_dirs))
    calls = {name: plan.get(name, plan["rest"]) for name in checked.graph.placed}
    devices = max(placement.layout.devices.stop for placement in calls.values())
    cluster = checked.config.cluster
    cluster = replace(cluster, devices_per_node=-(-devices // cluster.nodes), threads=1)
    folder = RunFolder(path)
    replace(checked.config, cluster=cluster).save(folder.config)
    Plan(calls=calls, order=plan.get("order", ())).save(folder.plan)
    folder.save_inputs(checked.inputs)
    return folder, cluster.devices


def train(ranks, path, keys, plan=None, config_dirs=(), like_nccl=False):
    """Every run also has its buffers poisoned, and its traffic held to NCCL's rules."""
    folder, devices = prepare(path, {"runtime.poison": True, **keys}, plan, config_dirs)
    logs = ranks.run(devices, serve_recorded, folder.path, dict(os.environ), like_nccl)
    traffic.check(logs)
    return Finished(folder)


def serve_recorded(mpi, path, environment, like_nccl):
    from runtime.distributed import network
    from runtime.main import serve

    os.environ["XDG_CACHE_HOME"] = environment["XDG_CACHE_HOME"]
    group = network.Group
    # Gloo also has the collectives that a CUDA run uses for its gradients.
    chosen = (lambda *fields: group(*fields[:3])) if like_nccl else group
    with traffic.recording() as log, patch.object(network, "Group", chosen):
        serve(RunFolder(path), mpi, Event())
    return log


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Finished:
    def __init__(self, folder):
        self.folder = folder
        self.metrics, self.samples = lines(folder.metrics), lines(folder.samples)
        self.evaluations = lines(folder.evaluations)

    def column(self, name):
        return [line[name] for line in self.metrics]

    def saved(self, model, kind="weight", step=None):
        """From a checkpoint, as transformers shapes them. With beta1=0, exp_avg is the gradient."""
        from conf.schema import Config
        from runtime.checkpoint.contents import CheckpointReader
        from runtime.context import RunContext
        from search.plan.shards import shard

        checkpoints = self.folder.checkpoints
        source = CheckpointReader(
            checkpoints / f"step-{step}" if step else published(checkpoints)[0]
        )
        tensors = {}
        spec = RunContext.open(self.folder, Config.load(self.folder.config)).specs[model]
        for piece in (piece for piece in shard(spec) if piece.param.trainable):
            tensor = source.source(model, kind).read(piece, 0, piece.size).view(piece.shape).clone()
            tensors[piece.name] = tensor.t() if piece.transposed else tensor
        return tensors


def difference(ours, theirs):
    """The largest error in any tensor, relative to the largest value in all."""
    assert ours.keys() == theirs.keys()
    ours, theirs = ({name: t.detach() for name, t in each.items()} for each in (ours, theirs))
    scale = max(float(tensor.abs().max()) for tensor in theirs.values())
    assert scale > 0
    return (
        max(float((ours[name] - theirs[name]).abs().max().nan_to_num(scale)) for name in ours)
        / scale
    )


def assert_same_result(run, expected, models, weights=1e-5, steps=(2, 3)):
    """Samples, metrics, last weights, and the gradients in the checkpoints of `steps`."""

    def text(samples):
        return [(each["step"], each["prompt"], each["completion"]) for each in samples]

    assert text(run.samples) == text(expected.samples)
    logged = {name for name, value in expected.metrics[0].items() if value is not None}
    for name in {"loss", "grad_norm", "reward", "kl", "entropy"} & logged:
        assert run.column(name) == pytest.approx(expected.column(name), rel=1e-4, abs=1e-5), name
    for model in models:
        for step in steps:
            ours, theirs = (each.saved(model, "exp_avg", step) for each in (run, expected))
            assert difference(ours, theirs) < 1e-4
        assert difference(run.saved(model), expected.saved(model)) < weights
