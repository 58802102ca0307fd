"""Reads an algorithm's YAML into a checked graph."""

from dataclasses import replace
from typing import Any

from conf.convert import check_names, convert
from conf.errors import InputError, suggestion
from conf.schema import Config
from conf.sections import ROLES
from conf.shared_options import SharedOptions
from search.plan.bases import with_base_as_reference
from search.plan.decoupling import decouple
from search.plan.filtering import with_filter
from search.plan.graph import GENERATED, RESPONSE, RESPONSES_PER_ROW, Call, Graph, HeadKind, Kind
from search.plan.held_out import HeldOutBatching
from search.plan.optional_calls import needed_calls
from search.plan.reward_calls import expand_reward, reward_weights
from search.plan.routing_replay import with_routing_replay
from search.plan.skipping import with_skipping
from search.plan.staleness import Staleness
from search.plan.tools import with_tools

_FIELDS = {
    Kind.GENERATE: ("model", "writes", "greedy"),
    Kind.INFER: ("model", "writes", "response", "reads", "fn"),
    Kind.TRAIN: ("model", "response", "reads", "fn"),
    Kind.FUNCTION: ("writes", "response", "reads", "fn"),
    Kind.FILTER: ("response", "reads", "fn"),
    Kind.REWARD: ("writes", "response", "only_watches"),
}


def build_graph(config: Config, *, retokenize: bool = False) -> Graph:
    """`retokenize` says that the reward models read each sample as text, in their own tokens."""
    spec = config.algorithm
    name, data = str(spec.get("name", "")), spec.get("data", "prompts")
    if not name or not isinstance(spec.get("calls"), dict) or "module" not in spec:
        raise InputError("An algorithm's YAML file needs `name`, `module` and `calls`.")
    if data not in RESPONSES_PER_ROW:
        raise InputError(f"algorithm.data={data} must be one of {', '.join(RESPONSES_PER_ROW)}.")
    written = [_read_call(call_name, entry, config) for call_name, entry in spec["calls"].items()]
    frozen = reward_weights(config).keys() - {call.model for call in written if call.updates}
    calls: list[Call] = []
    for call in written:
        is_reward = call.kind is Kind.REWARD
        calls += expand_reward(call, config, frozen if retokenize else ()) if is_reward else [call]
    if config.train.ref_ema:
        calls.append(_ema_call(calls, name, config))
    by_name = {call.name: call for call in calls}
    if len(by_name) < len(calls):
        twice = next(call.name for call in calls if by_name[call.name] is not call)
        raise InputError(f"algorithm {name}: the call name {twice} is taken by a built-in call.")
    _check_training(calls, name)
    calls = needed_calls(calls, config)
    if all(call.model != "ref" for call in calls if call.takes_samples):
        calls = [call for call in calls if call.kind is not Kind.EMA]
    calls = with_base_as_reference(calls, config)
    heads = {call.model: HeadKind(config.head(call.model)) for call in calls if call.model}
    trained = next(call.model for call in calls if call.kind is Kind.TRAIN and call.model)
    main = "actor" if "actor" in heads else trained
    kept = {call.name: call for call in calls}
    left_out = {each: call for each, call in by_name.items() if each not in kept}
    graph = Graph(
        name=name,
        data=data,
        calls=kept,
        heads=heads,
        main_model=main,
        adapted=frozenset(model for model in heads if config.models[model].lora_rank),
        left_out=left_out,
    )
    if graph.has(Kind.GENERATE) and config.train.steps:
        graph = replace(graph, staleness=_staleness(config))
    # The graph is checked as it was written, so that errors name only what the user knows.
    group = config.generation.samples_per_prompt
    graph = decouple(_count_samples(graph, group), config)
    graph = _count_samples(with_tools(with_routing_replay(graph, config), config), group)
    if not config.train.steps:
        return held_out_graph(graph, config)
    _check_sizes(graph, config)
    return with_skipping(with_filter(graph, config), config)


def held_out_graph(graph: Graph, config: Config) -> Graph:
    """The calls of an evaluation, with its sample counts. With no steps, it is the run's graph."""
    calls = {
        name: replace(call, filtered_by=None, drops_samples=False, skips_by=())
        for name, call in graph.calls.items()
        if name in graph.evaluated
    }
    models = {call.model for call in calls.values()}
    held_out = replace(
        graph,
        calls=calls,
        heads={model: head for model, head in graph.heads.items() if model in models},
        adapted=graph.adapted & models,
        staleness=Staleness(),
        left_out=graph.left_out | {n: call for n, call in graph.calls.items() if n not in calls},
    )
    held_out = with_routing_replay(held_out, config)
    return _count_samples(held_out, HeldOutBatching.of(config, graph).group)


def _read_call(name: str, entry: Any, config: Config) -> Call:
    where = f"algorithm.calls.{name}"
    if not isinstance(entry, dict) or entry.get("kind") not in list(_FIELDS):
        raise InputError(f"{where} needs a `kind`: one of {', '.join(_FIELDS)}.")
    kind = Kind(entry["kind"])
    check_names(entry, ("kind", *_FIELDS[kind]), where)
    writes = entry.get("writes", {})
    if isinstance(writes, list):
        writes = {key: key for key in convert(writes, list[str], key=f"{where}.writes")}
    elif isinstance(writes, dict):  # YAML reads `{a, b}` as a mapping to nulls.
        writes = {key: output or key for key, output in writes.items()}
    entry = {**entry, "name": name, "writes": writes, "greedy": bool(entry.get("greedy"))}
    call = convert(entry, Call, key=where)
    if "model" in _FIELDS[kind]:
        _check_role(call.model or "", where, config)
    if kind in (Kind.TRAIN, Kind.FUNCTION, Kind.FILTER) and not call.fn:
        raise InputError(f"{where} needs `fn`: a function in algorithm.module, or FILE.py:NAME.")
    return _check_outputs(call, where, config)


