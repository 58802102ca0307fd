"""Fills in what a config leaves open, and makes its paths hold from any folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.schema import Config
from conf.sections import Model
from runtime.data.builtin import LETTERS, SYNTHETIC
from runtime.data.entries import check_data_weights, hub_entry, read_entries
from runtime.rewards.specs import RewardSpec, read_specs
from runtime.tools.specs import with_absolute_tools
from search.plan.graph import Kind
from search.plan.graph_config import build_graph
from search.plan.plan import NAMED_PLANS
from toolkit.inputs.adapters import with_adapters
from toolkit.inputs.hub import is_hub_name
from toolkit.inputs.models import TINY, TINY_MODELS, explaining_os_errors, is_shape_name


@explaining_os_errors()
def with_defaults(config: Config) -> Config:
    """The config, completed; idempotent. With nothing given, the tiny model learns `letters`."""
    graph = build_graph(config)
    models, data, reward = config.models, config.data, config.reward
    name = graph.main_model
    main = models[name]
    if not main.path and not main.lora_path:
        actor = models["actor"]
        random = main.random_weights or actor.random_weights
        path = actor.path or (None if actor.lora_path else TINY)
        main = replace(main, path=path, random_weights=random).with_lora_of(actor)
    models = with_adapters(replace(config, models=models | {name: main}), graph).models
    main = models[name]
    check_data_weights(data)
    path = _data_path("data.path", data.path)
    data = replace(data, path=path, weights=data.weights if isinstance(path, list) else [])
    if not data.path and main.path in TINY_MODELS:
        data = replace(data, path=LETTERS)
    held_out = _data_path("eval.path", config.eval.path)
    if not data.path and not config.train.steps:
        data = replace(data, path=held_out)
    lacks_reward = graph.has(Kind.REWARD) and not reward.fn and not graph.reward_models
    if lacks_reward and not config.generation.environment and data.path in (LETTERS, SYNTHETIC):
        reward = replace(reward, fn=data.path)
    functions = [str(_absolute_spec(spec)) for spec in read_specs(reward)]
    config = _with_synthetic_lengths(replace(config, data=data))
    return replace(
        config,
        models={role: _with_absolute_paths(model) for role, model in models.items()},
        data=replace(data, chat_template=_absolute(data.chat_template, "plain")),
        generation=with_absolute_tools(config.generation),
        eval=replace(config.eval, path=held_out),
        reward=replace(reward, fn=functions[0] if len(functions) == 1 else functions or None),
        plan=str(_absolute(config.plan, *NAMED_PLANS)),
        profile=str(_absolute(config.profile, "auto", "datasheet")),
        cache_dir=_absolute(config.cache_dir),
    )


def _with_synthetic_lengths(config: Config) -> Config:
    """Makes the run and the plan agree on synthetic answers' length: they run to their limit."""
    if config.data.path != SYNTHETIC or config.workload.force_lengths:
        return config
    length = config.workload.response_tokens or config.generation.max_new_tokens
    minimum = min(config.generation.min_new_tokens, length)
    return replace(
        config,
        workload=replace(config.workload, response_tokens=length),
        generation=replace(config.generation, max_new_tokens=length, min_new_tokens=minimum),
    )


def _data_path(key: str, path: Any) -> Any:
    """The entries, with absolute paths. A list of one is that entry, and so the same run."""
    entries = [
        each if hub_entry(key, each) else _absolute(each, LETTERS, SYNTHETIC)
        for each in read_entries(key, path)
    ]
    return entries[0] if len(entries) == 1 else entries or None


def _absolute(path: str | None, *built_in: str) -> str | None:
    if not path or path in built_in:
        return path or None
    return os.path.abspath(os.path.expanduser(path))


def _with_absolute_paths(model: Model) -> Model:
    path, lora_path = (each and _absolute_model(each) for each in (model.path, model.lora_path))
    return replace(model, path=path, lora_path=lora_path)


def _absolute_model(path: str) -> str:
    exists = Path(path).expanduser().exists()
    return path if is_shape_name(path) or is_hub_name(path) or not exists else str(_absolute(path))


def _absolute_spec(spec: RewardSpec) -> RewardSpec:
    return replace(spec, source=_absolute_model(spec.source)) if spec.kind == "classifier" else spec
