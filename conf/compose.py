"""Turns config files and command-line overrides into a `Config`, through Hydra."""

import re
from collections.abc import Collection, Sequence
from dataclasses import field, fields, is_dataclass, make_dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from conf.algorithm_files import locate_files
from conf.algorithm_options import (
    ALWAYS_SETTABLE,
    check_name,
    check_option_names,
    check_options,
)
from conf.as_typed import MAPPINGS, quote_items, takes_text
from conf.config_files import BASE, GROUPS, REQUIRED, ConfigFiles, warn_of_hydra
from conf.convert import convert
from conf.errors import InputError
from conf.key_names import unknown_key
from conf.keys import flatten
from conf.schema import KEYS, Config, schema_name
from conf.secret_check import check_no_secret
from conf.sections import ROLES, Model, Train, two_lengths
from conf.shared_options import SHARED
from conf.site import SITE_VARIABLE, site_folder

_TYPES = {"float": "a number", "integer": "a whole number"}
_STOP_FORM = """generation.stop is a list of quoted strings: generation.stop='["</answer>"]'."""
_TOOLS_FORM = "generation.tools is a list, in brackets: 'generation.tools=[tools.py:a,tools.py:b]'."


def compose(
    overrides: Sequence[str] = (), config_dirs: Sequence[Path] = (), config_name: str | None = None
) -> Config:
    """The config that these files and overrides give.

    A file in `config_dirs` overrides the site's file of that name, which overrides the built-in.
    """
    site = site_folder()
    folders = [*(Path(each).expanduser().absolute() for each in config_dirs), *filter(None, [site])]
    for folder in folders:
        if not folder.is_dir():
            origin = SITE_VARIABLE if folder == site else "--config-dir"
            raise InputError(f"{origin} names {folder}, which is not a folder.")
    files = ConfigFiles(folders, config_name)
    for_hydra, texts = _split_overrides(_with_one_length(overrides), files)
    if site:
        _use_site_file(files, site)
    roles = [*ROLES, *(role for each in overrides for role in _roles_in(each))]
    ConfigStore.instance().store(name="schema", node=_hydra_schema(Config, roles))
    with TemporaryDirectory() as staging:
        files.write(Path(staging))
        try:
            with hydra.initialize_config_dir(staging, version_base="1.3"):
                values = _run_hydra(files, for_hydra, texts)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise _as_input_error(error, files, Path(staging)) from None
        except RecursionError:
            raise InputError("A config file includes itself, through `defaults`.") from None
    check_no_secret(values)
    locate_files(values["algorithm"], folders)
    _check_roles(values)
    for section in ("generation", "eval"):
        if values.get(section, {}).get("top_k") == -1:  # As verl and vLLM write it.
            raise InputError(f"{section}.top_k=-1 must be at least 0. Here 0 means all tokens.")
    return convert(values, Config)


def _use_site_file(files: ConfigFiles, site: Path) -> None:
    if any(path.stem == "site" for path in site.glob("cluster/site.[yY]*[lL]")):
        files.default_to_cluster("site")
    elif (
        "site" in files.sources and files.sources["site"].parent == site and files.is_stray("site")
    ):
        if site.name == "cluster":
            raise InputError(f"{SITE_VARIABLE} must name the folder above {site}: {site.parent}.")
        raise InputError(f"{files.sources['site']} is read only from {site / 'cluster'}. Move it.")


def _with_one_length(overrides: Sequence[str]) -> list[str]:
    """`train.steps` or `train.passes` on the command line also overrides the other in a file."""
    given = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
    steps, passes = given.get("train.steps"), given.get("train.passes", "null")
    if passes == "null":
        return [*overrides, "train.passes=null"] if steps else [*overrides]
    if steps:
        raise two_lengths(steps, passes)
    return [f"train.steps={Train.steps}", *overrides]


def _split_overrides(
    overrides: Sequence[str], files: ConfigFiles
) -> tuple[list[str], dict[str, str | None]]:
    """The overrides for Hydra, and the text values by key.

    Text bypasses Hydra's grammar, which gives meaning to commas, `=`, `$` and more.
    """
    for_hydra: list[str] = []
    texts: dict[str, str | None] = {}
    unknown: list[str] = []
    for override in overrides:
        written, equals, value = override.partition("=")
        deletes = written.startswith("~")
        if not equals and not deletes:
            raise InputError(f"{override!r} is not of the form KEY=VALUE.")
        name = written.lstrip("+~")
        # Before the grammar takes a backslash or a quote out of it.
        check_no_secret({name: value})
        if name == "algorithm" and value.startswith("[") and "," in value:
            raise InputError(f"{override} would merge their files. --multirun runs each in turn.")
        if schema_name(name) in KEYS and not deletes and _is_text(name, value):
            texts[name] = None if value == "null" else _unquote(value)
            continue
        # The last override of a key wins, whether it is text or goes to Hydra.
        texts.pop(name, None)
        if re.match(r"hydra\b", name):
            warn_of_hydra(name)
        elif not _is_known(name, files):
            unknown.append(str(unknown_key(name)))
        if deletes:
            for_hydra.append(override)
        else:
            for_hydra.append(f"{_prefix(written, value, files)}{name}={_for_hydra(name, value)}")
    if unknown:  # All at once, for a command that was written for another framework.
        raise InputError("\n".join(dict.fromkeys(unknown)))
    return for_hydra, texts


