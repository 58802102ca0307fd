"""The server's end of the worker processes. There are as many as are needed at once."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import Any

from conf.errors import InputError
from runtime.rewards.child import LOAD_SECONDS, kill_child, start_child
from runtime.tools.worker import MAX_PACKET

# Of a line of JSON. Workers bound their replies themselves.
MAX_LINE = 1 << 30
_RETRY_SECONDS = 0.5


class ToolError(Exception):
    """A job raised. Its text is for the model, and `trace` is for the user."""

    def __init__(self, text: str, trace: str = "") -> None:
        super().__init__(text)
        self.trace = trace or text


class WorkerLostError(ToolError):
    """A job ran out of time or took its process down. The worker must be killed."""


class ToolTimeoutError(WorkerLostError):
    """A job ran out of time."""


class ToolWorker:
    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid, self.reader, self.writer = pid, reader, writer

    async def run(self, job: str, seed: int, seconds: float, **arguments: Any) -> Any:
        """Runs a method of the `Toolbox`."""
        self.writer.write(json.dumps([job, seed % 2**32, arguments]).encode() + b"\n")
        try:
            async with asyncio.timeout(seconds):
                reply = json.loads(await self.reader.readline())
        except TimeoutError:
            raise ToolTimeoutError(f"The tool timed out after {seconds:g} s.") from None
        except (ValueError, ConnectionError):
            raise WorkerLostError("The tool's process died.") from None
        if "error" in reply:
            raise ToolError(reply["error"], reply["trace"])
        return reply["result"]


class ToolPool:
    def __init__(self, toolbox: dict[str, Any]) -> None:
        """`toolbox` has the `Toolbox`'s arguments."""
        self._toolbox, self._forking = toolbox, asyncio.Lock()
        self._idle: list[ToolWorker] = []
        self._alive: set[ToolWorker] = set()
        self._process: subprocess.Popen[bytes] | None = None

    async def load(self) -> None:
        """Starts the fork server, and waits for it to import the user's files."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = start_child("runtime.tools.worker", theirs.fileno())
        self._socket.send(json.dumps(self._toolbox).encode())
        self._socket.setblocking(False)
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                packet = await asyncio.get_running_loop().sock_recv(self._socket, MAX_PACKET)
            error = json.loads(packet).get("error")
        except (TimeoutError, ValueError, ConnectionError):
            error = "their import hangs, or ends its process."
        if error:
            raise InputError(f"The tools cannot be loaded: {error}")
        self._socket.setblocking(True)

    async def take(self) -> ToolWorker:
        """An idle worker, or a new one. One is forked at a time, so that quick calls need few."""
        if worker := self._take_idle():
            return worker
        async with self._forking:
            # Environments that hold all processes may themselves be waiting for this one.
            deadline = time.monotonic() + LOAD_SECONDS
            while not (worker := self._take_idle() or await self._fork()):
                await asyncio.sleep(_RETRY_SECONDS)
                assert self._process
                if self._process.poll() is not None:
                    await self.load()
                elif not self._alive or time.monotonic() > deadline:
                    raise InputError(
                        "No process can be started for the tools. Lower generation.tool_workers, "
                        "or raise the limit on processes (ulimit -u)."
                    )
            return worker

    def give_back(self, worker: ToolWorker) -> None:
        self._idle.append(worker)

    def kill(self, worker: ToolWorker) -> None:
        self._alive.discard(worker)
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.writer.close()
        with suppress(ConnectionError):
            self._socket.send(b"%d" % worker.pid)

    def close(self) -> None:
        for worker in list(self._alive):
            self.kill(worker)
        if self._process:
            kill_child(self._process)

    def _take_idle(self) -> ToolWorker | None:
        while self._idle and self._idle[-1].reader.at_eof():
            self.kill(self._idle.pop())
        return self._idle.pop() if self._idle else None

    async def _fork(self) -> ToolWorker | None:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [b"fork"], [theirs.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_LINE)
        with suppress(ValueError, ConnectionError, TimeoutError):
            async with asyncio.timeout(LOAD_SECONDS):
                self._alive.add(worker := ToolWorker(int(await reader.readline()), reader, writer))
                return worker
        writer.close()
        return None
