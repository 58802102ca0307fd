"""What all commands share: arguments, help and exit status."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from conf.errors import InputError
from conf.key_names import hint
from conf.schema import KEYS, Config
from conf.site import installed_version
from toolkit.terminal import key_help


def run(main: Callable[[list[str]], int]) -> NoReturn:
    """Exit with `main`'s status, or with 2 and a message on bad input."""
    try:
        sys.exit(main(sys.argv[1:]))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flag = (
            message.partition("unrecognized arguments: --")[2].replace("=", " ").partition(" ")[0]
        )
        if flag == "cluster" or flag in KEYS:
            super().error(f"write {flag}=VALUE, with no dashes")
        advice = flag and hint(flag)
        super().error(f"{message}. Keys are written as KEY=VALUE.{advice}" if advice else message)


class _ShowVersion(argparse.Action):
    """argparse's own would look the version up at every start, which is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(f"reshard {installed_version('reshard') or '(not installed)'}")
        parser.exit()


class _ShowHelp(argparse.Action):
    """Prints the whole help with the keys of `const`, or the one topic that is named."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: Any,
        values: Any,
        option_string: Any = None,
    ) -> NoReturn:
        topics = key_help.topics(self.const)
        if values in topics:
            print(topics[values])
        else:
            index = f"topics: {', '.join(topics)}\n--help TOPIC shows one of them."
            keys = ["Keys, with their defaults, by topic.", *topics.values(), index]
            print(parser.format_help(), "\n\n".join(keys), sep="\n")
        parser.exit()


def parser_for(
    command: str, description: str | None, sections: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """A command's parser, whose help lists the config keys that start with `sections`."""
    parser = _Parser(
        prog=f"python -m toolkit.{command}".rstrip("."),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=not sections,
    )
    if sections:
        parser.add_argument(
            *("-h", "--help"),
            action=_ShowHelp,
            nargs="?",
            const=tuple(sections),
            metavar="TOPIC",
            help="show this help, or only the keys of one topic",
        )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show Reshard's version")
    return parser


def config_parser(
    command: str, description: str | None, sections: Sequence[str] = ("",)
) -> argparse.ArgumentParser:
    """A parser of KEY=VALUE overrides and config files."""
    parser = parser_for(command, description, sections)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        type=Path,
        help="a folder with your own algorithm/NAME.yaml, cluster/NAME.yaml or NAME.yaml",
    )
    parser.add_argument("--config-name", "-cn", help="start from NAME.yaml")
    return parser


def config_from(arguments: argparse.Namespace, overrides: Sequence[str] | None = None) -> Config:
    from conf.compose import compose  # Hydra is slow to import, and --help does without it.

    chosen = arguments.overrides if overrides is None else overrides
    return compose(chosen, arguments.config_dir, arguments.config_name)