def _is_text(name: str, value: str) -> bool:
    return takes_text(name) and not (
        KEYS[schema_name(name)].type is Any and value.startswith(("[", "{"))
    )


def _prefix(written: str, value: str, files: ConfigFiles) -> str:
    """The `+` or `++` that Hydra needs, so that users may set any known key with or without it."""
    name = written.lstrip("+")
    if name in GROUPS and files.has_groups and not value.startswith("{"):
        return ""
    in_a_mapping = name.startswith(MAPPINGS) and not name.startswith("algorithm")
    common = name in [f"algorithm.{option}" for option in ALWAYS_SETTABLE]
    if in_a_mapping or common or (schema_name(name) in KEYS and name != "algorithm"):
        return "++"
    return written.removesuffix(name)


def _for_hydra(name: str, value: str) -> str:
    # An entry of cluster.env is text, unless it refers to a key or uses the grammar's escapes.
    if name in KEYS or not takes_text(name) or re.search(r"\$\{|\\[,=: ()\[\]{}\\]", value):
        return quote_items(name, value)
    return value if value == "null" else QuotedString(_unquote(value), Quote.single).with_quotes()


def _is_known(name: str, files: ConfigFiles) -> bool:
    parts = schema_name(name).split(".")
    inside_a_key = any(".".join(parts[: n + 1]) in KEYS for n in range(len(parts)))
    a_section = any(each.startswith(schema_name(f"{name}.")) for each in KEYS)
    # `GROUP=OPTION` and `GROUP@KEY=OPTION` choose a file, also in a folder of the user's own.
    a_group = files.options(name.partition("@")[0])
    return bool(inside_a_key or a_section or a_group)


def _unquote(value: str) -> str:
    if len(value) < 2 or value[0] != value[-1] or value[0] not in "'\"":
        return value
    try:
        return str(OverridesParser.create().parse_override(f"k={value}").value()).replace(
            r"\${", "${"
        )
    except HydraException:
        return value


def _roles_in(override: str) -> list[str]:
    """The model roles that an override names. Hydra sets only those that its schema has."""
    whole = override.lstrip("+").startswith("models=")
    return re.findall(r"""(\w+)["']?\s*:\s*\{""" if whole else r"^\+*models\.(\w+)", override)


def _hydra_schema(kind: Any, roles: Collection[str]) -> type:
    """A mutable copy of a section, as Hydra cannot override the keys of a frozen dataclass."""
    copies: list[tuple[str, Any, Any]] = []
    for item in fields(kind):
        inner: Any = item.type
        factory: Any = item.default_factory
        if is_dataclass(inner):
            inner = factory = _hydra_schema(inner, roles)
        elif inner == dict[str, Model]:
            model: Any = _hydra_schema(Model, roles)
            inner, factory = dict[str, model], partial(dict, {role: model() for role in roles})
        copies.append((item.name, inner, field(default=item.default, default_factory=factory)))
    return make_dataclass(kind.__name__, copies)


def _check_roles(values: dict[str, Any]) -> None:
    """Refuse a role that is no reward model and that no call uses: it is likely misspelled."""
    used = {
        str(v) for name, v in flatten(values["algorithm"]) if re.match(r"calls\..+\.model$", name)
    }
    for role, model in values.get("models", {}).items():
        if role not in ROLES and role not in used and model.get("reward_weight") is None:
            given = next((name for name, v in model.items() if v not in (None, False)), "path")
            close = get_close_matches(role, [*used, *ROLES], n=1, cutoff=0.7)
            raise InputError(
                f"models.{role}.{given} is not a config key: the calls of "
                f"{values['algorithm'].get('name')} use {', '.join(sorted(used))}, and no `{role}`."
                + (
                    f" Did you mean models.{close[0]}.{given}?"
                    if close
                    else f" For a further reward model, also set models.{role}.reward_weight."
                )
            )


