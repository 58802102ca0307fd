"""An algorithm as a graph of calls, whose edges follow from the keys that they read and write.

A key is a named column of a step's samples, such as `reward` or `old_logprobs`. It has one value
for each sample, or for each response token.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from conf.algorithm_files import split_function
from conf.errors import InputError, suggestion
from search.plan.staleness import Staleness

RESPONSE = "response"
RESPONSE_MASK = "response_mask"
RESPONSES_PER_ROW = {"prompts": 0, "completions": 1, "pairs": 2}
# The outputs of a generate call.
GENERATED = ("tokens", "logprobs", "ended")
# And with routing replay, this one.
EXPERTS = "experts"
# With tools: which tokens were sampled, and the conversation. With an environment also the prompt.
SAMPLED, EPISODE, PROMPT = "sampled", "episode", "prompt"


class HeadKind(StrEnum):
    """What a model's last layer gives."""

    LM = "lm"  # Logits over the vocabulary.
    VALUE = "value"  # A number for each token, as a critic's.
    REWARD = "reward"  # The same, but its score is read before trailing pads, as transformers does.


class Kind(StrEnum):
    GENERATE = "generate"
    INFER = "infer"
    TRAIN = "train"
    EMA = "ema"  # An exponential moving average: model += rate * (source - model).
    FUNCTION = "function"
    FILTER = "filter"  # Chooses the samples that later calls get (`filtering.py`).
    RETOKENIZE = "retokenize"  # Writes each sample in a reward model's own tokens.
    REWARD_FUNCTIONS = "score"  # The user's own.
    REWARD = "reward"  # Adds up their scores and the reward models'.


