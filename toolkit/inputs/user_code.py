"""Checks the user's Python before any job: the algorithm's module and the reward functions."""

import ast
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from conf.algorithm_files import function_files, split_function
from conf.errors import InputError, suggestion, warn
from conf.log import log
from conf.schema import Config
from runtime.data.columns import cell
from runtime.data.rows import Rows
from runtime.data.text import Text
from runtime.rewards.answers import is_words
from runtime.rewards.arguments import check_kwargs, check_no_column
from runtime.rewards.builtin import ANSWER_COLUMNS, expected_answers
from runtime.rewards.function import (
    BATCH_ARGUMENTS,
    ENVIRONMENTS,
    TRL_ARGUMENTS,
    VERL_ARGUMENTS,
    Sample,
)
from runtime.rewards.imports import PACKAGES
from runtime.rewards.pool import argument_names, describe, make_samples, with_episode
from runtime.rewards.process import CallError, RewardWorker, by_process
from runtime.rewards.specs import RewardSpec, metric_names, read_specs, read_weights
from runtime.rewards.trainer_state import trainer_state
from search.plan.graph import Graph, Kind
from search.plan.reward_calls import has_weighted_model
from toolkit.inputs.hub import Need
from toolkit.inputs.inherited import check_extra_keys
from toolkit.inputs.models import locate
from toolkit.inputs.tools import ToolTrial


def check_algorithm(config: Config, graph: Graph) -> None:
    """Checks that the files define the calls' functions. They are not run, as they import torch."""
    module = module_file(str(config.algorithm["module"]))
    defined = {path: _check_file(path) for path in algorithm_files(config)}
    for call in graph.calls.values():
        file, name = split_function(call.fn or "")
        names = defined[path := Path(file or module)]
        if name and not names & {name, "*", "__getattr__"}:
            elsewhere = "" if file else f" For a function in another file, write FILE.py:{name}."
            raise InputError(
                f"algorithm.calls.{call.name}.fn={call.fn} is not defined in {path}."
                + (suggestion(name, names) or elsewhere)
            )
    check_extra_keys(config, graph)


def algorithm_files(config: Config) -> list[Path]:
    module = module_file(str(config.algorithm["module"]))
    return [module, *map(Path, function_files(config.algorithm))]


def _check_file(path: Path) -> set[str]:
    """Returns the names that it defines."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"The algorithm's {path} cannot be read: {error.strerror}.") from None
    except SyntaxError as error:
        raise InputError(f"{path} line {error.lineno}: {error.msg}.") from None
    if not (path.parent / "toolkit/_siblings.py").exists():  # Else its neighbours are Reshard's.
        _check_neighbours(path, tree)
    return _defined_names(tree)


def _check_neighbours(path: Path, tree: ast.AST) -> None:
    """Refuses the import of a module that one of Reshard's packages would hide in the ranks."""
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        for first, *inner in (module.split(".") for module in modules):
            files = [f"{first}.py", *(f"{first}/{name}.py" for name in ("__init__", *inner[:1]))]
            if first in PACKAGES and any((path.parent / file).exists() for file in files):
                raise InputError(
                    f"{path} imports {first}, and would get Reshard's package of that name "
                    "instead of the module beside it. Rename yours."
                )


def module_file(module: str) -> Path:
    if module.endswith(".py"):
        return Path(module)
    first, *inner = module.split(".")
    spec = find_spec(first) if first.isidentifier() else None
    for part in inner:
        # Searched folder by folder, since importing a package may import torch.
        places = list(spec.submodule_search_locations or []) if spec else []
        spec = PathFinder.find_spec(part, places)
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        raise InputError(
            f"algorithm.module={module} is neither a .py file nor an installed module."
        )
    return Path(spec.origin)


def _defined_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return set().union(*map(_defined_names, ast.iter_child_nodes(node)))


@contextmanager
def load_rewards(config: Config, graph: Graph) -> Iterator[dict[RewardSpec, RewardWorker]]:
    """Load the functions in workers, as the job will."""
    specs = []
    if graph.has(Kind.REWARD_FUNCTIONS):
        specs = read_specs(config.reward)
        read_weights(config.reward)
    for spec in specs:
        if spec.kind == "file" and not Path(spec.source).is_file():
            raise InputError(f"reward.fn={spec}: there is no file {spec.source}.")
        if spec.kind == "classifier":
            locate("reward.fn", spec.source, Need.WEIGHTS)
            log.info(f"loading {spec}")
    with ExitStack() as stack:
        workers: dict[RewardSpec, RewardWorker] = {}
        for group in by_process(specs):
            worker = stack.enter_context(closing(RewardWorker(group, config.reward, seed=0)))
            workers |= dict.fromkeys(worker.signatures(), worker)
        if workers:
            signatures = {spec: worker.signatures()[spec] for spec, worker in workers.items()}
            check_kwargs(config.reward.kwargs, signatures)
        yield workers


