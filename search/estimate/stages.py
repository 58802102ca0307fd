"""One call's pipeline: what a micro-batch costs on its stages."""

from dataclasses import dataclass

import numpy as np

from search.costs.curve import Numbers
from search.costs.network import Traffic
from search.costs.parts import layer_counts, widths
from search.estimate.batches import MicroBatches
from search.estimate.problem import Problem
from search.plan.graph import Call
from search.plan.placement import Layout


@dataclass(frozen=True, slots=True)
class Pass:
    """One micro-batch's time on the slowest stage, and on all the stages together."""

    slowest: Numbers
    total: Numbers


class Stages:
    def __init__(self, problem: Problem, call: Call, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.profile = problem.profile
        self.shape = problem.shape(call)
        self.costs = problem.costs(call, layout.tp)
        self.widths = widths(self.shape, layout.tp)
        self.layers = layer_counts(self.shape, layout.pp)
        self.traffic = Traffic(self.profile.network, layout, problem.devices_per_node)
        # One token's hidden state.
        self.token_bytes = self.shape.hidden * self.profile.element_bytes
        everywhere = len(self.shape.windowed_layers) == self.shape.layers
        self.window = self.shape.window if everywhere else None

    def reduce(self, tokens: Numbers) -> Numbers:
        return self.traffic.tp("all_reduce", tokens * self.token_bytes)

    def forward(self, batches: MicroBatches) -> Numbers:
        """One block."""
        tokens, costs = batches.tokens, self.costs
        work = costs.forward(tokens) + tokens * costs.attention(batches.length)
        return np.maximum(work + 2 * self.reduce(tokens), self.profile.rates.launch_seconds)

    def backward(self, batches: MicroBatches) -> Numbers:
        tokens, costs = batches.tokens, self.costs
        work = costs.backward(tokens) + tokens * costs.attention_backward(batches.length)
        return np.maximum(work + 2 * self.reduce(tokens), self.profile.rates.launch_seconds)

    def embed(self, tokens: Numbers) -> Numbers:
        return self.costs.embed(tokens) + self.reduce(tokens)

    def head_traffic(self, tokens: Numbers, *, trains: bool) -> Numbers:
        """The parts agree on each chunk's log-sum-exp, and add up its input's gradient."""
        if self.layout.tp == 1 or self.shape.scores:
            return 0.0
        chunks = np.ceil(tokens / self.problem.sizes.logit_tokens)
        agree = self.traffic.tp("all_gather", 12 * self.layout.tp * tokens / chunks)
        return chunks * (agree + (self.reduce(tokens / chunks) if trains else 0))

    def through(self, block: Numbers, first: Numbers, last: Numbers, visits: int = 1) -> Pass:
        """From a block's time, and what the first and the last stage do besides."""
        overhead = visits * self.profile.overheads.stage_seconds
        total = self.shape.layers * block + first + last + self.layout.pp * overhead
        if self.layout.pp == 1:
            return Pass(total, total)
        slowest = np.maximum(self.layers[0] * block + first, self.layers[-1] * block + last)
        return Pass(slowest + overhead, total)

    def pipelined(self, each: Pass, batches: MicroBatches, trips: int = 1) -> Numbers:
        """All the micro-batches. The pipeline fills and drains once; training makes two trips."""
        tokens = batches.tokens / self.sequence_parts
        slowest_hop, all_hops = self.traffic.hops(tokens * self.token_bytes)
        bubble = (each.total - each.slowest + trips * all_hops) * batches.skew
        return batches.count * each.slowest + (batches.count - 1) * slowest_hop + bubble

    @property
    def sequence_parts(self) -> int:
        """Into how many pieces tp divides a block's input."""
        return self.layout.tp if self.profile.techniques.sequence_parallel else 1

    def on_last(self, everywhere: Numbers, last: Numbers) -> np.ndarray:
        """Bytes by option and stage, where the last stage needs `last` if that is more."""
        work = np.repeat(np.asarray(everywhere, float)[:, None], self.layout.pp, axis=1)
        work[:, -1] = np.maximum(everywhere, last)
        return work