def _run_hydra(
    files: ConfigFiles, overrides: list[str], texts: dict[str, str | None]
) -> dict[str, Any]:
    options = [
        each for each in overrides if each.lstrip("+~").startswith(("algorithm.", "algorithm={"))
    ]
    others = [each for each in overrides if each not in options]
    node = hydra.compose(files.primary, others, return_hydra_config=True)
    with open_dict(node):
        chosen = node.pop("hydra").runtime.choices.get("algorithm")
    own = before = _algorithm_of(node)
    if chosen and files.sets_algorithm_options:
        own = _algorithm_of(hydra.compose(BASE, [f"algorithm={chosen}", "cluster=local"]))
    if options:
        check_option_names([each for each in options if each.startswith("algorithm.")], before)
        shared = tuple(f"algorithm.{name}=" for name in SHARED)  # No file need have a default.
        node = hydra.compose(
            files.primary, [f"++{each}" if each.startswith(shared) else each for each in overrides]
        )
    for name, text in texts.items():
        escaped = text and re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
        OmegaConf.update(node, name, escaped, force_add=True)
    values = cast(dict[str, Any], OmegaConf.to_container(node, resolve=True))
    for name in values.keys() - {key.partition(".")[0] for key in KEYS}:
        raise unknown_key(next(flatten({name: values[name]}), (name,))[0])
    for name, value in flatten(values):
        if value == "???":
            raise InputError(f"{name} is ???, and needs a value.")
    values["algorithm"] = algorithm = values.get("algorithm") or {}
    check_name(_algorithm_of(node), own, files.options("algorithm"))
    check_options(algorithm, own, before)
    return values


def _algorithm_of(node: DictConfig) -> dict[str, Any]:
    found = node.get("algorithm")
    if not isinstance(found, DictConfig):
        raise InputError("No algorithm is chosen. Choose one, as in algorithm=grpo.")
    return cast(dict[str, Any], OmegaConf.to_container(found))


def _as_input_error(error: BaseException, files: ConfigFiles, staging: Path) -> InputError:
    if isinstance(error, MissingConfigException):
        known = f" Choose from {', '.join(error.options)}." if error.options else ""
        return InputError(f"There is no config file {error.missing_cfg_file}.{known}")
    if isinstance(error, OverrideParseException):
        if error.override.lstrip("+").startswith("generation.stop="):
            return InputError(_STOP_FORM)
        return InputError(
            f"{error.override} cannot be parsed. Put text with brackets, commas or other signs in "
            """quotes that the shell leaves, as in "cluster.sbatch_args=['--exclude=n[1,2]']"."""
        )
    text = _hydra_message(error).replace(f"{staging.resolve()}/", "")
    for name, problem in files.problems.items():
        if f'"{name}.yaml"' in text:
            return InputError(problem)
    culprit = re.match(r"In '/?(.*?)': ", text)
    source = files.sources.get(culprit[1]) if culprit else None
    message = _reword(text[culprit.end() :] if culprit and source else text, source)
    return InputError(f"{source}: {message}" if source else message)


def _reword(text: str, source: Path | None) -> str:
    if found := re.search(r"Ambiguous value for argument '\+*(.*?)'; ", text):
        if found[1].startswith("generation.tools="):
            return _TOOLS_FORM
        return f"{found[1]} has several values. Give one, or use --multirun to run each in turn."
    if not (key := re.search(r"; full_key: (\S+)", text)):
        return text
    name = key[1]
    if name == "generation.stop" and "not a ListConfig" in text:
        return _STOP_FORM
    if name == "generation.tools" and "not a ListConfig" in text:
        return _TOOLS_FORM
    if found := re.search(r"Value (.*?) of type .* converted to (\w+)", text):
        if need := _TYPES.get(found[2].lower()):
            return f"{name} must be {need}, not {found[1]}."
    elif re.search(r"Key '.*' (is )?not in |not a subclass of Model", text):
        if name.removeprefix("models.") in ROLES:
            return f"{name} holds keys, not a value. Did you mean {name}.path?"
        if name in KEYS or name.startswith("algorithm."):
            return f"{name} must be nested, with each part of the name on a level of its own."
        return str(unknown_key(_full_key(name, source)))
    elif f"'{REQUIRED}'" in text:
        return f"{name} is ???, and needs a value."
    elif found := re.search(r"Interpolation key '(.*?)' not found", text):
        reference = f"${{{found[1]}}}"
        return f"{name}: {reference} names no key. For the text itself, write \\{reference}."
    return text.replace("; full_key:", ", at")


def _full_key(section: str, source: Path | None) -> str:
    """The first key in an unknown section, such as verl's `trainer`; Hydra names only that."""
    written = yaml.load(source.read_text("utf-8-sig"), yaml.BaseLoader) if source else {}
    return next((name for name, _ in flatten(written) if name.startswith(f"{section}.")), section)


def _hydra_message(error: BaseException) -> str:
    """Hydra's message and its cause, without the lines about OmegaConf's types."""
    lines: list[str] = []
    for each in (error, error.__cause__):
        for line in str(each or "").splitlines():
            noise = line.strip().startswith(("object_type", "reference_type", "See http"))
            if line.strip() and not noise and line.strip() not in lines:
                lines.append(line.strip())
    return re.sub(r"\w+ raised while composing config:; ", "", "; ".join(lines))
