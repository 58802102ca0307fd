"""How a resumed run of release 0.1.0 goes on otherwise than it began."""

from dataclasses import asdict
from importlib.metadata import version
from itertools import product
from pathlib import Path

from conf.schema import Config
from runtime.data.builtin import SYNTHETIC
from runtime.data.cache import digest
from runtime.data.entries import HUB_PREFIX
from runtime.data.prepare import Recipe, find_content
from runtime.data.rows import Rows
from runtime.data.tokenizer import file_digests
from runtime.folder import Inputs
from runtime.rewards.function import VERL_ARGUMENTS
from runtime.rewards.padding import pad_token
from runtime.rewards.pool import argument_names
from search.plan.graph_config import build_graph
from search.plan.model.config import read_json
from toolkit.inputs.data import DataReader
from toolkit.inputs.hub import Need
from toolkit.inputs.models import find_model
from toolkit.inputs.user_code import load_rewards

# The keys of `data` in release 0.1.0, in the order in which it hashed them.
_FIRST_KEYS = (
    *("path", "format", "encoding", "prompt_key", "response_key", "chosen_key", "rejected_key"),
    *("as_chat", "system_prompt", "chat_template", "max_prompt_tokens", "max_response_tokens"),
    *("too_long", "shuffle"),
)


def tokenized_anew(before: Inputs, now: Inputs, config: Config) -> str | None:
    """What to tell a run of release 0.1.0 whose file, tokenizer and settings are still its own,
    while its rows differ. None if more than our tokenizing changed."""
    path = config.data.path
    only_new = isinstance(path, list) or path.startswith(HUB_PREFIX)
    if only_new or path == SYNTHETIC or config.data.chat_template_kwargs:
        return None
    graph = build_graph(config)
    models = {name: find_model(config, name, Need.TOKENIZER) for name in now.models}
    recipe, main = DataReader(config, graph, models).recipe, models[graph.main_model].folder
    if not recipe or Path(before.data).name not in _entry_names(recipe, main, before.end_tokens):
        return None
    return (
        f"{config.data.path} is unchanged, but this release reads some of its rows differently "
        "(such as tool calls, where an answer starts and ends, chat_template_kwargs, a template's "
        "date, empty cells, numbers or a `context` column), and the run goes on with the "
        "corrected tokens."
    )


def _entry_names(recipe: Recipe, model: Path, end_tokens: list[int]) -> set[str]:
    """The names that release 0.1.0 could have given the cache entry of the recipe's `data.path`.

    A name is a hash of the sources, and a run keeps it when the entry itself is gone.
    """
    content, limits = find_content("data.path", str(recipe.settings.path))[1], recipe.limits
    values = asdict(recipe.settings) | {"path": None, "shuffle": True}
    settings = {name: values[name] for name in _FIRST_KEYS}
    files, family = file_digests(model), read_json(model / "config.json").get("model_type")
    # The hash held the version of transformers, which may have been upgraded since.
    minors = range(int(version("transformers").split(".")[1]) + 10)
    releases = [f"5.{minor}.{patch}" for minor, patch in product(minors, range(6))]
    tokenizers = [digest(files), *(digest(files, family, each) for each in releases)]
    template = recipe.tokenizer.template
    template = template.get("default") if isinstance(template, dict) else template
    lengths = (limits.prompt_room, limits.positions, limits.vocab)
    recipes = (
        digest(2, recipe.form, keys, (each, template, end_tokens), lengths)
        for each, keys in product(tokenizers, (settings, settings | {"encoding": None}))
    )
    return {digest(content, each, None) for each in recipes}


def scoring_changes(config: Config, inputs: Inputs) -> list[str]:
    """How this run's scores differ from those of a release before `reward.on_none`."""
    graph, changes = build_graph(config), []
    with load_rewards(config, graph) as workers:
        signatures = {spec: worker.signatures()[spec] for spec, worker in workers.items()}
    if signatures and len(signatures) + bool(config.models["reward"].path) > 1:
        changes.append(
            "A None from any reward function still makes a sample invalid in this run. "
            "reward.on_none=leave_out leaves out only that function, as new runs do."
            if config.reward.on_none == "invalid"
            else "A None from a reward function now leaves out that function, not the sample."
        )
    for spec, signature in signatures.items():
        if spec.checks_answers:
            changes.append(
                f"reward.fn={spec} now reads fractions, formulas and more ways to mark a final "
                "answer, so some answers score differently."
            )
        if signature["form"] == "verl":
            columns = set(argument_names(Rows(inputs.data).summary.columns))
            columns -= {*VERL_ARGUMENTS, *signature["required"]}
            if lost := columns if signature["takes_all"] else columns & {*signature["optional"]}:
                changes.append(
                    f"reward.fn={spec} no longer gets the columns {', '.join(sorted(lost))}: in "
                    "verl's form, columns fill only required parameters."
                )
    if "reward" in graph.models:
        trained = "reward" in graph.trained
        pad = pad_token(Path(inputs.models["reward"]), inputs.end_tokens, trained=trained)
        if inputs.retokenize or (pad is not None and (pad in inputs.end_tokens or not trained)):
            changes.append(
                "The reward model's score is now read where transformers reads it: at the last "
                "token of the whole text that is no pad."
            )
    if graph.data == "pairs":
        changes.append("A tie now counts a half in `accuracy`.")
    return changes
