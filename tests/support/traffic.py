"""Records what ranks ask of torch.distributed, and holds it to the rules that NCCL enforces."""

import math
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")
ALL_TO_ALL = "all-to-all"
UNBATCHED = ("send", "recv", "barrier", "all_gather", "all_to_all")


@contextmanager
def recording():
    """Yields this rank's log: (collective, ranks, size), or ("batch", ranks, transfers).

    `ranks` names the communicator. A broadcast's name ends in its root. In place of a size, an
    all-to-all has the bytes that it sends to each member, and those that it expects from each.
    """
    import torch.distributed as dist

    log, talking = [], threading.Lock()

    def members(group):
        return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

    def describe(name, first, rest, options):
        if name == "all_to_all_single":
            row = math.prod(first.shape[1:]) * first.itemsize
            receives, sends = ([rows * row for rows in splits] for splits in rest[1:])
            return ALL_TO_ALL, members(options["group"]), (sends, receives)
        if name != "batch_isend_irecv":
            name += f" from {options['src']}" if name == "broadcast" else ""
            return name, members(options.get("group")), first.nbytes
        assert not any(each.tag for each in first), "NCCL ignores tags"
        transfers = [(each.op is dist.isend, each.peer, each.tensor.nbytes) for each in first]
        return "batch", members(first[0].group), transfers

    def logged(name, real):
        def call(first, *rest, **options):
            assert talking.acquire(blocking=False), "two threads communicate at once"
            log.append(describe(name, first, rest, options))
            try:
                return real(first, *rest, **options)
            finally:
                talking.release()

        return call

    with ExitStack() as stack:
        for name in (*COLLECTIVES, "all_to_all_single", "batch_isend_irecv"):
            stack.enter_context(patch.object(dist, name, logged(name, getattr(dist, name))))
        for name in UNBATCHED:
            stack.enter_context(patch.object(dist, name, side_effect=AssertionError(name)))
        yield log


def check(logs):
    check_groups(logs)
    replay(logs)


def check_groups(logs):
    """A group's first use involves all its ranks, and a group of one has no use."""
    for rank, log in enumerate(logs):
        warm = set()
        for name, ranks, _ in log:
            assert len(ranks) > 1, f"rank {rank} communicates with itself"
            assert name != "batch" or ranks in warm, f"{ranks} is first used by some of its ranks"
            warm.add(ranks)


def check_communicators(logs):
    """A send and its receive are on the same communicator."""
    balance = Counter()
    for rank, log in enumerate(logs):
        for _, ranks, transfers in (entry for entry in log if entry[0] == "batch"):
            for sending, peer, _ in transfers:
                assert peer in ranks, f"rank {rank} reaches {peer} over {ranks}"
                ends = (rank, peer) if sending else (peer, rank)
                balance[ends, ranks] += 1 if sending else -1
    unmatched = [key for key, count in balance.items() if count]
    assert not unmatched, f"sends and receives differ, by ends and communicator: {unmatched}"


def replay(logs):
    """Each rank does one operation at a time, and no send ends before it is received.

    An exchange's far and near batches are two operations. They may overlap on a GPU, but nothing
    promises it, so here the near one starts only once the far one has ended.
    """
    check_communicators(logs)
    at = [0] * len(logs)

    def current(rank):
        return logs[rank][at[rank]] if at[rank] < len(logs[rank]) else None

    def open_transfers(rank):
        entry = current(rank)
        return list(entry[2]) if entry and entry[0] == "batch" else []

    def advance(rank):
        at[rank] += 1
        unmatched[rank] = open_transfers(rank)

    def match(rank):
        for transfer in list(unmatched[rank]):
            sending, peer, size = transfer
            opposite = next((t for t in unmatched[peer] if t[:2] == (not sending, rank)), None)
            if opposite and current(peer)[1] == current(rank)[1]:
                assert opposite[2] == size, f"ranks {rank} and {peer} disagree on a size"
                unmatched[rank].remove(transfer)
                unmatched[peer].remove(opposite)

    def all_have_arrived(entry):
        entries = [current(member) for member in entry[1]]
        if entry[0] != ALL_TO_ALL:
            return all(each == entry for each in entries)
        if not all(each and each[:2] == entry[:2] for each in entries):
            return False
        sends, receives = zip(*(each[2] for each in entries), strict=True)
        expected = tuple(map(list, zip(*receives, strict=True)))
        assert sends == expected, f"ranks {entry[1]} disagree on the sizes of an all-to-all"
        return True

    unmatched = [open_transfers(rank) for rank in range(len(logs))]
    while any(map(current, range(len(logs)))):
        before = (list(at), sum(map(len, unmatched)))
        for rank in range(len(logs)):
            if not (entry := current(rank)):
                continue
            if entry[0] == "batch":
                match(rank)
                if not unmatched[rank]:
                    advance(rank)
            elif all_have_arrived(entry):
                for member in entry[1]:
                    advance(member)
        stuck = before == (at, sum(map(len, unmatched)))
        assert not stuck, f"deadlock at {[current(rank) for rank in range(len(logs))]}"


def received_bytes(logs):
    """By sender and receiver."""
    total = Counter()
    for rank, log in enumerate(logs):
        for transfers in (entry[2] for entry in log if entry[0] == "batch"):
            for sending, peer, size in transfers:
                total[peer, rank] += 0 if sending else size
    return total
