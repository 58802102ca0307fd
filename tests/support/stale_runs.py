"""Whole runs whose ranks dawdle or ask for a stop, and that keep every answer that they store."""

import os
import random
import time
from itertools import count
from threading import Event
from unittest.mock import patch

from runtime.folder import RunFolder
from tests.support import traffic
from tests.support.runs import Finished, prepare


def train_watched(ranks, path, keys, plan=None, config_dirs=(), **disturbances):
    """A run, whose `answers` are tokens and log-probs by step, call and sample."""
    folder, devices = prepare(path, {"runtime.poison": True, **keys}, plan, config_dirs)
    cache = os.environ["XDG_CACHE_HOME"]
    logs, stored = zip(*ranks.run(devices, serve, folder.path, cache, disturbances), strict=True)
    traffic.check(logs)
    run = Finished(folder)
    versions = sorted((each for own in stored for each in own), key=lambda each: len(each[1][0]))
    run.answers = dict(versions)
    return run


def serve(mpi, path, cache, disturbances):
    """`delays` seeds pauses around each action. Rank 0 asks for a stop at its action `stop_at`.
    The round of step `held_round` waits until the next step's weights have arrived.
    """
    from runtime import main
    from runtime.worker.rollout_store import RolloutStore
    from runtime.worker.worker import Worker

    os.environ["XDG_CACHE_HOME"] = cache
    delays, stop_at, held = map(disturbances.get, ("delays", "stop_at", "held_round"))
    stored, stop, arrived, actions = [], Event(), Event(), count()
    chance = random.Random(f"{delays} {mpi.Get_rank()}")
    put, perform = RolloutStore.put, Worker.perform

    def noting(self, key, answers):
        for sample, tokens in answers["tokens"].items():
            stored.append(((*key, sample), (tokens.tolist(), answers["logprobs"][sample].tolist())))
        return put(self, key, answers)

    def dawdle():
        if delays is not None and chance.random() < 0.2:
            time.sleep(chance.uniform(0, 0.08))

    def dawdling(self, job, arguments):
        if job == "action" and mpi.Get_rank() == 0 and next(actions) == stop_at:
            stop.set()
        action = arguments.get("action"), arguments.get("step")
        if action == ("actor_gen", held):
            assert arrived.wait(60), "training, or the reallocation, waits for the round"
        dawdle()
        reply = perform(self, job, arguments)
        if held and action == ("reallocate actor_gen", held + 1):
            arrived.set()
        dawdle()
        return reply

    with (
        traffic.recording() as log,
        patch.object(RolloutStore, "put", noting),
        patch.object(Worker, "perform", dawdling),
    ):
        main.serve(RunFolder(path), mpi, stop)
    return log, stored
