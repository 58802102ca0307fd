"""Everything that the cost of a plan depends on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import NamedTuple, Protocol

import numpy as np

from conf.schema import Config
from search.costs.constants import NODE_MEMORY_GB
from search.costs.curve import Numbers
from search.costs.profile import LayerCosts, Profile
from search.costs.roofline import layer_costs
from search.costs.sequence_parallel import split_by_tokens
from search.estimate.batches import SampleStats
from search.estimate.lengths import Lengths
from search.estimate.tool_use import ToolWorkload
from search.plan.graph import RESPONSES_PER_ROW, Call, Graph, Kind
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.sizes import SIZES, Sizes
from search.plan.workload import LEVELS

GB = 1e9
# A run that has more samples than this is priced by the whole data set.
_MAX_SAMPLES_FOLLOWED = 1_000_000
# So many rows stand for data sets that are drawn by weights.
_WEIGHTED_DRAWS = 10_000
# A call that skips all its samples still reduces gradients and updates the weights.
_LEAST_WORKED = 0.1


class DataLengths(Protocol):
    @property
    def prompt_lengths(self) -> np.ndarray: ...

    @property
    def response_lengths(self) -> np.ndarray: ...

    def by_step(self, steps: int, batch_size: int, seed: int, shuffle: bool) -> np.ndarray: ...


@dataclass(frozen=True)
class WithHeldOut:
    """The training data's lengths. Evaluation runs the same calls, so memory must cover both."""

    data: DataLengths
    held_out: DataLengths

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self.data.prompt_lengths

    @property
    def response_lengths(self) -> np.ndarray:
        return self.data.response_lengths

    def by_step(self, steps: int, batch_size: int, seed: int, shuffle: bool) -> np.ndarray:
        return self.data.by_step(steps, batch_size, seed, shuffle)


@dataclass(frozen=True)
class WithObservation:
    """Rows to whose prompts an environment's `reset` adds about so many tokens."""

    data: DataLengths
    tokens: int

    @cached_property
    def prompt_lengths(self) -> np.ndarray:
        return self.data.prompt_lengths + self.tokens

    @property
    def response_lengths(self) -> np.ndarray:
        return self.data.response_lengths

    def by_step(self, steps: int, batch_size: int, seed: int, shuffle: bool) -> np.ndarray:
        return self.data.by_step(steps, batch_size, seed, shuffle)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What an earlier run of the same job showed."""

    response_deciles: tuple[float, ...] = ()
    # At `LEVELS`, as deciles hide a long tail. Older files have none.
    response_quantiles: tuple[float, ...] = ()
    # Measured over estimated time, by call.
    factors: dict[str, float] = field(default_factory=dict)
    # By call on the host.
    sample_seconds: dict[str, float] = field(default_factory=dict)
    # By train call, the share of tokens that it skipped.
    skipped_shares: dict[str, float] = field(default_factory=dict)
    # The share of the drawn samples that the filter dropped.
    dropped_share: float = 0.0
    # By the names in `TOOL_FIGURES`.
    tools: dict[str, float] = field(default_factory=dict)
    # With an environment, the prompts' mean length with their observations.
    prompt_tokens: float = 0.0


class HostLimit(NamedTuple):
    """A node's host memory, and who says so."""

    gb: float = inf
    source: str = ""


ASSUMED_HOST = HostLimit(NODE_MEMORY_GB, "assumed; set cluster.host_memory_gb")


