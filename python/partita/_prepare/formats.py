"""Turns a record of any known format into a conversation as transformers has it, or into text."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from partita._errors import Error, some_of

FORMATS = "messages; conversations; prompt and completion; instruction and output; or text"
_FIELDS = [
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
]
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # The last is a reply that is taught.
    taught: list[bool]  # For each reply.
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Variables for the template.
    pair: tuple[str, str] | None = None  # If it was a prompt and a completion, both strings.


@dataclass(frozen=True)
class Text:
    text: str
    ends: bool = True  # Otherwise more of it follows.


def format_of(names: Collection[str]) -> str | None:
    return next((each[0] for each in _FIELDS if all(name in names for name in each)), None)


def _is_absent(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _decoded(value: Any, kind: type, what: str) -> Any:
    """Tables and APIs keep lists and objects as strings of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else kind()
        except (RecursionError, ValueError) as error:
            raise Error(f"{what} is a string, but not one of JSON ({error})") from None
    if kind is list and isinstance(value, dict):
        return [value]
    if not isinstance(value, kind | None):
        raise Error(f"{what} must be {'a list' if kind is list else 'an object'}")
    return value or kind()


def _text(content: Any, what: str) -> str:
    if isinstance(content, str):
        return content
    if _is_absent(content):
        return ""
    if isinstance(content, int | float):
        return json.dumps(content)
    if isinstance(content, list):
        if len(content) > 1 and not all(isinstance(part, dict) for part in content):
            raise Error(f"{what} is a list of {len(content)} values; make it one string")
        return "".join(_text(part, what) for part in content)
    if isinstance(content, dict) and content.get("type") in _TEXT_PARTS and "text" in content:
        return _text(content["text"], what)
    if isinstance(content, dict) and "type" in content:
        raise Error(f"{what} has a part of type {content['type']!r}, and only text is trained on")
    raise Error(f"{what} must be a string, or a list of parts of text")


def _tool_result(content: Any, what: str) -> str:
    parts = content if isinstance(content, list) and content else [content]
    is_text = all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts)
    if isinstance(content, dict | list) and not is_text:
        return json.dumps(content, ensure_ascii=False, default=str)
    return _text(content, what)


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    fields = dict(_decoded(call, dict, what))
    if "function" not in fields:
        fields["function"] = {k: fields.pop(k) for k in ("name", "arguments") if k in fields}
    function = _decoded(fields["function"], dict, what)
    if not isinstance(function.get("name"), str):
        raise Error(f"{what} has no name")
    arguments = _decoded(function.get("arguments"), dict, f"'arguments' of {what}")
    return {"type": "function"} | fields | {"function": function | {"arguments": arguments}}


def _message(turn: Any, what: str) -> Message:
    turn = _decoded(turn, dict, what)
    given = {key: value for key, value in turn.items() if not _is_absent(value)}
    speaker = given.pop("role", given.pop("from", None))
    if speaker is None:
        raise Error(f"{what} has no 'role' or 'from'")
    if (role := _ROLES.get(speaker := str(speaker).strip().lower())) is None:
        raise Error(f"{what} has the role {speaker!r}; use system, user, assistant or tool")
    calls = given.pop("tool_calls", given.pop("function_call", None))
    if not calls and not {"content", "value"} & turn.keys():
        raise Error(f"{what} has no 'content' or 'value'")
    content = given.pop("content", given.pop("value", None))
    if speaker == "function_call" and not calls:
        calls, content = content, None
    text = _tool_result(content, what) if role == "tool" else _text(content, what)
    message: Message = {"role": role, "content": text}
    # Templates ask whether the key is there, so an empty list must go.
    if calls := _decoded(calls, list, f"the tool call of {what}"):
        message["tool_calls"] = [_tool_call(call, f"a tool call of {what}") for call in calls]
    if given.get("weight", 1) not in (0, 1):
        raise Error(f"{what} has the weight {given['weight']!r}; only 0 and 1 are followed")
    return message | given


def _messages(turns: Any, name: str) -> list[Message]:
    turns = _decoded(turns, list, f"'{name}'")
    return [_message(turn, f"turn {number} of '{name}'") for number, turn in enumerate(turns, 1)]


def _spelled_turns(value: Any) -> Any:
    """The turns that a string spells in JSON. Any other value stays, as a reply may be JSON too."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(Error):
            if _messages(value, ""):
                return json.loads(value)
    return value


def _turns(fields: dict[str, Any], name: str, role: str) -> list[Message]:
    """Of a field that holds either messages or the content of one."""
    value = fields[name]
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first.keys() & {"role", "from"}:
        return _messages(value, name)
    return [{"role": role, "content": _text(value, f"'{name}'")}]


def _alpaca(fields: dict[str, Any]) -> list[Message]:
    asked = (_text(fields.get(name), f"'{name}'") for name in ("instruction", "input"))
    history = _decoded(fields.get("history"), list, "'history'")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Error("'history' must be a list of pairs, each a prompt and its reply")
    return [
        {"role": role, "content": _text(content, "'output' or 'history'")}
        for pair in [*history, ["\n\n".join(filter(None, asked)), fields["output"]]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _tools(fields: dict[str, Any]) -> list[Any] | None:
    given = _decoded(fields.get("tools") or fields.get("functions"), list, "'tools'")
    tools = [_decoded(tool, dict, "a tool") for tool in given]
    if "conversations" in fields or "functions" in fields:  # These formats list bare functions.
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return tools or None


def example_of(record: Any) -> Chat | Text:
    if isinstance(record, Text):
        return record
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise Error(f"it must be an object with the fields of a known format: {FORMATS}")
    fields = {
        name.strip().lower(): value for name, value in record.items() if not _is_absent(value)
    }
    pair = None
    match format_of(fields):
        case "messages" | "conversations" as name:
            messages = _messages(fields[name], name)
        case "prompt":
            # After a plain prompt, JSON in the completion is what the model should write.
            fields["prompt"] = _spelled_turns(fields["prompt"])
            if isinstance(fields["prompt"], list):
                fields["completion"] = _spelled_turns(fields["completion"])
            messages = [turn | {"weight": 0} for turn in _turns(fields, "prompt", "user")]
            messages += _turns(fields, "completion", "assistant")
            if not any(isinstance(fields[name], list | dict) for name in ("prompt", "completion")):
                pair = messages[0]["content"], messages[1]["content"]
        case "instruction":
            messages = _alpaca(fields)
        case "text":
            return Text(_text(fields["text"], "'text'"))
        case _:
            raise Error(f"it has {some_of(fields) or 'no fields'}, but needs {FORMATS}")
    if fields.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields["system"], "'system'")})
        pair = None
    taught = [bool(turn.pop("weight", 1)) and turn["role"] == "assistant" for turn in messages]
    if not any(taught):
        raise Error("it has no turn of the assistant's to teach")
    # What follows the last lesson changes no loss, but would make it an earlier turn to a template.
    del messages[len(taught) - taught[::-1].index(True) :]
    replies = [t for t, turn in zip(taught, messages, strict=False) if turn["role"] == "assistant"]
    options = _decoded(fields.get("chat_template_kwargs"), dict, "'chat_template_kwargs'")
    return Chat(messages, replies, _tools(fields), options, pair)
