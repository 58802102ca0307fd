"""Messages between ranks over MPI: a JSON object, and optionally raw bytes."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from runtime.transport.frames import MASTER, Message, decode, encode, first_hops, next_hops
from runtime.transport.notifier import Notifier

__all__ = ["MASTER", "Message", "Transport"]

# A blocking receive would spin on a core, so the main thread polls and sleeps. Each sleep is this
# share of the time since the last message, within bounds.
_SLEEP_SHARE = 0.25
_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 1e-3
# Waking takes the core, or the interpreter, from the thread that computes.
_LONGEST_SLEEP_BESIDE_COMPUTE = 4e-3
# Where every sender can notify, polling is only a safety net.
_SLEEP_UNTIL_NOTIFIED = 0.05


class Transport:
    """A rank's mailbox. Any thread may `send`; all else is for the main thread, which owns MPI.

    A sender's direct messages keep their order. A relayed one may be overtaken: only tasks and
    samples are that large, a lane gets no task before it has answered the last, and samples are
    matched by call. So a heartbeat never waits behind a relay that has died.
    """

    def __init__(self, mpi: Any, *, notifier: Notifier | None = None, status: Any = None) -> None:
        """`notifier` and `status` are for a simulated `mpi`."""
        if status is None:
            from mpi4py import MPI

            status = MPI.Status()
        self._mpi, self._status = mpi, status
        self.rank, self.size = mpi.Get_rank(), mpi.Get_size()
        self._outbox: deque[tuple[list[int], bytes]] = deque()
        self._sending: list[tuple[Any, int]] = []
        # By source, so that each sender's messages keep their order and a dead one blocks no other.
        self._arriving: dict[int, deque[tuple[Any, bytes | bytearray]]] = defaultdict(deque)
        self._notifier = notifier or Notifier(mpi)
        self._last_traffic = time.monotonic()

    def send(
        self,
        ranks: Iterable[int],
        kind: str,
        body: dict[str, Any] | None = None,
        payload: bytes = b"",
    ) -> None:
        self._outbox.append((list(ranks), encode(self.rank, kind, body or {}, payload)))
        self._notifier.notify(self.rank)

    def flush(self) -> bool:
        """Start what waits to be sent. True once all has left."""
        while self._outbox:
            ranks, data = self._outbox.popleft()
            self._last_traffic = time.monotonic()
            if self.rank in ranks:
                ranks.remove(self.rank)
                self._arriving[self.rank].append((None, data))
            self._transmit(first_hops(data, self.rank, ranks))
        self._sending = [each for each in self._sending if not each[0].Test()]
        return not self._sending

    def receive(self) -> Iterator[Message]:
        self.flush()
        # A probe that finds nothing may have just brought a message in, so ask twice.
        while self.size > 1 and (found := self._probe() or self._probe()):
            data = bytearray(self._status.Get_count())
            self._arriving[self._status.Get_source()].append((found.Irecv(data), data))
        for source, queue in list(self._arriving.items()):
            while queue and (queue[0][0] is None or queue[0][0].Test()):
                self._last_traffic = time.monotonic()
                frame = queue.popleft()[1]
                self._transmit(next_hops(frame))
                yield decode(frame)
            if not queue:
                del self._arriving[source]

    def sleep(self, *, computing: bool) -> None:
        """Sleeps until it is time to look for messages, or a thread has one to send."""
        if self._notifier.reaches_all and not (self._sending or self._arriving):
            self._notifier.wait(_SLEEP_UNTIL_NOTIFIED)
            return
        for _, rank in self._sending:  # A long message needs both ends awake.
            self._notifier.notify(rank)
        longest = _LONGEST_SLEEP_BESIDE_COMPUTE if computing else _LONGEST_SLEEP
        seconds = (time.monotonic() - self._last_traffic) * _SLEEP_SHARE
        self._notifier.wait(min(max(seconds, _SHORTEST_SLEEP), longest))

    def close(self) -> None:
        """All ranks close together. Until then they receive, or a long send might never end."""
        barrier = None
        while barrier is None or not barrier.Test() or self._arriving:
            deque(self.receive(), maxlen=0)
            if barrier is None and self.flush():
                barrier = self._mpi.Ibarrier()
            self._notifier.wait(_LONGEST_SLEEP)
        self._notifier.close()

    def _probe(self) -> Any:
        return self._mpi.Improbe(status=self._status)

    def _transmit(self, hops: Iterable[tuple[int, bytes]]) -> None:
        for rank, frame in hops:
            self._sending.append((self._mpi.Isend(frame, rank), rank))
            self._notifier.notify(rank)
