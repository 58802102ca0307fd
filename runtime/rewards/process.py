"""The parent's end of one reward worker."""

import json
import signal
from contextlib import suppress
from dataclasses import asdict
from multiprocessing import Pipe
from pathlib import Path
from threading import RLock
from typing import Any

from conf.errors import InputError
from conf.sections import Reward
from runtime.rewards.child import LOAD_SECONDS, kill_child, start_child
from runtime.rewards.specs import RewardSpec


class RewardError(InputError):
    """A reward function failed. The message says how, and on which sample."""


class CallError(Exception):
    """One call raised, ran out of time or took its process down."""


class CallTimeoutError(CallError):
    """One call ran out of time."""


def by_process(specs: list[RewardSpec]) -> list[list[RewardSpec]]:
    """The functions that share a worker. Two folders may each have their own `utils.py`."""
    groups: dict[Path | None, list[RewardSpec]] = {}
    for spec in dict.fromkeys(specs):
        folder = Path(spec.source).parent if spec.kind == "file" else None
        groups.setdefault(folder, []).append(spec)
    return list(groups.values())


class RewardWorker:
    """A child process that runs reward functions. It is restarted after a time-out or crash."""

    def __init__(self, specs: list[RewardSpec], settings: Reward, seed: int) -> None:
        self._specs, self._seed = specs, seed
        self._reads_prompt, self._kwargs = settings.classifier_reads_prompt, settings.kwargs
        # Another thread may close it during a call, and no process must start after that.
        self._closed, self._lock = False, RLock()
        self._start()

    def signatures(self) -> dict[RewardSpec, dict[str, Any]]:
        """Wait for the functions to load, and give each one's `form` and parameters."""
        with self._lock:
            if self._closed:
                raise RewardError("The reward workers were stopped.")
            if self._process.poll() is not None:
                self._kill()
                self._start()
        for spec in self._specs[len(self._signatures) :]:
            try:
                self._signatures[spec] = self._receive(LOAD_SECONDS)
            except CallError as error:
                self._kill()
                raise RewardError(f"reward.fn={spec} cannot be loaded: {error}") from None
        return self._signatures

    def call(
        self, spec: RewardSpec, samples: list[Any], state: dict[str, Any], seed: int, seconds: float
    ) -> Any:
        self.signatures()
        function = self._specs.index(spec)
        self._send({"function": function, "samples": samples, "state": state, "seed": seed})
        return self._receive(seconds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()

    def _start(self) -> None:
        self._signatures: dict[RewardSpec, dict[str, Any]] = {}
        self._sent = self._answered = 0
        self._connection, theirs = Pipe()
        with theirs:
            self._process = start_child("runtime.rewards.worker", theirs.fileno())
        for spec in self._specs:
            kwargs = self._kwargs if spec.takes_kwargs else {}
            load = {**asdict(spec), "reads_prompt": self._reads_prompt, "kwargs": kwargs}
            self._send({"load": load, "seed": self._seed})

    def _send(self, request: dict[str, Any]) -> None:
        self._sent += 1
        with suppress(OSError):  # The worker died, and `_receive` says how.
            self._connection.send_bytes(json.dumps({"id": self._sent, **request}).encode())

    def _receive(self, seconds: float) -> Any:
        try:
            if not self._connection.poll(seconds):
                self._kill()
                raise CallTimeoutError(
                    f"it timed out after {seconds:g} s (reward.timeout_seconds)."
                )
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._kill()
            code = self._process.returncode
            how = f"exit status {code}" if code >= 0 else signal.strsignal(-code)
            raise CallError(f"its process died ({how}).") from None
        self._answered += 1
        if reply["id"] != self._answered:
            self._kill()
            raise CallError("its process answered another request.")
        if "error" in reply:
            raise CallError(reply["error"])
        return reply["result"]

    def _kill(self) -> None:
        """Kills the worker's process group. Its guard does that if the worker is gone."""
        with self._lock:
            kill_child(self._process)
