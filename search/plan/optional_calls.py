"""Fits an algorithm's calls to its options: drops optional calls, and adds the keys they need."""

from dataclasses import dataclass, field, replace

from conf.convert import convert
from conf.errors import InputError, suggestion
from conf.schema import Config
from conf.shared_options import Offer, SharedOptions, holds_for
from search.plan.graph import Call, Kind

_WHERE = "algorithm.optional_calls"


@dataclass(frozen=True, kw_only=True)
class OptionalCall:
    """An entry of `algorithm.optional_calls`."""

    # Options or config keys. The call runs if any is set, and is not 0 or false.
    needed_by: list[str]
    # By call, further `reads` that are of no use without it.
    also_drops: dict[str, list[str]] = field(default_factory=dict)
    # The entry holds only for this module: other code that inherits it may need the call.
    for_module: str | None = None


def optional_calls(config: Config) -> dict[str, OptionalCall]:
    written = config.algorithm.get("optional_calls") or {}
    entries = convert(written, dict[str, OptionalCall | None], key=_WHERE)
    return {name: entry for name, entry in entries.items() if entry}


def needed_calls(calls: list[Call], config: Config) -> list[Call]:
    """The calls that run, without their reads of what the others would have written."""
    kept = {call.name: call for call in calls}
    for name, entry in optional_calls(config).items():
        if not holds_for(entry.for_module, config.algorithm):
            continue
        # A graph that was built on a built-in one may have renamed its calls.
        if entry.for_module and not {name, *entry.also_drops} <= kept.keys():
            continue
        _check_names(name, entry, calls)
        if entry.for_module and _other_code_reads(kept[name], entry, calls):
            continue
        if not any_is_set(entry.needed_by, config, f"{_WHERE}.{name}.needed_by"):
            gone = kept.pop(name).writes
            for call in kept.values():
                unread = (*gone, *entry.also_drops.get(call.name, ()))
                reads = tuple(key for key in call.reads if key not in unread)
                kept[call.name] = replace(call, reads=reads)
    return _with_extra_keys(list(kept.values()), config)


def _other_code_reads(optional: Call, entry: OptionalCall, calls: list[Call]) -> bool:
    """Whether a function from outside the module would lose a key along with the optional call."""
    return any(
        call.has_own_file
        and {*call.reads} & {*optional.writes, *entry.also_drops.get(call.name, ())}
        for call in calls
    )


def _with_extra_keys(calls: list[Call], config: Config) -> list[Call]:
    """The calls, with the keys that the shared options need, where those are set."""
    options, by_name = SharedOptions.of(config.algorithm), {call.name: call for call in calls}
    for key, extra in Offer.of(config.algorithm).keys.items():
        if not getattr(options, extra.needed_by, None):
            continue
        if missing := sorted({extra.written_by, *extra.read_by} - by_name.keys()):
            raise InputError(
                f"algorithm.{extra.needed_by} needs the call {missing[0]}, which this graph lacks. "
                f"Name its calls in algorithm.shared_options.keys.{key}."
            )
        writer = by_name[extra.written_by]
        by_name[writer.name] = replace(writer, writes={key: key, **writer.writes})
        for call in map(by_name.__getitem__, extra.read_by):
            by_name[call.name] = replace(call, reads=tuple(dict.fromkeys((*call.reads, key))))
    return list(by_name.values())


def _check_names(name: str, entry: OptionalCall, calls: list[Call]) -> None:
    kinds = {call.name: call.kind for call in calls}
    for each in (name, *entry.also_drops):
        if each not in kinds:
            raise InputError(f"{_WHERE} names {each}, which is no call.{suggestion(each, kinds)}")
    if kinds[name] not in (Kind.INFER, Kind.FUNCTION):
        raise InputError(f"{_WHERE}.{name}: only an infer or a function call can be left out.")


def any_is_set(keys: list[str], config: Config, where: str) -> bool:
    """Whether any of these options or config keys is set, and is not 0 or false."""
    known = config.by_key() | vars(SharedOptions()) | config.options
    for key in keys:
        if key not in known:
            raise InputError(
                f"{where} names {key}, which is neither an option of the "
                f"algorithm nor a config key.{suggestion(key, map(str, known))}"
            )
    return any(known[key] for key in keys)
