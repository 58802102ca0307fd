"""The tp collectives inside a model's layers."""

from search.costs.curve import Numbers
from search.costs.network import Traffic
from search.costs.profile import Profile
from search.plan.shape import Shape


class TpTraffic:
    """Seconds by tokens. The profiler takes them out of its timings; the estimator adds them."""

    def __init__(self, links: Traffic, shape: Shape, profile: Profile) -> None:
        self.tp, self._links, self._scores = links.layout.tp, links, shape.scores
        self._token_bytes = shape.hidden * profile.element_bytes

    def reduce(self, tokens: Numbers) -> Numbers:
        """The embedding makes one, and a block two in each direction."""
        return self._links.tp("all_reduce", tokens * self._token_bytes)

    def head(self, tokens: Numbers, *, trains: bool) -> Numbers:
        """The parts agree on the log-sum-exp, and add up the gradient of their input."""
        if self._scores:
            return 0.0
        return self.sampler(tokens) + (self.reduce(tokens) if trains else 0.0)

    def sampler(self, sequences: Numbers) -> Numbers:
        return self._links.tp("all_gather", 16 * self.tp * sequences)