def _check_role(role: str, where: str, config: Config) -> None:
    if not role.isidentifier():
        raise InputError(f"{where} needs a `model`: {', '.join(ROLES)}, or a word of your own.")
    # Without a path, a misspelled role would silently be a copy of the actor.
    if role not in ROLES and not (role in config.models and config.models[role].path):
        raise InputError(
            f"{where} uses the model {role}, and models.{role}.path is not set."
            + suggestion(role, [each for each in config.models if each != role])
        )
    if config.models[role].reward_weight is not None:
        raise InputError(
            f"{where} uses the model {role}, which models.{role}.reward_weight makes a part of "
            "the reward. Give the reward model a name of its own."
        )


def _check_outputs(call: Call, where: str, config: Config) -> Call:
    if call.kind is Kind.REWARD and len(call.writes) != 1:
        raise InputError(f"{where} must write one key.")
    if call.fn or call.kind is Kind.REWARD:
        return call
    offered: tuple[str, ...] = ("logprobs", "entropy")
    if call.model and config.head(call.model) != HeadKind.LM:
        offered = ("values", "score")
    elif call.kind is Kind.GENERATE:
        offered = GENERATED
    for output in call.writes.values():
        if output not in offered:
            raise InputError(
                f"{where} has no output {output}. Write {{KEY: OUTPUT}}, "
                f"with one of {', '.join(offered)}."
            )
    if call.kind is not Kind.GENERATE:
        return call
    tokens = [key for key, output in call.writes.items() if output == "tokens"]
    if len(tokens) != 1:
        raise InputError(f"{where} must write its tokens once, as in {{{RESPONSE}: tokens}}.")
    return replace(call, response=tokens[0])


def _ema_call(calls: list[Call], algorithm: str, config: Config) -> Call:
    trained = {call.model for call in calls if call.kind is Kind.TRAIN}
    if "actor" not in trained or "ref" in trained or all(call.model != "ref" for call in calls):
        raise InputError(
            f"train.ref_ema needs a trained actor and a reference; {algorithm} lacks one."
        )
    if lora := next((m for m in ("actor", "ref") if config.models[m].lora_rank), None):
        raise InputError(
            f"train.ref_ema averages all the actor's weights into the reference's, and the {lora} "
            f"has a LoRA adapter (models.{lora}.lora_rank). Unset one of the two keys."
        )
    rate = config.train.ref_ema
    return Call(name="ref_follow", kind=Kind.EMA, model="ref", source="actor", rate=rate)


def _staleness(config: Config) -> Staleness:
    generation = config.generation
    if generation.slices > generation.max_new_tokens:
        raise InputError(
            f"generation.slices={generation.slices} leaves some empty: it can be at most "
            f"generation.max_new_tokens={generation.max_new_tokens}."
        )
    return Staleness(slices=generation.slices, lag=generation.lag)


def _check_training(calls: list[Call], algorithm: str) -> None:
    trained = [call.model for call in calls if call.kind is Kind.TRAIN]
    if not trained:
        raise InputError(f"algorithm {algorithm} has no train call.")
    for model in trained:
        if trained.count(model) > 1:
            raise InputError(f"algorithm {algorithm} trains {model} twice. Add up the two losses.")


def _count_samples(graph: Graph, samples_per_prompt: int) -> Graph:
    per_row = dict.fromkeys(graph.data_keys, RESPONSES_PER_ROW[graph.data])
    texts = {RESPONSE}
    calls = {}
    for name in graph.order:
        call = graph.calls[name]
        count = 1
        if call.kind is Kind.GENERATE:
            count = 1 if call.greedy else samples_per_prompt
        elif call.takes_samples:
            if call.response not in texts:
                raise InputError(f"algorithm.calls.{name}: {call.response} does not hold tokens.")
            count = per_row[call.response]
        for key in call.reads:
            if per_row[key] not in (1, count):
                raise InputError(
                    f"algorithm.calls.{name} has {count} samples a row, "
                    f"and reads {key}, which has {per_row[key]}."
                )
        per_row.update(dict.fromkeys(call.writes, count))
        texts.update(key for key, output in call.writes.items() if output == "tokens")
        calls[name] = replace(call, samples_per_row=count)
    return replace(graph, calls=calls)


def _check_sizes(graph: Graph, config: Config) -> None:
    fewest = config.algorithm.get("least_samples_per_prompt", 1)
    if config.generation.samples_per_prompt < fewest:
        raise InputError(
            f"{graph.name} compares answers to one prompt: generation.samples_per_prompt="
            f"{config.generation.samples_per_prompt} must be at least {fewest}."
        )
    limit = config.generation.max_new_tokens
    if (buffer := SharedOptions.of(config.algorithm).overlong_tokens or 0) > limit:
        raise InputError(
            f"algorithm.overlong_tokens={buffer} is over generation.max_new_tokens={limit}. It is "
            "the number of last allowed tokens over which the penalty rises."
        )
    for name in graph.trained.values():
        call = graph.calls[name]
        each = 1 if graph.keeps_rows_whole(call) else call.samples_per_row
        if config.train.minibatches > (samples := config.train.batch_size * each):
            raise InputError(
                f"train.minibatches={config.train.minibatches} leaves some empty: with "
                f"train.batch_size={config.train.batch_size} there can be at most {samples}."
            )
