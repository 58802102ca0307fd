"""The config keys in a command's `--help`, grouped by topic."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from conf.algorithm_keys import CommonOptions
from conf.keys import Key, Tag, walk
from conf.schema import KEYS
from conf.shared_options import SharedOptions

# In the order that a new user needs them. Most topics are a section of the config.
_TOPICS = {
    "run": "the algorithm, the folder and how the command behaves",
    "models": "the actor (policy), reference, critic and reward models",
    "data": "training data",
    "reward": "reward functions",
    "algorithm": "shared options; docs/configuration.md lists each algorithm's own",
    "generation": "sampling (rollouts)",
    "train": "batches and the optimizer",
    "eval": "evaluation on held-out data",
    "checkpoint": "checkpoints and the export",
    "log": "experiment tracking",
    "cluster": "nodes and devices",
    "slurm": "the Slurm job",
    "search": "the plan and its search",
    "workload": "the lengths that the planner assumes",
    "runtime": "precision and kernels",
    "watchdog": "hung ranks",
}
_CLUSTER_GROUP = "A file of cluster keys: `local`, `slurm`, `h100`, `h200`, `a100`, or your own."
_WIDTH = 100


def topics(prefixes: Sequence[str]) -> dict[str, str]:
    """Each topic's help, on the keys that start with one of `prefixes`."""
    entries: dict[str, list[str]] = {topic: [] for topic in _TOPICS}
    entries["cluster"].append(_entry("cluster=local", _CLUSTER_GROUP))
    for name, key in _keys():
        if name.startswith(tuple(prefixes)):
            entries[_topic_of(name, key)].append(describe([(name, key)]))
    return {
        topic: "\n".join([f"{topic}: {_TOPICS[topic]}", *lines])
        for topic, lines in entries.items()
        if lines
    }


def describe(keys: Iterable[tuple[str, Key]]) -> str:
    """The lines of `--help` on these keys."""
    return "\n".join(_entry(f"{name}={default_of(key)}", key.meaning) for name, key in keys)


def default_of(key: Key) -> str:
    text = "ppo" if key.name == "algorithm" else str(key.default)
    return {"None": "null", "True": "true", "False": "false"}.get(text, text)


def _keys() -> Iterator[tuple[str, Key]]:
    yield from KEYS.items()
    yield from walk(CommonOptions, "algorithm.")
    yield from walk(SharedOptions, "algorithm.")


def _topic_of(name: str, key: Key) -> str:
    if Tag.SLURM in key.tags and name.startswith("cluster."):
        return "slurm"
    if name in ("plan", "profile"):
        return "search"
    return name.partition(".")[0] if "." in name else "run"


def _entry(setting: str, meaning: str) -> str:
    lines = textwrap.wrap(meaning, _WIDTH - 6, break_long_words=False, break_on_hyphens=False)
    return "\n      ".join([f"  {setting}", *lines])
