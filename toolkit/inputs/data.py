"""Reads a run's data on the login node, with its models' tokenizers and limits."""

from conf.errors import InputError, warn
from conf.schema import Config
from conf.site import cache_folder
from runtime.data.builtin import SYNTHETIC, SYNTHETIC_ROWS, synthetic_rows
from runtime.data.chat import warn_of_a_foreign_template, with_template
from runtime.data.entries import hub_entry, read_entries, short_names
from runtime.data.joined import join
from runtime.data.limits import Limits
from runtime.data.prepare import Recipe, prepare
from runtime.data.rows import Rows
from runtime.data.tokenizer import Tokenizer, find_end_tokens, has_tokenizer, load_tokenizer
from search.plan.graph import RESPONSES_PER_ROW, Graph, Kind
from toolkit.inputs.hub_data import fetch_split, pinned_entry
from toolkit.inputs.models import FoundModel, check_vocabularies, vocabulary_error


class DataReader:
    """Reads data with the main model's tokenizer, within the limits of all who get its tokens."""

    def __init__(self, config: Config, graph: Graph, models: dict[str, FoundModel]) -> None:
        self._config, self._graph, self._cache = config, graph, cache_folder(config.cache_dir)
        self._main = main = models[graph.main_model]
        self.folder = main.folder
        own = None if config.data.path == SYNTHETIC else self._load(main)
        self._tokenizer = own and with_template(own, config.data.chat_template)
        self.end_tokens = find_end_tokens(main.folder, main.spec.vocab, self._tokenizer)
        self.used_vocab = check_vocabularies(graph, models, self._tokenizer, self.end_tokens)
        # The reward models that cannot read the main model's tokens.
        self.other_reward_tokens: set[str] = set()
        self.other_reward_template = False
        # For each entry on the Hub that was read, the one that names its commit.
        self.hub_data: dict[str, str] = {}
        specs = []
        for name, model in models.items():
            if model.folder != main.folder:
                self._compare(name, model)
            if name not in self.other_reward_tokens:
                specs.append(model.spec)
        self._limits = Limits(
            prompt=config.data.max_prompt_tokens,
            response=config.data.max_response_tokens,
            positions=min(spec.max_positions for spec in specs),
            vocab=main.spec.vocab,
            new_tokens=config.generation.max_new_tokens if graph.has(Kind.GENERATE) else 0,
        )
        if self._limits.prompt_room < 1:
            raise InputError(
                f"generation.max_new_tokens={self._limits.new_tokens} leaves no room for a prompt "
                f"in the model's {self._limits.positions:,} positions."
            )
        # None where there is no tokenizer to read a file with.
        self.recipe: Recipe | None = None
        if self._tokenizer:
            self.recipe = Recipe(
                form=graph.data,
                settings=config.data,
                tokenizer=self._tokenizer,
                end_tokens=self.end_tokens,
                limits=self._limits,
                scored=main.spec.scores,
            )

    def read(self, key: str, path: str | list[str], max_rows: int | None = None) -> Rows:
        """The first `max_rows` rows of each entry of `path`, end to end."""
        entries, training = read_entries(key, path), key == "data.path"
        if entries == [SYNTHETIC]:
            return self._synthetic(max_rows or SYNTHETIC_ROWS)
        if self.recipe is None:
            raise InputError(
                f"{key}={entries[0]} needs a tokenizer, and {self._main.key} ({self._main.folder}) "
                "has none in use. Add its tokenizer.json, or use `synthetic` data for a benchmark."
            )
        parts = [self._prepared(key, each, self.recipe, max_rows) for each in entries]
        tokenizer = self.recipe.tokenizer
        if tokenizer.warning and training:
            warn(f"{self._main.key}: {tokenizer.warning}")
        if training and any(rows.summary.chat for rows in parts):
            warn_of_a_foreign_template(tokenizer, self._config.data.chat_template)
        named = dict(zip(short_names(key, entries), parts, strict=True))
        for name, rows in named.items():
            for note in rows.summary.notes:
                warn(f"{key}: {note}" if len(parts) == 1 else f"{key}, {name}: {note}")
        if len(parts) == 1:
            return parts[0]
        return Rows(join(named, self._config.data.weights if training else [], self._cache))

    def _prepared(self, key: str, entry: str, recipe: Recipe, max_rows: int | None) -> Rows:
        if not (hub := hub_entry(key, entry)):
            return Rows(prepare(key, entry, recipe, self._cache, max_rows))
        folder = fetch_split(key, hub, self._cache)
        self.hub_data[entry] = pinned_entry(folder)
        return Rows(prepare(key, str(folder), recipe, self._cache, max_rows, label=entry))

    def _load(self, model: FoundModel) -> Tokenizer | None:
        return load_tokenizer(model.folder, self._cache) if has_tokenizer(model.folder) else None

    def _compare(self, name: str, model: FoundModel) -> None:
        mine, graph = self._tokenizer, self._graph
        theirs = mine and self._load(model)
        smaller = model.spec.vocab < self._main.spec.vocab
        if mine is None or theirs is None:
            if smaller:
                raise vocabulary_error(model, self._main)
        elif name in {"reward", *graph.reward_models.values()} - graph.trained.keys():
            if smaller or not theirs.understands(mine):
                self.other_reward_tokens.add(name)
            self.other_reward_template |= theirs.template not in (None, mine.template)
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
        answer = (responses and workload.response_tokens) or self._config.generation.max_new_tokens
        lengths = [workload.prompt_tokens, *[answer] * responses]
        if (longest := lengths[0] + answer) > limits.positions:
            raise InputError(
                f"workload.prompt_tokens={lengths[0]} and the answer come to {longest:,} tokens, "
                f"over the model's {limits.positions:,} positions."
            )
        return Rows(synthetic_rows(self._cache, count, lengths, limits.vocab))
