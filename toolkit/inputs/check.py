"""Checks a run's models, data and rewards on the login node, before any job is queued."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass

from conf.errors import InputError, warn
from conf.schema import Config
from conf.site import cache_folder
from runtime.data.builtin import LETTERS, SYNTHETIC
from runtime.data.rows import Rows
from runtime.data.tokenizer import has_tokenizer
from runtime.folder import Inputs
from runtime.rewards.retokenize import Retokenizer
from search.estimate.problem import DataLengths, WithHeldOut, WithObservation
from search.plan.graph import PROMPT, Graph, Kind
from search.plan.graph_config import build_graph
from search.plan.model.spec import ModelSpec
from toolkit.inputs.adapters import warn_of_adapters
from toolkit.inputs.data import DataReader
from toolkit.inputs.defaults import with_defaults
from toolkit.inputs.held_out_metrics import check_best_metric
from toolkit.inputs.hub import Need
from toolkit.inputs.models import TINY_MODELS, check_models, explaining_os_errors, find_model
from toolkit.inputs.passes import with_steps
from toolkit.inputs.tools import load_tools
from toolkit.inputs.user_code import check_algorithm, check_rewards, load_rewards


@dataclass(frozen=True)
class Checked:
    """A config that has passed the checks, with its graph, its models' shapes and its files."""

    config: Config
    graph: Graph
    specs: dict[str, ModelSpec]
    inputs: Inputs

    def __post_init__(self) -> None:
        # Here, since a campaign gives one check's result the config of each of its cells.
        if self.config.train.passes:
            order = Rows(self.inputs.data).order
            object.__setattr__(self, "config", with_steps(self.config, order))


@explaining_os_errors()
def check_inputs(config: Config, keep_tied: Collection[str] = ()) -> Checked:
    """Fetches the models and tokenizes the data. The quick checks come first."""
    config = with_defaults(config)
    graph = build_graph(config)
    check_algorithm(config, graph)
    find_model(config, graph.main_model, Need.CONFIG)
    _check_all_is_given(config, graph)
    with load_rewards(config, graph) as workers, ExitStack() as stack:
        models = check_models(config, graph, keep_tied)
        warn_of_adapters(config, graph, models)
        reader = DataReader(config, graph, models)
        tools = stack.enter_context(load_tools(config, graph, reader))
        environment_reward = tools.inputs.reward if tools else None
        if tools and not environment_reward:
            _check_has_reward(graph)
        rows = _read_rows(config, reader)
        data = next(iter(rows.values()))
        config = with_steps(config, data.order)
        trials = {
            key: check_rewards(config, workers, each, key, tools) for key, each in rows.items()
        }
    held_out = rows.get("eval.path"), trials.get("eval.path", [])
    check_best_metric(config, graph, *held_out, environment_reward)
    chat = any(each.summary.chat for each in rows.values())
    retokenize = bool(reader.other_reward_tokens) or (chat and reader.other_reward_template)
    # A reference that is another model's base is on record too, so that no resume can change it.
    base = next((call.model for call in graph.calls.values() if call.base_only), None)
    roles = models | ({"ref": models[base]} if base else {})
    inputs = Inputs(
        models={name: str(model.folder) for name, model in roles.items()},
        random_weights=[name for name, model in roles.items() if model.random_weights],
        used_vocab=reader.used_vocab,
        untied=[name for name, model in roles.items() if model.untied],
        lora={name: model.lora for name, model in models.items() if model.lora},
        adapters={name: str(model.adapter) for name, model in models.items() if model.adapter},
        data=str(data.folder),
        eval_data=str(rows["eval.path"].folder) if config.eval.path else None,
        hub_data=reader.hub_data,
        retokenize=retokenize or reward_reads_text(config),
        # Synthetic answers run to their full length, so that benchmarks compare.
        end_tokens=[] if config.data.path == SYNTHETIC else reader.end_tokens,
        tools=tools.inputs if tools else None,
    )
    graph, cache = build_graph(config, retokenize=inputs.retokenize), cache_folder(config.cache_dir)
    for name in dict.fromkeys(graph.retokenized.values()) if chat else ():
        retokenizer = Retokenizer(config.data, inputs, name, graph.main_model, cache)
        _check_reward_template(retokenizer, list(rows.values()))
    return Checked(
        config=config,
        graph=graph,
        specs={name: model.spec for name, model in models.items()},
        inputs=inputs,
    )


