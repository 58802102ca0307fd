"""This rank's part of the sample store. Consumers fetch straight from producers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from itertools import count

import numpy as np

from runtime.control.post import Message, Post

Columns = dict[str, dict[int, np.ndarray]]


class Store:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._turns: dict[int, Columns] = defaultdict(dict)
        self._tickets = count()
        self._awaited: dict[int, Future[Message]] = {}

    def put(self, turn: int, columns: Columns) -> None:
        self._turns[turn].update(columns)

    def forget_before(self, turn: int) -> None:
        for older in [each for each in list(self._turns) if each < turn]:
            self._turns.pop(older, None)

    def fetch(
        self, turn: int, wanted: Mapping[str, Sequence[int]], holders: Mapping[str, Sequence[int]]
    ) -> Columns:
        """From a lane's thread. One request goes to each rank that has any of it."""
        found: Columns = {key: {} for key in wanted}
        requests: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for key, samples in wanted.items():
            for sample in samples:
                if (rank := holders[key][sample]) == self._post.rank:
                    found[key][sample] = self._turns[turn][key][sample]
                else:
                    requests[rank][key].append(sample)
        replies = [self._ask(rank, turn, request) for rank, request in requests.items()]
        for request, reply in zip(requests.values(), replies, strict=True):
            message, offset = reply.result(), 0
            for key, (dtype, sizes) in message.body["keys"].items():
                values = np.frombuffer(message.payload, dtype, sum(sizes), offset)
                parts = np.split(values, np.cumsum(sizes[:-1], dtype=int))
                found[key].update(zip(request[key], parts, strict=True))
                offset += values.nbytes
        return found

    def serve(self, message: Message) -> None:
        """On the main thread, so that it goes on while this rank's lanes are blocked."""
        keys, payload = {}, []
        for key, samples in message.body["wanted"].items():
            parts = [self._turns[message.body["turn"]][key][sample] for sample in samples]
            payload.append(np.concatenate(parts).tobytes())
            keys[key] = (np.result_type(*parts).name, [len(part) for part in parts])
        body = {"ticket": message.body["ticket"], "keys": keys}
        self._post.send([message.source], "samples", body, b"".join(payload))

    def deliver(self, message: Message) -> None:
        self._awaited.pop(message.body["ticket"]).set_result(message)

    def _ask(self, rank: int, turn: int, wanted: dict[str, list[int]]) -> Future[Message]:
        ticket = next(self._tickets)
        reply = self._awaited[ticket] = Future()
        self._post.send([rank], "fetch", {"ticket": ticket, "turn": turn, "wanted": wanted})
        return reply