@dataclass(frozen=True, kw_only=True)
class NodeSize:
    """What the job's nodes have, where the config does not say."""

    memory: HostLimit = HostLimit()
    # All the nodes are one machine, and divide that memory.
    one_machine: bool = False
    # The most devices that a node could give.
    devices: int = 0


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A job to plan: its settings, graph, models, hardware profile and data."""

    config: Config
    graph: Graph
    specs: dict[str, ModelSpec]
    profile: Profile
    data: DataLengths | None = None
    calibration: Calibration = Calibration()
    node_size: NodeSize = NodeSize()
    # By call: its traced working memory over the closed forms', where a plan did not fit after all.
    memory_factors: dict[str, float] = field(default_factory=dict)
    _costs: dict[tuple[str, int, int, bool], LayerCosts] = field(default_factory=dict, init=False)
    _samples: dict[str, SampleStats] = field(default_factory=dict, init=False)

    @cached_property
    def devices(self) -> int:
        return self.config.cluster.devices

    @cached_property
    def devices_per_node(self) -> int:
        return self.config.cluster.devices_per_node

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.profile.device]

    @cached_property
    def memory_bytes(self) -> float:
        """Of one device. A CPU rank has its share of the node, less the process itself."""
        profile = self.profile
        if self.config.cluster.device_memory_gb:
            return self.config.cluster.device_memory_gb * GB
        if profile.device == "cuda":
            return profile.memory_gb * GB
        each = profile.memory_gb / (self.devices if profile.one_host else self.devices_per_node)
        return max(each - profile.overheads.process_gb, each / 10) * GB

    @cached_property
    def host_limit(self) -> HostLimit:
        """What a node has, or the job asks for if that is less."""
        cluster, had = self.config.cluster, self.node_size.memory
        if cluster.host_memory_gb:
            had = HostLimit(cluster.host_memory_gb, "cluster.host_memory_gb")
        elif self.node_size.one_machine:
            had = had._replace(gb=had.gb / cluster.nodes)
        asked = cluster.launcher == "slurm" and cluster.memory_gb
        return min(had, HostLimit(asked or inf, "cluster.memory_gb"))

    @cached_property
    def prompts(self) -> Lengths:
        """An environment's observation may make any prompt as long as is allowed."""
        prompts, config = self._given_prompts, self.config
        if not config.generation.environment:
            return prompts
        if (seen := self.calibration.prompt_tokens) and not config.workload.prompt_tokens:
            prompts = replace(prompts, quantiles=np.round(prompts.quantiles + seen - prompts.mean))
        readers = (call for call in self.graph.calls.values() if call.model and call.uses_prompt)
        room = min(self.spec(c).max_positions for c in readers) - config.generation.max_new_tokens
        longest = max(min(config.data.max_prompt_tokens, room), config.workload.prompt_tokens or 1)
        return prompts.within(1, longest)

    @cached_property
    def tool_use(self) -> ToolWorkload | None:
        """None without tools, and without keys that stand for them."""
        calls = [call for call in self.graph.calls.values() if call.kind is Kind.GENERATE]
        answers = max((self.rows(call) * call.samples_per_row for call in calls), default=0)
        return ToolWorkload.of(self.config, self.calibration.tools, answers) if calls else None

    def tool_workers(self, layout: Layout) -> int:
        """The most of one dp replica."""
        return self.config.generation.tool_workers or self.sizes.max_num_seqs * layout.pp

    @property
    def _given_prompts(self) -> Lengths:
        if given := self.config.workload.prompt_tokens:
            return Lengths.fixed(given)
        if self.data is not None:
            return self._lengths_of(self.data, lambda rows: rows.prompt_lengths)
        return Lengths.fixed(self.config.data.max_prompt_tokens)

    @cached_property
    def generated(self) -> Lengths:
        """Unless something says otherwise, every answer runs to its limit."""
        generation, given = self.config.generation, self._given_responses
        longest = max(generation.max_new_tokens, self.config.workload.response_tokens or 0)
        shortest = min(generation.min_new_tokens + 1, longest)
        if given and self.config.workload.force_lengths:
            return given.within(min(given.min, limit := generation.max_new_tokens), limit)
        if self.config.data.path == "synthetic":  # It has no end token.
            return Lengths.fixed(generation.max_new_tokens)
        if given:
            return given.within(min(shortest, given.min), longest)
        if len(quantiles := self.calibration.response_quantiles) == len(LEVELS):
            return Lengths.of(np.array(quantiles)).within(shortest, longest)
        if self.calibration.response_deciles:
            return Lengths.through(self.calibration.response_deciles).within(shortest, longest)
        return Lengths.fixed(longest).within(shortest, longest)

    @cached_property
    def stored(self) -> Lengths:
        """The responses that the data holds."""
        if self._given_responses:
            return self._given_responses
        if self.data is not None and RESPONSES_PER_ROW[self.graph.data]:
            return self._lengths_of(self.data, lambda rows: rows.response_lengths)
        return Lengths.fixed(self.config.generation.max_new_tokens)

    def mapping_seconds(self, size: Numbers) -> Numbers:
        """The time to map `size` bytes at the fixed addresses that CUDA graphs need."""
        return self.profile.captures * self.profile.overheads.mapping_seconds * size / GB

    def samples(self, call: Call) -> SampleStats:
        """A step's work for a call."""
        if call.name not in self._samples:
            self._samples[call.name] = self._samples_of(call)
        return self._samples[call.name]

    def worked_share(self, call: Call) -> float:
        """The share of its time that a call needs when it lacks samples. Memory is for all."""
        skipped, dropped = self.config.workload.skipped_share, self.config.workload.dropped_share
        if skipped is None:
            skipped = self.calibration.skipped_shares.get(call.name, 0.0)
        if dropped is None:
            dropped = self.calibration.dropped_share
        kept = min(1.0, (1 - dropped) * self.config.rows_per_step / self.config.train.batch_size)
        share = (1 - skipped if call.skips_by else 1.0) * (kept if call.drops_samples else 1.0)
        return max(share, _LEAST_WORKED)

    def rows(self, call: Call) -> int:
        return self.config.train.batch_size if call.filtered_by else self.config.rows_per_step

    def minibatches(self, call: Call) -> int:
        return self.config.train.minibatches if call.kind is Kind.TRAIN else 1

    def known_lengths(self, call: Call) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Prompts as [steps, rows] and responses as [steps, samples], where the data fixes them."""
        prompts = responses = None
        rows = self._rows_by_step if self.rows(call) == self.config.rows_per_step else None
        if self.data is not None and rows is not None:
            if not (self.config.workload.prompt_tokens or self.config.generation.environment):
                copies = 1 if call.uses_prompt else call.samples_per_row
                prompts = self.data.prompt_lengths[rows].repeat(copies, axis=1)
            if self._is_stored(call) and not self._given_responses:
                responses = self.data.response_lengths[rows].reshape(len(rows), -1)
        return prompts, responses

    def spec(self, call: Call) -> ModelSpec:
        assert call.model
        return self.specs[call.model].base if call.base_only else self.specs[call.model]

    def costs(self, call: Call, layout: Layout, *, sequence_parallel: bool = False) -> LayerCosts:
        assert call.model
        if (key := (call.name, layout.tp, layout.ep, sequence_parallel)) not in self._costs:
            self._costs[key] = (
                split_by_tokens(self.costs(call, layout), self.profile, self.spec(call))
                if sequence_parallel
                else layer_costs(self.profile, self.spec(call), layout.tp, layout.ep)
            )
        return self._costs[key]

    def _samples_of(self, call: Call) -> SampleStats:
        rows, per_row = self.rows(call), call.samples_per_row
        samples = SampleStats(
            count=rows * per_row,
            per_row=per_row if call.uses_prompt else 1,
            together=per_row if self.graph.keeps_rows_whole(call) else 1,
            prompts=self.prompts,
            responses=self.stored if self._is_stored(call) else self.generated,
        )
        if self.tool_use and self._is_generated(call):
            samples = replace(samples, sampled=self.tool_use.sampled_share(samples.responses.mean))
        prompts, responses = self.known_lengths(call)
        if prompts is None or not call.uses_prompt:
            return samples
        answers = per_row * samples.responses.max
        if responses is not None:
            answers = responses.reshape(*prompts.shape, per_row).sum(axis=2)
        longest = np.sort(prompts + answers).max(axis=0)[::-1]
        return replace(samples, longest_rows=tuple(longest.tolist()))

    def _lengths_of(self, data: DataLengths, part: Callable[[DataLengths], np.ndarray]) -> Lengths:
        """Those of the rows that the run trains on, within bounds that held-out rows keep too."""
        if isinstance(data, WithHeldOut) and not self.config.train.steps:
            return Lengths.of(part(data.held_out))
        taken = part(data) if self._rows_by_step is None else part(data)[self._rows_by_step]
        others = part(data.held_out) if isinstance(data, WithHeldOut) else taken
        shortest, longest = min(taken.min(), others.min()), max(taken.max(), others.max())
        if self._rows_by_step is None and self.config.data.weights:
            taken = taken[data.by_step(1, _WEIGHTED_DRAWS, 0, True)[0]]
        return Lengths.of(taken).within(int(shortest), int(longest))

    @cached_property
    def _rows_by_step(self) -> np.ndarray | None:
        """Unknown with held-out data, whose batches go through the same calls."""
        config, train = self.config, self.config.train
        per_row = max(call.samples_per_row for call in self.graph.calls.values())
        samples = train.steps * config.rows_per_step * per_row
        if self.data is None or config.eval.path or samples > _MAX_SAMPLES_FOLLOWED:
            return None
        return self.data.by_step(
            train.steps, config.rows_per_step, config.seed, config.data.shuffle
        )

    def _is_stored(self, call: Call) -> bool:
        return bool(RESPONSES_PER_ROW[self.graph.data]) and not self._is_generated(call)

    def _is_generated(self, call: Call) -> bool:
        writer = self.graph.calls.get(self.graph.writers.get(call.response, ""))
        # Retokenized text is as long as the response that it was made from.
        return writer is not None and (not writer.on_host or self._is_generated(writer))

    @cached_property
    def _given_responses(self) -> Lengths | None:
        workload = self.config.workload
        if workload.response_tokens is None:
            return None
        return Lengths.lognormal(workload.response_tokens, workload.response_spread)
