"""Checks the user's Python before any job: the algorithm's module and the reward functions."""

import ast
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from conf.errors import InputError, suggestion
from conf.schema import Config
from runtime.data.rows import Rows
from runtime.rewards.builtin import ANSWER_COLUMNS, final_number, ground_truth
from runtime.rewards.function import TRL_ARGUMENTS, VERL_ARGUMENTS
from runtime.rewards.pool import argument_names
from runtime.rewards.process import RewardError, Worker
from runtime.rewards.specs import Spec, read_specs, read_weights
from search.plan.graph import Graph
from toolkit.hub import Need
from toolkit.models import locate


def check_algorithm(config: Config, graph: Graph) -> None:
    """Reads the module without running it, as it imports torch."""
    path = _module_file(str(config.algorithm["module"]))
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"algorithm.module: {path} cannot be read: {error.strerror}.") from None
    except SyntaxError as error:
        raise InputError(f"{path} line {error.lineno}: {error.msg}.") from None
    names = _defined_names(tree)
    for call in graph.calls.values():
        if call.fn and not names & {call.fn, "*", "__getattr__"}:
            raise InputError(
                f"algorithm.calls.{call.name}.fn={call.fn} is not defined in {path}."
                + suggestion(call.fn, names)
            )


def _module_file(module: str) -> Path:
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


def load_rewards(config: Config) -> dict[Spec, dict[str, Any]]:
    """Load the functions in a worker, as the job will, and give their signatures."""
    specs = read_specs(config.reward)
    read_weights(config.reward)
    for spec in specs:
        if spec.kind == "file" and not Path(spec.source).is_file():
            raise InputError(f"reward.fn={spec}: there is no file {spec.source}.")
        if spec.kind == "classifier":
            locate("reward.fn", spec.source, Need.WEIGHTS)
            print(f"loading {spec}", file=sys.stderr)
    worker = Worker(specs, reads_prompt=config.reward.classifier_reads_prompt, seed=0)
    try:
        return dict(zip(specs, worker.signatures(), strict=True))
    except RewardError as error:
        raise InputError(str(error)) from None
    finally:
        worker.close()


def check_reward_columns(signatures: dict[Spec, dict[str, Any]], rows: Rows, key: str) -> None:
    """Each function finds its arguments in the data that the config key `key` names."""
    columns = argument_names(rows.summary.columns)
    listed = ", ".join(rows.summary.columns) or "none"
    offered = {
        "trl": {*TRL_ARGUMENTS, *columns},
        "verl": {*VERL_ARGUMENTS, *columns},
        "verl_batch": {f"{name}s" for name in VERL_ARGUMENTS},
    }
    for spec, signature in signatures.items():
        for name in signature["required"]:
            if name not in offered[signature["form"]]:
                raise InputError(
                    f"reward.fn={spec} needs the argument {name}, and {key} has no such column. "
                    f"Its other columns: {listed}.{suggestion(name, offered[signature['form']])}"
                )
        if "ground_truth" in signature["required"] and columns.keys().isdisjoint(ANSWER_COLUMNS):
            print(
                f"warning: reward.fn={spec} gets ground_truth=None, as {key} has none of the "
                f"columns {', '.join(ANSWER_COLUMNS)}.",
                file=sys.stderr,
            )
        if str(spec) == "gsm8k":
            _check_numeric_answers(rows, columns)


def _check_numeric_answers(rows: Rows, columns: dict[str, str]) -> None:
    for row in range(len(rows)):
        record = rows.record(row)
        cells = {name: record.columns.get(columns.get(name, name)) for name in ANSWER_COLUMNS}
        if final_number(str(ground_truth(cells))) is None:
            raise InputError(
                f"{record.place}: reward.fn=gsm8k finds no number to compare with, in the column "
                "answer, solution, ground_truth or reward_model.ground_truth."
            )