@dataclass(frozen=True, slots=True, kw_only=True)
class Correction:
    """How a model trains on its own samples, whose sampler may differ from it (`decoupling.py`)."""

    # The keys of the sampler's log-probs, and of the trainer's at the step's start. Without the
    # latter, the first update's output is the anchor, and the loss reads it as the `detached` keys.
    sampler: str
    anchor: str | None = None
    detached: tuple[str, ...] = ()
    # A weight outside `floor` and `cap` is cut by `truncate`, and zero by `mask`. `none` has none.
    mode: str = "none"
    cap: float = 1.0
    floor: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A node of the graph: one use of a model, or of a function, on a step's samples."""

    name: str
    kind: Kind
    model: str | None = None
    # It leaves out its model's LoRA adapter, as the reference does (`bases.py`).
    base_only: bool = False
    # Another model, whose weights it reads in place of samples, once that model's update is done.
    # It runs where its own model lives, so the source is reallocated there like any other copy.
    source: str | None = None
    rate: float = 0.0
    # A name in the algorithm's module, or FILE.py:NAME.
    fn: str | None = None
    # The key of the tokens that the call works on; a generate call writes it.
    response: str = RESPONSE
    reads: tuple[str, ...] = ()
    # Each key that it writes, with the name of the output that fills it.
    writes: dict[str, str] = field(default_factory=dict, hash=False)
    samples_per_row: int = 1
    greedy: bool = False
    # A reward that is logged, but not learned from. With no parts, it logs only the answers.
    only_watches: bool = False
    # False where the response key holds the whole text.
    uses_prompt: bool = True
    correction: Correction | None = None
    # A train call skips a sample if the one key is zero, or the two are equal (`skipping.py`).
    skips_by: tuple[str, ...] = ()
    # The key of the experts that it takes in place of its routers' choice (`routing_replay.py`).
    replays: str | None = None
    # With tools (`tools.py`), the keys of: the mask of the tokens that it sees, each sample's own
    # prompt, and the conversations.
    mask: str | None = None
    prompts: str | None = None
    episodes: str | None = None
    # The filter whose rows it gets, and whether it also lacks the single samples that that drops.
    filtered_by: str | None = None
    drops_samples: bool = False

    @property
    def on_host(self) -> bool:
        return self.model is None

    @property
    def has_own_file(self) -> bool:
        """Whether its function is from another file than the algorithm's module."""
        return bool(split_function(self.fn or "")[0])

    @property
    def uses_state(self) -> bool:
        return self.on_host and self.fn is not None

    @property
    def takes_samples(self) -> bool:
        return self.source is None

    @property
    def needs_placing(self) -> bool:
        return self.takes_samples and not self.on_host

    @property
    def updates(self) -> bool:
        """Whether it writes a new version of its model's weights."""
        return self.kind in (Kind.TRAIN, Kind.EMA)

    @property
    def records(self) -> bool:
        """Whether it generates, and notes each token's experts for other calls to replay."""
        return self.kind is Kind.GENERATE and EXPERTS in self.writes.values()

    def follows(self, update: "Call") -> bool:
        """Whether it reads weights that `update` changes."""
        return self.model == update.model and not self.base_only

    @property
    def token_keys(self) -> tuple[str, ...]:
        """The keys that a model's layers need, as against its head."""
        return (self.response, *filter(None, (self.replays, self.mask, self.prompts)))

    @property
    def hidden_keys(self) -> tuple[str, ...]:
        """The keys that only the runtime reads, and no function of the algorithm's."""
        return tuple(filter(None, (self.replays, self.mask, self.prompts, self.episodes)))

    @property
    def outputs(self) -> tuple[str, ...]:
        """What a generate call keeps of each answer, whether or not a key names it."""
        return tuple(dict.fromkeys((*GENERATED, *self.writes.values())))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The keys that must exist before it starts."""
        if self.kind is Kind.GENERATE or not self.takes_samples:
            return self.reads
        return tuple(dict.fromkeys((self.response, *self.hidden_keys, *self.reads)))


@dataclass(frozen=True, kw_only=True)
class Graph:
    """An algorithm's calls. Models have any names: only their heads and calls tell them apart."""

    name: str
    # What a row of data holds: prompts, completions or pairs.
    data: str
    calls: dict[str, Call]
    # By model.
    heads: dict[str, HeadKind]
    # Its tokenizer reads the data, and its metrics have no prefix.
    main_model: str
    # The models that have a LoRA adapter.
    adapted: frozenset[str] = frozenset()
    # How many steps ahead the generate calls work.
    staleness: Staleness = Staleness()
    # The optional calls that this run does without. A plan file may still name them.
    left_out: dict[str, Call] = field(default_factory=dict)
    # The anchor calls that it has, or would have with other settings, each with its train call.
    anchors: dict[str, str] = field(default_factory=dict)

    def has(self, kind: Kind) -> bool:
        return any(call.kind is kind for call in self.calls.values())

    def scores(self, model: str) -> bool:
        """Whether the model gives numbers, not logits."""
        return self.heads[model] is not HeadKind.LM

    @property
    def data_keys(self) -> tuple[str, ...]:
        return (RESPONSE, RESPONSE_MASK) if RESPONSES_PER_ROW[self.data] else ()

    @cached_property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(call.model for call in self.calls.values() if call.model))

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """Its models, and the reference where that is another model's base."""
        shared = any(call.base_only for call in self.calls.values())
        return (*self.models, "ref") if shared else self.models

    @cached_property
    def placed(self) -> tuple[str, ...]:
        """The calls that a plan places, in an order in which they can run."""
        return tuple(name for name in self.order if self.calls[name].needs_placing)

    @cached_property
    def trained(self) -> dict[str, str]:
        """Each trained model, with the call that trains it."""
        return {c.model: c.name for c in self.calls.values() if c.kind is Kind.TRAIN and c.model}

    @cached_property
    def updated(self) -> dict[str, str]:
        """Each model whose weights change, trained or not, with the call that changes them."""
        return {c.model: c.name for c in self.calls.values() if c.updates and c.model}

    @cached_property
    def reward_models(self) -> dict[str, str]:
        """The keys that reward calls add up and that hold a model's score, each with its model."""
        parts = (key for c in self.calls.values() if c.kind is Kind.REWARD for key in c.reads)
        return {key: model for key in parts if (model := self.calls[self.writers[key]].model)}

    @cached_property
    def retokenized(self) -> dict[str, str]:
        """The retokenize calls, each with the reward model that reads its tokens."""
        scoring = (self.calls[self.writers[key]] for key in self.reward_models)
        return {self.writers[c.response]: c.model for c in scoring if c.model and not c.uses_prompt}

    @cached_property
    def main_rewards(self) -> tuple[Call, ...]:
        """The reward calls on the main response. As a rule there is one, or none."""
        calls = self.calls.values()
        return tuple(c for c in calls if c.kind is Kind.REWARD and c.response == RESPONSE)

    @cached_property
    def metric_prefixes(self) -> dict[str, str]:
        """By trained model. The main model's metrics, or else the first's, have none."""
        leading = min(self.trained, key=lambda model: model != self.main_model, default=None)
        return {model: "" if model == leading else f"{model}_" for model in self.trained}

    def home_call(self, model: str) -> str:
        """The call whose layout owns the model's weights: its training, or else its first call."""
        return self._home_calls[model]

    @cached_property
    def _home_calls(self) -> dict[str, str]:
        firsts = {self.calls[name].model or "": name for name in reversed(self.placed)}
        return {**firsts, **self.trained}

    def keeps_rows_whole(self, call: Call) -> bool:
        """A loss over pairs needs both answers in one micro-batch."""
        return self.data == "pairs" and call.response == RESPONSE and call.fn is not None

    @cached_property
    def writers(self) -> dict[str, str]:
        writers = dict.fromkeys(self.data_keys, "the data")
        for call in self.calls.values():
            for key in call.writes:
                if key in writers:
                    raise InputError(
                        f"algorithm {self.name}: the key {key} is written twice, "
                        f"by {writers[key]} and by {call.name}."
                    )
                writers[key] = call.name
        return {key: name for key, name in writers.items() if key not in self.data_keys}

    def samples_per_row(self, key: str) -> int:
        if key in self.data_keys:
            return RESPONSES_PER_ROW[self.data]
        return self.calls[self.writers[key]].samples_per_row

    @cached_property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """What each call waits for within a step. An update waits for the model's readers."""
        parents = {}
        for call in self.calls.values():
            for key in call.inputs:
                if key not in self.writers and key not in self.data_keys:
                    raise InputError(
                        f"algorithm {self.name}: {call.name} reads the key {key}, which no call "
                        f"writes.{suggestion(key, self.writers)}"
                    )
            before = [self.writers[key] for key in call.inputs if key in self.writers]
            if call.updates:
                others = (other for other in self.calls.values() if other is not call)
                before += [other.name for other in others if other.follows(call)]
            if call.filtered_by:
                before.append(call.filtered_by)
            if call.source:
                before.append(self.updated[call.source])
            parents[call.name] = tuple(dict.fromkeys(before))
        return parents

    @cached_property
    def ancestors(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for name in self.order:
            parents = self.parents[name]
            found[name] = frozenset(parents).union(*(found[parent] for parent in parents))
        return found

    def with_ancestors(self, names: Collection[str]) -> frozenset[str]:
        return frozenset(names).union(*(self.ancestors[name] for name in names))

    @cached_property
    def order(self) -> tuple[str, ...]:
        """The calls as listed, but each after those that it waits for."""
        try:
            TopologicalSorter(self.parents).prepare()
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise InputError(f"algorithm {self.name} has a cycle: {cycle}.") from None
        order: list[str] = []
        while len(order) < len(self.calls):
            waiting = (name for name in self.calls if name not in order)
            order.append(next(name for name in waiting if set(self.parents[name]) <= set(order)))
        return tuple(order)

    @cached_property
    def evaluated(self) -> frozenset[str]:
        """What runs on held-out data: up to the reward, and up to the loss if none is learned from.

        No filter does, as a score must be of all rows.
        """
        ends = [call.name for call in self.main_rewards]
        if all(call.only_watches for call in self.main_rewards):
            ends += self.trained.values()
        needed = self.with_ancestors(ends)
        return frozenset(name for name in needed if self.calls[name].kind is not Kind.FILTER)
