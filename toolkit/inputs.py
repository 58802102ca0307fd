"""Checks a run's models, data and rewards on the login node, before any job is queued."""

import sys
from dataclasses import dataclass

from conf.errors import InputError
from conf.schema import Config
from conf.site import cache_folder
from runtime.data.builtin import LETTERS, SYNTHETIC, SYNTHETIC_ROWS, synthetic_rows
from runtime.data.chat import with_template
from runtime.data.limits import Limits
from runtime.data.prepare import Recipe, prepare
from runtime.data.rows import Rows
from runtime.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from runtime.folder import Inputs
from runtime.rewards.process import RewardError
from runtime.rewards.retokenize import Retokenizer
from search.plan.graph import RESPONSES_PER_ROW, Graph, Kind
from search.plan.graph_config import build_graph
from search.plan.shape import Shape
from toolkit.code_checks import check_algorithm, check_reward_columns, load_rewards
from toolkit.defaults import with_defaults
from toolkit.hub import Need
from toolkit.models import (
    TINY,
    FoundModel,
    check_models,
    explaining_os_errors,
    find_end_tokens,
    find_model,
    main_model,
    vocabulary_error,
)

__all__ = ["Checked", "check_data_for_planning", "check_inputs", "with_defaults"]


@dataclass(frozen=True)
class Checked:
    config: Config
    graph: Graph
    shapes: dict[str, Shape]
    inputs: Inputs


@explaining_os_errors()
def check_inputs(config: Config) -> Checked:
    """Fetches the models and tokenizes the data. The quick checks come first."""
    config = with_defaults(config)
    graph = build_graph(config)
    check_algorithm(config, graph)
    find_model(config, main_model(graph), Need.CONFIG)
    _check_all_is_given(config, graph)
    scored = any(call.kind is Kind.SCORE for call in graph.calls.values())
    signatures = load_rewards(config) if scored else {}
    models = check_models(config, graph)
    reader = _Reader(config, graph, models)
    rows = {"data.path": reader.read("data.path", str(config.data.path))}
    if config.eval.path:
        rows["eval.path"] = reader.read("eval.path", config.eval.path, config.eval.max_rows)
    for key, each in rows.items():
        check_reward_columns(signatures, each, key)
    chat = any(each.summary.chat for each in rows.values())
    inputs = Inputs(
        models={name: str(model.folder) for name, model in models.items()},
        random_weights=[name for name, model in models.items() if model.random_weights],
        data=str(rows["data.path"].folder),
        eval_data=str(rows["eval.path"].folder) if config.eval.path else None,
        retokenize=reader.other_reward_tokens or (chat and reader.other_reward_template),
        # Synthetic answers run to their full length, so that benchmarks compare.
        end_tokens=[] if config.data.path == SYNTHETIC else reader.end_tokens,
    )
    if inputs.retokenize and chat:
        _check_reward_template(Retokenizer(config, inputs), list(rows.values()))
    return Checked(
        config=config,
        graph=build_graph(config, retokenize=inputs.retokenize),
        shapes={name: model.shape for name, model in models.items()},
        inputs=inputs,
    )


@explaining_os_errors()
def check_data_for_planning(config: Config) -> Rows | None:
    """The data's rows, where there are data and a tokenizer. No weights are fetched."""
    config = with_defaults(config)
    if config.data.path in (None, SYNTHETIC):
        return None
    graph = build_graph(config)
    models = {name: find_model(config, name, Need.TOKENIZER) for name in graph.models}
    if not has_tokenizer(models[main_model(graph)].folder):
        return None
    return _Reader(config, graph, models).read("data.path", str(config.data.path))


def _check_all_is_given(config: Config, graph: Graph) -> None:
    if not config.data.path:
        raise InputError(
            "data.path is not set. Name a file of prompts, completions or pairs; "
            "or set data.path=synthetic for a benchmark."
        )
    if any(call.kind is Kind.REWARD and not call.reads for call in graph.calls.values()):
        raise InputError(
            f"{graph.name} needs a reward. Set reward.fn (FILE.py:NAME, or a built-in such as "
            "gsm8k), models.reward.path, or both."
        )
    main = main_model(graph)
    if getattr(config.models, main).path == TINY and config.data.path not in (LETTERS, SYNTHETIC):
        print(
            f"warning: the model is the built-in `{TINY}`, which knows only the letters a to l. "
            f"Name yours with models.{main}.path.",
            file=sys.stderr,
        )


