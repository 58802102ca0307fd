"""This rank's part of the sample store. Consumers fetch straight from producers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from runtime.transport.mpi import Message, Transport

# By key and sample: one number, or one for each token.
Columns = dict[str, dict[int, np.ndarray]]
# The most in one message. Open MPI sends less than 2 GiB, and routing replay's records may be more.
_PART_BYTES = 1 << 28


class SampleStore:
    """The keys that this rank's calls wrote, in host memory, by batch: `Request.step`."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.last_rank = transport, transport.size - 1
        self._batches: dict[int, Columns] = defaultdict(dict)
        # By batch, call and holder. Whichever comes first makes it: the reply, or its reader.
        self._replies: dict[tuple[int, str, int], Future[Message]] = {}
        # Likewise, the parts of a reply that have come so far. A later one may come first.
        self._parts: dict[tuple[int, str, int], dict[int, memoryview]] = defaultdict(dict)

    def put(self, batch: int, columns: Columns) -> None:
        """Adds to the samples that each key has, as a step's answers end in several rounds."""
        for key, column in columns.items():
            self._batches[batch].setdefault(key, {}).update(column)

    def own(self, batch: int) -> Columns:
        return self._batches[batch]

    def forget(self, finished_step: int, current: int) -> None:
        """Drops the finished steps, and an evaluation's batches, which run one at a time."""
        for batch in list(self._batches):
            if batch <= finished_step and batch != current:
                self._batches.pop(batch, None)

    def fetch(
        self, batch: int, call: str, wanted: Mapping[str, Mapping[int, int]], readers: Sequence[int]
    ) -> Columns:
        """Blocks a lane until it has the keys. `wanted` has each one's samples, with their holders.

        All `readers` want the same. The last asks for them all, once for each holder, so a holder
        sends its samples once however many ranks a dp replica has.
        """
        rank = self._transport.rank
        requests: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for key, holders in wanted.items():
            for sample, holder in holders.items():
                requests[holder][key].append(sample)
        for holder, request in requests.items() if rank == readers[-1] else ():
            if others := [reader for reader in readers if reader != holder]:
                body = {"batch": batch, "call": call, "wanted": request, "readers": others}
                self._transport.send([holder], "fetch", body)
        found: Columns = {key: {} for key in wanted}
        for key, samples in requests.pop(rank, {}).items():
            found[key] = {sample: self._batches[batch][key][sample] for sample in samples}
        for holder, request in requests.items():
            message, offset = self._reply(batch, call, holder).result(), 0
            del self._replies[batch, call, holder]
            for key, (dtype, sizes) in message.body["keys"].items():
                values = np.frombuffer(message.payload, dtype, sum(sizes), offset)
                parts = np.split(values, np.cumsum(sizes[:-1], dtype=int))
                found[key].update(zip(request[key], parts, strict=True))
                offset += values.nbytes
        return found

    def serve(self, message: Message) -> None:
        """Answers a fetch. The main thread does it, as this rank's lanes may be blocked."""
        keys, payload = {}, []
        for key, samples in message.body["wanted"].items():
            parts = [self._batches[message.body["batch"]][key][sample] for sample in samples]
            payload.append(np.concatenate(parts).tobytes())
            keys[key] = (np.result_type(*parts).name, [len(part) for part in parts])
        body = {"batch": message.body["batch"], "call": message.body["call"], "keys": keys}
        whole = b"".join(payload)
        starts = range(0, len(whole) or 1, _PART_BYTES)
        for number, start in enumerate(starts):
            place, part = {"part": number, "parts": len(starts)}, whole[start : start + _PART_BYTES]
            self._transport.send(message.body["readers"], "samples", body | place, part)

    def deliver(self, message: Message) -> None:
        key = message.body["batch"], message.body["call"], message.source
        parts = self._parts[key]
        parts[message.body["part"]] = message.payload
        if len(parts) == message.body["parts"]:
            whole = b"".join(parts[number] for number in sorted(self._parts.pop(key)))
            self._reply(*key).set_result(message._replace(payload=memoryview(whole)))

    def _reply(self, batch: int, call: str, holder: int) -> Future[Message]:
        return self._replies.setdefault((batch, call, holder), Future())