def check_rewards(
    config: Config,
    workers: dict[RewardSpec, RewardWorker],
    rows: Rows,
    key: str,
    tools: ToolTrial | None = None,
) -> list[dict[str, Any]]:
    """Checks that the functions work on the data that the config key `key` names.

    Returns each trial's reply, with the function's `name` in metrics.
    """
    alone = len(workers) == 1 and not has_weighted_model(config)
    for spec, worker in workers.items():
        _check_columns(spec, worker.signatures()[spec], rows, key, config)
        if spec.checks_answers:
            _check_truths(spec, rows, key, every=alone or config.reward.on_none == "invalid")
    trials, specs = [], read_specs(config.reward) if workers and config.reward.try_first else []
    tries = specs or (tools and config.reward.try_first)
    samples = [_made_up(rows, row, tools) for row in rows.part_starts] if tries else []
    for spec, name in zip(specs, metric_names(specs), strict=True):
        replies = [_try(config, spec, workers[spec], rows, sample) for sample in samples]
        scores = (each["score"] for reply in replies if reply for each in reply["scores"])
        if not spec.checks_answers and all(replies) and all(map(math.isnan, scores)):
            warn(
                f"reward.fn={spec} gave None in its trial on {rows.record(0).place}. Unless "
                "it is meant for other rows, check that it returns its score."
            )
        trials += [reply | {"name": name} for reply in replies if reply]
    return trials


def _check_columns(
    spec: RewardSpec, signature: dict[str, Any], rows: Rows, key: str, config: Config
) -> None:
    columns, kwargs = argument_names(rows.summary.columns), config.reward.kwargs
    environments = [ENVIRONMENTS] if config.generation.environment else []
    check_no_column(kwargs, columns, key)
    offered = {
        "trl": {*TRL_ARGUMENTS, *environments, *columns},
        "verl": {*VERL_ARGUMENTS, *columns},
        "verl_batch": {*BATCH_ARGUMENTS},
    }[signature["form"]]
    for name in signature["required"]:
        if name not in offered and name not in kwargs:
            advice = " Rename the truth's column." if name in ANSWER_COLUMNS else ""
            advice += " Set generation.environment." * (name == ENVIRONMENTS)
            raise InputError(
                f"reward.fn={spec} needs the argument {name}, and {key} has no such column. Its "
                f"other columns: {', '.join(rows.summary.columns) or 'none'}."
                + (
                    advice
                    or suggestion(name, offered)
                    or f" For one value, set reward.kwargs.{name}."
                )
            )
    if "ground_truth" in signature["required"] and columns.keys().isdisjoint(ANSWER_COLUMNS):
        warn(
            f"reward.fn={spec} gets ground_truth=None, as {key} has none of the "
            f"columns {', '.join(ANSWER_COLUMNS)}."
        )


def _check_truths(spec: RewardSpec, rows: Rows, key: str, *, every: bool) -> None:
    """Checks that some row has a ground truth, or `every` row where nothing else could score it."""
    columns = argument_names(rows.summary.columns)
    where = "in the column reward_model.ground_truth, ground_truth, answer or solution"
    if columns.keys().isdisjoint(ANSWER_COLUMNS):
        raise InputError(
            f"{rows.record(0).place}: reward.fn={spec} finds no number or formula {where}, as "
            f"{key} has none of these. Rename the column that holds the truth to `answer`."
        )
    for row in range(len(rows)):
        record = rows.record(row)
        truths = expected_answers({name: cell(record.columns, name) for name in ANSWER_COLUMNS})
        if truths and not every:
            return
        if not truths and every:
            raise InputError(
                f"{record.place}: reward.fn={spec} finds no number or formula {where}."
            )
        if truths and spec.member == "gsm8k" and all(map(is_words, truths)):
            raise InputError(
                f"{record.place}: reward.fn=gsm8k finds no number or formula {where}, only "
                f"{truths[0]!r:.80}. reward.fn=math also compares words."
            )
    if not every:
        raise InputError(
            f"reward.fn={spec} finds no number or formula in any row of {key}, {where}."
        )


def _made_up(rows: Rows, row: int, tools: ToolTrial | None) -> Sample:
    """A sample whose answer is the row's ground truth."""
    text = Text(rows.folder)
    [sample] = make_samples(text, [row], [[]])
    completion = [*expected_answers(sample["columns"]), "42"][0]
    sample |= {"completion": completion, "ids": text.encode(completion)}
    if not tools:
        return sample
    return with_episode(sample, tools.episode(rows, row, completion), tools.environment)


def _try(
    config: Config, spec: RewardSpec, worker: RewardWorker, rows: Rows, sample: Sample
) -> dict[str, Any] | None:
    """The reply to one call on the sample, or None if it fails."""
    one_by_one = worker.signatures()[spec]["form"] == "verl" or spec.kind == "classifier"
    samples = [sample] * (1 if one_by_one else config.generation.samples_per_prompt)
    state = trainer_state(config, len(rows), 0)
    try:
        return worker.call(spec, samples, state, 0, config.reward.timeout_seconds)
    except CallError as error:
        message = (
            f"{describe(spec, error, [sample])}\nThat was a trial with a made-up answer, before "
            "any job. If the function works only in the job, set reward.try_first=false."
        )
        if config.reward.on_error == "stop":
            raise InputError(message) from None
        warn(message)
        return None
