"""Messages between ranks over MPI: a JSON object, and optionally raw bytes."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from runtime.control.bell import Bell

MASTER = 0
# A blocking receive would spin on a core, so the main thread polls and sleeps. Each sleep is this
# share of the time since the last message, within bounds.
_SLEEP_SHARE = 0.25
_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 1e-3
# Waking takes the core, or the interpreter, from the thread that computes.
_LONGEST_SLEEP_BESIDE_COMPUTE = 4e-3
# Where every sender can ring, polling is only a safety net.
_SLEEP_UNTIL_RUNG = 0.05


class Message(NamedTuple):
    source: int
    kind: str
    body: dict[str, Any]
    payload: memoryview


class Post:
    """Any thread may `send`. All else is for the main thread, the only one that touches MPI."""

    def __init__(self, mpi: Any) -> None:
        from mpi4py import MPI

        self._mpi, self._status = mpi, MPI.Status()
        self.rank, self.size = mpi.Get_rank(), mpi.Get_size()
        self._outbox: deque[tuple[list[int], bytes]] = deque()
        self._sending: list[tuple[Any, int]] = []
        # By source, so that each sender's messages keep their order and a dead one blocks no other.
        self._arriving: dict[int, deque[tuple[Any, bytes | bytearray]]] = defaultdict(deque)
        self._bell = Bell(mpi)
        self._last_traffic = time.monotonic()

    def send(
        self,
        ranks: Iterable[int],
        kind: str,
        body: dict[str, Any] | None = None,
        payload: bytes = b"",
    ) -> None:
        text = json.dumps([kind, body or {}], separators=(",", ":")).encode()
        self._outbox.append((list(ranks), len(text).to_bytes(8, "little") + text + payload))
        self._bell.ring(self.rank)

    def flush(self) -> bool:
        """Start what waits to be sent. True once all has left."""
        while self._outbox:
            ranks, data = self._outbox.popleft()
            self._last_traffic = time.monotonic()
            for rank in ranks:
                if rank == self.rank:
                    self._arriving[rank].append((None, data))
                else:
                    self._sending.append((self._mpi.Isend(data, rank), rank))
                    self._bell.ring(rank)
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
                yield _decode(source, queue.popleft()[1])
            if not queue:
                del self._arriving[source]

    def sleep(self, *, computing: bool) -> None:
        """Until it is time to look for messages, or a thread has one to send."""
        if self._bell.reaches_all and not (self._sending or self._arriving):
            self._bell.wait(_SLEEP_UNTIL_RUNG)
            return
        for _, rank in self._sending:  # A long message needs both ends awake.
            self._bell.ring(rank)
        longest = _LONGEST_SLEEP_BESIDE_COMPUTE if computing else _LONGEST_SLEEP
        seconds = (time.monotonic() - self._last_traffic) * _SLEEP_SHARE
        self._bell.wait(min(max(seconds, _SHORTEST_SLEEP), longest))

    def close(self) -> None:
        while not self.flush():
            self.sleep(computing=False)
        self._bell.close()

    def _probe(self) -> Any:
        return self._mpi.Improbe(status=self._status)


def _decode(source: int, data: bytes | bytearray) -> Message:
    end = 8 + int.from_bytes(data[:8], "little")
    kind, body = json.loads(data[8:end])
    return Message(source, kind, body, memoryview(data)[end:])
