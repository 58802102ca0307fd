"""One rank of a training job: `python -P -m runtime.main RUN_DIR`, under mpiexec or srun."""

import faulthandler
import signal
import sys
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from conf.files import write_document
from conf.log import log, log_as_rank
from conf.schema import Config
from runtime import bootstrap
from runtime.context import RunContext
from runtime.control.failure import abort
from runtime.event_loop import EventLoop
from runtime.folder import RunFolder
from runtime.transport.mpi import Transport
from runtime.transport.mpi_world import open_mpi
from runtime.worker.lanes import Lanes
from runtime.worker.sample_store import SampleStore
from search.plan.kernels import differences


def serve(folder: RunFolder, mpi: Any, signalled: Event) -> None:
    """Take part in the run until it has finished or stopped."""
    config = Config.load(folder.config)
    # Until the ranks can watch each other.
    faulthandler.dump_traceback_later(config.watchdog.least_seconds + 600, exit=True)
    world = bootstrap.start(config, mpi)
    run, transport = RunContext.open(folder, config), Transport(world.mpi)
    _choose_kernels(run, world)

    from runtime.worker.worker import Worker  # Loads torch, which the bootstrap has set up.

    store = SampleStore(transport)
    worker = Worker(run, world.network, store, transport)
    lanes = Lanes(worker, transport, partial(abort, folder, world.rank))
    world.barrier()  # Silence counts from here.
    EventLoop(run, transport, store, lanes, signalled).run()
    world.barrier()
    world.close()


def _choose_kernels(run: RunContext, world: bootstrap.World) -> None:
    """Checks the kernels on the shards that the plan gives this rank, and reports the choice."""
    from runtime.kernel_check.choice import choose_kernels

    calls, rank, priced = run.graph.calls, world.rank, run.plan.predicted.kernels
    shards = dict.fromkeys(
        (run.specs[calls[name].model or ""], layout.tp, layout.coordinate(rank).tp_rank)
        for name, placement in run.plan.calls.items()
        if rank in (layout := placement.layout).devices
    )
    choice = choose_kernels(world.device, shards, world.all_gather, priced)
    if changed := differences(choice.kernels, priced):
        choice.warnings.append(
            f"the prediction does not hold, as the plan was priced with other kernels: {changed}."
        )
    if rank == 0:
        write_document(run.folder.kernels, vars(choice))
        for warning in choice.warnings:
            log.warning(warning)


def main() -> None:
    folder, signalled = RunFolder(Path(sys.argv[1])), Event()
    for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT):
        signal.signal(number, lambda *_: signalled.set())
    faulthandler.enable()
    mpi = open_mpi()
    log_as_rank(mpi.Get_rank())
    try:
        serve(folder, mpi, signalled)
    except BaseException as error:
        abort(folder, mpi.Get_rank(), error)
    bootstrap.leave()


if __name__ == "__main__":
    main()
