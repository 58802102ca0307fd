"""Sends a run folder to W&B until the run has ended. One process at a time does."""

from collections.abc import Callable, Iterator

from toolkit.run_folder.locks import holding, is_held
from toolkit.run_folder.run import Run
from toolkit.terminal.text import listed
from toolkit.tracking import client
from toolkit.tracking.history import retrained_steps
from toolkit.tracking.target import target_of

_LOCK, _CONNECTED = "wandb.lock", "wandb-connected.lock"


def upload(
    run: Run,
    project: str | None,
    ended: Callable[[], bool],
    say: Callable[[str], None],
    *,
    new: bool = False,
) -> Iterator[None]:
    """Sends what is new each time that it is advanced, and a last time once `ended()`."""
    if (mode := client.mode()) == "disabled":
        say("W&B is disabled by WANDB_MODE, so nothing is sent.")
        return
    # Offline nobody can watch, and a run that is written at the end holds no superseded step.
    while mode == "offline" and not ended():
        yield
    while True:
        # A holder that has not connected is waited for: it may be on a node with no internet.
        with holding(run.logs / _LOCK, give_up=lambda: is_held(run.logs / _CONNECTED)) as held:
            if held:
                yield from _send(run, project, ended, say, new=new)
                return
        if ended():
            say(f"Another process is sending {run.path} to W&B.")
            return
        yield


def _send(
    run: Run,
    project: str | None,
    ended: Callable[[], bool],
    say: Callable[[str], None],
    *,
    new: bool,
) -> Iterator[None]:
    with (
        client.session(run, target_of(run, project, new=new)) as session,
        holding(run.logs / _CONNECTED, give_up=lambda: False),
    ):
        if not (last := ended()):
            say(f"Logging to W&B: {session.place}")
        while not last:
            session.send()
            yield
            last = ended()
        session.send()
    if client.mode() == "offline":
        say(f"W&B is offline; the run is written to {session.place}.")
        return
    steps = f"steps {session.sent[0]} to {session.sent[-1]}" if session.sent else "no new step"
    say(f"Sent {steps} to W&B: {session.place}")
    if again := [] if new else retrained_steps(run):
        say(
            f"The run repeated step {listed(again, 3)}. W&B keeps the values that it got first; "
            "toolkit.wandb_sync --new sends an exact copy of the folder's."
        )
