"""What the processes that run a user's code share: reward workers, and those of tools."""

import contextlib
import logging
import os
import random
import signal
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path
from typing import Any

# Importing torch from a cold parallel file system can take minutes.
LOAD_SECONDS = 600.0

# The child imports this very copy of the package, whether or not it is installed.
_ROOT = str(Path(__file__).parents[2])
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from {} import main; "
    "del sys.path[0]; main(int(sys.argv.pop()))"
)
_OUR_FRAMES = (
    *(f"{_ROOT}/runtime/rewards", f"{_ROOT}/runtime/tools", "<frozen", contextlib.__file__),
    str(Path(contextlib.__file__).with_name("asyncio")),
)

# With these, a library in the child would take itself for a rank of the job.
_RANK_PREFIXES = (
    *("PMI_", "PMIX_", "OMPI_", "OPAL_", "ORTE_", "PRTE_", "MPI_", "MPICH_", "MPIR_", "I_MPI_"),
    *("HYDRA_", "HYDI_", "MV2_", "PALS_", "SLURM_PMI", "SLURM_MPI", "SLURM_STEP", "SLURM_PROCID"),
)
_RANK_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def start_child(module: str, descriptor: int) -> subprocess.Popen[bytes]:
    """Runs `module.main(descriptor)` in a process group of its own."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_RANK_PREFIXES) and name not in _RANK_NAMES
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _PROGRAM.format(module), _ROOT, str(descriptor)],
        stdin=subprocess.PIPE,
        stdout=2,  # A function's prints go to the log, and never into JSON on stdout.
        pass_fds=[descriptor],
        env={"PYTHONHASHSEED": "0", **environment},
        start_new_session=True,
    )


def kill_child(process: subprocess.Popen[bytes]) -> None:
    """Kills its process group, and waits for it."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    if process.stdin:
        process.stdin.close()


def handle_stop_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, handler)


def outlast_stop_signals() -> None:
    """Slurm sends these to all, and the job needs its children to end its step. A fork may stop."""
    handle_stop_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_stop_signals(signal.SIG_DFL))


def seed_generators(seed: int) -> None:
    """So that a function gives the same in any process, and after a resume."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


@cache
def event_loop() -> Any:
    """One loop for all calls, as a function's HTTP client is bound to the first it used."""
    import asyncio

    return asyncio.new_event_loop()


def do_without_torch() -> None:
    """transformers then takes torch for absent, and starts in a quarter of the time."""
    if "transformers" not in sys.modules:  # Or it has seen torch, and will import it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.getLogger("transformers").addFilter(lambda each: "PyTorch was" not in str(each.msg))


def describe_error(error: BaseException) -> str:
    """The error, with the frames of the user's code."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(_OUR_FRAMES)]
    lines = [*report.format_exception_only(), *traceback.format_list(frames[-6:])]
    return "".join(lines).rstrip()[:4000]
