"""The tp and ep collectives inside a model's layers."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from search.costs import constants as const
from search.costs.curve import Numbers
from search.costs.expert_load import ExpertLoad
from search.costs.network import Traffic
from search.costs.profile import Profile
from search.costs.shard_sizes import expert_layers
from search.plan.model.spec import ModelSpec


class TpTraffic:
    """Seconds by tokens. The profiler subtracts them from its timings; the estimator adds them."""

    def __init__(
        self, links: Traffic, spec: ModelSpec, profile: Profile, *, sequence_parallel: bool = False
    ) -> None:
        self.tp, self._links, self._spec = links.layout.tp, links, spec
        self._element_bytes, self._sequence_parallel = profile.element_bytes, sequence_parallel

    def all_reduce(self, tokens: Numbers) -> Numbers:
        return self._of_hidden("all_reduce", tokens)

    def sum(self, tokens: Numbers) -> Numbers:
        """Leaving a tensor-parallel region, as after the embedding."""
        return self._of_hidden(
            "reduce_scatter" if self._sequence_parallel else "all_reduce", tokens
        )

    def gather(self, tokens: Numbers) -> Numbers:
        """Entering one."""
        return self._of_hidden("all_gather", tokens) if self._sequence_parallel else 0.0

    def layer(self, tokens: Numbers, *, backward: bool = False) -> Numbers:
        """Those that a mean layer's sublayers declare, in one direction."""
        if self._sequence_parallel:  # The backward pass gathers the gradient, and the input again.
            each = self.sum(tokens) + (1 + backward) * self.gather(tokens)
            return len(self._spec.layers[0]) * each
        return sum(
            count * self._links.tp(kind, tokens * size * self._element_bytes)
            for kind, size, count in _in_a_layer(self._spec)
        )

    def head(self, tokens: Numbers, *, trains: bool) -> Numbers:
        """The ranks agree on the log-sum-exp, and in training sum the gradient of their input."""
        if self._spec.scores:
            return 0.0
        return self.sampler(tokens) + (self.all_reduce(tokens) if trains else 0.0)

    def sampler(self, sequences: Numbers) -> Numbers:
        return self._links.tp("all_gather", const.SOFTMAX_STATS_BYTES * self.tp * sequences)

    def _of_hidden(self, name: str, tokens: Numbers) -> Numbers:
        return self._links.tp(name, tokens * self._spec.hidden * self._element_bytes)


class EpTraffic:
    """The same for ep, in a mean layer. Each replica has so many tokens or sequences."""

    def __init__(
        self, links: Traffic, spec: ModelSpec, profile: Profile, *, even: bool = False
    ) -> None:
        layout, self._links, self._share = links.layout, links, expert_layers(spec)
        self._token_bytes = spec.hidden * profile.element_bytes
        self._received = self._choice_bytes = 0.0
        if spec.experts:
            self._received = ExpertLoad(spec.experts, layout.tp, layout.ep, even).received
            self._choice_bytes = const.SENT_CHOICE_BYTES * spec.experts.top_k

    def layer(self, tokens: Numbers, *, backward: bool = False) -> Numbers:
        """Tokens and their choices go, and sums come back. First the ranks share their counts."""
        if not self._received:
            return 0.0
        links, moved = self._links, tokens * self._received
        seconds = 2 * links.all_to_all(moved * self._token_bytes)
        seconds += links.all_to_all(moved * self._choice_bytes)
        return self._share * (seconds + (0 if backward else links.ep("all_gather", 0)))

    def decode(self, sequences: Numbers) -> Numbers:
        """Every rank gets the whole group's tokens, and is left with the sums for its own."""
        links = self._links
        size = links.layout.ep * sequences * self._token_bytes
        return self._share * (links.ep("all_gather", size) + links.ep("reduce_scatter", size))


class LayerTraffic(NamedTuple):
    """All that the profiler subtracts from its timings of a layer."""

    tp: TpTraffic
    ep: EpTraffic


@lru_cache(maxsize=64)
def _in_a_layer(spec: ModelSpec) -> list[tuple[str, int, float]]:
    """Each kind of collective, its elements for a token, and how often a mean layer runs it."""
    declared = (each for layer in spec.layers for part in layer for each in part.collectives)
    counts = Counter((kind, size) for axis, kind, size in declared if axis == "tp")
    return [(kind, size, count / len(spec.layers)) for (kind, size), count in counts.items()]
