"""Runs a command in a child process, and returns what it prints with `json=true`.

A launch handles signals, uses Hydra's global state and remembers Slurm's answers. In a process of
its own, it neither disturbs the caller nor depends on an earlier call, and any thread may call it.
"""

import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

from conf.errors import InputError
from slurm.environment import checkout_path, python_module


def call_command(command: str, arguments: list[str]) -> dict[str, Any]:
    """The command's summary. Its other output goes to `sys.stderr`, which a notebook shows."""
    with (
        TemporaryFile() as reply_file,
        subprocess.Popen(
            python_module(__name__, command, reply_file.fileno()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[reply_file.fileno()],
            env=os.environ | checkout_path(),
            text=True,
            errors="replace",
            # So that Ctrl-C reaches it once, through us. A second one ends a run unsaved.
            start_new_session=True,
        ) as child,
    ):
        print(json.dumps(arguments), file=child.stdin, flush=True)
        _relay_output(child)
        reply_file.seek(0)
        text = reply_file.read()
    if not text:
        raise RuntimeError(f"toolkit.{command} crashed with exit status {child.returncode}.")
    reply = json.loads(text)
    if "error" in reply:
        raise InputError(reply["error"])
    return reply["summary"]


def _relay_output(child: subprocess.Popen[str]) -> None:
    """Waits for the child. An interrupt is passed on, and raised once the run has been saved."""
    interrupted = False
    while child.returncode is None:
        try:
            for line in child.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
            child.wait()
        except KeyboardInterrupt:
            interrupted = True
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt


def _answer(command: str) -> dict[str, Any]:
    arguments = json.loads(sys.stdin.readline())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The caller may ignore it.
    Thread(target=_stop_with_caller, daemon=True).start()
    try:
        with redirect_stdout(io.StringIO()) as printed:
            import_module(f"toolkit.{command}").main([*arguments, "json=true"])
    except InputError as error:
        return {"error": str(error)}
    return {"summary": json.loads(printed.getvalue().splitlines()[-1])}


def _stop_with_caller() -> None:
    """The pipe closes if the caller dies, as a restarted notebook does. A local run then saves."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGINT)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), open(int(sys.argv[2]), "w") as file:
        json.dump(_answer(sys.argv[1]), file)
