"""Finds the calls of functions in a model's turn, in the formats of Qwen and of Llama 3."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ripo_jax.core.errors import UserError
from ripo_jax.environments.functions import FunctionCall
from ripo_jax.models.tokenizer import Tokenizer

_THINKING = re.compile(r".*?</think>|\s*<think>.*", re.DOTALL)  # some templates open it in the prompt
_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_LLAMA_TAG = "<|python_tag|>"
_BARE = re.compile(r"""\s*\[?\s*\{(?=.*["']name["'])(?=.*["'](parameters|arguments)["'])""", re.DOTALL)
_OPENING = re.compile(r'\{\s*"(name|type|arguments|parameters)"\s*:')  # of a call's JSON


class ParsedTurn(NamedTuple):
    """A turn of the model's, taken apart."""

    text: str  # all but the calls that could be read
    calls: list[FunctionCall]

    def as_message(self) -> dict[str, Any]:
        """In the form that chat templates take."""
        functions = [{"name": call.name, "arguments": call.arguments} for call in self.calls if not call.fault]
        if not functions:
            return {"role": "assistant", "content": self.text}
        calls = [{"type": "function", "function": function} for function in functions]
        return {"role": "assistant", "content": self.text.strip(), "tool_calls": calls}


def qwen(turn: str) -> ParsedTurn:
    """Each call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere after the thinking."""
    thinking, rest = _split(turn)
    text, calls, done = thinking, [], 0
    for block in _TAGGED.finditer(_masked(rest)):
        inside = rest[block.start(1) : block.end(1)]
        found = _calls(inside, "arguments") if block[2] else [FunctionCall(fault="</tool_call> is missing")]
        calls += found
        if not any(call.fault for call in found):
            text += rest[done : block.start()]
            done = block.end()
    return ParsedTurn(text + rest[done:], calls)


def llama(turn: str) -> ParsedTurn:
    """Calls are `{"name": ..., "parameters": {...}}`. They are the whole turn, or follow `<|python_tag|>`."""
    thinking, rest = _split(turn)
    masked, tag, _ = _masked(rest).partition(_LLAMA_TAG)
    before, after = rest[: len(masked)], rest[len(masked + tag) :]
    if not (tag or _BARE.match(rest)):
        return ParsedTurn(turn, [])
    calls = _calls(after if tag else rest, "parameters")
    return ParsedTurn(turn if any(call.fault for call in calls) else thinking + before * bool(tag), calls)


def parser_for(tokenizer: Tokenizer) -> Callable[[str], ParsedTurn]:
    """The one that reads a call as the model's chat template writes or asks for it. Raises a `UserError` if none."""
    call = FunctionCall("probe", {"number": 1})
    schema = {"name": "probe", "description": "@schema@", "parameters": {"type": "object", "properties": {}}}
    tools = {"tools": [{"type": "function", "function": schema}]}
    question = [{"role": "user", "content": "?"}]
    reply = [{"role": "tool", "content": "@reply@"}]
    asked = tokenizer.prompt(question, arguments=tools)[0]
    if "@schema@" not in asked:
        raise UserError(
            "tool.functions is set, but the model's chat template has no place for tools. Choose a model that has "
            "function calling, or use tool.name, which needs nothing of the template."
        )
    try:
        whole = tokenizer.prompt([*question, ParsedTurn("", [call]).as_message(), *reply], arguments=tools)[0]
        between = tokenizer.decode(tokenizer.after_turn(question, reply, arguments=tools, is_closed=False))
    except UserError as error:
        raise _other_format(f"refuses such a call or its reply ({error.__cause__ or error})") from error
    if "@reply@" in between and tokenizer.takes_calls_as_text:
        return qwen
    written = whole.removeprefix(asked.removesuffix("<think>\n"))
    for parse in (qwen, llama):
        if "@reply@" in between and parse(written.removesuffix(between)).calls[-1:] == [call]:
            return parse
    raise _other_format(f"writes a call and its reply as {written[-300:]!r}")


def _other_format(finding: str) -> UserError:
    return UserError(
        f"tool.functions reads calls in the formats of Qwen and Llama 3, but the model's chat template {finding}. "
        "Use tool.name, whose markup you can set."
    )


def _split(turn: str) -> tuple[str, str]:
    """Into the thinking, where a call is only considered, and the rest."""
    end = thinking.end() if (thinking := _THINKING.match(_masked(turn))) else 0
    return turn[:end], turn[end:]


def _masked(turn: str) -> str:
    """With blanks in place of each call's JSON, since a tag in an argument is only text."""
    decoder = json.JSONDecoder(strict=False)  # a call with a raw line break is still one, and is told of its fault
    masked = ""
    for opening in _OPENING.finditer(turn):
        if (start := opening.start()) < len(masked):
            continue
        try:
            end = decoder.raw_decode(turn, start)[1]
        except ValueError:
            continue
        except RecursionError:  # a model that repeats an opening; a try from each would take seconds
            break
        masked += turn[len(masked) : start] + " " * (end - start)
    return masked + turn[len(masked) :]


def _calls(text: str, key: str) -> list[FunctionCall]:
    """From JSON values with white space, commas or semicolons between them. `key` is the format's for the arguments."""
    values: list[Any] = []
    while text := text.lstrip(" \t\r\n,;"):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            _check(value)
        except (ValueError, RecursionError) as error:
            return [FunctionCall(fault=f"it is not valid JSON: {error}")]
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    return [_call(value, key) for value in values or [None]]


def _call(value: Any, key: str) -> FunctionCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        nothing: dict[str, Any] | None = {} if value.keys() <= {"name", "type"} else None
        arguments = value.get("arguments", value.get("parameters", nothing))
        if isinstance(arguments, dict):
            return FunctionCall(value["name"], arguments)
    return FunctionCall(fault=f'it must have the form {{"name": "...", "{key}": {{...}}}}')


def _check(value: Any, depth: int = 50) -> None:
    """Python reads some JSON that could then be neither sent to a worker nor stored."""
    if not depth:
        raise ValueError("it is nested too deeply")
    if isinstance(value, list | dict):
        for part in value if isinstance(value, list) else [*value, *value.values()]:
            _check(part, depth - 1)
    else:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # fails for NaN, or half a surrogate pair
