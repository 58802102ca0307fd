"""Ends a rank that cannot go on. Its launcher then ends the others."""

import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from conf.errors import InputError
from runtime.control.watchdog import HangError
from runtime.folder import Failure, RunFolder
from runtime.rewards.pool import RewardError

# What gloo, NCCL and the rendezvous store say when the other end has gone.
_LOST_PEER = re.compile(
    r"connection (closed|reset|refused)|broken pipe|gloo/transport|remote process exit|"
    r"ncclRemoteError|failed to recv",
    re.IGNORECASE,
)
_FIRST_FAILURE = threading.Lock()


def give_up(folder: RunFolder, rank: int, error: BaseException) -> NoReturn:
    """From any thread, at once: the others may be blocked in a collective for good."""
    _FIRST_FAILURE.acquire()
    failure = describe(rank, error)
    with suppress(OSError):
        print(
            f"{failure.traceback}rank {failure.rank}: {failure.message}",
            file=sys.stderr,
            flush=True,
        )
        sys.stdout.flush()
    with suppress(OSError):
        folder.save_failure(failure)
    os._exit(1)


def describe(rank: int, error: BaseException) -> Failure:
    if isinstance(error, HangError):
        return error.failure
    if isinstance(error, InputError | RewardError):
        return Failure(kind="error", rank=rank, message=str(error))
    from_mpi = type(error).__module__.startswith("mpi4py")
    lost = from_mpi or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
    return Failure(
        kind="lost_peer" if lost else "error",
        rank=rank,
        message=f"{type(error).__name__}: {error}",
        traceback="".join(traceback.format_exception(error)),
    )
