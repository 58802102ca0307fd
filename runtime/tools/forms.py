"""The built-in forms of a tool call, as `response_template`s for transformers' parser."""

from typing import Any

Template = dict[str, Any]


def built_in_forms(end: str) -> dict[str, Template]:
    """By name. `end` is a pattern for the model's end tokens."""
    return {"Qwen 2.5 and 3": _tagged(end), "Llama 3.1": _bare(end)}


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
    # The role's name, and whatever closes its header. A prompt may go on, as with `<think>`.
    anchor = r"assistant(?:<\|[a-z_]+\|>)?\n+"
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}
