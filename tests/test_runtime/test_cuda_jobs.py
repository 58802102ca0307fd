"""Whole jobs on the CUDA device's code, over a fake driver and gloo."""

import os
import time
from threading import Event
from unittest import mock

import pytest

from conf.compose import compose
from profiler.request import ProfileRequest
from runtime.folder import RunFolder
from search.costs.profile import Profile, layer_key
from search.plan.model.reading import read_spec
from tests.support.models import TINY
from tests.support.runs import Finished, at, difference, prepare, train

ON_CUDA = {"cluster.device": "cuda", "runtime.dtype": "float32", "runtime.kernels": "torch"}


def serve_on_fake_cuda(mpi, path, cache):
    """The driver's log, with a mark for each generate call."""
    from runtime import main
    from runtime.worker import generate_calls
    from tests.support.fake_cuda import install_fake

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {**os.environ, "XDG_CACHE_HOME": cache})
        log, generate = install_fake(patch).log, generate_calls.generate
        patch.setattr(
            generate_calls, "generate", lambda *a, **k: log.append(("call",)) or generate(*a, **k)
        )
        main.serve(RunFolder(path), mpi, Event())
    return [name for name, *_ in log if name in ("call", "capture", "reset")]


def test_a_run_that_reallocates_and_offloads_captures_only_in_its_first_step(ranks, tmp_path):
    keys = {"train.steps": 3, "generation.max_new_tokens": 6, "runtime.poison": True}
    plan = {"actor_gen": at(dp=2), "rest": at(pp=2, offload=True)}
    folder, devices = prepare(tmp_path / "cuda", keys | ON_CUDA, plan)
    logs = ranks.run(devices, serve_on_fake_cuda, folder.path, os.environ["XDG_CACHE_HOME"])
    assert logs == [["call", "capture", "call", "call", "reset"]] * 2
    ours, theirs = Finished(folder), train(ranks, tmp_path / "cpu", keys)
    assert ours.samples == theirs.samples
    assert difference(ours.saved("critic"), theirs.saved("critic")) < 1e-4


def test_graphs_stay_valid_while_the_next_weights_arrive_in_a_second_copy(ranks, tmp_path):
    keys = {"algorithm": "grpo", "train.steps": 4, "train.batch_size": 2, "train.lr": 0.01}
    keys |= {"generation.max_new_tokens": 6, "generation.lag": 1, "runtime.poison": True}
    plan = {"actor_gen": at(1, prefetch=1, cache_tokens=64)}
    folder, devices = prepare(tmp_path / "cuda", keys | ON_CUDA, plan)
    cache = os.environ["XDG_CACHE_HOME"]
    _, log = ranks.run(devices, serve_with_slow_rounds, folder.path, cache)
    assert log.count("second copy") >= 1
    calls = [n for n, name in enumerate(log) if name == "call"]
    assert len(calls) >= 4 and "capture" not in log[calls[1] :]
    ours, theirs = Finished(folder), train(ranks, tmp_path / "cpu", keys)
    assert ours.samples == theirs.samples
    assert difference(ours.saved("actor"), theirs.saved("actor")) < 1e-3


def serve_with_slow_rounds(mpi, path, cache):
    """A round's weights are freed only once the next have arrived, if those come within 1 s."""
    from runtime.worker.model_registry import ModelRegistry

    free, doubled = ModelRegistry.free_copy, []

    def free_late(models, *copy):
        deadline = time.monotonic() + 1
        while not models._next_copies and time.monotonic() < deadline:
            time.sleep(0.01)
        doubled.extend(["second copy"] * len(models._next_copies))
        free(models, *copy)

    with mock.patch.object(ModelRegistry, "free_copy", free_late):
        return serve_on_fake_cuda(mpi, path, cache) + doubled


def profile_on_fake_cuda(mpi, request):
    from profiler import copies, grid, main
    from runtime import bootstrap
    from tests.support.fake_cuda import install_fake

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))
        patch.setattr(bootstrap, "open_mpi", lambda: mpi)
        # A CPU does the work, so there is less of it.
        patch.setitem(copies._COPIED_ELEMENTS, "cpu", 1 << 16)
        patch.setitem(grid._MAX_TOKENS, "cuda", 64)
        for name, value in {"_TOKENS": (4, 16, 64), "_SEQUENCES": (1, 2, 4), "_REPLAYS": 2}.items():
            patch.setattr(grid, name, value)
        log = install_fake(patch).log
        main.serve(request)
    return log


def test_the_profiler_measures_decoding_from_graphs(ranks, tmp_path):
    config = compose([f"{key}={value}" for key, value in ON_CUDA.items()])
    spec, target = read_spec(TINY), tmp_path / "profile.json"
    [log] = ranks.run(
        1, profile_on_fake_cuda, ProfileRequest(config=config, specs=[spec], target=target)
    )
    profile = Profile.load(target)
    [costs] = profile.layers[layer_key(spec, spec.layers[0])]
    assert ("capture",) in log and min(costs.decode.values) > 0
    assert profile.overheads.mapping_seconds > 0 and set(profile.kernels.values()) == {"torch"}
