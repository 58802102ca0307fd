"""A rank's end of its tool server."""

import json
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from conf.errors import InputError
from runtime.rewards.child import kill_child, start_child
from runtime.tools.messages import ServerSettings, TurnReply, TurnRequest

# For the server to kill its workers.
_CLOSE_SECONDS = 5.0


class ToolClient:
    """The server loads while the caller loads its models. It is for one thread at a time."""

    def __init__(self, settings: ServerSettings, on_beat: Callable[[], None] = lambda: None):
        """`on_beat` hears every second that tools are at work, within their time limits."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = start_child("runtime.tools.server", theirs.fileno())
        self._on_beat, self._received = on_beat, bytearray()
        self._replies: list[TurnReply] = []
        self._description: dict[str, Any] | None = None
        self._send(asdict(settings))

    def describe(self) -> dict[str, Any]:
        """Waits for the tools to load. Gives their `schemas`, and if the environment `rewards`."""
        while self._description is None:
            self._receive(None)
        return self._description

    def submit(self, request: TurnRequest) -> None:
        self._send(vars(request))

    def collect(self, seconds: float = 0.0, *, count: int = 0) -> list[TurnReply]:
        """The replies that have come. It waits for `count` of them, or else `seconds` for news."""
        waited = self._receive(seconds)
        while waited or len(self._replies) < count:
            waited = self._receive(None if len(self._replies) < count else 0.0)
        replies, self._replies = self._replies, []
        return replies

    def close(self) -> None:
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        kill_child(self._process)

    def _send(self, body: dict[str, Any]) -> None:
        self._socket.settimeout(None)
        with suppress(ConnectionError):  # The server died, and `_receive` says so.
            self._socket.sendall(json.dumps(body).encode() + b"\n")

    def _receive(self, seconds: float | None) -> bool:
        """Whether anything came in that time."""
        self._socket.settimeout(seconds)
        try:
            data = self._socket.recv(1 << 20)
        except (BlockingIOError, TimeoutError):
            return False
        except ConnectionError:
            data = b""
        if not data:
            raise RuntimeError("The process that serves the tools has died.")
        *lines, self._received = (self._received + data).split(b"\n")
        for kind, body in map(json.loads, lines):
            match kind:
                case "reply":
                    self._replies.append(TurnReply(**body))
                case "ready":
                    self._description = body
                case "beat":
                    self._on_beat()
                case "refusal":
                    raise InputError(body)
                case "crash":
                    raise RuntimeError(f"The process that serves the tools has failed: {body}")
        return True
