"""What a micro-batch costs, in time and memory, on the pipeline stages of one call."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from search.costs import constants as const
from search.costs.collectives import EpTraffic, TpTraffic
from search.costs.curve import Curve, Numbers
from search.costs.network import Traffic
from search.costs.shard_sizes import (
    by_layer,
    expert_layers,
    layer_counts,
    routed,
    stage_depths,
    widths,
)
from search.estimate.attention import attention_seconds, windows
from search.estimate.batches import MicroBatches, SampleStats, ladder
from search.estimate.options import Pinned, choices
from search.estimate.problem import Problem
from search.plan.graph import Call
from search.plan.placement import Layout
from search.plan.recomputation import Recomputation
from search.plan.sample_cost import key_cost
from search.plan.sizes import MAX_ATTENTION_PADDING


class StageTimes(NamedTuple):
    """One micro-batch's seconds on the slowest stage, and on all the stages together."""

    slowest: Numbers
    total: Numbers


class StageCosts:
    """The closed forms that all kinds of call share. Each prices many alternatives at once."""

    def __init__(
        self, problem: Problem, call: Call, layout: Layout, *, sequence_parallel: bool = False
    ) -> None:
        self.problem, self.call, self.layout = problem, call, layout
        self.sequence_parallel = sequence_parallel
        self.profile, self.spec = problem.profile, problem.spec(call)
        self.costs = problem.costs(call, layout, sequence_parallel=sequence_parallel)
        self.widths = widths(self.spec, layout.tp)
        # How many each stage has.
        self.layers = layer_counts(self.spec, layout.pp)
        # The same in mean layers, where layers differ.
        self.depths = stage_depths(self.spec, layout.pp)
        self.traffic = Traffic(self.profile.network, layout, problem.devices_per_node)
        self.tp = TpTraffic(
            self.traffic, self.spec, self.profile, sequence_parallel=sequence_parallel
        )
        self.ep = EpTraffic(self.traffic, self.spec, self.profile)
        self.element_bytes = self.profile.element_bytes
        # One token's hidden state, and its keys and values in one layer.
        self.token_bytes = self.spec.hidden * self.element_bytes
        self.cached_bytes = self.widths.cache * self.element_bytes
        # The pieces into which tp divides a layer's input: here, or also in a profile's runtime.
        self._own_parts = layout.tp if sequence_parallel else 1
        always = self.profile.techniques.sequence_parallel
        self.sequence_parts = layout.tp if always else self._own_parts
        # What a rank holds of one token's hidden state between layers.
        self.stream_bytes = self.token_bytes / self._own_parts
        self._flash = self.profile.is_fused("attention")
        # The host's time for a mean layer.
        launches = 1 + expert_layers(self.spec) * (const.EXPERT_LAUNCHES[layout.ep > 1] - 1)
        launches += sequence_parallel * (const.SEQUENCE_PARALLEL_LAUNCHES - 1)
        self.launch_seconds = launches * self.profile.rates.launch_seconds

    def limits(self, samples: SampleStats, pinned: Pinned) -> np.ndarray:
        """The values of micro_batch_tokens to try."""
        if each := self.profile.techniques.micro_batches_per_stage.get(self.call.kind):
            return samples.limits(np.array([each * self.layout.pp]))
        return choices(pinned, "micro_batch_tokens", samples.limits(ladder(samples.units)))

    def fed(self, batches: MicroBatches) -> MicroBatches:
        """Without each response's last token, which only a model that scores is fed."""
        if self.spec.scores:
            return batches
        return replace(batches, tokens=np.maximum(1, batches.tokens - batches.samples))

    def layer(self, batches: MicroBatches, linear: Curve, *, backward: bool = False) -> Numbers:
        """One layer's seconds in one direction. `linear` is all but attention and collectives."""
        # An ep group shares its experts' work, so for that its mean micro-batch counts.
        shared = batches.tokens * (1 - self._routed_share * (1 - batches.group_fill))
        seconds = linear(shared) + self.tp.layer(batches.tokens, backward=backward)
        seconds += self.ep.layer(batches.tokens, backward=backward)
        seconds += attention_seconds(
            self.spec, self.costs, batches, flash=self._flash, backward=backward
        )
        return np.maximum(seconds, self.launch_seconds)

    def forward(self, batches: MicroBatches) -> Numbers:
        return self.layer(batches, self.costs.forward)

    def recomputed(self, batches: MicroBatches) -> Numbers:
        """Activation checkpointing's second forward pass, which skips a dense MLP's last matmul."""
        seconds, tokens = self.forward(batches), batches.tokens
        if self.profile.techniques.recomputes_output:
            return seconds
        skipped = self.weight_share(self.widths.mlp) * self.costs.forward(tokens)
        skipped *= 1 - expert_layers(self.spec)
        return seconds - skipped - self.tp.sum(tokens)

    def recomputation(self, keep_tokens: Numbers, layers: Numbers) -> Recomputation:
        return Recomputation.of(self.spec, self.layout.tp, layers, keep_tokens, self._own_parts)

    def weight_share(self, width: int) -> float:
        """The share of the weights that a token uses in a layer, of a projection with `width`."""
        return 2 * width * self.spec.hidden / self.widths.flops

    @cached_property
    def _routed_share(self) -> float:
        """The share of the matmuls' FLOPs that are experts'."""
        if not (experts := self.spec.experts):
            return 0.0
        active = 2 * routed(self.spec, 1).sum() * experts.top_k / experts.count
        return float(active / by_layer(self.spec, "flops", 1).sum())

    def embed(self, tokens: Numbers) -> Numbers:
        return self.costs.embed(tokens) + self.tp.sum(tokens)

    def times(self, layer: Numbers, every: Numbers, first: Numbers, last: Numbers) -> StageTimes:
        """From a layer's seconds, and what every stage, the first and the last add."""
        total = len(self.spec.layers) * layer + first + last + self.layout.pp * every
        if self.layout.pp == 1:
            return StageTimes(total, total)
        slowest = np.maximum(self.depths[0] * layer + first, self.depths[-1] * layer + last)
        if (middle := self.depths.max()) > self.depths[0]:
            slowest = np.maximum(slowest, middle * layer)
        return StageTimes(slowest + every, total)

    def pipelined(self, each: StageTimes, batches: MicroBatches, trips: int = 1) -> Numbers:
        """All micro-batches' seconds, with the pipeline's bubble. Training makes two trips."""
        tokens = batches.tokens / self.sequence_parts
        slowest_hop, all_hops = self.traffic.hops(tokens * self.token_bytes)
        bubble = each.total - each.slowest + trips * all_hops
        if self.layout.pp > 1:  # In ascending order, the longest alone decides the bubble.
            bubble = bubble * batches.longest(key_cost(self.spec))
        passes = batches.count + self._lockstep_waits(batches)
        return passes * each.slowest + (batches.count - 1) * slowest_hop + bubble

    def _lockstep_waits(self, batches: MicroBatches) -> Numbers:
        """How long a replica waits for the others of its ep group, in mean micro-batches.

        All run theirs in ascending order. So the waits add up to a share of the way from the mean
        one to the group's longest.
        """
        if (ep := self.layout.ep) == 1 or not batches.of.varies:
            return 0.0
        longest = batches.longest(key_cost(self.spec), replicas=ep)
        return const.LOCKSTEP_SHARE * (1 - 1 / ep) * (longest - 1) * (batches.count > 1)

    @property
    def widened_head_bytes(self) -> int:
        """The fp32 copy that the twin of a bf16 matmul makes of the head's weight."""
        weights = 0 if self.spec.scores else self.widths.vocab * self.spec.hidden
        return self.profile.widened_bytes * weights

    def context_bytes(self, batches: MicroBatches) -> Numbers:
        """A micro-batch's rotary tables, its indices, and the masks of the attention twin."""
        samples, tokens = batches.of, batches.max_tokens
        size = tokens * (2 * self.widths.head_dim * self.element_bytes + const.INDEX_BYTES)
        size += const.GATHER_INDEX_BYTES * batches.max_gathered_tokens
        if not self._flash and (samples.per_row > 1 or any(windows(self.spec))):
            longest = min(samples.prompts.max + samples.responses.max, samples.longest_rows[0])
            # Sequences of one length share their mask.
            pairs = tokens * longest * MAX_ATTENTION_PADDING if samples.varies else longest**2
            size += pairs * self.element_bytes
        return size

    def attention_bytes(self, batches: MicroBatches) -> Numbers:
        """What one layer's attention holds beyond what it would for equal, unshared sequences."""
        gathered = batches.max_gathered_tokens * self.cached_bytes
        if self.profile.device == "cuda" and not self._flash:
            gathered = gathered * self.widths.queries / self.widths.keys  # Keys are repeated.
        if self._flash or not batches.of.varies:
            return gathered
        own = batches.max_tokens * (
            self.cached_bytes + 2 * self.widths.queries * self.element_bytes
        )
        return gathered * MAX_ATTENTION_PADDING + own * (MAX_ATTENTION_PADDING - 1)

    def on_last(self, everywhere: Numbers, last: Numbers) -> np.ndarray:
        """Bytes as [alternatives, stages], where the last stage needs `last` if that is more."""
        work = np.repeat(np.asarray(everywhere, float)[:, None], self.layout.pp, axis=1)
        work[:, -1] = np.maximum(everywhere, last)
        return work