def _read_rows(config: Config, reader: DataReader) -> dict[str, Rows]:
    """By key, the training data first. A run that only evaluates may have none of its own."""
    rows = {}
    if config.train.steps or config.data.path != config.eval.path:
        rows["data.path"] = reader.read("data.path", config.data.path)
    if config.eval.path:
        rows["eval.path"] = reader.read("eval.path", config.eval.path, config.eval.max_rows)
    return rows


def reward_reads_text(config: Config) -> bool:
    """Whether the reward models get each sample as text, even if they share the actor's tokenizer.

    The sampled tokens lack the template's last tokens, and may lack an end token. With random
    weights or synthetic data, as in a benchmark, that changes nothing."""
    graph = build_graph(config)
    frozen = (config.models[m] for m in graph.reward_models.values() if m not in graph.trained)
    real = any(not model.random_weights and model.path not in TINY_MODELS for model in frozen)
    return real and config.data.path not in (None, SYNTHETIC)


def data_lengths(inputs: Inputs) -> DataLengths:
    """What the planner must know of a checked run's data."""

    def read(folder: str) -> DataLengths:
        added = inputs.tools.observation_tokens if inputs.tools else 0
        return WithObservation(Rows(folder), added) if added else Rows(folder)

    rows = read(inputs.data)
    return WithHeldOut(rows, read(inputs.eval_data)) if inputs.eval_data else rows


@explaining_os_errors()
def check_data_for_planning(config: Config) -> DataLengths | None:
    """The data's rows, where there are data and a tokenizer. No weights are fetched."""
    config = with_defaults(config)
    if config.data.path in (None, SYNTHETIC):
        return None
    graph = build_graph(config)
    models = {name: find_model(config, name, Need.TOKENIZER) for name in graph.models}
    if not has_tokenizer(models[graph.main_model].folder):
        return None
    reader = DataReader(config, graph, models)
    with load_tools(config, graph, reader):
        rows = list(_read_rows(config, reader).values())
    return WithHeldOut(rows[0], rows[-1]) if config.eval.path else rows[0]


def _check_all_is_given(config: Config, graph: Graph) -> None:
    if not config.data.path:
        raise InputError(
            "data.path is not set. Name a file of prompts, completions or pairs; "
            "or set data.path=synthetic for a benchmark."
        )
    if not (config.generation.environment and graph.has(Kind.GENERATE)):
        _check_has_reward(graph)
    synthetic = SYNTHETIC in (config.data.path, config.eval.path)
    if config.generation.stop and synthetic and graph.has(Kind.GENERATE):
        raise InputError(
            "generation.stop needs a tokenizer, and synthetic data has none. Use a file of "
            "prompts, or set generation.stop=[]."
        )
    if any("\\n" in each for each in config.generation.stop):
        warn(
            "generation.stop has a backslash and an n, which match no line break. For one, write "
            """generation.stop=$'["\\n"]' in bash, or "\\n" in double quotes in a config file."""
        )
    main = graph.main_model
    path = config.models[main].path
    if path in TINY_MODELS and config.data.path not in (LETTERS, SYNTHETIC):
        warn(
            f"the model is the built-in `{path}`, which knows only the letters a to l. "
            f"Name yours with models.{main}.path."
        )


def _check_has_reward(graph: Graph) -> None:
    rewards = (call for call in graph.calls.values() if call.kind is Kind.REWARD)
    if any(not call.reads and not call.only_watches for call in rewards):
        observed = any(PROMPT in call.writes.values() for call in graph.calls.values())
        raise InputError(
            f"{graph.name} needs a reward. Set reward.fn (FILE.py:NAME, or a built-in such as "
            "gsm8k), models.reward.path, or both."
            + " Or give the environment a method get_reward()."
            * observed
        )


def _check_reward_template(retokenizer: Retokenizer, data: list[Rows]) -> None:
    """Tries the reward model's template once on each order of roles, by which it may refuse."""
    tried = set()
    for record in (rows.record(row) for rows in data for row in range(len(rows))):
        roles = () if isinstance(record.prompt, str) else tuple(m["role"] for m in record.prompt)
        if roles not in tried:
            tried.add(roles)
            retokenizer.render(record, "An answer.")
