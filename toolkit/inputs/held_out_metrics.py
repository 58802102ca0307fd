"""Checks `checkpoint.keep_best` against the names that eval.jsonl will have."""

import ast
import re
from pathlib import Path
from typing import Any

import runtime
from conf.errors import InputError, suggestion
from conf.schema import Config
from runtime.data.held_out import groups_of
from runtime.data.rows import Rows
from runtime.rewards.specs import metric_names, read_specs
from search.plan.graph import RESPONSE, Graph, Kind
from search.plan.held_out import HeldOutBatching, pass_sizes
from toolkit.inputs.user_code import algorithm_files

_ROOT = Path(runtime.__file__).parents[1]


def check_best_metric(
    config: Config,
    graph: Graph,
    rows: Rows | None,
    trials: list[dict[str, Any]],
    environment_reward: str | None = None,
) -> None:
    """`trials` show what the reward functions return beside their scores, and what they log."""
    if not (metric := config.checkpoint.keep_best) or not config.train.steps:
        return
    if rows is None:
        raise InputError(
            f"checkpoint.keep_best={metric} names a held-out metric, and eval.path is not set."
        )
    rewarded = environment_reward or any(call.reads for call in graph.main_rewards)
    names = _reward_metrics(config, graph) if rewarded else []
    names += [f"reward/{environment_reward}"] * bool(environment_reward)
    if graph.evaluated & set(graph.trained.values()):
        names += _loss_metrics(config, graph)
    names += ["response_length", *["cut_off_share"] * graph.has(Kind.GENERATE)]
    returned = (f"reward/{t['name']}/{part}" for t in trials for s in t["scores"] for part in s)
    names += [name for name in dict.fromkeys(returned) if not name.endswith("/score")]
    logged = [f"reward/{each['name']}/{name}" for each in trials for name, _ in each["metrics"]]
    groups = sorted({group for own in groups_of(rows) for group in own})
    known = [*logged, *names, *(f"{group}/{name}" for group in groups for name in names)]
    of_a_function = metric.startswith(tuple(f"{each}/" for each in known if "reward/" in each))
    if metric not in known and (trials or not of_a_function):
        later = " If your function gives it only for some answers, set reward.try_first=false."
        apart = f", also after {', '.join(f'{each}/' for each in groups[:6])}" if groups else ""
        raise InputError(
            f"checkpoint.keep_best={metric} is no held-out metric. This run has "
            f"{', '.join(names)}{apart}.{suggestion(metric, known)}{later * of_a_function}"
        )


def _reward_metrics(config: Config, graph: Graph) -> list[str]:
    batching = HeldOutBatching.of(config, graph)
    samples = graph.samples_per_row(RESPONSE) if graph.data_keys else batching.group
    parts = metric_names(read_specs(config.reward)) if graph.has(Kind.REWARD_FUNCTIONS) else []
    parts += [f"models.{model}" for model in graph.reward_models.values()]
    return [
        "reward",
        *(f"pass@{k}" for k in pass_sizes(samples * batching.repeats)),
        *(f"reward/{name}" for name in parts),
    ]


def _loss_metrics(config: Config, graph: Graph) -> list[str]:
    """The names that the algorithm's source spells. It is not run, as it imports torch."""
    seen: set[Path] = set()
    names = [
        "loss",
        *(key for path in algorithm_files(config) for key in _spelled_keys(path, seen)),
    ]
    prefixes = graph.metric_prefixes.values()
    return [*dict.fromkeys(prefix + name for prefix in prefixes for name in names)]


def _spelled_keys(path: Path, seen: set[Path]) -> list[str]:
    """The keys of its dicts, and of those in the algorithms and neighbours that it imports."""
    if path in seen:
        return []
    seen.add(path)
    keys: list[ast.expr | None] = []
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Dict):
            keys += node.keys
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            keys.append(node.slice)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
            names += [each.arg or "" for each in node.keywords]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names += (key for each in _imported(node, path) for key in _spelled_keys(each, seen))
    names += [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return [name for name in names if re.fullmatch(r"[\w/@.-]+", name)]


def _imported(node: ast.Import | ast.ImportFrom, importer: Path) -> list[Path]:
    package = getattr(node, "module", None) or ""
    modules = [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]
    files = (
        (_ROOT if name.startswith("runtime.algorithms.") else importer.parent)
        / f"{name.replace('.', '/')}.py"
        for name in modules
    )
    return [file for file in files if file.is_file()]
