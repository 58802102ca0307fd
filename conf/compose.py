"""Turns command-line overrides into a `Config`, through Hydra."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.errors import InputError, suggestion
from conf.keys import build, check_limits, walk
from conf.schema import Config
from conf.site import SITE_VARIABLE, site_folder

BUILT_IN = Path(__file__).parent
GROUPS = ("algorithm", "cluster")
KEYS = dict(walk(Config))
_TYPES = {"float": "a number", "integer": "a whole number"}


def compose(
    overrides: Sequence[str] = (), config_dirs: Sequence[Path] = (), config_name: str = "config"
) -> Config:
    """Files in `config_dirs` hide the site's, which hide the built-in ones."""
    site = site_folder()
    folders = [
        *(Path(each).absolute() for each in config_dirs),
        *([site] if site else []),
        BUILT_IN,
    ]
    for folder in folders:
        if not folder.is_dir():
            origin = SITE_VARIABLE if folder == site else "--config-dir"
            raise InputError(f"{origin} names {folder}, which is not a folder.")
    for_hydra, texts = _sort_overrides(overrides)
    chose_cluster = any(each.startswith("cluster=") for each in for_hydra)
    if site and (site / "cluster/site.yaml").exists() and not chose_cluster:
        for_hydra.insert(0, "cluster=site")
    ConfigStore.instance().store(name="schema", node=_writable(OmegaConf.structured(Config)))
    with TemporaryDirectory() as staging:
        _stage(folders, Path(staging), config_name)
        values = _run_hydra(Path(staging), config_name, for_hydra, texts)
    _locate_algorithm(values["algorithm"], folders)
    return build(Config, values)


def quote_clock_times(text: str) -> str:
    """YAML reads an unquoted 12:00:00 as the number 43200. Keep what was typed."""
    for token in reversed(list(yaml.scan(text))):
        if not (isinstance(token, yaml.ScalarToken) and token.plain):
            continue
        if re.fullmatch(r"\d+(:\d+)+", token.value):
            start, end = token.start_mark.index, token.end_mark.index
            text = f'{text[:start]}"{token.value}"{text[end:]}'
    return text


def _sort_overrides(overrides: Sequence[str]) -> tuple[list[str], dict[str, str | None]]:
    """Text values bypass Hydra's grammar, which gives meaning to commas, `=`, `$` and more."""
    for_hydra: list[str] = []
    texts: dict[str, str | None] = {}
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals and not name.startswith("~"):
            raise InputError(f"{override!r} is not of the form KEY=VALUE.")
        name = name.lstrip("+~")
        if _takes_text(name, value) and equals:
            texts[name] = None if value == "null" else _unquote(value)
            continue
        parts = name.split(".")
        inside_a_key = any(".".join(parts[: n + 1]) in KEYS for n in range(len(parts)))
        a_section = any(each.startswith(name + ".") for each in KEYS)
        if not (inside_a_key or a_section or override.startswith("+") or parts[0] == "hydra"):
            raise InputError(f"{name} is not a config key.{suggestion(name, KEYS)}")
        for_hydra.append(override)
    return for_hydra, texts


def _takes_text(name: str, value: str) -> bool:
    if name not in KEYS:
        return False
    kind = KEYS[name].type
    return kind in (str, str | None) or (kind is Any and not value.startswith(("[", "{")))


def _unquote(value: str) -> str:
    if len(value) < 2 or value[0] != value[-1] or value[0] not in "'\"":
        return value
    try:
        return str(OverridesParser.create().parse_override(f"k={value}").value()).replace(
            r"\${", "${"
        )
    except HydraException:
        return value


def _writable(node: DictConfig) -> DictConfig:
    """A frozen dataclass makes a read-only node, which Hydra could not override."""
    OmegaConf.set_readonly(node, None)
    for name in node:
        if is_dataclass(OmegaConf.get_type(node, str(name))):
            _writable(node[name])
    return node


def _stage(folders: list[Path], staging: Path, config_name: str) -> None:
    """Merge the folders into one, with their clock times quoted."""
    for folder in reversed(folders):
        for source in [*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]:
            name = source.relative_to(folder)
            if name == Path("config.yaml") and folder != BUILT_IN and config_name == "config":
                continue  # Most likely another program's, or a run folder's.
            target = staging / name
            target.parent.mkdir(exist_ok=True)
            try:
                target.write_text(quote_clock_times(source.read_text("utf-8-sig")), "utf-8")
            except (yaml.YAMLError, UnicodeError):
                shutil.copyfile(source, target)  # Hydra reports it, if it is used.


def _run_hydra(
    folder: Path, config_name: str, overrides: list[str], texts: dict[str, str | None]
) -> dict[str, Any]:
    options = [each for each in overrides if each.startswith("algorithm.")]
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            if options:
                groups = [each for each in overrides if each not in options]
                _check_option_names(hydra.compose(config_name, groups).algorithm, options)
            node = hydra.compose(config_name, overrides)
        for name, text in texts.items():
            escaped = text and re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
            OmegaConf.update(node, name, escaped)
        return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True))
    except MissingConfigException as error:
        known = f" Choose from {', '.join(error.options)}." if error.options else ""
        raise InputError(f"There is no config file {error.missing_cfg_file}.{known}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise InputError(_explain(error).replace(f"{folder}/", "")) from None


def _check_option_names(algorithm: DictConfig, overrides: list[str]) -> None:
    for override in overrides:
        name = override.partition("=")[0].split(".")[1]
        if name not in algorithm:
            raise InputError(
                f"algorithm.{name} is not an option of {algorithm.get('name')}."
                + suggestion(name, map(str, algorithm))
            )


def _explain(error: BaseException) -> str:
    """Hydra's message and its cause, without the lines about OmegaConf's types."""
    wrong_type = re.search(
        r"Value (.*) of type .* converted to (\w+)\s+full_key: (\S+)", str(error.__cause__ or error)
    )
    if wrong_type and (need := _TYPES.get(wrong_type[2].lower())):
        return f"{wrong_type[3]} must be {need}, not {wrong_type[1]}."
    lines: list[str] = []
    for each in (error, error.__cause__):
        for line in str(each or "").splitlines():
            noise = line.strip().startswith(("object_type", "reference_type", "See http"))
            if line.strip() and not noise and line.strip() not in lines:
                lines.append(line.strip())
    return "; ".join(lines).replace("full_key:", "at")


def _locate_algorithm(algorithm: dict[str, Any], folders: list[Path]) -> None:
    """Check the options' limits, and make the path of a user's Python file absolute."""
    for name, limits in (algorithm.get("limits") or {}).items():
        try:
            check_limits(f"algorithm.{name}", algorithm.get(name), **limits)
        except TypeError:
            raise InputError(f"algorithm.{name}={algorithm[name]} must be a number.") from None
    module = str(algorithm.get("module", ""))
    if module.endswith(".py"):
        places = [base for folder in folders[:-1] for base in (folder / "algorithm", folder)]
        found = [base / module for base in [*places, Path.cwd()] if (base / module).is_file()]
        if not found:
            raise InputError(f"algorithm.module={module} is not beside the algorithm's YAML file.")
        algorithm["module"] = str(found[0])
