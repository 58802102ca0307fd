"""Which version of the weights samples which token. Counts decide it, never the clock.

Step s, from 0, trains version s into s + 1. With K slices of T tokens and a lag of k, token p of an
answer that step s trains comes from version max(0, s - k - (K - 1) + p // T). So the *round* of
generation at version r ends the answers of step r + k, and begins those of step r + k + K - 1.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Staleness:
    """`generation.slices` and `generation.lag`. The default is synchronous."""

    slices: int = 1
    lag: int = 0

    @property
    def max_age(self) -> int:
        """The most steps between sampling a token and training on it; 0 is synchronous."""
        return self.lag + self.slices - 1

    def slice_tokens(self, max_new_tokens: int) -> int:
        """T, the decode steps of a round."""
        return -(-max_new_tokens // self.slices)

    def limits(self, max_new_tokens: int) -> list[int]:
        """The tokens that an answer may have after a round, by the steps until it is trained.

        A round that finds answers behind these limits catches up, so the first is like any other.
        """
        each = self.slice_tokens(max_new_tokens)
        return [min(max_new_tokens, each * slices) for slices in range(self.max_age + 1, 0, -1)]