def _check_reward_template(retokenizer: Retokenizer, data: list[Rows]) -> None:
    """A template refuses by the order of roles, so each order is tried once."""
    tried = set()
    for record in (rows.record(row) for rows in data for row in range(len(rows))):
        roles = () if isinstance(record.prompt, str) else tuple(m["role"] for m in record.prompt)
        if roles not in tried:
            tried.add(roles)
            try:
                retokenizer.render(record, "An answer.")
            except RewardError as error:
                raise InputError(str(error)) from None


class _Reader:
    """Reads data with the main model's tokenizer, within the limits of all who get its tokens."""

    def __init__(self, config: Config, graph: Graph, models: dict[str, FoundModel]) -> None:
        self._config, self._graph, self._cache = config, graph, cache_folder(config.cache_dir)
        self._main = main = models[main_model(graph)]
        own = None if config.data.path == SYNTHETIC else self._load(main)
        self._tokenizer = own and with_template(own, config.data.chat_template)
        self.end_tokens = find_end_tokens(main, self._tokenizer)
        self.other_reward_tokens = self.other_reward_template = False
        shapes = []
        for name, model in models.items():
            if model.folder != main.folder:
                self._compare(name, model)
            if name != "reward" or not self.other_reward_tokens:
                shapes.append(model.shape)
        generates = any(call.kind is Kind.GENERATE for call in graph.calls.values())
        self._limits = Limits(
            prompt=config.data.max_prompt_tokens,
            response=config.data.max_response_tokens,
            positions=min(shape.max_positions for shape in shapes),
            vocab=main.shape.vocab,
            new_tokens=config.generation.max_new_tokens if generates else 0,
        )
        if self._limits.prompt_room < 1:
            raise InputError(
                f"generation.max_new_tokens={self._limits.new_tokens} leaves no room for a prompt "
                f"in the model's {self._limits.positions:,} positions."
            )

    def read(self, key: str, path: str, most: int | None = None) -> Rows:
        if path == SYNTHETIC:
            return self._synthetic(most or SYNTHETIC_ROWS)
        if self._tokenizer is None:
            raise InputError(
                f"{key}={path} needs a tokenizer, and {self._main.key} ({self._main.folder}) "
                "has none in use. Add its tokenizer.json, or use `synthetic` data for a benchmark."
            )
        recipe = Recipe(
            form=self._graph.data,
            settings=self._config.data,
            tokenizer=self._tokenizer,
            end_tokens=self.end_tokens,
            limits=self._limits,
        )
        rows = Rows(prepare(key, path, recipe, self._cache, most))
        for note in rows.summary.notes:
            print(f"warning: {key}: {note}", file=sys.stderr)
        return rows

    def _load(self, model: FoundModel) -> Tokenizer | None:
        return load_tokenizer(model.folder, self._cache) if has_tokenizer(model.folder) else None

    def _compare(self, name: str, model: FoundModel) -> None:
        mine = self._tokenizer
        theirs = mine and self._load(model)
        smaller = model.shape.vocab < self._main.shape.vocab
        if mine is None or theirs is None:
            if smaller:
                raise vocabulary_error(model, self._main)
        elif name == "reward" and name not in self._graph.trained:
            self.other_reward_tokens = smaller or not theirs.understands(mine)
            self.other_reward_template = theirs.template not in (None, mine.template)
        elif not mine.reads_like(theirs):
            raise InputError(
                f"{model.key} has another tokenizer than {self._main.key}. The {name} model "
                "reads the same tokens, so choose one of the same family."
            )

    def _synthetic(self, count: int) -> Rows:
        workload, limits = self._config.workload, self._limits
        responses = RESPONSES_PER_ROW[self._graph.data]
        if workload.prompt_tokens is None:
            raise InputError("Synthetic prompts have a fixed length: set workload.prompt_tokens.")
        answer = workload.response_tokens or self._config.generation.max_new_tokens
        lengths = [workload.prompt_tokens, *[answer] * responses]
        if (longest := lengths[0] + answer) > limits.positions:
            raise InputError(
                f"workload.prompt_tokens={lengths[0]} and the answer come to {longest:,} tokens, "
                f"over the model's {limits.positions:,} positions."
            )
        return Rows(synthetic_rows(self._cache, count, lengths, limits.vocab))
