"""Allocates the KV cache's blocks to sequences, as they need them."""

from collections.abc import Hashable, Iterable

from runtime.generation.sequence import Sequence
from search.plan.sizes import blocks_needed

# No sequence gets this block. The rows that pad a batch write to it.
NULL_BLOCK = 0


class BlockManager:
    """A free list. The running sequences of a row share the full blocks of its prompt."""

    def __init__(self, capacity: int, block_size: int) -> None:
        """`capacity` counts the blocks that sequences may take; see `cache_blocks`."""
        self.block_size, self.num_blocks = block_size, capacity + 1
        self._free = list(range(capacity, NULL_BLOCK, -1))
        # By row, the sequences that hold its prompt's blocks, the oldest first.
        self._holders: dict[Hashable, list[Sequence]] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def sibling(self, sequence: Sequence) -> Sequence | None:
        """The oldest sequence that holds the blocks of this one's prompt."""
        return holders[0] if (holders := self._holders.get(sequence.row)) else None

    def num_shared(self, sequence: Sequence) -> int:
        """The full blocks of its prompt, whose last token is an input of decoding."""
        return (len(sequence.prompt) - 1) // self.block_size

    def missing(self, sequence: Sequence, steps: int) -> int:
        """The free blocks that it takes to decode `steps` more tokens, or up to its limit."""
        held = len(sequence.block_table)
        if not held and sequence.row in self._holders:
            held = self.num_shared(sequence)
        tokens = sequence.num_prefilled + min(steps, sequence.remaining)
        return -(-tokens // self.block_size) - held

    def allocate(self, sequence: Sequence, steps: int) -> None:
        """Extends its block table by what is `missing`, which must be free."""
        count = self.missing(sequence, steps)
        if not sequence.block_table:
            if sibling := self.sibling(sequence):
                sequence.block_table = sibling.block_table[: self.num_shared(sequence)]
            self._holders.setdefault(sequence.row, []).append(sequence)
        if count > 0:
            sequence.block_table += reversed(self._free[-count:])
            del self._free[-count:]

    def deallocate(self, sequence: Sequence) -> None:
        holders = self._holders[sequence.row]
        holders.remove(sequence)
        if not holders:
            del self._holders[sequence.row]
        self._free += reversed(sequence.block_table[self.num_shared(sequence) if holders else 0 :])
        sequence.block_table = []


def cache_blocks(sequences: Iterable[Sequence], block_size: int, cache_tokens: int | None) -> int:
    """A cache's capacity: at least the longest sequence, and with None all up to their limits."""
    needs = [
        (each.row, *blocks_needed(len(each.prompt), each.max_tokens, block_size))
        for each in sequences
    ]
    if cache_tokens is not None:
        return max([cache_tokens // block_size, *(shared + own for _, shared, own in needs)])
    return sum({row: shared for row, shared, _ in needs}.values()) + sum(own for *_, own in needs)
