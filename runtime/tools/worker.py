"""A fork server that imports the user's tools once, and the workers that it forks to run them.

A new worker so takes milliseconds. Each leads a process group, which is killed as a whole. All that
it needs of Reshard is imported at the start, as a user's file may then take our packages' names.
"""

import json
import os
import signal
import socket
from contextlib import suppress

from runtime.rewards.child import (
    describe_error,
    handle_stop_signals,
    outlast_stop_signals,
    seed_generators,
)
from runtime.rewards.forks import ending_children
from runtime.rewards.imports import release_our_names
from runtime.tools.toolbox import Toolbox

# Of a packet to or from the fork server.
MAX_PACKET = 1 << 17
_MAX_ERROR = 2000


def main(descriptor: int) -> None:
    """The first packet has the `Toolbox`'s arguments. Later ones bring a new worker's socket, or
    the pid of one that was killed. It waits for no other, so their pids are never reused."""
    outlast_stop_signals()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    parent = socket.socket(fileno=descriptor)
    os.register_at_fork(after_in_child=parent.close)
    release_our_names()
    try:
        seed_generators(0)
        with ending_children():
            toolbox = Toolbox(**json.loads(parent.recv(MAX_PACKET)))
    except BaseException as error:
        parent.send(json.dumps({"error": describe_error(error)}).encode())
        return
    workers: set[int] = set()
    with suppress(ConnectionError):
        parent.send(b"{}")
        while (packet := socket.recv_fds(parent, MAX_PACKET, 1))[0]:
            if packet[1]:
                workers |= _fork(toolbox, packet[1][0])
            elif (pid := int(packet[0])) in workers:
                workers.remove(pid)
                os.waitpid(pid, 0)
    for pid in workers:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)  # With whatever the user's import has started.


def _fork(toolbox: Toolbox, descriptor: int) -> set[int]:
    """The new worker's pid, or none if the system allows no more processes."""
    with socket.socket(fileno=descriptor) as server, suppress(BlockingIOError):
        with ending_children():
            if not (pid := os.fork()):
                _work(toolbox, server)
        return {pid}
    return set()


def _work(toolbox: Toolbox, server: socket.socket) -> None:
    os.setpgid(0, 0)
    handle_stop_signals(lambda *_: None)
    server.set_inheritable(False)
    # A tool's own child must neither answer nor keep the socket open once the worker has died.
    os.register_at_fork(after_in_child=server.close)
    with suppress(ConnectionError):
        server.sendall(b"%d\n" % os.getpid())
        for line in open(server.fileno(), "rb", closefd=False):  # noqa: SIM115
            job, seed, arguments = json.loads(line)
            try:
                seed_generators(seed)
                with ending_children():
                    reply = {"result": getattr(toolbox, job)(**arguments)}
            except BaseException as error:  # Also sys.exit, and the alarms of some time limits.
                text = str(error)[:_MAX_ERROR].encode(errors="replace").decode()
                reply = {"error": text, "trace": describe_error(error)}
            signal.alarm(0)  # One that a tool left pending would hit the next call.
            server.sendall(json.dumps(reply).encode() + b"\n")
