"""The built-in forms of a tool call, as `response_template`s for transformers' parser."""

import re
from typing import Any

Template = dict[str, Any]


def built_in_forms(end: str, header: str) -> dict[str, Template]:
    """By name. `end` is a pattern for the model's end tokens, and `header` opens its turns."""
    # Of a turn's prefix only what follows the last header is read, as `<think>`. With no match
    # the parser would read all of it, and take a prompt or a result for the model's words.
    anchor = {"start_anchor_pattern": rf"(?s)\A(?:.*{re.escape(header)}|.*)"}
    return {"Qwen 2.5 and 3": _tagged(end) | anchor, "Llama 3.1": _bare(end) | anchor}


def _tagged(end: str) -> Template:
    """Hermes' form: each call is JSON in <tool_call> tags, after any reasoning and text."""
    calls = {
        "open_pattern": r"\n?<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "repeats": True,
    }
    reasoning = {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"}
    text = {"close_pattern": end, "content": "text", "content_args": {"strip": False}}
    return _template(reasoning_content=reasoning, tool_calls=calls, content=text)


def _bare(end: str) -> Template:
    """Each call is bare JSON with `name` and `parameters`. The models part several by a `;`."""
    start = r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*'
    calls = {
        "open_pattern": rf'{start}"(?P<name>[^"]+)",\s*"parameters":',
        "close_pattern": rf"\}}[\s;]*(?:{end}|(?={start})|\Z)",
        "content": "json",
        "repeats": True,
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    return _template(tool_calls=calls, content={"close_pattern": end, "content": "text"})


def _template(**fields: Template) -> Template:
    calls = fields["tool_calls"]
    calls["transform"] = {"type": "function", "function": calls.get("transform", "{content}")}
    return {"defaults": {"role": "assistant"}, "fields": fields}
