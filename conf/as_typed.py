"""Keeps text as the user typed it, where YAML or Hydra's grammar would turn it into a number.

YAML reads 012345 as 5349, 2024_001 as 2024001, `no` as false and 12:00:00 as 43200. Such a value
is quoted before it is read, and the key's type then decides what it is.
"""

import re
from copy import copy
from typing import Any, get_origin

import yaml

from conf.files import check_keys_differ
from conf.schema import KEYS, schema_name

# Mappings whose entries the schema does not know.
MAPPINGS = tuple(name for name, item in KEYS.items() if get_origin(item.type) is dict)
_UNTYPED = tuple(name for name in MAPPINGS if KEYS[name].type == dict[str, Any])
TEXT_TAG = "tag:yaml.org,2002:str"
_TEXT_TYPES = (str, str | None, list[str], dict[str, str], Any)
_TEXT_KEYS = [f".{name}." for name, item in KEYS.items() if item.type in _TEXT_TYPES]
_RETYPED = {f"tag:yaml.org,2002:{kind}" for kind in ("bool", "int", "float", "timestamp", "value")}
# No one means an octal or a sexagesimal number, and dates and `=` are text to every key.
_NEVER_A_NUMBER = re.compile(r"[-+]?0[\d_]+|[-+]?\d[\d_.]*(:[\d_.]+)+|\d{4}-\d.*|=")
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_QUOTED_OR_ESCAPED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{.*?\}|\\."""
_TOKEN = re.compile(rf"[\[\]{{}},]|(?:{_QUOTED_OR_ESCAPED}|[^\[\]{{}},])+", re.DOTALL)
_ENTRY = re.compile(r"""\s*(["']?)([\w.-]+)\1\s*:(.*)""", re.DOTALL)
# Hydra's grammar could read these as a number or a switch, or refuse a `~`, an `é` or an `=`.
_BARE_TEXT = re.compile(r"""(?!null$)[\w~/@:*.+ -]+|[^'"\\]*=[^'"\\]*""")


def takes_text(name: str) -> bool:
    """Whether the key's value is one piece of text."""
    if (name := schema_name(name)) in KEYS:
        return KEYS[name].type in (str, str | None, Any)
    section = name.rpartition(".")[0]
    return section in KEYS and KEYS[section].type == dict[str, str]


def read_nodes(text: str, package: str = "") -> yaml.Node | None:
    """A YAML document whose keys lie under `package`, with its text values quoted."""
    root = yaml.compose(text, yaml.SafeLoader)
    return root and _with_texts_quoted(root, f".{package}." if package else ".")


def quote_items(name: str, value: str) -> str:
    """An override's list or mapping, with its text quoted and, unlike in JSON, its keys bare."""
    if not value.startswith(("[", "{")):
        return _as_switch(f".{name}.", value)
    # Each open bracket, with the path of the key that holds it.
    opened: list[tuple[str, str]] = []
    path, pieces = f".{name}.", []
    for token in _TOKEN.findall(value):
        if token in ("[", "{"):
            opened.append((token, path))
        elif token in ("]", "}") and opened:
            opened.pop()
        elif token != "," and opened:
            bracket, path = opened[-1]
            if bracket == "{" and (entry := _ENTRY.fullmatch(token)):
                pieces.append(f"{entry[2]}:")
                path, token = f"{path}{entry[2]}.", entry[3]
            if _holds_text(path) and _BARE_TEXT.fullmatch(token.strip()):
                token = f"'{token.strip()}'"
        pieces.append(_as_switch(path, token))
    return "".join(pieces)


def _as_switch(path: str, token: str) -> str:
    """`yes`, `no`, `on` and `off` as booleans for a chat template, to which any text is true."""
    if not path.startswith(".data.chat_template_kwargs."):
        return token
    return _SWITCHES.get(token.strip().lower(), token)


def _with_texts_quoted(node: yaml.Node, path: str) -> yaml.Node:
    """A copy with text quoted. An alias may put one node under keys of different types."""
    node = copy(node)
    if isinstance(node, yaml.MappingNode):
        check_keys_differ(node)
        pairs, node.value = node.value, []
        for name, value in pairs:
            if name.tag in _RETYPED and not re.fullmatch(r"0|[1-9]\d*", name.value):
                name = _quoted(name)
            inner = path if name.value == "<<" else f"{path}{name.value}."
            node.value.append((name, _with_texts_quoted(value, inner)))
    elif isinstance(node, yaml.SequenceNode):
        node.value = [_with_texts_quoted(item, path) for item in node.value]
    # Text is quoted too: OmegaConf, unlike PyYAML, would take a plain 1e3 for a number.
    elif node.tag in (*_RETYPED, TEXT_TAG) and (
        _holds_text(path) or _NEVER_A_NUMBER.fullmatch(node.value)
    ):
        return _quoted(node)
    return node


def _quoted(node: yaml.Node) -> yaml.Node:
    return yaml.ScalarNode(TEXT_TAG, node.value, node.start_mark, node.end_mark, style='"')


def _holds_text(path: str) -> bool:
    """Whether `path` leads to text. A campaign's paths have a prefix; an included file's may lack
    their section."""
    if any(f".{name}." in path for name in _UNTYPED):
        return False
    path = re.sub(r"\.models\.\w+\.", ".models.NAME.", path)
    choice = path.startswith(".defaults.") or path.endswith(".cluster.")
    return choice or any(name in path or name.endswith(path) for name in _TEXT_KEYS)
