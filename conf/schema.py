"""The whole configuration as frozen values, and its keys by their dotted names."""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from conf.cluster_keys import Cluster
from conf.errors import InputError
from conf.files import read_as, write_document
from conf.keys import Tag, flatten, key, walk
from conf.log_keys import Log
from conf.sections import (
    ROLES,
    Checkpoint,
    Data,
    Eval,
    Generation,
    Model,
    Reward,
    Runtime,
    Search,
    Train,
    WatchdogConfig,
    Workload,
)

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2}
# The planner's time and memory grow with the devices.
MAX_DEVICES = 16_384


@dataclass(frozen=True, kw_only=True)
class Config:
    algorithm: dict[str, Any] = key(
        {},
        Tag.FREE,
        entries={
            "name": Tag.FIXED | Tag.HISTORY,
            "data": Tag.FIXED,
            "calls": Tag.FIXED,
            # It only saves work, so a run or a campaign's cell from before it is the same one.
            "optional_calls": Tag.LAUNCH | Tag.JOB,
            "zero_advantage": Tag.LAUNCH | Tag.JOB,
            # It only offers options. Those that are set are entries of their own.
            "shared_options": Tag.LAUNCH | Tag.JOB,
        },
    )
    """`ppo`, `grpo`, `dapo`, `gspo`, `cispo`, `remax`, `distill`, `dpo`, `sft`, `rm` or your own;
    `algorithm.NAME` sets an option."""
    run_dir: str | None = key(None, Tag.LAUNCH | Tag.JOB | Tag.SHARED)
    """The run's folder. Unset: a new one under `runs/`."""
    from_checkpoint: str | None = key(None, Tag.FREE)
    """`RUN_DIR/checkpoints/step-N`: a new run with its own settings starts there, at N + 1."""
    seed: int = key(0, Tag.FIXED | Tag.SHARED, min=0)
    """Fixes data order, sampling and the search."""
    plan: str = key("search", Tag.REPLAN)
    """`search`, `heuristic`, `uniform`, `split` or a plan file."""
    profile: str = key("auto", Tag.REPLAN)
    """`auto`, `datasheet` or a profile file."""
    wait: bool = key(False, Tag.LAUNCH)
    """Follow a Slurm job to its end."""
    dry_run: bool = key(False, Tag.LAUNCH)
    """Check, print the job script, and submit nothing."""
    json: bool = key(False, Tag.LAUNCH)
    """Print one JSON object on stdout."""
    cache_dir: str | None = key(None, Tag.JOB)
    """Profiles and tokenized data; jobs must see it. Unset: `$XDG_CACHE_HOME/reshard`."""
    cluster: Cluster = field(default_factory=Cluster)
    # By role. Those of `ROLES` are always there.
    models: dict[str, Model] = field(default_factory=dict, metadata={"names": (*ROLES, "NAME")})
    data: Data = field(default_factory=Data)
    reward: Reward = field(default_factory=Reward)
    generation: Generation = field(default_factory=Generation)
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    log: Log = field(default_factory=Log)
    search: Search = field(default_factory=Search)
    workload: Workload = field(default_factory=Workload)
    watchdog: WatchdogConfig = field(default_factory=WatchdogConfig)
    runtime: Runtime = field(default_factory=Runtime)

    def __post_init__(self) -> None:
        object.__setattr__(self, "models", dict.fromkeys(ROLES, Model()) | self.models)
        for role, head in ROLES.items():
            if self.models[role].head not in (None, head):
                raise InputError(f"models.{role}.head is always {head}. Use a role of your own.")
        for role, model in self.models.items():
            if model.reward_weight is not None and (role in ROLES or self.head(role) != "reward"):
                raise InputError(
                    f"models.{role}.reward_weight is for a reward model with a name of your own "
                    "and no other head. That of models.reward is reward.model_weight."
                )
        if self.cluster.devices > MAX_DEVICES:
            raise InputError(
                f"cluster.nodes={self.cluster.nodes} with cluster.devices_per_node="
                f"{self.cluster.devices_per_node} is {self.cluster.devices:,} devices. A run has "
                f"at most {MAX_DEVICES:,}."
            )
        if self.generation.min_new_tokens > self.generation.max_new_tokens:
            raise InputError(
                f"generation.min_new_tokens={self.generation.min_new_tokens} is over "
                f"generation.max_new_tokens={self.generation.max_new_tokens}."
            )
        least, most = self.generation.min_new_tokens, self.generation.max_new_tokens
        if not least <= (self.eval.max_new_tokens or most) <= most:
            raise InputError(
                f"eval.max_new_tokens={self.eval.max_new_tokens} must be between "
                f"generation.min_new_tokens={least} and generation.max_new_tokens={most}, for "
                "which memory is planned. For longer answers, evaluate in a run of its own, with "
                "train.steps=0 and a higher generation.max_new_tokens."
            )
        if not self.train.steps and not self.eval.path:
            raise InputError("train.steps=0 only evaluates, and eval.path is not set.")
        if "" in self.generation.stop:
            raise InputError("generation.stop has an empty string, which every answer contains.")
        if self.workload.force_lengths and not self.workload.response_tokens:
            raise InputError(
                "workload.force_lengths=true needs workload.response_tokens, the mean length."
            )
        mean, longest = self.workload.tool_seconds, self.workload.longest_tool_seconds
        if mean is not None and longest is not None and longest < mean:
            raise InputError(
                f"workload.longest_tool_seconds={longest:g} is below the mean, "
                f"workload.tool_seconds={mean:g}."
            )

    @property
    def dtype(self) -> str:
        return self.runtime.dtype or ("bfloat16" if self.cluster.device == "cuda" else "float32")

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def rows_per_step(self) -> int:
        """The rows that a step draws, of which it trains `train.batch_size`."""
        return math.ceil(round(self.train.batch_size * self.train.oversample, 6))

    def evaluates_after(self, step: int) -> bool:
        """With held-out data: at each `eval.every_steps`, and after the last step."""
        return bool(self.eval.path) and (
            step % self.eval.every_steps == 0 or step == self.train.steps
        )

    @property
    def eval_generation(self) -> Generation:
        """How an evaluation samples: always whole answers, and only one if it is greedy."""
        own = {k: v for k, v in vars(self.eval).items() if k in vars(self.generation)}
        own = {name: value for name, value in own.items() if value is not None}
        settings = replace(self.generation, slices=1, lag=0, **own)
        return settings if settings.temperature else replace(settings, samples_per_prompt=1)

    @property
    def largest_sampler(self) -> Generation:
        """Each sampling setting that needs memory, whether training or evaluation turns it on."""
        train, held_out = self.generation, self.eval_generation
        return replace(
            train,
            temperature=train.temperature or held_out.temperature,
            top_k=max(train.top_k, held_out.top_k),
            top_p=min(train.top_p, held_out.top_p),
        )

    @property
    def options(self) -> dict[str, Any]:
        """What an algorithm's functions get as `batch.options`."""
        of_the_run = {"dtype": self.dtype, "max_new_tokens": self.generation.max_new_tokens}
        return {"kl_coef": self.train.kl_coef, **of_the_run, **self.algorithm}

    def head(self, role: str) -> str:
        """The model's output layer: `lm`, `value` or `reward`."""
        model = self.models[role]
        return model.head or ROLES.get(role, "lm" if model.reward_weight is None else "reward")

    def by_key(self) -> dict[str, Any]:
        """The value of every key, by its dotted name."""
        values = {n: attrgetter(n)(self) for n in KEYS if not n.startswith("models.")}
        for role, model in self.models.items():
            values |= flatten(vars(model), f"models.{role}.")
        return values

    def non_default(self) -> dict[str, Any]:
        """The keys that are set. Hashes hold only these, so that a new key changes no hash."""
        return {n: v for n, v in self.by_key().items() if v != KEYS[schema_name(n)].default}

    def save(self, path: Path) -> None:
        write_document(path, asdict(self))

    @staticmethod
    def load(path: Path) -> "Config":
        return read_as(path, Config)


