"""One rank of a profiling job: `python -P -m profiler.main REQUEST.json`, under mpiexec or srun."""

import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conf.errors import InputError
from profiler.request import Request
from runtime import bootstrap
from runtime.control.post import Post
from search.costs.profile import Profile


def serve(request: Request) -> None:
    world = bootstrap.start(request.config)

    from profiler.measure import Profiler  # Loads torch, which the bootstrap has set up.

    def say(text: str) -> None:
        if world.rank == 0:
            print(text, flush=True)

    def measure() -> Profile:
        with world.device.enter_thread():
            return Profiler(request, world.network, say, one_host=world.one_host).measure()

    # As in a run, a second thread computes while this one polls for messages.
    post, measuring = Post(world.mpi), ThreadPoolExecutor(1).submit(measure)
    while not measuring.done():
        list(post.receive())
        post.sleep(computing=True)
    profile = measuring.result()
    if world.rank == 0:
        _add_to(request.target, profile)
    bootstrap.share(world.mpi, None)
    world.close()


def _add_to(path: Path, profile: Profile) -> None:
    with suppress(InputError):
        earlier = Profile.load(path)
        layers, notes = earlier.layers | profile.layers, profile.notes or earlier.notes
        profile = replace(profile, layers=layers, notes=notes)
    profile.save(path)


def main() -> None:
    try:
        serve(Request.load(Path(sys.argv[1])))
    except BaseException as error:
        print(error if isinstance(error, InputError) else traceback.format_exc(), file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)  # The other ranks may be waiting in a collective; the launcher ends them.
    bootstrap.leave()


if __name__ == "__main__":
    main()
