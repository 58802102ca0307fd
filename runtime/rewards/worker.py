"""A process that calls reward functions for its parent, and talks JSON over a socket.

Functions run on the main thread, so SIGALRM is theirs to use. All that it needs of Reshard is
imported at the start, as a user's file may then take the names of our packages for its own.
"""

import json
import os
import signal
from multiprocessing.connection import Connection
from typing import Any

from runtime.rewards.child import (
    describe_error,
    handle_stop_signals,
    outlast_stop_signals,
    seed_generators,
)
from runtime.rewards.forks import ending_children
from runtime.rewards.function import Function
from runtime.rewards.imports import release_our_names


def main(descriptor: int) -> None:
    outlast_stop_signals()
    _die_with_parent(descriptor)
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    # A forked child must neither answer nor keep the socket open once the worker has died.
    os.register_at_fork(after_in_child=parent.close)
    release_our_names()
    functions: list[Function] = []
    while True:
        try:
            request = json.loads(parent.recv_bytes())
        except (EOFError, OSError):
            return
        try:
            with ending_children():
                reply = {"result": _serve(request, functions)}
        except BaseException as error:  # Also sys.exit, and the alarms of some time limits.
            reply = {"error": describe_error(error)}
        signal.alarm(0)  # One that a function left pending would hit the next sample.
        parent.send_bytes(json.dumps({"id": request["id"], **reply}).encode())


def _serve(request: dict[str, Any], functions: list[Function]) -> Any:
    seed_generators(request["seed"])
    if "load" in request:
        functions.append(function := Function(**request["load"]))
        return {
            name: getattr(function, name) for name in ("form", "required", "optional", "takes_all")
        }
    return functions[request["function"]](request["samples"], request["state"])


def _die_with_parent(descriptor: int) -> None:
    """A guard waits for the end of stdin, which only the parent holds, and then kills the process
    group. That works however the parent died, and while a function is stuck in C code."""
    if os.fork() == 0:
        handle_stop_signals(signal.SIG_IGN)
        os.close(descriptor)
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