_FIXED_BY_ROLE = [f"models.{role}.{name}" for role in ROLES for name in ("head", "reward_weight")]
# Every key. `models.NAME` stands for any role of the user's own.
KEYS = {name: each for name, each in walk(Config) if name not in _FIXED_BY_ROLE}


def schema_name(name: str) -> str:
    """The name under which `KEYS` lists a key: `models.NAME.lr` for `models.teacher.lr`."""
    return name if name in KEYS else re.sub(r"^models\.\w+\.", "models.NAME.", name)


def tags_of(name: str) -> Tag:
    """The tags of a key, or of an entry within one, such as `algorithm.calls.reward.kind`."""
    name, entry = schema_name(name), ""
    while name not in KEYS:
        name, entry = name.rsplit(".", 1)
    return KEYS[name].entries.get(entry, KEYS[name].tags)


class CacheKey:
    """The values of the keys with one tag, for the hash that names a cache entry.

    Existing entries fix the order in which a hash takes the keys that it began with. Any key that
    is tagged later follows in `rest`, and only where it is set, so those entries are still found.
    """

    def __init__(self, config: Config, tag: Tag) -> None:
        self._left = {name: v for name, v in config.by_key().items() if tag in tags_of(name)}
        self._set = config.non_default()

    def take(self, section: str, names: str) -> dict[str, Any]:
        return {name: self._left.pop(f"{section}.{name}") for name in names.split()}

    def rest(self) -> list[tuple[str, Any]]:
        return sorted(each for each in self._left.items() if each[0] in self._set)
