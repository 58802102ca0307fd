"""Finds what an algorithm inherits from a built-in one, and loses through code of the user's."""

from collections.abc import Iterator

from conf.errors import InputError
from conf.schema import Config
from conf.shared_options import OPT_IN, SHARED, Offer, SharedOptions
from search.plan.graph import Graph, Kind
from search.plan.optional_calls import any_is_set, optional_calls
from toolkit.inputs.algorithm_source import AlgorithmSource


def lost_settings(config: Config, graph: Graph) -> list[str]:
    """A sentence on each shared option that nothing applies, and each call that runs in vain."""
    source = _source(config, [call.fn for call in graph.calls.values() if call.fn])
    if not config.train.steps or not source.complete:
        return []
    return [*_unapplied_options(config, graph, source), *_needless_calls(config, graph, source)]


def check_extra_keys(config: Config, graph: Graph) -> None:
    """Refuses a shared option that needs a key from a function that never names it."""
    options = SharedOptions.of(config.algorithm)
    for key, extra in Offer.of(config.algorithm).keys.items():
        call = graph.calls.get(extra.written_by)
        if call and call.kind is Kind.FUNCTION and getattr(options, extra.needed_by, None):
            source = _source(config, [call.fn or ""])
            if source.complete and extra.needed_by not in source.shared and key not in source.own:
                raise InputError(
                    f"algorithm.{extra.needed_by} needs the key {key} from {call.fn}, which does "
                    "not return it. Return it, call the built-in function, or unset the option."
                )


def _source(config: Config, functions: list[str]) -> AlgorithmSource:
    return AlgorithmSource(str(config.algorithm["module"]), functions)


def _unapplied_options(config: Config, graph: Graph, source: AlgorithmSource) -> Iterator[str]:
    algorithm = config.algorithm
    inherited, offered = Offer.written(algorithm), Offer.of(algorithm).names
    for name in SHARED:
        # A name that the code reads by itself is an option of its own.
        if not algorithm.get(name) or name in source.own | source.by_name:
            continue
        # The writer of an extra key reads the option too, but only the key's readers apply it.
        keys = [extra for extra in inherited.keys.values() if extra.needed_by == name]
        readers = [
            c.fn for c in graph.calls.values() if c.fn and all(c.name in k.read_by for k in keys)
        ]
        can_apply = name in _source(config, readers).shared
        read = f'read batch.options["{name}"] in your code'
        if name in offered:
            reason = f"no function of this graph applies it. Call the built-in one, or {read}"
            if can_apply:
                continue
        elif name in inherited.names and can_apply:
            reason = (
                f"under module={algorithm['module']} the built-in functions do not apply it. "
                f"{OPT_IN}, or keep the built-in module and give your calls `fn: FILE.py:NAME`"
            )
        elif inherited.names and source.own:
            reason = f"no function of this graph applies it. To use it, {read}"
        else:  # The name is the algorithm's own, or `check_options` has told of it.
            continue
        yield (
            f"algorithm.{name}={algorithm[name]} has no effect: {reason}. "
            f"To go without it, set algorithm.{name}=null."
        )


def _needless_calls(config: Config, graph: Graph, source: AlgorithmSource) -> Iterator[str]:
    for name, entry in optional_calls(config).items():
        call = graph.calls.get(name)
        if not call or not entry.for_module or source.own & call.writes.keys():
            continue
        if entry.also_drops.keys() <= graph.calls.keys() and not any_is_set(
            entry.needed_by, config, f"algorithm.optional_calls.{name}.needed_by"
        ):
            yield (
                f"{name} runs although none of {', '.join(entry.needed_by)} is set, as code of "
                f"your own may read {', '.join(call.writes)}. If it does not, save the call with "
                f"algorithm.optional_calls.{name}.for_module=null."
            )
